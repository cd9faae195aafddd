"""Arrow IPC files, which Feather version 2 files are too."""

import contextlib
import functools
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from memferry.query.bounds import OFFSET_WIDTHS, BoundsChecker, is_fixed_width
from memferry.query.unit import Extent, OpenFile, Parts, PatchworkFile, Unit, merged
from memferry.query.unread import ElsewhereError, UnreadBatch, whole_unit

# Small batches are fetched together, up to this many bytes or batches.
_GROUP_BYTES = 2 << 20
_GROUP_BATCHES = 32

# Finding the columns of a batch takes longer than reading this many bytes, which tells in a file of many.
_SMALL_BATCH = 128 << 10
_MANY_BATCHES = 64

# The headers of this many batches are asked of the disk at once.
_HEADERS_AT_ONCE = 128

# When a batch's columns are resident, so many are used in place unchecked. A wrong guess costs page faults.
_RESIDENT_RUN = 16

_MAP_NORESERVE = 0x4000


class _Asked(Exception):  # noqa: N818
    """Stops pyarrow at a read, whose extent is the arguments."""


def _stop(offset: int, size: int) -> pa.Buffer:
    raise _Asked(offset, size)


class _Opened:
    """A pyarrow reader that has done the reads that come before its first batch. For one thread at a time.

    Of all columns, it reads a batch's header and body at once, and uses the bytes in place. Of some, it
    reads the header, and then copies each range of those columns.
    """

    def __init__(self, stored: OpenFile, columns: list[int]) -> None:
        source = self.source = PatchworkFile(stored)
        self.options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
        self.reader = pa.ipc.open_file(source.open(), options=self.options)
        if self.reader.num_record_batches == 0:
            return
        start, _ = self.first_read_of(self.reader.count_rows)
        # Asking for the first batch makes it load the dictionaries, which are the reads before that batch's.
        serving = source.serving(lambda at, size: (_stop if at == start else source.map_if_large)(at, size))
        with serving, contextlib.suppress(_Asked):
            self.reader.get_batch(0)

    def first_read_of(self, action: Callable[..., object], *arguments: int) -> Extent:
        with self.source.serving(_stop):
            try:
                action(*arguments)
            except _Asked as asked:
                return asked.args[0], asked.args[1]
        raise pa.ArrowInvalid("a batch has no header")


class _Readers:
    """Reads batches from fetched bytes on any thread, with a reader for each that is doing so."""

    def __init__(self, stored: OpenFile, columns: list[int]) -> None:
        self._open = functools.partial(_Opened, stored, columns)
        self._idle: list[_Opened] = []

    def read(self, indexes: Iterable[int], parts: Parts) -> list[pa.RecordBatch]:
        try:
            opened = self._idle.pop()
        except IndexError:
            opened = self._open()
        with opened.source.holding(parts):
            batches = [opened.reader.get_batch(index) for index in indexes]
        self._idle.append(opened)
        return batches


