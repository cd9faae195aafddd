"""Arrow IPC streams. They have no index, so each message's header is read to find the next."""

import dataclasses
import re
from collections.abc import Iterator

import pyarrow as pa

from memferry.query.bounds import BoundsChecker
from memferry.query.unit import OpenFile, PatchworkFile, Unit
from memferry.query.unread import ElsewhereError, UnreadBatch, whole_unit

_READ_AHEAD = 8 << 20
_END_MARKER_BYTES = 8


class IpcStreamReader:
    def __init__(self, stored: OpenFile) -> None:
        self._stored = stored
        self._file = stored.file
        self.schema = pa.ipc.open_stream(PatchworkFile(stored).open()).schema

    def count_rows(self, *, checked: bool) -> None:
        return None

    def units(self, columns: list[int], largest: int) -> Iterator[Unit]:
        """Fetch the columns of large uncompressed batches. Read others whole, through the page cache."""
        source = PatchworkFile(self._stored)
        # Batches are built again from fetched bytes, so only dictionaries would stay views of the mapping.
        may_map = not any(re.search("dictionary<|extension<", str(kind)) for kind in self.schema.types)
        bodies = PatchworkFile(dataclasses.replace(self._stored, copy=False)) if may_map else source
        checker = BoundsChecker()
        in_place = (
            not source.copy and source.size == source.mapped.size and self._file.resident(0, source.size)
        )
        reads_whole = False
        warmed = 0

        def serve(offset: int, size: int) -> pa.Buffer:
            nonlocal warmed
            if in_place:
                self._file.require_size(offset + size)
                return source.mapped.slice(offset, size)
            if not reads_whole or size > largest:
                return bodies.map_if_large(offset, size)
            if offset + size + _READ_AHEAD // 2 > warmed:
                start, warmed = max(warmed, offset), offset + size + _READ_AHEAD
                self._file.warm(start, warmed - start)
            return source.read_now(offset, size)

        reader = pa.ipc.open_stream(source.open(), options=pa.ipc.IpcReadOptions(included_fields=columns))
        with source.serving(serve):
            start = source.tell()
            for batch in reader:
                share, start = (source.tell() - start) / source.size, source.tell()
                if in_place:
                    yield Unit.holding(checker.check(batch), share)
                    continue
                try:
                    unread = UnreadBatch(batch, source.mapped, 0)
                except ElsewhereError:
                    reads_whole = True
                    yield Unit.holding(checker.check(batch), share)
                    continue
                reads_whole = False
                unit = whole_unit([unread], checker, share)
                yield from unread.slices(source, checker, largest, share) if unit.size > largest else [unit]
        # The format lets a writer leave the marker out, but then a cut between batches would go unseen.
        if source.tell() - start < _END_MARKER_BYTES:
            raise pa.ArrowInvalid("it has no end-of-stream marker; was its writer closed?")
