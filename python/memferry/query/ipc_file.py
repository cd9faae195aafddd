"""Arrow IPC files, which Feather version 2 files are too: which units read their columns."""

import functools
from collections.abc import Iterator

import pyarrow as pa

from memferry.query.bounds import BoundsChecker
from memferry.query.ipc_locator import Locator
from memferry.query.ipc_readers import Readers
from memferry.query.ipc_runs import Joiner
from memferry.query.open_file import OpenFile
from memferry.query.unit import NO_PARTS, Extent, Parts, Unit, merged, power_of_two
from memferry.query.unread import UnreadBatch, whole_unit

# Small batches are fetched together, up to this many bytes or batches.
_GROUP_BYTES = 2 << 20
_GROUP_BATCHES = 32

# Compressed ones too, up to this many bytes once decoded, since threads pass the GIL around for each unit.
_DECODED_BYTES = 8 << 20

# Finding the columns of a batch takes longer than reading this many bytes, which tells in a file of many.
_SMALL_BATCH = 128 << 10
_MANY_BATCHES = 64
_RUN_BYTES = 6 << 20

# When a batch's columns are resident, so many are used in place unchecked. A wrong guess costs page faults.
_RESIDENT_RUN = 16


class IpcFileReader:
    def __init__(self, stored: OpenFile) -> None:
        self._stored = stored
        self._readers = Readers(stored, [])
        self._locator = Locator(stored, self._readers)
        self.schema = self._locator.schema

    def count_rows(self, *, checked: bool) -> int | None:
        return self._locator.count_rows(checked=checked)

    def is_compressed(self) -> bool:
        return not self._locator.is_plain(self._locator.batch_count // 2)

    def units(self, columns: list[int], largest: int) -> Iterator[Unit]:
        count = self._locator.batch_count
        planner = _Planner(self._stored, self._locator, self._readers, columns)
        if count > _MANY_BATCHES and self._stored.size < count * _SMALL_BATCH and not self.is_compressed():
            return planner.runs(largest)
        return planner.groups(largest)

    def held_batches(self, columns: list[int], *, compressed: bool) -> Iterator[pa.RecordBatch]:
        """Give `columns` of a small file whose bytes are at hand. `compressed` is a guess, for speed."""
        planner = _Planner(self._stored, self._locator, self._readers, columns)
        indexes = range(self._locator.batch_count)
        if compressed:
            return planner.decode(indexes, NO_PARTS)
        return planner.join(indexes, (0, self._stored.size), NO_PARTS)


class _Planner:
    """Makes the units for some columns, on one thread. They may be decoded on any."""

    def __init__(self, stored: OpenFile, locator: Locator, readers: Readers, columns: list[int]) -> None:
        self._stored, self._locator, self._readers, self._columns = stored, locator, readers, columns
        self._count = locator.batch_count
        self._schema = pa.schema([locator.schema.field(c) for c in columns], locator.schema.metadata)
        self._checker = BoundsChecker(stored.notes, columns)
        self._decoders = Readers(stored, columns)
        self._largest_decoded = 0

    def runs(self, largest: int) -> Iterator[Unit]:
        """Give units that read all columns of many small batches, without a look at their headers."""
        block = power_of_two(_RUN_BYTES * self._count // self._stored.size)
        step = min(block, power_of_two(largest // 2 * self._count // self._stored.size))
        for first in range(0, self._count, step):
            indexes = self._indexes(first, step)
            extent, share = self._locator.extent_of(indexes), len(indexes) / self._count
            if self._stored.in_place([extent]):
                yield Unit([], functools.partial(self.join, indexes, extent), share, resident_size=extent[1])
                continue
            unit = Unit([extent], functools.partial(self.join, indexes, extent), share)
            unit.whole_because = "the batches are small, so all columns are read"
            if self._stored.access.cache is not None:
                around = self._locator.extent_of(self._indexes(first // block * block, block))
                unit.blocks = {extent: merged([around, extent], self._stored.size)[0]} if extent[1] else {}
            yield unit

    def groups(self, largest: int) -> Iterator[Unit]:
        """Give units that read just the columns."""
        group: list[UnreadBatch] = []
        size = 0
        for planned in self._batches(largest):
            joins = isinstance(planned, UnreadBatch) and len(group) < _GROUP_BATCHES
            if group and not (joins and size + planned.size <= min(largest, _GROUP_BYTES)):
                yield whole_unit(self._stored, group, self._checker, len(group) / self._count)
                group, size = [], 0
            if isinstance(planned, UnreadBatch):
                group.append(planned)
                size += planned.size
            else:
                yield planned
        if group:
            yield whole_unit(self._stored, group, self._checker, len(group) / self._count)

    def join(self, indexes: range, extent: Extent, parts: Parts) -> Iterator[pa.RecordBatch]:
        """Give the small batches that lie in `extent`, joined."""
        data = self._stored.mapping().slice(*extent) if parts is NO_PARTS else parts.read(*extent)
        joiner = Joiner(self._stored.notes, self._columns, self._schema)
        return joiner.join(indexes, self._selected(indexes, parts), data, extent[0])

    def decode(self, indexes: range, parts: Parts) -> Iterator[pa.RecordBatch]:
        """Give batches that are compressed, or in the other byte order."""
        for index in indexes:
            (batch,) = self._decoders.read(range(index, index + 1), parts)
            self._largest_decoded = max(self._largest_decoded, batch.get_total_buffer_size())
            yield self._checker.check(batch, index)

    def _batches(self, largest: int) -> Iterator[Unit | UnreadBatch]:
        """Give units, and between them the batches that may share one."""
        share = 1 / max(1, self._count)
        index, in_place = 0, True
        while index < self._count:
            batch = self._locator.unread(index, self._columns, self._schema, look_ahead=not in_place)
            if batch is None:
                yield from self._compressed(index, largest)
                return
            run = self._indexes(index, _RESIDENT_RUN)
            if in_place := self._stored.in_place(merged(batch.extents)):
                # A batch larger than a unit is handed on in slices, since a filter or a cast copies it.
                sliced = functools.partial(self._sliced, run, -(-batch.size // largest))
                yield Unit([], sliced, len(run) * share, resident_size=len(run) * batch.size)
            elif batch.needs_slices(self._stored, largest):
                yield from batch.slices(self._stored, self._checker, largest, share)
            else:
                yield batch
            index = run.stop if in_place else index + 1

    def _compressed(self, index: int, largest: int) -> Iterator[Unit]:
        """Give units for the batches from `index` on, which have to be decoded."""
        in_place = True
        while index < self._count:
            header, body = self._locator.compressed_extents(index, self._columns, look_ahead=not in_place)
            if in_place := self._stored.in_place(body):
                run = self._indexes(index, _RESIDENT_RUN)
                for one in run:
                    decode = functools.partial(self.decode, range(one, one + 1))
                    yield Unit([], decode, 1 / self._count, None, _size_of(body))
            else:
                run, extents = self._group_from(index, header + body, min(largest, _DECODED_BYTES))
                decode, share = functools.partial(self.decode, run), len(run) / self._count
                if len(run) == 1:
                    yield Unit(body, decode, share, None)
                else:
                    yield Unit(extents, decode, share, None, group_size=len(run) * self._largest_decoded)
            index = run.stop

    def _group_from(self, first: int, extents: list[Extent], most: int) -> tuple[range, list[Extent]]:
        """Add batches to the `first`, up to `most` bytes, each taken to decode like the largest so far."""
        count = min(_GROUP_BATCHES, most // (self._largest_decoded or most))
        stop = first + 1
        for index in self._indexes(first, count)[1:]:
            header, body = self._locator.compressed_extents(index, self._columns, look_ahead=True)
            if _size_of(extents + header + body) > most:
                break
            extents, stop = extents + header + body, index + 1
        return range(first, stop), self._stored.joined(extents)

    def _indexes(self, first: int, count: int) -> range:
        return range(first, min(first + count, self._count))

    def _selected(self, indexes: range, parts: Parts) -> Iterator[pa.RecordBatch]:
        """Give each batch only when it is wanted, so that the check leaves it in the CPU's cache."""
        for index, batch in enumerate(self._readers.read(indexes, parts), indexes.start):
            yield self._checker.check(batch.select(self._columns), index)

    def _sliced(self, indexes: range, pieces: int, _: Parts) -> Iterator[pa.RecordBatch]:
        for batch in self._selected(indexes, NO_PARTS):
            step = (batch.num_rows // max(1, pieces) // 64 + 1) * 64
            yield batch.slice(0, step) if pieces > 1 else batch
            for start in range(step, batch.num_rows, step):
                self._stored.require_uncut()
                yield batch.slice(start, step)


def _size_of(extents: list[Extent]) -> int:
    return sum(size for _, size in extents)
