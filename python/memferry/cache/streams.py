"""Streams: tiles of arrays, loaded ahead of the loop."""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from memferry import _core
from memferry.base import Size, at_least, to_bytes
from memferry.codec.frames import Frame, is_frame_file
from memferry.device.array import DeviceArray, on_card
from memferry.memory import Array, as_array, is_device, require_plain
from memferry.npy import describe, map_npy
from memferry.packed import PackedArray

Position = slice | Array


def stream(
    *arrays: object,
    budget: Size | None = None,
    tile: int | None = None,
    halo: int = 0,
    write_back: object = False,
    order: Iterable[slice] | Iterable[int] | None = None,
    to: str | _core.Place | None = None,
    copy: bool = False,
    copy_threads: int | None = None,
    decode_on_device: bool | None = None,
) -> "Stream":
    """Return the tiles of `arrays`: slices along axis 0, each loaded while the loop works on the last.

    An array may be a `.npy` path, a memory map or any view of one, or plain memory; or a packed array:
    a frame's path, a `codec.Frame` or a PackedArray; or an array on a card. With several, each step is a
    tuple of tiles of the same rows.

    budget: bounds the memory of the tiles in flight, the current one and the previous one.
    tile: rows in a tile; by default about 4 MiB of them, or 16 MiB on a device.
    halo: rows more on each side, as they were before this pass; fewer at the ends.
    write_back: True, or which arrays (themselves, or a bool for each). Their tiles are
        writable until the loop advances, and then their interiors are written to the source.
    order: slices, each a tile, or row numbers, which are gathered into tiles.
    to: the place of the tiles. By default, resident data is used where it lies. With "fast", a tile
        stays in other memory if copying it would not pay. On a device, tiles are DeviceArrays.
    copy: copy even resident data, so that later changes to the source do not show.
    copy_threads: threads that copy between memories; by default, as many as make the loop fastest.
    decode_on_device: whether packed tiles cross to a device as they are; by default, while that is faster.

    >>> [part.tolist() for part in stream(np.arange(5), tile=2)]
    [[0, 1], [2, 3], [4]]
    """
    listed = len(arrays) == 1 and isinstance(arrays[0], list | tuple)
    sources: Sequence[object] = arrays[0] if listed else arrays  # type: ignore[assignment]
    if not sources:
        raise ValueError("stream needs an array or the path of a .npy file")
    writes = _which_write_back(sources, write_back)
    frames = [_frame_of(source, write) for source, write in zip(sources, writes, strict=True)]
    opened = [
        _open(source if frame is None else frame._outline(), write and frame is None)
        for source, frame, write in zip(sources, frames, writes, strict=True)
    ]
    _refuse_shared_writes(opened, writes)
    for array in opened if is_device(to) else ():
        require_plain(array)
    rows = _order_array(order, len(opened[0]))
    halo = at_least(0, halo, "halo")
    core = _core.ArrayStream(
        [(_for_core(a, frame), w) for a, frame, w in zip(opened, frames, writes, strict=True)],
        budget=0 if budget is None else to_bytes(budget, "budget"),
        tile=0 if tile is None else at_least(1, tile, "tile"),
        halo=halo,
        copy=copy,
        to="" if to is None else str(to),
        order=rows,
        copy_threads=0 if copy_threads is None else min(at_least(1, copy_threads, "copy_threads"), 2**16),
        decode_on_device=decode_on_device,
    )
    gathered = rows.astype(np.intp) if rows is not None and rows.ndim == 1 else None
    return Stream(core, opened, gathered, halo, as_tuples=listed or len(opened) > 1, copy=copy)


class Stream:
    """One pass over some arrays; see `stream`. Use `with`, or `close()`, to leave a writing loop early."""

    def __init__(
        self,
        core: _core.ArrayStream,
        arrays: list[Array],
        gathered: Array | None,
        halo: int,
        *,
        as_tuples: bool,
        copy: bool,
    ) -> None:
        self._core = core
        self._arrays = arrays
        self._gathered = gathered
        self._halo = halo
        self._as_tuples = as_tuples
        self._copy = copy
        self._tiles: list[Array | DeviceArray] = []
        self._lock = threading.RLock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._step()[1]

    def __len__(self) -> int:
        """Return the number of steps in the whole pass."""
        return self._core.size()

    def items(self) -> Iterator[tuple[Position, Any]]:
        """Give each step with its position: the slice, or the row numbers, of its interior in the source."""
        return iter(self._step, None)

    def interior(self, position: Position) -> slice:
        """Return the rows of the tile at `position` that are not halo."""
        if not isinstance(position, slice):
            return slice(0, len(position))
        before = min(self._halo, position.start)
        return slice(before, before + position.stop - position.start)

    @property
    def stats(self) -> _core.StreamStats:
        """The tile's rows, the prefetch depth, the stalls, and the bytes by route so far."""
        return self._core.stats()

    @property
    def compute_threads(self) -> int:
        """The cores that copying leaves for the current step. Use that many, and the stream balances both."""
        return self._core.compute_threads()

    def explain(self) -> str:
        """Say how each array's tiles come now, and why."""
        return self._core.explain()

    def close(self) -> None:
        """Write back the current tile, wait for all writes, and raise any error."""
        with self._lock:
            self._seal_tiles()
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if not hasattr(self, "_tiles"):  # Its constructor failed.
            return
        # Python prints an error raised here, so a failed write is at least not silent.
        self._seal_tiles()
        self._core.close()

    def _seal_tiles(self) -> None:
        """Make a late change raise, since it would not be written."""
        for tile in self._tiles:
            if isinstance(tile, DeviceArray):
                tile._seal()
            else:
                tile.setflags(write=False)
        self._tiles = []

    def _step(self) -> tuple[Position, Any]:
        with self._lock:
            self._seal_tiles()
            step = self._core.next()
            if step is None:
                raise StopIteration
            start, stop, parts = step
            position = slice(start, stop) if self._gathered is None else self._gathered[start:stop]
            self._tiles = tiles = [
                self._references(array, position) if array.dtype.hasobject else _tile_of(array, *part)
                for array, part in zip(self._arrays, parts, strict=True)
            ]
        return position, tuple(tiles) if self._as_tuples else tiles[0]

    def _references(self, array: Array, position: Position) -> Array:
        if isinstance(position, slice):
            position = slice(max(0, position.start - self._halo), position.stop + self._halo)
        tile = array[position].copy() if self._copy else array[position]
        tile.setflags(write=False)
        return tile


