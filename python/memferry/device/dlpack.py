"""DLPack's item types and capsules, and its use for host memory."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from memferry import _core

Dtype = np.dtype[Any]
Version = tuple[int, int] | None


class Kind(enum.IntEnum):
    """DLPack's numbers for the kinds of memory that memferry reaches."""

    CPU = 1
    CUDA = 2
    CUDA_HOST = 3
    OPENCL = 4
    CUDA_MANAGED = 13


_READ_ONLY, _COPIED = 1, 2

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

# A dtype's name: DLPack's code and bits. NumPy has the first kind, and ml_dtypes the second.
_PLAIN = {
    "bool": (6, 8),
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
}
_EXTENDED = {"bfloat16": (4, 16), **{f"float8_{name}": (7 + at, 8) for at, name in enumerate(_FLOAT8)}}
_ITEMS = _PLAIN | _EXTENDED
_NAMES = {item: name for name, item in _ITEMS.items()}


def dtype_named(name: str) -> Dtype:
    """Return a dtype of NumPy's, or one such as "bfloat16"."""
    if name in _EXTENDED:
        import ml_dtypes

        extended: Dtype = np.dtype(getattr(ml_dtypes, name))
        return extended
    return np.dtype(name)


def packed_strides(shape: Sequence[int], item_size: int) -> tuple[int, ...]:
    """Return the strides, in bytes, of a C-ordered array with no gaps."""
    return tuple(item_size * math.prod(filter(None, shape[axis + 1 :])) for axis in range(len(shape)))


def hull(shape: Sequence[int], strides: Sequence[int], item_size: int) -> tuple[int, int]:
    """Return how many of an array's bytes come before its first item, and how many it has with the gaps."""
    if 0 in shape:
        return 0, 0
    reaches = [stride * (length - 1) for length, stride in zip(shape, strides, strict=True)]
    return -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + item_size


def is_contiguous(shape: Sequence[int], strides: Sequence[int], item_size: int) -> bool:
    axes = zip(shape, strides, packed_strides(shape, item_size), strict=True)
    return 0 in shape or all(length == 1 or stride == packed for length, stride, packed in axes)


def make_capsule(
    array: Any,
    region: _core.Region,
    at: tuple[int, int],
    device: tuple[int, int],
    max_version: Version,
    copied: bool,
) -> object:
    """Describe `array`, whose bytes `region` keeps alive. `at` is a pointer or a handle, and an offset."""
    dtype = array.dtype
    if dtype.name not in _ITEMS or not dtype.isnative:
        raise BufferError(f"DLPack has no type for items of dtype {dtype}; view them as another first")
    if any(stride % dtype.itemsize for stride in array.strides):
        raise BufferError(f"DLPack cannot express the strides {array.strides}, which are not whole items")
    flags = (0 if region.writable else _READ_ONLY) | (_COPIED if copied else 0)
    return _core.to_dlpack(
        region,
        *(at if array.size else (0, 0)),
        device,
        (*_ITEMS[dtype.name], 1),
        array.shape,
        [stride // dtype.itemsize for stride in array.strides],
        flags if max_version is not None and max_version[0] >= 1 else None,
    )


def host_capsule(array: np.ndarray[Any, Any], max_version: Version, copied: bool) -> object:
    at = (array.ctypes.data, 0)
    return make_capsule(array, _core.Region.of(array), at, (Kind.CPU, 0), max_version, copied)


class ExtendedArray(np.ndarray[Any, Any]):
    """A NumPy array that DLPack can carry even with items such as bfloat16, which NumPy itself refuses."""

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Version = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if stream not in (None, -1) or dl_device not in (None, (Kind.CPU, 0)):
            raise BufferError("the array is in host memory, which has no streams; mf.copy moves it")
        return host_capsule(self.copy() if copy else self, max_version, bool(copy))


def exportable(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return `array`, or a view of it whose `__dlpack__` knows its dtype."""
    extended = array.dtype.isbuiltin == 2 and array.dtype.name in _EXTENDED
    return array.view(ExtendedArray) if extended else array


@dataclasses.dataclass
class Borrowed:
    """Another library's array, as its capsule describes it."""

    capsule: object  # Keeps the bytes alive.
    data: int
    offset: int
    dtype: Dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    writable: bool | None  # A legacy capsule does not say.


def kind_of(data: Any) -> int | None:
    """Return the kind of memory that `data` lies in, or None if it does not offer DLPack."""
    return int(data.__dlpack_device__()[0]) if hasattr(data, "__dlpack_device__") else None


def borrow(array: Any, stream: int | None) -> Borrowed:
    """Ask `array` for a capsule, and so to make `stream` wait for the work that produces it."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1), copy=False)
    except TypeError:  # From before version 1.
        capsule = array.__dlpack__(stream=stream)
    data, offset, (code, bits, lanes), shape, steps, flags = _core.read_dlpack(capsule)
    if lanes == 1 and (code, bits) in _NAMES:
        dtype = dtype_named(_NAMES[code, bits])
    elif bits * lanes % 8 == 0:  # Such as pairs of 4-bit floats, which are only bytes to NumPy.
        dtype = np.dtype(np.uint8 if bits * lanes == 8 else f"V{bits * lanes // 8}")
    else:
        raise ValueError(f"the array's items have {bits * lanes} bits; view it as bytes first")
    size = dtype.itemsize
    strides = packed_strides(shape, size) if steps is None else tuple(step * size for step in steps)
    writable = None if flags is None else not flags & _READ_ONLY
    return Borrowed(capsule, data, offset, dtype, tuple(shape), strides, writable)


def borrow_host_array(array: object) -> np.ndarray[Any, Any]:
    """Return a NumPy array over one in host memory. As in NumPy, a legacy capsule counts as read-only."""
    lent = borrow(array, None)
    before, size = hull(lent.shape, lent.strides, lent.dtype.itemsize)
    memory = _core.borrow_memory(lent.data + lent.offset - before, size, bool(lent.writable), lent.capsule)
    return np.ndarray(lent.shape, lent.dtype, memory, before, lent.strides if size else None)
