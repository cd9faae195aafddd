"""Fetches and decodes units ahead of the engine, within a budget."""

import collections
import contextlib
import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from memferry import _core
from memferry._core import Route
from memferry.query.open_file import OpenFile
from memferry.query.routes import Choice
from memferry.query.unit import NO_PARTS, Finish, Parts, Unit, blaming

DEFAULT_BUDGET = 256 << 20
_LARGEST_UNIT = 32 << 20
_DEEPEST = 64

# Threads beyond one a core, for units that wait while the page cache fills.
_WAITING_THREADS = 4

# Units up to this size may be made in a burst, of at most so many.
_SMALL_UNIT = 1 << 20
_LONGEST_BURST = 16


@dataclasses.dataclass
class Job:
    """A unit of a file, and what makes its batches fit their table."""

    stored: OpenFile
    unit: Unit
    cold: Choice | None  # None until a unit of its scan has extents.
    finish: Finish
    marks: Sequence[int] = ()  # See routes.choose.

    def leave_marks(self) -> None:
        """Call it only for a scan that the engine has asked for, and not for a plan or a guess."""
        for mark in self.marks:
            self.stored.file.warm(mark, 1)
        self.marks = ()


class Allowance:
    """The memory that the scans of one query share. Each scan may always hold one unit."""

    def __init__(
        self,
        budget: int = DEFAULT_BUDGET,
        on_read: Callable[[int], None] | None = None,
        *,
        bursts: bool = False,
    ) -> None:
        """With `bursts`, several small units are made at a time, in the room of a large one."""
        # Each of the engine's threads holds a unit too, and half the budget is left for those.
        self.largest_unit = max(1, min(_LARGEST_UNIT, budget // 2 // (_core.machine().threads + 1)))
        self.longest_burst = min(_LONGEST_BURST, self.largest_unit // _SMALL_UNIT) if bursts else 0
        self.total = budget // 2
        self.on_read = on_read
        self._held = 0
        self._lock = threading.Lock()

    def take(self, size: int, *, force: bool) -> bool:
        with self._lock:
            granted = force or self._held + size <= self.total
            self._held += size if granted else 0
            return granted

    def take_spare(self, size: int) -> bool:
        """Take for a scan that is not yet due. It leaves most of the room to those that run before it."""
        return self._held + size <= self.total // 4 and self.take(size, force=False)

    def give_back(self, size: int) -> None:
        self.take(-size, force=True)


@dataclasses.dataclass
class _InFlight:
    job: Job
    cost: int
    fetch: _core.Fetch | None = None  # None if the unit has no extents.
    work: Future[Iterable[pa.RecordBatch]] | None = None

    def done(self) -> bool:
        work = self.work or self.fetch
        return work is None or work.done()


class Pipeline:
    """For one thread at a time."""

    def __init__(self, jobs: Iterator[Job], allowance: Allowance) -> None:
        self._jobs = jobs
        self._allowance = allowance
        self._waiting: Job | None = None  # Planned, but the budget had no room.
        self._window: collections.deque[_InFlight] = collections.deque()
        self._lookahead: _core.Lookahead | None = None
        self._threads = _core.machine().threads
        self._decoders = ThreadPoolExecutor(self._threads, "memferry decode")
        self._waiters = ThreadPoolExecutor(self._threads + _WAITING_THREADS, "memferry decode")
        self._expansion: float | None = None  # Decoded bytes for each one fetched, as last seen.
        self._burst = 0  # It grows, so that a LIMIT reads little.
        self._least_depth = 0

    def extend(self) -> bool:
        """Start one more unit before any batch is asked for, if the budget has room to spare. Say if so."""
        started = self._start_next(early=True)
        # Or the disk would rest while the engine works through these.
        self._least_depth = len(self._window)
        return started

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Give the batches of the jobs in order. Closing the iterator stops the reading."""
        try:
            while (batches := self._next_burst()) is not None:
                yield from batches
                del batches  # Before the next unit takes its memory.
        finally:
            self.close()

    def _next_burst(self) -> Iterable[pa.RecordBatch] | None:
        """Python runs several times as fast when the engine does not empty the CPU's caches between units."""
        self._burst = min(2 * self._burst or 1, self._allowance.longest_burst)
        batches: list[pa.RecordBatch] = []
        for _ in range(self._burst):
            unit = self._window[0].job.unit if self._window else None
            if unit is None or unit.decoded_size != 0 or unit.stored_size > _SMALL_UNIT:
                break
            batches += self._next_unit() or ()
        return batches or self._next_unit()

    def _next_unit(self) -> Iterable[pa.RecordBatch] | None:
        # Before more is started, or the newest would never be found done, nor the disk idle.
        if self._window and self._lookahead:
            self._lookahead.observe(self._window[0].done(), self._window[-1].done())
        while self._start_next():
            pass
        if not self._window:
            return None
        oldest = self._window[0]
        oldest.job.leave_marks()
        batches = oldest.work.result() if oldest.work else _fetched(oldest.job, oldest.fetch)
        self._allowance.give_back(self._window.popleft().cost)
        unit = oldest.job.unit
        if self._allowance.on_read:
            self._allowance.on_read(unit.stored_size)
        return self._measured(batches, unit) if unit.decoded_size is None else batches

    def _measured(self, batches: Iterable[pa.RecordBatch], unit: Unit) -> Iterator[pa.RecordBatch]:
        size = 0
        for batch in batches:
            size += batch.get_total_buffer_size()
            yield batch
        self._expansion = size / max(1, unit.stored_size)

    def close(self) -> None:
        for flight in self._window:
            if flight.fetch:
                flight.fetch.cancel()
            self._allowance.give_back(flight.cost)
        self._window.clear()
        self._decoders.shutdown(cancel_futures=True)
        self._waiters.shutdown(cancel_futures=True)

    def _start_next(self, *, early: bool = False) -> bool:
        job = self._waiting or next(self._jobs, None)
        if job is None:
            return False
        self._waiting = job
        unit = job.unit
        self._lookahead = self._lookahead or _core.Lookahead(unit.stored_size, _DEEPEST)
        decoded_size, depth = unit.decoded_size, max(self._lookahead.depth, self._least_depth)
        if early:
            # Only reads start early: decoding takes memory of unknown size, and cannot be stopped.
            if decoded_size is None or not unit.extents:
                return False
            depth = _DEEPEST
        elif decoded_size is None:
            decoded_size = max(unit.group_size, int(unit.stored_size * (self._expansion or 0)))
            depth = 1 if self._expansion is None else max(depth, self._threads + 1)
        cost = unit.size + decoded_size
        take = self._allowance.take_spare if early else self._take_room
        if len(self._window) >= depth or not take(cost):
            return False
        self._waiting = None
        if not early:
            job.leave_marks()
        self._window.append(_InFlight(job, cost))  # First, so that close() gives the room back.
        self._launch(self._window[-1])
        return True

    def _take_room(self, size: int) -> bool:
        return self._allowance.take(size, force=not self._window)

    def _launch(self, flight: _InFlight) -> None:
        job, unit, fetch = flight.job, flight.job.unit, None
        if unit.extents and job.cold:
            with blaming(job.stored.path):
                fetch = flight.fetch = job.stored.fetch(unit.extents, job.cold.route, unit.blocks)
        # Once the main thread has ended, Python starts no more work on pools.
        with contextlib.suppress(RuntimeError):
            waits = fetch is not None and Route.page_cache in fetch.routes
            workers = self._waiters if waits else self._decoders
            # Other bytes cost less to wrap here than to hand to another thread.
            if unit.decoded_size is None:
                flight.work = workers.submit(_decoded_ahead, job, fetch)
            elif waits:
                flight.work = workers.submit(_fetched, job, fetch)


def _fetched(job: Job, fetch: _core.Fetch | None) -> Iterator[pa.RecordBatch]:
    """Wait for the bytes, and return batches that are decoded as they are taken."""
    return _decode(job, NO_PARTS if fetch is None else Parts(job.unit.extents, job.stored.wait(fetch)))


def _decoded_ahead(job: Job, fetch: _core.Fetch | None) -> Iterator[pa.RecordBatch]:
    """Decode the batches now. If a group turns out larger than expected, its rest waits for the engine."""
    batches = _fetched(job, fetch)
    ready: collections.deque[pa.RecordBatch] = collections.deque()
    room = job.unit.group_size or math.inf
    while room >= 0 and (batch := next(batches, None)) is not None:
        ready.append(batch)
        room -= batch.get_total_buffer_size()
    return itertools.chain((ready.popleft() for _ in range(len(ready))), batches)


def _decode(job: Job, parts: Parts) -> Iterator[pa.RecordBatch]:
    begin = time.monotonic_ns()
    with blaming(job.stored.path):
        for batch in job.unit.decode(parts):
            if batch.num_rows:
                finished = job.finish(batch)
                _core.trace_record("decode", "batch", begin, time.monotonic_ns())
                yield finished
                begin = time.monotonic_ns()
