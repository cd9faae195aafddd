"""Which way the cold bytes of a scan come, and why."""

import dataclasses
import mmap
import time
from collections.abc import Sequence

from memferry import _core
from memferry._core import Route
from memferry.query.open_file import OpenFile
from memferry.query.unit import Unit


@dataclasses.dataclass(frozen=True)
class Choice:
    route: Route
    reason: str
    marks: Sequence[int] = ()  # Offsets whose pages the scan is to leave in the page cache.


def choose(stored: OpenFile, first: Unit, file_count: int, *, again: bool = False) -> Choice:
    """Choose how a scan that begins with `first` reads what is neither resident nor in its cache.

    A direct read warms nothing, which is best once and wasteful for a query that is run again. So the
    first scan leaves one page of each range in the page cache as a mark. A scan that finds the marks,
    in any process, is a repeat: it goes through the page cache, if its bytes fit there with ease. So does
    one whose own query will scan the table `again`.
    """
    if stored.access.cache is not None:
        return Choice(Route.direct, "the cache has no room for these")
    marks = [offset + size // 2 for offset, size in first.extents if size > 4 * mmap.PAGESIZE]
    missing = [mark for mark in marks if not stored.file.resident(mark, 1)]
    if missing and not again:
        return Choice(Route.direct, "they are cold, and no recent scan has read them", missing)
    if first.size / first.share * file_count > _available_memory() / 2:
        return Choice(Route.direct, "they are cold, and would fill more than half the free memory", missing)
    if not marks:
        return Choice(Route.page_cache, "they are cold, and in ranges too short for direct reads to pay")
    if missing:
        return Choice(Route.page_cache, "the query scans them again, and they fit in half the free memory")
    return Choice(Route.page_cache, "a recent scan read them too, and they fit in half the free memory")


_memory_reading = (-1.0, 0)


def _available_memory() -> int:
    """Return the free memory as of the last second, since a reading takes longer than a small file."""
    global _memory_reading  # noqa: PLW0603
    if time.monotonic() > _memory_reading[0]:
        _memory_reading = time.monotonic() + 1, _core.machine().available_memory()
    return _memory_reading[1]
