"""Jobs over many machines, on Dask.

`job` says what to compute, and `plan` cuts that into parts. `dispatcher` sends each part where `placement`
says, among the devices that `members` knows. `launch` runs it there, and `results` joins what comes back.
All array data moves through `transfer`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memferry.cluster.connection import Cluster, connect
    from memferry.cluster.devices import Device

__all__ = [
    "Cluster",
    "Device",
    "connect",
]

# Dask takes long to import, and not every module here needs it.
_HOMES = {
    "connection": ["Cluster", "connect"],
    "devices": ["Device"],
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
