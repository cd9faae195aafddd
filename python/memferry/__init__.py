"""memferry brings data to fast memory just before code needs it."""

import importlib
from typing import TYPE_CHECKING

from memferry._core import Machine, Migration, Place, Ticket, machine

if TYPE_CHECKING:
    from memferry import cluster, codec
    from memferry.arena import Arena, place
    from memferry.base import trace
    from memferry.cache.entries import Cache, Entry
    from memferry.cache.streams import Stream, stream
    from memferry.device.array import DeviceArray, opencl_context
    from memferry.device.places import device_memory, devices, trim_device
    from memferry.flow.channel import Channel
    from memferry.flow.graph import Graph, kernel
    from memferry.memory import empty, where
    from memferry.move import copy, fill, migrate, plan
    from memferry.packed import PackedArray
    from memferry.persistent import PersistentStore, persist
    from memferry.query.duck import sql
    from memferry.query.plan import explain
    from memferry.query.polars_source import scan_polars
    from memferry.query.scan import Scan, scan
    from memferry.tensors.load import load_tensors

__version__ = "0.1.0"

__all__ = [
    "Arena",
    "Cache",
    "Channel",
    "DeviceArray",
    "Entry",
    "Graph",
    "Machine",
    "Migration",
    "PackedArray",
    "PersistentStore",
    "Place",
    "Scan",
    "Stream",
    "Ticket",
    "cluster",
    "codec",
    "copy",
    "device_memory",
    "devices",
    "empty",
    "explain",
    "fill",
    "kernel",
    "load_tensors",
    "machine",
    "migrate",
    "opencl_context",
    "persist",
    "place",
    "plan",
    "scan",
    "scan_polars",
    "sql",
    "stream",
    "trace",
    "trim_device",
    "where",
]

# NumPy, pyarrow, DuckDB and Polars take long to import, so each name loads on first use.
_HOMES = {
    "base": ["trace"],
    "arena": ["Arena", "place"],
    "memory": ["empty", "where"],
    "device.array": ["DeviceArray", "opencl_context"],
    "device.places": ["device_memory", "devices", "trim_device"],
    "tensors.load": ["load_tensors"],
    "persistent": ["PersistentStore", "persist"],
    "move": ["copy", "fill", "migrate", "plan"],
    "packed": ["PackedArray"],
    "cache.entries": ["Cache", "Entry"],
    "cache.streams": ["Stream", "stream"],
    "flow.graph": ["Graph", "kernel"],
    "flow.channel": ["Channel"],
    "query.scan": ["Scan", "scan"],
    "query.duck": ["sql"],
    "query.plan": ["explain"],
    "query.polars_source": ["scan_polars"],
}


def __getattr__(name: str) -> object:
    if name in ("cluster", "codec"):
        return importlib.import_module(f"memferry.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"memferry.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'memferry' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
