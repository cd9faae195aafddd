"""Where the batches of an Arrow IPC file lie, and their columns. pyarrow is shown stand-ins to find out."""

import contextlib
import functools
import mmap

import pyarrow as pa

from memferry.query.ipc_readers import Readers, ServedReader
from memferry.query.open_file import OpenFile
from memferry.query.unit import Extent
from memferry.query.unread import ElsewhereError, UnreadBatch

# The headers of this many batches are asked of the disk at once.
_HEADERS_AT_ONCE = 128
_LARGEST_HEADER = 1 << 20

_BYTES_PER_EXTENT = 256
_MAP_NORESERVE = 0x4000


def zeros(size: int) -> mmap.mmap:
    """Return zeros that take no memory until they are written."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)


class _Blanks:
    """Stands in for a batch with its real header and a body of zeros."""

    def __init__(self, stored: OpenFile) -> None:
        self._stored = stored
        self._pages = zeros(stored.size)
        self._used = 0
        self.buffer = pa.py_buffer(self._pages)

    def serve(self, header: Extent, size: int) -> pa.Buffer:
        self._pages[: self._used] = bytes(self._used)
        self._used = header[1]
        self._pages[: self._used] = self._stored.read(*header)
        return self.buffer.slice(0, size)


class Locator:
    """For one thread at a time. It opens a reader only for what the file's notes do not say."""

    def __init__(self, stored: OpenFile, readers: Readers) -> None:
        """`readers` are of all columns."""
        self._stored, self._notes, self._readers = stored, stored.notes, readers
        self._headers: dict[int, Extent] = {}
        self._narrow: dict[tuple[int, ...], ServedReader] = {}
        self.schema, self.batch_count = self._notes.recall(
            "footer", self._read_footer, lambda footer: 8 * footer[0].serialize().size
        )

    def count_rows(self, *, checked: bool) -> int | None:
        count = self._count_checked_rows if checked else self._count_stated_rows
        return self._notes.recall(("rows", checked), count)

    def extent_of(self, indexes: range) -> Extent:
        """Return the range that holds these batches, headers and all."""

        def find() -> Extent:
            start, end = self._wide.first_read(indexes[0]), self._wide.first_read(indexes[-1])
            return start[0], max(0, sum(end) - start[0])

        return self._notes.recall(("run", indexes), find)

    def is_plain(self, index: int) -> bool:
        """Return whether a batch can be used as it is stored: not compressed, and in our byte order."""

        def find() -> bool:
            first = pa.schema([self.schema.field(0)])
            return self.unread(index, [0], first, look_ahead=False) is not None

        return index >= self.batch_count or not self.schema or self._notes.recall(("plain", index), find)

    def unread(
        self, index: int, columns: list[int], schema: pa.Schema, *, look_ahead: bool
    ) -> UnreadBatch | None:
        """Return `columns` of a batch, whose fields are `schema`, or None if it has to be decoded."""
        known = [self._notes.get(("column", index, column)) for column in columns]
        if all(known):
            return UnreadBatch(index, schema, known[0][0], [column for _, column in known])
        if self._notes.get(("plain", index)) is False:
            return None
        header = self._header(index, look_ahead=look_ahead)
        try:
            batch = self._wide.batch(index, lambda _, size: self._blanks.serve(header, size))
            unread = UnreadBatch.over(index, batch.select(columns), self._blanks.buffer, header[0])
        except (pa.ArrowException, OSError, ElsewhereError):
            # Zeros do not decompress. Real damage raises again when the batch is decoded.
            self._notes.put(("plain", index), False)
            return None
        for column, array in zip(columns, unread.columns, strict=True):
            if not array.holds_values:
                size = _BYTES_PER_EXTENT * (len(array.extents) + 2)
                self._notes.put(("column", index, column), (unread.rows, array), size)
        return unread

    def compressed_extents(
        self, index: int, columns: list[int], *, look_ahead: bool
    ) -> tuple[list[Extent], list[Extent]]:
        """Return the ranges that pyarrow asks for to decode `columns` of a batch: the header's, and the rest.

        With a cache the first is left out, since that keeps headers in whole pages.
        """
        # It asks for neighbours in one piece, so it is shown none where they are to be kept apart.
        apart = self._stored.access.cache is not None
        sets = [tuple(c for c in columns if c % 2 == odd) for odd in (0, 1)] if apart else [tuple(columns)]
        asked = [
            self._notes.recall(
                ("asked", index, some),
                functools.partial(self._asked_for, index, some, look_ahead=look_ahead),
                lambda extents: _BYTES_PER_EXTENT * len(extents),
            )
            for some in filter(None, sets)
        ]
        header = [] if apart else [extent for extents in asked for extent in extents[:1]]
        return header, self._stored.joined(extent for extents in asked for extent in extents[1:])

    def _asked_for(self, index: int, columns: tuple[int, ...], *, look_ahead: bool) -> list[Extent]:
        header = self._stored.read(*self._header(index, look_ahead=look_ahead))
        asked: list[Extent] = []

        def note(offset: int, size: int) -> pa.Buffer:
            asked.append((offset, size))
            return header if len(asked) == 1 else self._zeros.slice(0, size)

        with contextlib.suppress(pa.ArrowException, OSError):
            self._reader_of(columns).batch(index, note)
        return asked

    def _read_footer(self) -> tuple[pa.Schema, int]:
        if not self._stored.in_place([(0, self._stored.size)]):
            return self._notes.vetted(self._wide.footer.schema), self._wide.footer.num_record_batches
        with self._readers.mapped() as reader:
            return self._notes.vetted(reader.schema), reader.num_record_batches

    def _count_stated_rows(self) -> int:
        if self._stored.in_place([(0, self._stored.size)]):
            with self._readers.mapped() as reader:
                return int(reader.count_rows())
        headers = (self._header(index, look_ahead=True) for index in range(self.batch_count))
        with self._wide.source.serving(lambda _, size: self._blanks.serve(next(headers), size)):
            return int(self._wide.footer.count_rows())

    def _count_checked_rows(self) -> int | None:
        rows = 0
        try:
            for index in range(self.batch_count):
                header = self._header(index, look_ahead=True)
                batch = self._wide.batch(index, lambda _, size: self._blanks.serve(header, size))  # noqa: B023
                # Its first column must have that many rows, and buffers to hold them.
                batch.select([0] if self.schema else []).validate()
                rows += batch.num_rows
        except (pa.ArrowException, OSError):
            return None
        return rows

    def _header(self, index: int, *, look_ahead: bool) -> Extent:
        """Find a header. With `look_ahead`, start to read many; pyarrow would wait for each in turn."""
        if index not in self._headers:
            # Any reader of some columns reads a header by itself.
            finder = next(iter(self._narrow.values()), None) or self._reader_of((0,) if self.schema else ())
            indexes = range(index, min(index + (_HEADERS_AT_ONCE if look_ahead else 1), self.batch_count))
            self._headers = {i: finder.first_read(i) for i in indexes}
            if look_ahead:
                self._stored.read_soon(
                    [(at, min(size, _LARGEST_HEADER)) for at, size in self._headers.values()]
                )
        return self._headers[index]

    def _reader_of(self, columns: tuple[int, ...]) -> ServedReader:
        if columns not in self._narrow:
            self._narrow[columns] = ServedReader(self._stored, list(columns))
        return self._narrow[columns]

    @functools.cached_property
    def _wide(self) -> ServedReader:
        return ServedReader(self._stored, [])

    @functools.cached_property
    def _blanks(self) -> _Blanks:
        return _Blanks(self._stored)

    @functools.cached_property
    def _zeros(self) -> pa.Buffer:
        return pa.py_buffer(zeros(self._stored.size))
