"""Uncompressed batches whose bytes are not yet read: where those lie, and the arrays once they are here.

pyarrow builds such a batch without looking at its bytes, so each buffer's address tells its place in
the file.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from memferry.query.bounds import OFFSET_WIDTHS, VIEWS, BoundsChecker, is_fixed_width
from memferry.query.unit import Extent, Parts, PatchworkFile, Unit, merged

_SLICE_BYTES = 8 << 20

# A slice starts on a whole word of each bitmap.
_ROW_MULTIPLE = 64

_Read = Callable[[int, int], pa.Buffer]
_Build = Callable[[_Read], pa.Array]


class ElsewhereError(Exception):
    """A buffer is a copy that pyarrow made, as it does to decompress or to swap bytes."""


class UnreadBatch:
    """`batch` was built over `stand_in`, whose first byte stands for byte `origin` of the file."""

    def __init__(self, batch: pa.RecordBatch, stand_in: pa.Buffer, origin: int) -> None:
        self._batch = batch
        self._schema = batch.schema
        self._addresses = range(stand_in.address, stand_in.address + stand_in.size)
        self._origin = origin
        self.extents: list[Extent] = []
        self._builds = [self._plan_whole(column, self.extents) for column in batch.columns]
        self.size = sum(size for _, size in self.extents)

    def build(self, read: _Read) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays([build(read) for build in self._builds], schema=self._schema)

    def slices(
        self, source: PatchworkFile, checker: BoundsChecker, largest: int, share: float
    ) -> Iterator[Unit]:
        """Give units for runs of rows, since many writers put a whole table in one batch.

        Numbers, dates, text and dictionary indexes are fetched slice by slice. Nested columns and the
        long values of string views stay in the file's mapping, and come through the page cache.
        """
        total = self._batch.num_rows
        end = max(map(sum, self.extents))
        source.file.require_size(end)
        unsliced = functools.cache(source.map_if_large)
        whole = {}
        for index, column in enumerate(self._batch.columns):
            if len(column) != total:
                raise pa.ArrowInvalid("a column's length differs from its batch's")
            if not _is_flat(column.type):
                whole[index] = checker.check_array(self._builds[index](unsliced))

        def decode(rows: range, builds: dict[int, _Build], parts: Parts) -> list[pa.RecordBatch]:
            source.file.require_size(end)
            columns = {index: checker.check_array(build(parts.read)) for index, build in builds.items()}
            columns |= {index: column.slice(rows.start, len(rows)) for index, column in whole.items()}
            return [pa.RecordBatch.from_arrays([columns[i] for i in sorted(columns)], schema=self._schema)]

        step = max(1, total * min(largest, _SLICE_BYTES) // self.size // _ROW_MULTIPLE) * _ROW_MULTIPLE
        for start in range(0, total, step):
            rows = range(start, min(start + step, total))
            extents: list[Extent] = []
            builds = {
                index: self._plan_rows(column, rows, extents, source, unsliced)
                for index, column in enumerate(self._batch.columns)
                if index not in whole
            }
            yield Unit(merged(extents), functools.partial(decode, rows, builds), share * len(rows) / total)

    def _extent(self, buffer: pa.Buffer | None, start: int = 0, stop: int | None = None) -> Extent:
        size = buffer.size if buffer else 0
        stop = size if stop is None else stop
        if not 0 <= start <= stop <= size:
            raise pa.ArrowInvalid("a column reaches outside its buffer")
        if start == stop:
            return 0, 0
        if buffer.address not in self._addresses:  # type: ignore[union-attr]
            raise ElsewhereError
        return self._origin + buffer.address - self._addresses.start + start, stop - start  # type: ignore[union-attr]

    def _plan_whole(self, array: pa.Array, extents: list[Extent]) -> _Build:
        """Add the extents of `array`, and return how to build it from their bytes."""
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            storage = self._plan_whole(array.storage, extents)
            return lambda read: pa.ExtensionArray.from_storage(kind, storage(read))
        children = [self._plan_whole(child, extents) for child in _children(array)]
        buffers = array.buffers()[: kind.num_buffers] if children else array.buffers()
        own = [None if buffer is None else self._extent(buffer) for buffer in buffers]
        extents += filter(None, own)
        return lambda read: _assemble(
            array,
            len(array),
            [extent and read(*extent) for extent in own],
            [child(read) for child in children],
        )

    def _plan_rows(
        self, column: pa.Array, rows: range, extents: list[Extent], source: PatchworkFile, unsliced: _Read
    ) -> _Build:
        """As _plan_whole, for some rows of a flat column."""
        kind = column.type
        validity, values, *data = column.buffers()

        def items(buffer: pa.Buffer, bits: int, start: int, stop: int) -> Extent:
            return self._extent(buffer, start * bits // 8, -(-stop * bits // 8))

        own = [items(validity, 1, rows.start, rows.stop) if validity else None]
        if kind in OFFSET_WIDTHS:
            width = OFFSET_WIDTHS[kind]
            ends = (
                source.read_now(*items(values, 8 * width, row, row + 1)) for row in (rows.start, rows.stop)
            )
            first, last = (int(np.frombuffer(end, f"i{width}")[0]) for end in ends)
            own += items(values, 8 * width, rows.start, rows.stop + 1), self._extent(data.pop(), first, last)
        else:
            own.append(items(values, 128 if kind in VIEWS else kind.bit_width, rows.start, rows.stop))
        extents += filter(None, own)
        long_values = [unsliced(*self._extent(buffer)) for buffer in data]

        def build(read: _Read) -> pa.Array:
            buffers: list[pa.Buffer] = [extent and read(*extent) for extent in own]
            if kind in OFFSET_WIDTHS:
                buffers[1] = pa.py_buffer(np.frombuffer(buffers[1], f"i{width}") - first)
            return _assemble(column, len(rows), buffers + long_values, [])

        return build


def whole_unit(batches: list[UnreadBatch], checker: BoundsChecker, share: float) -> Unit:
    """Return a unit that fetches `batches` together."""
    extents = merged([extent for batch in batches for extent in batch.extents])
    return Unit(extents, lambda parts: [checker.check(batch.build(parts.read)) for batch in batches], share)


def _is_flat(kind: pa.DataType) -> bool:
    return is_fixed_width(kind) or pa.types.is_dictionary(kind) or kind in VIEWS or kind in OFFSET_WIDTHS


def _children(array: pa.Array) -> list[pa.Array]:
    kind = array.type
    if kind.num_fields == 0:
        return []
    if pa.types.is_struct(kind) or pa.types.is_union(kind):
        return [array.field(index) for index in range(kind.num_fields)]
    return [array.run_ends, array.values] if pa.types.is_run_end_encoded(kind) else [array.values]


def _assemble(
    like: pa.Array, length: int, buffers: list[pa.Buffer | None], children: list[pa.Array]
) -> pa.Array:
    if pa.types.is_dictionary(like.type):
        return pa.DictionaryArray.from_buffers(like.type, length, buffers, like.dictionary)
    return pa.Array.from_buffers(like.type, length, buffers, children=children)
