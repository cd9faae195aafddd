"""Compressed, pipelined transfers of arrays between a Dask client and its workers, and between workers.

`chooser`, `trials`, `link` and `batches` need no Dask, so the names here load on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memferry.cluster.transfer.client import Rows, Transfers, WorkerLost
    from memferry.cluster.transfer.ends import on_device, on_host
    from memferry.cluster.transfer.hooks import compress_dask

__all__ = ["Rows", "Transfers", "WorkerLost", "compress_dask", "on_device", "on_host"]

_HOMES = {
    "client": ["Rows", "Transfers", "WorkerLost"],
    "ends": ["on_device", "on_host"],
    "hooks": ["compress_dask"],
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
