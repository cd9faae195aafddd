"""Arrays at a place."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from memferry import _core
from memferry.arena import Arena
from memferry.base import at_least
from memferry.device import dlpack
from memferry.device.array import DeviceArray
from memferry.device.ends import End, device_end
from memferry.packed import PackedArray

Array = npt.NDArray[Any]

MOST_AXES = 64  # NumPy's limit.
_DEVICE_KINDS = ("gpu", "cl", "card")


def empty(
    shape: int | Sequence[int],
    dtype: npt.DTypeLike = float,
    *,
    place: str | _core.Place = "local",
    prefault: bool = False,
    pinned_for: str | _core.Place | None = None,
) -> Any:
    """Return an uninitialised array at `place`: a NumPy array, a DeviceArray, or a PackedArray.

    prefault: take its pages now.
    pinned_for: a device. The array is then host memory near it, which crosses the link without staging.

    >>> empty((2, 3), "f4", place="fast").shape
    (2, 3)
    """
    lengths, item = plain_layout(shape, dtype)
    size = min(math.prod(lengths) * item.itemsize, 2**63)
    if pinned_for is not None:
        if place != "local":
            raise ValueError("pinned memory lies near its device; give either place or pinned_for")
        return array_over(_core.pinned_region(_core.find_place(str(pinned_for)), size), lengths, item)
    if is_device(place):
        return DeviceArray(_core.Region.allocate(_core.find_place(str(place)), size), lengths, item)
    if str(place) == "packed":
        return PackedArray(_core.Region.allocate(_core.find_place("packed"), size), lengths, item)
    return np.ndarray(lengths, item, _core.allocate(str(place), size, prefault))


def is_device(place: str | _core.Place | None) -> bool:
    return str(place).partition(":")[0] in _DEVICE_KINDS


def array_over(region: _core.Region, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Return the bytes of `region` as a C-ordered array that has `__dlpack__`."""
    if is_device(region.place):
        return DeviceArray(region, shape, dtype)
    return dlpack.exportable(np.ndarray(shape, dtype, region.memory()))


def plain_layout(shape: int | Sequence[int], dtype: npt.DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape and dtype that NumPy would give such an array, which must hold no references."""
    lengths = [at_least(0, length, "a length") for length in np.atleast_1d(shape)]
    item = np.empty(0, dtype)
    require_plain(item)
    lengths += item.shape[1:]
    if len(lengths) > MOST_AXES:
        raise ValueError(f"an array has at most {MOST_AXES} axes, not {len(lengths)}")
    return tuple(lengths), item.dtype


def where(data: object) -> dict[str, int]:
    """Return how many of the bytes of `data` lie at each place. Untouched pages lie nowhere.

    A strided array counts with its gaps, an Arena with the free room in its pages, and a PackedArray
    as it is stored.
    """
    if isinstance(data, Arena):
        return data._native.where()
    if isinstance(data, PackedArray):
        return {data.place.name: data.stored_size} if data.nbytes else {}
    if (end := device_end(data)) is not None:
        return {end.region.place.name: end.region.size} if end.region.size else {}
    return _core.where(as_array(data))


def as_array(data: object) -> Array:
    """Return a plain array that shares the memory of `data`, by the buffer or array protocol or DLPack."""
    if type(data) is np.ndarray:
        return data
    if isinstance(data, np.ndarray) and hasattr(data, "mask"):
        raise ValueError("a masked array would lose its mask; pass its .data and its .mask")
    if not isinstance(data, np.ndarray | DeviceArray):
        if dlpack.kind_of(data) in (dlpack.Kind.CPU, dlpack.Kind.CUDA_HOST):
            try:
                # Arrow has types that DLPack lacks, and PyTorch's __array__ cannot promise not to copy.
                return np.asarray(data.__array__(copy=False))  # type: ignore[attr-defined]
            except (AttributeError, TypeError):
                return dlpack.borrow_host_array(data)
        if (end := device_end(data)) is not None:
            raise TypeError(f"the array is at {end.region.place}, which the CPU cannot see; copy it first")
    if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
        return np.asarray(data, copy=False)
    try:
        return np.asarray(memoryview(data))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"expected an array or a buffer, not {type(data).__name__}") from None


def require_plain(array: Array | End) -> None:
    """Raise ValueError if the items of `array` are references, whose bytes must not be copied."""
    if array.dtype.hasobject:
        raise ValueError(f"items of dtype {array.dtype} are references, not bytes; use a fixed-size dtype")
