"""Jobs over many machines, on Dask.

`job` says what to compute. `chain` runs it stage by stage, and `plan` cuts each stage into parts.
`dispatcher` gives a part to the device that `placement` picks among those of `members`, and `stage` sends
it there. On the worker, `launch` runs one of the `kernels`. `results` joins what comes back. Arrays move
through `transfer`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memferry.cluster.connection import Cluster, connect
    from memferry.cluster.devices import Device
    from memferry.cluster.job import Job, Part, files, inout, out, rows, whole
    from memferry.cluster.run import RemoteArray, Run

__all__ = [
    "Cluster",
    "Device",
    "Job",
    "Part",
    "RemoteArray",
    "Run",
    "connect",
    "files",
    "inout",
    "out",
    "rows",
    "whole",
]

# Dask takes long to import, and not every module here needs it.
_HOMES = {
    "connection": ["Cluster", "connect"],
    "devices": ["Device"],
    "job": ["Job", "Part", "files", "inout", "out", "rows", "whole"],
    "run": ["RemoteArray", "Run"],
}


def __getattr__(name: str) -> object:
    if name == "transfer":
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
