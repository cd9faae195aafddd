"""Arrow IPC files, which Feather version 2 files are too."""

import contextlib
import functools
import mmap
from collections.abc import Callable, Iterator

import pyarrow as pa

from memferry import _core
from memferry.query.bounds import BoundsChecker
from memferry.query.unit import Extent, Parts, PatchworkFile, Unit, merged
from memferry.query.unread import ElsewhereError, UnreadBatch, whole_unit

# Small batches are fetched together, up to this many bytes or batches.
_GROUP_BYTES = 2 << 20
_GROUP_BATCHES = 32

# The headers of this many batches are asked of the disk at once.
_HEADERS_AT_ONCE = 128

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

    def __init__(self, file: _core.File, path: str, columns: list[int]) -> None:
        source = self.source = PatchworkFile(file, path)
        options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
        self.reader = pa.ipc.open_file(source.open(), options=options)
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


class IpcFileReader:
    def __init__(self, file: _core.File, path: str) -> None:
        self._file = file
        self._path = path
        reader = pa.ipc.open_file(PatchworkFile(file, path).open())
        self.schema = reader.schema
        self._batch_count = reader.num_record_batches

    def count_rows(self) -> int:
        opened = _Opened(self._file, self._path, [])
        headers, blanks = self._headers(), _Blanks(opened.source)
        with opened.source.serving(lambda _, size: blanks.serve(next(headers), size)):
            return int(opened.reader.count_rows())

    def units(self, columns: list[int], largest: int) -> Iterator[Unit]:
        opened = _Opened(self._file, self._path, [])
        blanks, checker = _Blanks(opened.source), BoundsChecker()
        decoding: _Decoding | None = None
        group: list[UnreadBatch] = []
        group_size = 0
        for index, header in enumerate(self._headers()):
            batch = None if decoding else _unread(opened, blanks, index, header, columns)
            size = sum(size for _, size in batch.extents) if batch else 0
            is_full = group_size + size > min(largest, _GROUP_BYTES) or len(group) == _GROUP_BATCHES
            if group and (is_full or not batch):
                yield whole_unit(group, checker, len(group) / self._batch_count)
                group, group_size = [], 0
            if not batch:
                decoding = decoding or _Decoding(self._file, self._path, columns, checker)
                yield decoding.unit(index, 1 / self._batch_count)
            elif size > largest:
                yield from batch.slices(opened.source, checker, largest, 1 / self._batch_count)
            else:
                group.append(batch)
                group_size += size
        if group:
            yield whole_unit(group, checker, len(group) / self._batch_count)

    def _headers(self) -> Iterator[Extent]:
        """Give each batch's header, and start to read many together; pyarrow would wait for each in turn."""
        opened = _Opened(self._file, self._path, [0] if self.schema else [])
        for first in range(0, self._batch_count, _HEADERS_AT_ONCE):
            indexes = range(first, min(first + _HEADERS_AT_ONCE, self._batch_count))
            headers = [opened.first_read_of(opened.reader.get_batch, index) for index in indexes]
            for offset, size in headers:
                self._file.warm(offset, min(size, 1 << 20))
            yield from headers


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

    def __init__(self, file: _core.File, path: str, columns: list[int], checker: BoundsChecker) -> None:
        self._open = functools.partial(_Opened, file, path, columns)
        self._checker = checker
        self._planner = self._open()
        self._zeros = pa.py_buffer(mmap.mmap(-1, self._planner.source.size, mmap.MAP_PRIVATE, mmap.PROT_READ))
        self._idle: list[_Opened] = []

    def unit(self, index: int, share: float) -> Unit:
        source = self._planner.source
        asked: list[Extent] = []

        def note(offset: int, size: int) -> pa.Buffer:
            asked.append((offset, size))
            return source.read_now(offset, size) if len(asked) == 1 else self._zeros.slice(0, size)

        with source.serving(note), contextlib.suppress(pa.ArrowException, OSError):
            self._planner.reader.get_batch(index)
        return Unit(merged(asked[1:]), functools.partial(self._decode, index), share, decoded_size=None)

    def _decode(self, index: int, parts: Parts) -> list[pa.RecordBatch]:
        try:
            opened = self._idle.pop()
        except IndexError:
            opened = self._open()
        with opened.source.holding(parts):
            batch = opened.reader.get_batch(index)
        self._idle.append(opened)
        return [self._checker.check(batch)]
