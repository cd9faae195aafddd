"""The arrays at the two ends of a transfer, seen as runs of bytes in C order."""

import dataclasses
import math
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from memferry import _core
from memferry.cache.streams import stream
from memferry.codec.arrays import bytes_of
from memferry.codec.frames import Frame
from memferry.device.array import DeviceArray
from memferry.memory import Array, as_array, empty, is_device, require_plain
from memferry.move import copy

TILE = 4 << 20
ALIGNMENT = 128  # Of OpenCL's widest vector, so that a CPU device can use an array where it has arrived.
_BUDGET = 4 * TILE
_BYTE = np.dtype(np.uint8)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def width(self) -> int:
        """The bytes of an item, or of a pixel if this looks like an image."""
        pixels = self.dtype.itemsize == 1 and len(self.shape) > 1 and 1 < self.shape[-1] <= 4
        return self.shape[-1] if pixels else self.dtype.itemsize

    def allocate(self, place: str | None = None) -> Array | DeviceArray:
        if place is None:
            room = np.empty(self.nbytes + ALIGNMENT, _BYTE)
            return np.ndarray(self.shape, self.dtype, room, -room.ctypes.data % ALIGNMENT)
        array = empty(self.shape, self.dtype, place=place)
        if not isinstance(array, np.ndarray | DeviceArray):
            raise ValueError(f"a transfer cannot end at {place}; name a device or a kind of memory")
        return array


def joined(layouts: list[Layout]) -> Layout:
    """Return the layout of these arrays, one after another along axis 0."""
    if not layouts:
        raise ValueError("there is nothing to send; the list of sources is empty")
    first, *others = layouts
    for other in others:
        if not (first.shape and other.shape) or (other.shape[1:], other.dtype) != (
            first.shape[1:],
            first.dtype,
        ):
            raise ValueError(
                f"cannot join the rows of {first.dtype} {first.shape} and {other.dtype} {other.shape}"
            )
    return Layout((sum(one.shape[0] for one in layouts), *first.shape[1:]), first.dtype) if others else first


@dataclasses.dataclass(frozen=True)
class Source:
    """An array, or some rows of a frame, in this process."""

    data: Array | DeviceArray | Frame
    layout: Layout
    first_row: int = 0  # Of a frame.

    @classmethod
    def of(cls, value: Any, start: int | None, stop: int | None, item: int | str | None) -> "Source":
        value = value if item is None else value[item]
        whole = start is None and stop is None
        if isinstance(value, Frame) and value.shape:
            rows = range(len(value))[start:stop]
            return cls(value, Layout((len(rows), *value.shape[1:]), value.dtype), rows.start)
        if isinstance(value, Frame | np.generic | int | float | complex):
            value = np.asarray(value)
        elif not isinstance(value, DeviceArray):
            value = as_array(value)
            require_plain(value)
        value = value if whole else value[start:stop]
        return cls(value, Layout(value.shape, value.dtype))

    @property
    def at_hand(self) -> bool:
        """Whether it is one run of memory that needs no reading."""
        data = self.data
        contiguous = isinstance(data, np.ndarray) and data.flags.c_contiguous
        return contiguous and (self.layout.nbytes <= 256 << 10 or not _may_map_a_file(data))

    def tiles(self) -> Generator[Array]:
        """Give its bytes as flat arrays of whole items. Files, frames and devices are read ahead."""
        data, (shape, dtype) = self.data, self.layout
        if not self.layout.nbytes:
            return
        step = max(TILE - TILE % dtype.itemsize, dtype.itemsize)
        if isinstance(data, DeviceArray):
            yield from _downloads(flat_bytes(data), step)
            return
        if isinstance(data, Frame):
            rows, stop = max(1, TILE * shape[0] // self.layout.nbytes), self.first_row + shape[0]
            order = [slice(at, min(at + rows, stop)) for at in range(self.first_row, stop, rows)]
            tiles = stream(data, order=order)
        elif self.at_hand:
            yield bytes_of(data)
            return
        elif data.flags.c_contiguous:
            tiles = stream(bytes_of(data), tile=step, budget=max(_BUDGET, 4 * step))
        else:
            tiles = stream(data)
        with tiles:
            for tile in tiles:
                yield bytes_of(np.ascontiguousarray(tile))


def _may_map_a_file(array: Any) -> bool:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return not isinstance(array.base, bytes | bytearray | None)


def _downloads(flat: DeviceArray, step: int) -> Generator[Array]:
    def start(at: int) -> tuple[Array, _core.Ticket]:
        part = flat[at : at + step]
        tile = np.empty(len(part), _BYTE)
        return tile, copy(tile, part)

    flat._copies.wait()
    ahead = start(0)
    for at in range(0, len(flat), step):
        (tile, ticket), ahead = ahead, start(at + step)
        ticket.wait()
        yield tile


def flat_bytes(array: Any) -> Any:
    """Return the bytes of a C-contiguous NumPy array or DeviceArray, as a flat one of the same kind."""
    if not isinstance(array, DeviceArray):
        return bytes_of(array)
    if not array._contiguous():
        raise ValueError(f"the array at {array.place} is not C-contiguous; send to_numpy() of it")
    return DeviceArray(array._region, (array.nbytes,), _BYTE, None, array._copies)


def on_host(value: Any) -> Array:
    """Return a task's input as a NumPy array, wherever a transfer or Dask has left it."""
    return value.to_numpy() if isinstance(value, DeviceArray) else np.asarray(value)


def on_device(value: Any, place: str | _core.Place) -> DeviceArray:
    """Return a task's input at a device. It is copied only if it is not there."""
    if not is_device(place):
        raise ValueError(f'{place} is not a device; name one such as "cl:0", or use on_host')
    if not isinstance(value, DeviceArray):
        value = np.asarray(value)
    elif value.place == _core.find_place(str(place)):
        return value
    there: DeviceArray = empty(value.shape, value.dtype, place=place)
    copy(there, value).wait()
    return there
