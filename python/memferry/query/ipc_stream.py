"""Arrow IPC streams. They have no index, so each message's header is read to find the next."""

import itertools
import re
from collections.abc import Iterator

import pyarrow as pa

from memferry import _core
from memferry.query.bounds import BoundsChecker
from memferry.query.ipc_locator import zeros
from memferry.query.open_file import MAP_FROM, OpenFile, PatchworkFile
from memferry.query.unit import Extent, Parts, Unit
from memferry.query.unread import ElsewhereError, UnreadBatch, whole_unit

_READ_AHEAD = 8 << 20
_WINDOW = 1 << 20
_END_MARKER_BYTES = 8


class IpcStreamReader:
    def __init__(self, stored: OpenFile) -> None:
        self._stored = stored
        self.schema = stored.notes.recall(
            "schema",
            lambda: stored.notes.vetted(pa.ipc.open_stream(PatchworkFile(stored).open()).schema),
            lambda schema: 8 * schema.serialize().size,
        )

    def count_rows(self, *, checked: bool) -> None:
        return None

    def units(self, columns: list[int], largest: int) -> Iterator[Unit]:
        """Fetch the columns of large uncompressed batches. Read others whole, as they come."""
        stored = self._stored
        if stored.in_place([(0, stored.size)]):
            yield Unit([], lambda _: self._in_place(columns), 1, resident_size=stored.size)
            return
        source, checker = PatchworkFile(stored), BoundsChecker(stored.notes, columns)
        ahead = _Windows(stored, largest) if stored.access.cache is not None else _ReadAhead(stored)
        # Batches are built again from fetched bytes, so only dictionaries would stay views of the mapping.
        may_map = (not stored.access.copy and stored.access.cache is None) or not any(
            re.search("dictionary<|extension<", str(kind)) for kind in self.schema.types
        )
        is_plain = may_map and stored.is_mapped and stored.notes.recall("plain", self._starts_plain)
        reads_whole = not is_plain
        mapping = stored.mapping()
        came_whole = False

        def serve(offset: int, size: int) -> pa.Buffer:
            nonlocal came_whole
            came_whole = reads_whole and size <= largest
            if came_whole:
                return ahead.read(offset, size)
            if size < MAP_FROM:
                return stored.read(offset, size)
            return stored.mapping().slice(offset, size) if is_plain else stored.map_if_large(offset, size)

        reader = pa.ipc.open_stream(source.open(), options=pa.ipc.IpcReadOptions(included_fields=columns))
        with source.serving(serve):
            for index in itertools.count():
                start = source.tell()
                if reads_whole and stored.access.plan_only:
                    yield self._rest_from(start)
                    return
                if (batch := next(reader, None)) is None:
                    break
                share = (source.tell() - start) / stored.size
                try:
                    unread = None if came_whole else UnreadBatch.over(index, batch, mapping, 0)
                except ElsewhereError:
                    unread = None
                reads_whole = unread is None
                if unread is None:
                    yield Unit.holding(checker.check(batch, index), share)
                elif unread.needs_slices(stored, largest):
                    yield from unread.slices(stored, checker, largest, share)
                else:
                    yield whole_unit(stored, [unread], checker, share)
        _require_end_marker(self._stored, start, source.tell())

    def _in_place(self, columns: list[int]) -> Iterator[pa.RecordBatch]:
        source, checker = pa.BufferReader(self._stored.mapping()), BoundsChecker(self._stored.notes, columns)
        reader = pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(included_fields=columns))
        start = source.tell()
        for index, batch in enumerate(reader):
            start = source.tell()
            yield checker.check(batch, index)
            self._stored.require_uncut()
        _require_end_marker(self._stored, start, source.tell())

    def _starts_plain(self) -> bool:
        """Return whether the first batch is large and uncompressed, without reading its body."""
        source, blank = PatchworkFile(self._stored), pa.py_buffer(zeros(self._stored.size))

        def serve(offset: int, size: int) -> pa.Buffer:
            return self._stored.read(offset, size) if size < MAP_FROM else blank.slice(offset, size)

        reader = pa.ipc.open_stream(source.open())
        try:
            with source.serving(serve):
                UnreadBatch.over(0, reader.read_next_batch(), blank, 0)
        except (StopIteration, pa.ArrowException, OSError, ElsewhereError):
            return False
        return True

    def _rest_from(self, offset: int) -> Unit:
        windows = range(offset // _WINDOW, -(-self._stored.size // _WINDOW))
        extents = [_window(self._stored, number) for number in windows]
        reason = "the stream is compressed, or has small batches or dictionaries, so all columns are read"
        return Unit(extents, lambda _: [], 1, whole_because=reason, is_streamed=True)


class _ReadAhead:
    """Reads a file from front to back through the page cache."""

    def __init__(self, stored: OpenFile) -> None:
        self._stored = stored
        self._warmed = 0

    def read(self, offset: int, size: int) -> pa.Buffer:
        if offset + size + _READ_AHEAD // 2 > self._warmed:
            start, self._warmed = max(self._warmed, offset), offset + size + _READ_AHEAD
            self._stored.file.warm(start, self._warmed - start)
        return self._stored.read(offset, size)


class _Windows:
    """Reads a file from front to back through its cache, in windows that are the same for every query."""

    def __init__(self, stored: OpenFile, largest: int) -> None:
        self._stored = stored
        self._ahead = min(largest, _READ_AHEAD)
        self._fetches: dict[int, _core.Fetch] = {}
        self._arrived: dict[int, pa.Buffer] = {}

    def read(self, offset: int, size: int) -> pa.Buffer:
        if not size:
            return self._stored.read(offset, size)
        needed = range(offset // _WINDOW, (offset + size - 1) // _WINDOW + 1)
        if list(self._arrived) != list(needed):
            end = min(offset + size + self._ahead, self._stored.size)
            self._fetches = {
                number: self._fetches.get(number) or self._stored.fetch([_window(self._stored, number)])
                for number in range(needed.start, -(-end // _WINDOW))
            }
            self._arrived = {
                number: self._arrived.get(number) or self._stored.wait(self._fetches[number])[0]
                for number in needed
            }
        extents = [_window(self._stored, number) for number in needed]
        return Parts(extents, list(self._arrived.values())).read(offset, size)


def _window(stored: OpenFile, number: int) -> Extent:
    return number * _WINDOW, min(_WINDOW, stored.size - number * _WINDOW)


def _require_end_marker(stored: OpenFile, start: int, end: int) -> None:
    """Check what was read after the last batch. The format lets a writer leave the marker out, but then a
    cut between messages would go unseen.
    """
    left = end - start
    if left > _END_MARKER_BYTES:
        dictionaries = pa.BufferReader(stored.map_if_large(start, left))
        for _ in pa.ipc.MessageReader.open_stream(dictionaries):
            left = end - start - dictionaries.tell()
    if left < _END_MARKER_BYTES:
        raise pa.ArrowInvalid("it has no end-of-stream marker; was its writer closed?")
