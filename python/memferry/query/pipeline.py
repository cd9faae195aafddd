"""Fetches and decodes units ahead of the engine, within a budget."""

import collections
import contextlib
import dataclasses
import mmap
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from memferry import _core
from memferry._core import Route
from memferry.query.unit import OpenFile, Parts, Unit, blaming

DEFAULT_BUDGET = 256 << 20
_LARGEST_UNIT = 32 << 20

# Threads beyond one a core, since some wait for the disk.
_WAITING_THREADS = 4


@dataclasses.dataclass
class Job:
    """A unit of a file, and what makes its batches fit their table."""

    stored: OpenFile
    unit: Unit
    cold: Route
    finish: Callable[[pa.RecordBatch], pa.RecordBatch]


class Allowance:
    """The memory that the scans of one query share. Each scan may always hold one unit."""

    def __init__(self, budget: int = DEFAULT_BUDGET, on_read: Callable[[int], None] | None = None) -> None:
        # Each of the engine's threads holds a unit too, and half the budget is left for those.
        self.largest_unit = max(1, min(_LARGEST_UNIT, budget // 2 // (_core.machine().threads + 1)))
        self.total = budget // 2
        self.on_read = on_read
        self._held = 0
        self._lock = threading.Lock()

    def take(self, size: int, *, force: bool) -> bool:
        with self._lock:
            granted = force or self._held + size <= self.total
            self._held += size if granted else 0
            return granted

    def give_back(self, size: int) -> None:
        self.take(-size, force=True)


def route_for_cold_bytes(file: _core.File, first: Unit, file_count: int, *, leave_marks: bool) -> Route:
    """Choose how a scan that begins with `first` reads what is not resident.

    A direct read warms nothing, which is best once and wasteful for a query that is run again. So the
    first scan leaves one page of each range in the page cache as a mark. A scan that finds the marks,
    in any process, is a repeat: it goes through the page cache, if its bytes fit there with ease.
    """
    marks = [offset + size // 2 for offset, size in first.extents if size > 4 * mmap.PAGESIZE]
    missing = [mark for mark in marks if not file.resident(mark, 1)]
    for mark in missing if leave_marks else ():
        file.warm(mark, 1)
    if missing or first.size / first.share * file_count > _available_memory() / 2:
        return Route.direct
    return Route.page_cache


_memory_reading = (-1.0, 0)


def _available_memory() -> int:
    """Return the free memory as of the last second, since a reading takes longer than a small file."""
    global _memory_reading  # noqa: PLW0603
    if time.monotonic() > _memory_reading[0]:
        _memory_reading = time.monotonic() + 1, _core.machine().available_memory()
    return _memory_reading[1]


@dataclasses.dataclass
class _InFlight:
    job: Job
    fetch: _core.Fetch
    cost: int
    decoded: Future[list[pa.RecordBatch]] | None

    def done(self) -> bool:
        return (self.decoded or self.fetch).done()


def run(jobs: Iterable[Job], allowance: Allowance) -> Iterator[pa.RecordBatch]:
    """Give the batches of `jobs` in order. Closing the iterator stops the reading."""
    pipeline = _Pipeline(iter(jobs), allowance)
    try:
        while (batches := pipeline.next_unit()) is not None:
            yield from batches
            del batches  # Before the next unit takes its memory.
    finally:
        pipeline.close()


class _Pipeline:
    def __init__(self, jobs: Iterator[Job], allowance: Allowance) -> None:
        self._jobs = jobs
        self._allowance = allowance
        self._waiting: Job | None = None  # Planned, but the budget had no room.
        self._window: collections.deque[_InFlight] = collections.deque()
        self._lookahead: _core.Lookahead | None = None
        self._threads = _core.machine().threads
        self._decoders = ThreadPoolExecutor(self._threads + _WAITING_THREADS, "memferry decode")
        self._expansion: float | None = None  # Decoded bytes for each one fetched, as last seen.

    def next_unit(self) -> Iterable[pa.RecordBatch] | None:
        self._fill()
        if not self._window or self._lookahead is None:
            return None
        oldest = self._window[0]
        self._lookahead.observe(oldest.done(), self._window[-1].done())
        batches = oldest.decoded.result() if oldest.decoded else _decode(oldest.job, oldest.fetch)
        self._allowance.give_back(self._window.popleft().cost)
        unit = oldest.job.unit
        if unit.decoded_size is None:
            batches = list(batches)
            self._expansion = sum(batch.get_total_buffer_size() for batch in batches) / max(
                1, unit.stored_size
            )
        if self._allowance.on_read:
            self._allowance.on_read(unit.stored_size)
        return batches

    def close(self) -> None:
        for flight in self._window:
            flight.fetch.cancel()
            self._allowance.give_back(flight.cost)
        self._window.clear()
        self._decoders.shutdown(cancel_futures=True)

    def _fill(self) -> None:
        while job := self._waiting or next(self._jobs, None):
            self._waiting = job
            unit = job.unit
            self._lookahead = self._lookahead or _core.Lookahead(unit.stored_size, 64)
            decoded_size, depth = unit.decoded_size, self._lookahead.depth
            if decoded_size is None:
                decoded_size = int(unit.stored_size * (self._expansion or 0))
                depth = 1 if self._expansion is None else max(depth, self._threads + 1)
            cost = unit.size + decoded_size
            if len(self._window) >= depth or not self._allowance.take(cost, force=not self._window):
                return
            self._waiting = None
            with blaming(job.stored.path):
                fetch = _core.Fetch(job.stored.file, unit.extents, job.cold)
            # Other bytes cost less to wrap here than to hand to another thread.
            decoded = None
            if unit.decoded_size is None or fetch.route is Route.page_cache:
                # Once the main thread has ended, Python starts no more work on pools.
                with contextlib.suppress(RuntimeError):
                    decoded = self._decoders.submit(_decode_now, job, fetch)
            self._window.append(_InFlight(job, fetch, cost, decoded))


def _decode_now(job: Job, fetch: _core.Fetch) -> list[pa.RecordBatch]:
    return list(_decode(job, fetch))


def _copy_of(part: _core.Memory) -> _core.Memory:
    copy = _core.allocate("local", len(part), False)
    _core.copy(copy, part, "", None).wait()
    return copy


def _decode(job: Job, fetch: _core.Fetch) -> Iterator[pa.RecordBatch]:
    fetched = fetch.wait()
    if job.stored.copy and fetch.route is not Route.direct:
        fetched = list(map(_copy_of, fetched))
    parts = Parts(job.unit.extents, [pa.py_buffer(part) for part in fetched])
    begin = time.monotonic_ns()
    with blaming(job.stored.path):
        for batch in job.unit.decode(parts):
            if batch.num_rows:
                finished = job.finish(batch)
                _core.trace_record("decode", "batch", begin, time.monotonic_ns())
                yield finished
                begin = time.monotonic_ns()
