"""Loads tensors through the Mover."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from memferry import _core
from memferry._core import Place, Region, Ticket
from memferry.base import StrPath
from memferry.device.dlpack import dtype_named, exportable
from memferry.memory import array_over, is_device
from memferry.tensors.header import Stored
from memferry.tensors.shards import Names, find_tensors

# From this size, a read gets room on both sides, so that the disk can write straight into the tensor.
_PAD_FROM = 64 << 10

_PREFAULT_FROM, _STEP = 1 << 20, 16 << 20

# Without it, a file that is larger than memory cannot be mapped. Python names it from 3.13.
_MAP_NORESERVE = 0x4000

Transfer = tuple[Region, Region]


def load_tensors(
    path: StrPath, to: str | Place | None = None, *, names: Names = None, copy: bool = False
) -> dict[str, Any]:
    """Return the tensors of a safetensors file, of a folder of shards, or of a folder's index, by name.

    They are writable, and a change never reaches the file. Each has `__dlpack__`, also for bfloat16 and fp8.

    to: their place. On a device they are DeviceArrays, and elsewhere NumPy arrays. By default they come to
        local memory, and those already in the page cache are used where they lie.
    names: the names to load, or a function that says for a name whether to load it.
    copy: copy even resident tensors, so that later changes to the file do not show.
    """
    place = _core.find_place("local" if to is None else str(to))
    stored = find_tensors(Path(os.path.expanduser(path)), names)
    mappings = _Mappings()
    tensors, transfers = {}, []
    for name, tensor in stored.items():
        dtype = dtype_named(tensor.dtype)
        aligned = tensor.offset % dtype.itemsize == 0
        if to is None and not copy and aligned and mappings.can_give(tensor):
            tensors[name] = exportable(
                np.ndarray(tensor.shape, dtype, mappings.of(tensor.file), tensor.offset)
            )
            continue
        region, transfer = _room_for(tensor, place, padded=aligned and not is_device(place))
        tensors[name] = array_over(region, tensor.shape, dtype)
        transfers.append(transfer)
    tickets: list[Ticket] = []
    try:
        tickets += [_core.copy_regions(transfers)] if is_device(place) else _read_to_host(transfers)
        for ticket in tickets:
            ticket.wait()
    finally:
        for ticket in tickets:  # After a failure or Ctrl-C.
            ticket.cancel()
    return tensors


def _read_to_host(transfers: list[Transfer]) -> Iterator[Ticket]:
    """Start the reads, each after the cpu engine has taken its pages.

    Clearing fresh pages can take longer than reading them, and the file engine has one thread to do it.
    """
    yield _core.copy_regions([(dst, src) for dst, src in transfers if dst.size < _PREFAULT_FROM])
    for dst, src in transfers:
        for start in range(0, dst.size if dst.size >= _PREFAULT_FROM else 0, _STEP):
            size = min(_STEP, dst.size - start)
            yield (taken := _core.prefault(dst.slice(start, size)))
            yield _core.copy_regions([(dst.slice(start, size), src.slice(start, size))], after=taken)


def _room_for(tensor: Stored, place: Place, *, padded: bool) -> tuple[Region, Transfer]:
    """Return memory of the tensor's own, so that it can be freed alone, and the transfer that fills it."""
    start, end = tensor.offset, tensor.offset + tensor.size
    if padded and tensor.size >= _PAD_FROM:
        start, end = (
            start - start % mmap.PAGESIZE,
            max(end, min(end + -end % mmap.PAGESIZE, tensor.file.size())),
        )
    room = Region.allocate(place, end - start)
    return room.slice(tensor.offset - start, tensor.size), (room, tensor.file.region(start, end - start))


class _Mappings:
    """A private mapping of each file, in which a changed page becomes the process's own."""

    def __init__(self) -> None:
        self._made: dict[_core.File, mmap.mmap] = {}

    def can_give(self, tensor: Stored) -> bool:
        # A small tensor is not worth keeping the file open for.
        return tensor.size >= _PAD_FROM and tensor.file.resident(tensor.offset, tensor.size)

    def of(self, file: _core.File) -> mmap.mmap:
        if file not in self._made:
            self._made[file] = mmap.mmap(file.descriptor, 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return self._made[file]