class _Blanks:
    """Stands in for a batch with its real header and a body of zeros, which takes no memory."""

    def __init__(self, source: PatchworkFile) -> None:
        self._source = source
        self._pages = mmap.mmap(-1, source.size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self._used = 0
        self.buffer = pa.py_buffer(self._pages)

    def serve(self, header: Extent, size: int) -> pa.Buffer:
        self._pages[: self._used] = bytes(self._used)
        self._used = header[1]
        self._pages[: self._used] = self._source.read_now(*header)
        return self.buffer.slice(0, size)


class _Headers:
    """Finds the batches' headers, and starts to read many together; pyarrow would wait for each in turn."""

    def __init__(self, stored: OpenFile, schema: pa.Schema) -> None:
        self._opened = _Opened(stored, [0] if schema else [])
        self._found: dict[int, Extent] = {}

    def find(self, index: int, at_once: int = _HEADERS_AT_ONCE) -> Extent:
        reader = self._opened.reader
        if index not in self._found:
            indexes = range(index, min(index + at_once, reader.num_record_batches))
            self._found = {i: self._opened.first_read_of(reader.get_batch, i) for i in indexes}
            for offset, size in self._found.values():
                self._opened.source.file.warm(offset, min(size, 1 << 20))
        return self._found[index]


class IpcFileReader:
    def __init__(self, stored: OpenFile) -> None:
        self._stored = stored
        self._file = stored.file
        reader = pa.ipc.open_file(PatchworkFile(stored).open())
        self.schema = reader.schema
        self._size = len(stored.file.mapped())
        self._batch_count = reader.num_record_batches

    def count_rows(self, *, checked: bool) -> int | None:
        if not checked and self._file.resident(0, self._size):
            return int(self._mapped_reader.count_rows())
        opened = _Opened(self._stored, [])
        headers = map(_Headers(self._stored, self.schema).find, range(self._batch_count))
        blanks = _Blanks(opened.source)
        with opened.source.serving(lambda _, size: blanks.serve(next(headers), size)):
            if not checked:
                return int(opened.reader.count_rows())
            rows = 0
            try:
                for index in range(self._batch_count):
                    # Its first column must have that many rows, and buffers to hold them.
                    batch = opened.reader.get_batch(index).select([0] if self.schema else [])
                    batch.validate()
                    rows += batch.num_rows
            except (pa.ArrowException, OSError):
                return None
            return rows

    def units(self, columns: list[int], largest: int) -> Iterator[Unit]:
        checker = BoundsChecker()
        if self._has_many_small_plain_batches():
            yield from self._whole_runs(columns, min(largest // 2, 2 * _GROUP_BYTES), checker)
            return
        group: list[UnreadBatch] = []
        for planned in self._plan(columns, largest, checker):
            joins = isinstance(planned, UnreadBatch) and len(group) < _GROUP_BATCHES
            if group and not (
                joins and sum(one.size for one in [*group, planned]) <= min(largest, _GROUP_BYTES)
            ):
                yield whole_unit(group, checker, len(group) / self._batch_count)
                group = []
            if isinstance(planned, UnreadBatch):
                group.append(planned)
            else:
                yield planned
        if group:
            yield whole_unit(group, checker, len(group) / self._batch_count)

    def _has_many_small_plain_batches(self) -> bool:
        if self._batch_count <= _MANY_BATCHES or self._size >= self._batch_count * _SMALL_BATCH:
            return False
        opened, middle = _Opened(self._stored, []), self._batch_count // 2
        header = _Headers(self._stored, self.schema).find(middle, 1)
        return _unread(opened, _Blanks(opened.source), middle, header, [0]) is not None

    def _whole_runs(self, columns: list[int], most: int, checker: BoundsChecker) -> Iterator[Unit]:
        """Give units that read all columns of many small batches, without a look at their headers."""
        finder, readers = _Opened(self._stored, []), _Readers(self._stored, [])
        step = max(1, most * self._batch_count // self._size)

        def decode(indexes: range, parts: Parts) -> list[pa.RecordBatch]:
            return _joined([checker.check(batch.select(columns)) for batch in readers.read(indexes, parts)])

        def in_place(indexes: range, parts: Parts) -> list[pa.RecordBatch]:
            return _joined(list(self._in_place(indexes, columns, checker, 1, parts)))

        for first in range(0, self._batch_count, step):
            indexes = range(first, min(first + step, self._batch_count))
            start, end = (finder.first_read_of(finder.reader.get_batch, i) for i in (first, indexes[-1]))
            share = len(indexes) / self._batch_count
            extent = (start[0], max(0, sum(end) - start[0]))
            if not self._stored.copy and self._file.resident(*extent):
                yield Unit([], functools.partial(in_place, indexes), share, resident_size=extent[1])
            else:
                yield Unit([extent], functools.partial(decode, indexes), share)

    def _plan(self, columns: list[int], largest: int, checker: BoundsChecker) -> Iterator[Unit | UnreadBatch]:
        """Give units, and between them the batches that may share one."""
        opened = _Opened(self._stored, [])
        headers, blanks = _Headers(self._stored, self.schema), _Blanks(opened.source)
        decoding: _Decoding | None = None
        share = 1 / max(1, self._batch_count)
        index, is_resident = 0, True
        while index < self._batch_count:
            header = headers.find(index, 1 if is_resident else _HEADERS_AT_ONCE)
            batch = None if decoding else _unread(opened, blanks, index, header, columns)
            is_resident = batch is not None and self._is_resident(batch.extents)
            run = range(index, min(index + _RESIDENT_RUN, self._batch_count))
            if batch is None:
                decoding = decoding or _Decoding(self._stored, columns, checker)
                unit = decoding.unit(index, share)
                is_resident = self._is_resident(unit.extents)
                yield from (decoding.in_place(i, share, unit.size) for i in run) if is_resident else [unit]
            elif is_resident:
                # A batch larger than a unit is handed on in slices, since a filter or a cast copies it.
                pieces = -(-batch.size // largest)
                in_place = functools.partial(self._in_place, run, columns, checker, pieces)
                yield Unit([], in_place, len(run) * share, resident_size=len(run) * batch.size)
            elif batch.size > largest:
                yield from batch.slices(opened.source, checker, largest, share)
            else:
                yield batch
            index = run.stop if is_resident else index + 1

    def _is_resident(self, extents: list[Extent]) -> bool:
        extents = merged(extents)
        return (
            not self._stored.copy
            and bool(extents)
            and all(self._file.resident(*extent) for extent in extents)
        )

    @functools.cached_property
    def _mapped_reader(self) -> pa.ipc.RecordBatchFileReader:
        return pa.ipc.open_file(pa.py_buffer(self._file.mapped()))

    def _in_place(
        self, indexes: range, columns: list[int], checker: BoundsChecker, pieces: int, _: Parts
    ) -> Iterator[pa.RecordBatch]:
        """Give each batch only when it is wanted, so that the check leaves it in the CPU's cache."""
        for index in indexes:
            self._file.require_size(self._size)
            batch = checker.check(self._mapped_reader.get_batch(index).select(columns))
            step = (batch.num_rows // pieces // 64 + 1) * 64
            for start in range(0, batch.num_rows, step):
                self._file.require_size(self._size)
                yield batch if pieces == 1 else batch.slice(start, step)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Join small batches of flat columns: copying them costs less than the engine's call for each."""
    flat = batches and all(is_fixed_width(kind) or kind in OFFSET_WIDTHS for kind in batches[0].schema.types)
    return [pa.concat_batches(batches)] if flat else batches


def _unread(
    opened: _Opened, blanks: _Blanks, index: int, header: Extent, columns: list[int]
) -> UnreadBatch | None:
    """Return the batch, or None if it has to be decoded."""
    try:
        with opened.source.serving(lambda _, size: blanks.serve(header, size)):
            batch = opened.reader.get_batch(index)
        return UnreadBatch(batch.select(columns), blanks.buffer, header[0])
    except (pa.ArrowException, OSError, ElsewhereError):
        # Zeros do not decompress. Real damage raises again when the batch is decoded.
        return None


class _Decoding:
    """Units for batches that are compressed, or in the other byte order."""

    def __init__(self, stored: OpenFile, columns: list[int], checker: BoundsChecker) -> None:
        self._readers = _Readers(stored, columns)
        self._checker = checker
        self._per_thread = threading.local()
        self._planner = _Opened(stored, columns)
        self._zeros = pa.py_buffer(mmap.mmap(-1, self._planner.source.size, mmap.MAP_PRIVATE, mmap.PROT_READ))

    def unit(self, index: int, share: float) -> Unit:
        source = self._planner.source
        asked: list[Extent] = []

        def note(offset: int, size: int) -> pa.Buffer:
            asked.append((offset, size))
            return source.read_now(offset, size) if len(asked) == 1 else self._zeros.slice(0, size)

        with source.serving(note), contextlib.suppress(pa.ArrowException, OSError):
            self._planner.reader.get_batch(index)
        return Unit(merged(asked[1:]), functools.partial(self._decode, index), share, decoded_size=None)

    def in_place(self, index: int, share: float, size: int) -> Unit:
        """Return a unit for a batch of about `size` bytes that are taken to be resident."""
        return Unit(
            [], functools.partial(self._decode_mapped, index), share, decoded_size=None, resident_size=size
        )

    def _decode_mapped(self, index: int, _: Parts) -> list[pa.RecordBatch]:
        source = self._planner.source
        source.file.require_size(source.size)
        if not hasattr(self._per_thread, "reader"):
            self._per_thread.reader = pa.ipc.open_file(source.mapped, options=self._planner.options)
        return [self._checker.check(self._per_thread.reader.get_batch(index))]

    def _decode(self, index: int, parts: Parts) -> list[pa.RecordBatch]:
        return [self._checker.check(batch) for batch in self._readers.read([index], parts)]
