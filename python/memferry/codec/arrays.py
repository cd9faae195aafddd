"""Between NumPy's arrays and what a frame stores of them."""

import ast
import errno
import math
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib import format as npy

from memferry import _core
from memferry.memory import Array, as_array, require_plain
from memferry.npy import describe

_PIECE = 16 << 20


def plain_array(data: object) -> Array:
    """Return `data` as an array whose bytes are its values."""
    array = as_array(data)
    require_plain(array)
    return array


def contiguous(data: object) -> object:
    """Return `data`, or a copy of it if its bytes have gaps."""
    if isinstance(data, bytes | bytearray):
        return data
    array = plain_array(data)
    return array if array.flags.forc else np.ascontiguousarray(array)


def writable_bytes(buffer: object) -> Array:
    """Return the bytes of `buffer`, in their order in memory."""
    array = plain_array(buffer)
    if not (array.flags.forc and array.flags.writeable):
        raise ValueError("the buffer must be writable and contiguous")
    return bytes_of(array)


def bytes_of(array: Array) -> Array:
    return array.reshape(-1, order="A").view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def pieces(array: Array) -> Iterator[Array]:
    """Give the bytes of `array`, a few MiB at a time: as they lie, or if they have gaps, in C order."""
    if array.flags.forc:
        flat = bytes_of(array)
        yield from (flat[start : start + _PIECE] for start in range(0, len(flat), _PIECE))
        return
    rows = max(1, _PIECE * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), rows):
        yield bytes_of(np.ascontiguousarray(array[start : start + rows]))


def dtype_of(info: _core.ArrayInfo, name: str) -> np.dtype[Any]:
    """Return the dtype that the frame called `name` gives, which is untrusted."""
    try:
        text = info.dtype.decode()
        dtype = _plain_dtype(text if text[:1] != "[" else ast.literal_eval(text))
        if dtype.itemsize == info.item_size:
            return dtype
    except Exception:  # Python's and NumPy's parsers let several kinds through.
        pass
    raise _core.FrameError(
        errno.EBADMSG,
        f"{name} gives {info.dtype[:80]!r} as a dtype of {info.item_size} bytes, which NumPy does not have; "
        "read it as bytes",
    )


def _plain_dtype(descr: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = npy.descr_to_dtype(descr)
    if dtype.hasobject or dtype.shape or np.empty(0, dtype).itemsize != dtype.itemsize:
        raise ValueError("it is not the dtype of an array of plain bytes")
    return dtype


def npy_array(start: bytes) -> _core.ArrayInfo | None:
    """Return the array of the `.npy` file that begins with `start`, if it is one and holds no objects."""
    if not start.startswith(npy.MAGIC_PREFIX):
        return None
    try:
        before, encoding = {1: (10, "latin1"), 2: (12, "latin1"), 3: (12, "utf8")}[start[6]]
        size = before + int.from_bytes(start[8:before], "little")
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(start[before:size].decode(encoding))
            dtype = _plain_dtype(header["descr"])
        shape = tuple(map(operator.index, header["shape"]))
        np.broadcast_to(np.empty((), dtype), shape)  # Refuses what no array can be.
        return describe(dtype, shape, bool(header["fortran_order"]), size)
    except Exception:  # Whatever else it is, it is packed as bytes.
        return None


def end_of(info: _core.ArrayInfo) -> int:
    return info.offset + info.item_size * math.prod(info.shape)
