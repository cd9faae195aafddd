"""Copies and migrations that do not make the caller wait."""

import dataclasses
import os
from typing import Any

import numpy as np

from memferry import _core
from memferry._core import Migration, Place, Ticket
from memferry.arena import Arena
from memferry.base import at_least
from memferry.codec.frames import Frame
from memferry.device.ends import End, device_end, in_turn
from memferry.memory import Array, as_array, empty, require_plain
from memferry.packed import PackedArray


def copy(
    dst: object,
    src: object,
    *,
    engine: str | None = None,
    after: Ticket | None = None,
    compress: bool | None = None,
) -> Ticket:
    """Start to copy `src` to `dst`, which may be strided and may overlap. Nothing is cast.

    Arrays of one shape are copied item by item. Otherwise both must be C-contiguous and of one size.
    The dtypes must be equal unless one end is plain bytes. `engine` forces an engine, and `after` waits
    for another ticket.

    An end may lie on a device if it is C-contiguous: a DeviceArray, or an array of PyTorch, CuPy or pyopencl.
    The copy starts after the work that is queued on it.

    An end may be a PackedArray, and the source a `codec.Frame`. `compress` says whether the bytes cross a
    device's link compressed; by default they do only while that is measured to be faster.

    >>> dst = bytearray(5)
    >>> copy(dst, b"ferry").wait()
    True
    >>> dst
    bytearray(b'ferry')
    """
    if type(dst) is not np.ndarray or type(src) is not np.ndarray:
        ends = _unseen_end(dst), _unseen_end(src)
        if any(ends):
            return _copy_with_device(
                ends[0] or as_array(dst), ends[1] or as_array(src), engine, after, compress
            )
    to, source = as_array(dst), as_array(src)
    if to.shape != source.shape or to.dtype != source.dtype:
        to, source = _as_equal_bytes(to, source)
    require_plain(to)
    if type(dst) is np.memmap and type(src) is np.memmap and _are_two_maps_of_one_file(dst, src):
        # Their addresses cannot show whether they overlap.
        staged = np.empty_like(source)
        after, source, engine = _core.copy(staged, source, "", after), staged, None
    return _core.copy(to, source, engine or "", after)


