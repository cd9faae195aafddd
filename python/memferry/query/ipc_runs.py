"""Runs of small batches, joined into one: copying them costs less than the engine's call for each."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from memferry.query.bounds import is_fixed_width, offset_width
from memferry.query.notes import Notes
from memferry.query.unread import ElsewhereError, extent_of

_BYTES_PER_PIECE = 128


class Joiner:
    """For `columns` of one file, whose fields are `schema`.

    A column of numbers with no nulls is one range in each batch. Once those are noted, no header is parsed.
    """

    def __init__(self, notes: Notes, columns: list[int], schema: pa.Schema) -> None:
        self._notes, self._columns, self._schema = notes, columns, schema

    def join(
        self, indexes: range, batches: Iterable[pa.RecordBatch], data: pa.Buffer, origin: int
    ) -> Iterator[pa.RecordBatch]:
        """Give `batches`, which are these of the file. `data` holds them, and starts at its byte `origin`."""
        known = [self._notes.get(("values", indexes, origin, column)) for column in self._columns]
        if all(known) and self._notes.hold_now():
            pairs = zip(self._schema.types, known, strict=True)
            arrays = [_gathered(kind, rows, pieces, data) for kind, (rows, pieces) in pairs]
            yield pa.RecordBatch.from_arrays(arrays, schema=self._schema)
            return
        if not all(is_fixed_width(kind) or offset_width(kind) for kind in self._schema.types):
            yield from batches
            return
        run, size = [], 0
        for batch in batches:
            run.append(batch)
            size += batch.get_total_buffer_size()
            # Only compressed batches can come to this, and a run of those might fill the memory.
            if size > data.size:
                yield _joined(run)
                run, size = [], 0
        if run:
            if len(run) == len(indexes) and self._notes.kept:
                self._learn(indexes, run, data, origin)
            yield _joined(run)

    def _learn(self, indexes: range, run: list[pa.RecordBatch], data: pa.Buffer, origin: int) -> None:
        if not all(is_fixed_width(kind) and kind.bit_width % 8 == 0 for kind in self._schema.types):
            return
        rows = sum(batch.num_rows for batch in run)
        for position, column in enumerate(self._columns):
            width, pieces = self._schema.field(position).type.byte_width, []
            for batch in filter(len, run):
                validity, values = batch.column(position).buffers()
                if validity is not None or values is None:
                    return
                try:
                    start, _ = extent_of(values, data, 0)
                except ElsewhereError:
                    return
                pieces.append(slice(start, start + width * batch.num_rows))
            if pieces:
                key = ("values", indexes, origin, column)
                self._notes.put(key, (rows, pieces), _BYTES_PER_PIECE * len(pieces))


def _joined(run: list[pa.RecordBatch]) -> pa.RecordBatch:
    return run[0] if len(run) == 1 else pa.concat_batches(run)


def _gathered(kind: pa.DataType, rows: int, pieces: list[slice], data: pa.Buffer) -> pa.Array:
    if len(pieces) == 1:
        values = data[pieces[0]]
    else:
        values, source = pa.allocate_buffer(rows * kind.byte_width), np.frombuffer(data, np.uint8)
        np.concatenate([source[piece] for piece in pieces], out=np.frombuffer(values, np.uint8))
    return pa.Array.from_buffers(kind, rows, [None, values], null_count=0)
