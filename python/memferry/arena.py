"""Heaps at a place, and NumPy's allocations in them."""

import contextlib
import dataclasses
from collections.abc import Iterator

from memferry import _core
from memferry.base import Size, to_bytes


@dataclasses.dataclass(frozen=True)
class ArenaStats:
    used: int
    """Bytes in live arrays."""
    peak: int
    spilled: int
    """Bytes ever sent elsewhere for want of capacity."""
    refused: int
    """Allocations that failed."""


class Arena:
    """A heap at `place`, which `mf.place` fills and `mf.migrate` moves as a whole.

    Several places, as in "dram:0,dram:1", take its pages in turn. When it or its node is full, an
    allocation raises MemoryError. With `spill`, one past the capacity goes to "local", and the
    pages of a full node go to the next nearest. `spill_to` names another place, and implies `spill`.
    """

    def __init__(
        self,
        place: str | _core.Place,
        capacity: Size | None = None,
        *,
        spill: bool = False,
        spill_to: str | _core.Place | None = None,
    ) -> None:
        limit = None if capacity is None else to_bytes(capacity, "capacity")
        self._native = _core.Arena(str(place), limit, spill or spill_to is not None, str(spill_to or "local"))

    @property
    def places(self) -> list[_core.Place]:
        """Where new pages go."""
        return self._native.places()

    @property
    def stats(self) -> ArenaStats:
        return ArenaStats(*self._native.stats())

    def trim(self) -> None:
        """Give the system the free pages that no other running thread holds."""
        self._native.trim()


@contextlib.contextmanager
def place(where: str | _core.Place | Arena, /, *, spill: bool = False) -> Iterator[None]:
    """Make NumPy allocate at a place or in an arena, in this thread or asyncio task.

    The arrays outlive the block. A full node raises MemoryError, unless `spill` lets pages go to
    the next nearest. An arena follows its own setting.
    """
    if spill and isinstance(where, Arena):
        raise ValueError("an arena has its own setting; make it with Arena(..., spill=True)")
    arena = where._native if isinstance(where, Arena) else _core.Arena.at(str(where), spill)
    refused = ArenaStats(*arena.stats()).refused
    outer = _core.exchange_numpy_handler(arena.numpy_handler())
    try:
        yield
    except MemoryError as error:
        now = ArenaStats(*arena.stats())
        if now.refused > refused:
            names = ",".join(map(str, arena.places()))
            holds = _core.format_size(now.used)
            error.add_note(f"the arena at {names} is full with {holds}; free some, or let it spill")
        raise
    finally:
        _core.exchange_numpy_handler(outer)