def fill(dst: object, value: int = 0, *, engine: str | None = None, after: Ticket | None = None) -> Ticket:
    """Start to set every byte of `dst` to `value`."""
    if not 0 <= value <= 255:
        raise ValueError(f"fill takes a byte from 0 to 255, not {value}")
    if (end := _unseen_end(dst)) is not None:
        _require_contiguous(end, "destination")
        return in_turn([end], after, lambda turn: _core.fill_region(end.region, value, engine or "", turn))
    to = as_array(dst)
    require_plain(to)
    if to.flags.forc:
        return _core.fill(to, value, engine or "", after)
    item = np.full(to.itemsize, value, np.uint8).view(to.dtype)
    return copy(to, np.broadcast_to(item, to.shape), engine=engine, after=after)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a copy would go."""

    engines: list[str]  # One; or two, with staging between them; or none.
    compressed: bool  # Whether it crosses a device's link as 842.
    why: str


def plan(dst: object, src: object, *, compress: bool | None = None) -> Plan:
    """Return how a large `copy` between these arrays would go now, and why.

    >>> plan(empty(10**6, place="packed"), np.zeros(10**6)).engines
    ['packed']
    """
    to, source = (
        end.region if (end := _unseen_end(data)) else _core.Region.of(as_array(data)) for data in (dst, src)
    )
    return Plan(*_core.plan_copy(to, source, compress))


@dataclasses.dataclass(frozen=True)
class LeftBehind:
    """Bytes that a migration could not move."""

    address: int
    size: int
    cause: str  # "no_room", "busy", "shared", "refused" or "cancelled".


@dataclasses.dataclass(frozen=True)
class MigrationReport:
    """What became of the bytes of a migration. Each is counted once."""

    moved: int
    already_there: int
    absent: int  # In no memory: untouched, swapped out, or only on disk.
    left: list[LeftBehind]


def migrate(
    data: object, place: str | Place, *, exclusive: bool = False, threads: int | None = None
) -> Migration:
    """Start to move the pages of an array, a list of arrays or an Arena to `place`, at the same addresses.

    Others may read and write meanwhile. `exclusive` promises that none writes until the ticket is done, which
    allows a faster way. If bytes stay behind, `wait()` raises and `report()` says which.

    >>> migrate(np.ones(1000), "fast").report().left
    []
    """
    threads = 0 if threads is None else min(at_least(1, threads, "threads"), 1024)
    if isinstance(data, Arena):
        return _core.migrate_arena(data._native, str(place), threads)
    arrays = [as_array(one) for one in (data if isinstance(data, list | tuple) else [data])]
    # The gaps of a strided array move with it, but the promise is not about them.
    exclusive = bool(exclusive) and all(array.flags.forc for array in arrays)
    return _core.migrate(arrays, str(place), exclusive, threads)


def _report(moved: int, already_there: int, absent: int, left: list[tuple[int, int, int]]) -> MigrationReport:
    causes = ("no_room", "busy", "shared", "refused", "cancelled")  # As in MigrationReport::Cause.
    behind = [LeftBehind(address, size, causes[cause]) for address, size, cause in left]
    return MigrationReport(moved, already_there, absent, behind)


def _are_two_maps_of_one_file(one: Any, other: Any) -> bool:
    if one._mmap is other._mmap or not (one.filename and other.filename):
        return False
    return bool(os.path.realpath(one.filename) == os.path.realpath(other.filename))


def _unseen_end(data: object) -> End | None:
    """Return `data` as an end if its bytes have no addresses, being packed or on a device."""
    if isinstance(data, PackedArray):
        return data._end()
    if not isinstance(data, Frame):
        return device_end(data)
    if data._info.fortran_order and sum(length > 1 for length in data.shape) > 1:
        raise ValueError("the frame's array is in Fortran order; copy frame[...], or stream it")
    region = _core.unpacked(data._native).slice(data._info.offset, data._nbytes())
    return End(data.shape, data.dtype, region, True)


def _copy_with_device(
    dst: End | Array, src: End | Array, engine: str | None, after: Ticket | None, compress: bool | None
) -> Ticket:
    _require_match(dst, src)
    on_device = [end for end in (dst, src) if isinstance(end, End)]
    for end in on_device:
        _require_contiguous(end, "destination" if end is dst else "source")
    if not (dst.region.writable if isinstance(dst, End) else dst.flags.writeable):
        raise ValueError("the destination is read-only")
    # A device's engine copies runs of bytes, so a strided array in host memory is packed on the way.
    if not isinstance(src, End) and not src.flags.c_contiguous:
        packed = empty(src.shape, src.dtype)
        return _copy_with_device(dst, packed, engine, _core.copy(packed, src, "", after), compress)
    if not isinstance(dst, End) and not dst.flags.c_contiguous:
        packed = empty(dst.shape, dst.dtype)
        return _core.copy(dst, packed, "", _copy_with_device(packed, src, engine, after, compress))
    to, source = (end.region if isinstance(end, End) else _core.Region.of(end) for end in (dst, src))
    return in_turn(
        on_device, after, lambda turn: _core.copy_regions([(to, source)], engine or "", turn, compress)
    )


def _require_contiguous(end: End, role: str) -> None:
    if not end.contiguous:
        raise ValueError(
            f"the {role} at {end.region.place} is not C-contiguous; use a contiguous array there, "
            "such as tensor.contiguous() or cupy.ascontiguousarray(array)"
        )


def _require_match(dst: End | Array, src: End | Array) -> None:
    if dst.nbytes != src.nbytes:
        raise ValueError(
            f"the destination has {dst.nbytes} bytes and the source {src.nbytes}; they must match"
        )
    if dst.dtype != src.dtype and np.uint8 not in (dst.dtype, src.dtype):
        raise ValueError(f"copy does not cast {src.dtype} to {dst.dtype}; use astype or view first")
    strided = not all(isinstance(end, End) or end.flags.c_contiguous for end in (dst, src))
    if strided and (dst.shape, dst.dtype) != (src.shape, src.dtype):
        raise ValueError(f"the shapes {dst.shape} and {src.shape} differ, so both must be C-contiguous")
    require_plain(dst)
    require_plain(src)


def _as_equal_bytes(dst: Array, src: Array) -> tuple[Array, Array]:
    _require_match(dst, src)
    return dst.reshape(-1).view(np.uint8), src.reshape(-1).view(np.uint8)


async def _finished(ticket: Ticket) -> None:
    """Do the work of `await ticket`, with no thread and no polling."""
    import asyncio

    if not ticket.done():
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        descriptor = os.eventfd(0)
        try:
            loop.add_reader(descriptor, ended.set)
            ticket._signal_when_done(descriptor)
            await ended.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)
    ticket.wait()