def _tile_of(array: Array, memory: Any, offset: int, rows: int, strides: list[int]) -> Array | DeviceArray:
    shape = (rows, *array.shape[1:])
    if isinstance(memory, _core.Region):
        return DeviceArray(memory, shape, array.dtype)
    return np.ndarray(shape, array.dtype, memory, offset, strides)


def _which_write_back(sources: Sequence[object], write_back: object) -> list[bool]:
    if write_back is None or isinstance(write_back, bool | np.bool_):
        return [bool(write_back)] * len(sources)
    chosen = write_back if isinstance(write_back, list | tuple) else [write_back]
    if len(chosen) == len(sources) and all(isinstance(one, bool) for one in chosen):
        return list(map(bool, chosen))

    def names(one: object, index: int) -> bool:
        if isinstance(one, str | os.PathLike):
            return not isinstance(sources[index], np.ndarray) and one == sources[index]
        return one is sources[index]

    matches = [[names(one, index) for index in range(len(sources))] for one in chosen]
    if not all(any(match) for match in matches):
        raise ValueError("write_back takes True, streamed arrays, or a bool for each array")
    return [any(match[index] for match in matches) for index in range(len(sources))]


def _frame_of(source: object, write: bool) -> Frame | PackedArray | DeviceArray | None:
    """Return `source` if its bytes have no addresses."""
    if on_card(source):
        return source
    if isinstance(source, str | os.PathLike) and is_frame_file(source):
        source = Frame(source)
    if not isinstance(source, Frame | PackedArray):
        return None
    if write:
        raise ValueError(
            "write_back names a packed array, which is read-only; unpack it, or name only the others"
        )
    return source


def _for_core(array: Array, frame: Frame | PackedArray | DeviceArray | None) -> object:
    if isinstance(frame, DeviceArray):
        return frame._settled(), describe(array.dtype, array.shape, False, 0)
    if isinstance(frame, PackedArray):
        return frame._settled()
    if frame is not None:
        return frame._native
    # References are sliced here, in Python, so the core sees only their count of rows.
    return np.empty((len(array), 0)) if array.dtype.hasobject else array


def _open(source: object, write: bool) -> Array:
    array = as_array(map_npy(source, write) if isinstance(source, str | os.PathLike) else source)
    if array.ndim == 0:
        raise ValueError("a 0-dimensional array has no rows to stream")
    if write:
        require_plain(array)
        if array.flags.writeable and _may_overlap_itself(array):
            raise ValueError("write_back names a view whose items overlap; use halo= instead")
        if not array.flags.writeable:
            raise ValueError(
                "write_back names a read-only array; map it with mode 'r+', or name only the others"
            )
    return array


def _may_overlap_itself(array: Array) -> bool:
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if array.size and length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def _refuse_shared_writes(arrays: list[Array], writes: list[bool]) -> None:
    for one, other in itertools.combinations(range(len(arrays)), 2):
        if (writes[one] or writes[other]) and np.shares_memory(arrays[one], arrays[other]):
            raise ValueError(f"arrays {one} and {other} overlap and one is written back; use halo= instead")


def _order_array(order: Iterable[slice] | Iterable[int] | None, length: int) -> Array | None:
    """Return row numbers, or (start, stop) pairs, as the core takes them."""
    if order is None:
        return None
    entries: Any = order if isinstance(order, np.ndarray) else list(order)
    if len(entries) and isinstance(entries[0], slice):
        if not all(isinstance(entry, slice) and entry.step in (None, 1) for entry in entries):
            raise ValueError("order takes either slices with no step, or row numbers")
        bounds = [entry.indices(length)[:2] for entry in entries]
        return np.array([(start, max(start, stop)) for start, stop in bounds], np.uint64)
    rows = np.asarray(entries)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise ValueError("order takes either slices with no step, or row numbers")
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not -length <= row < length:
            raise ValueError(f"the order names row {row}, but the array has {length} rows")
    return (rows.astype(np.int64) % max(length, 1)).astype(np.uint64)
