"""Compression: seekable frames of 842, lz4 or zstd chunks, packed arrays, and the bare 842 stream."""

import importlib

from memferry._core import FrameError
from memferry.codec.bare import decode842, encode842
from memferry.codec.files import load, open, save  # noqa: A004
from memferry.codec.frames import Frame, compress, decompress

__all__ = [
    "Frame",
    "FrameError",
    "compress",
    "decode842",
    "decompress",
    "encode842",
    "load",
    "open",
    "save",
]


def __getattr__(name: str) -> object:
    if name in ("numcodecs", "zarr"):  # Each needs a package that may be missing.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
