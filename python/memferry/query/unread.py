"""Uncompressed batches whose bytes are not yet read: where those lie, and the arrays once they are here.

pyarrow builds such a batch without looking at its bytes, so each buffer's address tells its place in
the file.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from memferry.query.bounds import VIEWS, BoundsChecker, is_fixed_width, offset_width
from memferry.query.open_file import OpenFile
from memferry.query.unit import Extent, Parts, Unit, power_of_two

_SLICE_BYTES = 8 << 20

# A slice starts on a whole word of each bitmap.
_ROW_MULTIPLE = 64

# A cache keeps a long column in blocks of at most so many rows, and about so many bytes.
_BLOCK_ROWS = 1 << 18
_BLOCK_BYTES = 4 << 20

_Read = Callable[[int, int], pa.Buffer]


class ElsewhereError(Exception):
    """A buffer is a copy that pyarrow made, as it does to decompress or to swap bytes."""


@dataclasses.dataclass(slots=True)
class UnreadArray:
    kind: pa.DataType
    length: int
    own: list[Extent | None]  # One for each of its buffers.
    children: list["UnreadArray"]  # An extension's one child is its storage.
    dictionary: pa.Array | None
    extents: list[Extent]  # With those of its children.
    holds_values: bool  # Whether it or a child has a dictionary.

    @classmethod
    def over(cls, array: pa.Array, stand_in: pa.Buffer, origin: int) -> "UnreadArray":
        """Locate `array`, built over `stand_in`, whose first byte stands for byte `origin` of the file."""
        kind = array.type
        children = [cls.over(child, stand_in, origin) for child in _children(array)]
        buffers = [] if isinstance(kind, pa.BaseExtensionType) else array.buffers()
        buffers = buffers[: kind.num_buffers] if children else buffers
        own = [None if buffer is None else extent_of(buffer, stand_in, origin) for buffer in buffers]
        dictionary = array.dictionary if pa.types.is_dictionary(kind) else None
        extents = [*filter(None, own), *(extent for child in children for extent in child.extents)]
        holds_values = dictionary is not None or any(child.holds_values for child in children)
        return cls(kind, len(array), own, children, dictionary, extents, holds_values)

    def build(self, read: _Read) -> pa.Array:
        children = [child.build(read) for child in self.children]
        if isinstance(self.kind, pa.BaseExtensionType):
            return pa.ExtensionArray.from_storage(self.kind, children[0])
        return self.assemble(self.length, [extent and read(*extent) for extent in self.own], children)

    def assemble(self, length: int, buffers: list[pa.Buffer | None], children: list[pa.Array]) -> pa.Array:
        if self.dictionary is not None:
            return pa.DictionaryArray.from_buffers(self.kind, length, buffers, self.dictionary)
        return pa.Array.from_buffers(self.kind, length, buffers, children=children)


class UnreadBatch:
    def __init__(self, index: int, schema: pa.Schema, rows: int, columns: list[UnreadArray]) -> None:
        """`index` counts the batches of its file."""
        self.index, self.schema, self.rows, self.columns = index, schema, rows, columns
        self.extents = [extent for column in columns for extent in column.extents]
        self.size = sum(size for _, size in self.extents)

    @classmethod
    def over(cls, index: int, batch: pa.RecordBatch, stand_in: pa.Buffer, origin: int) -> "UnreadBatch":
        columns = [UnreadArray.over(column, stand_in, origin) for column in batch.columns]
        return cls(index, batch.schema, batch.num_rows, columns)

    def build(self, read: _Read) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays([column.build(read) for column in self.columns], schema=self.schema)

    def needs_slices(self, stored: OpenFile, largest: int) -> bool:
        return self.size > largest or (stored.access.cache is not None and self.rows > self._block_rows())

    def slices(self, stored: OpenFile, checker: BoundsChecker, largest: int, share: float) -> Iterator[Unit]:
        """Give units for runs of rows, since many writers put a whole table in one batch.

        Numbers, dates, text and dictionary indexes are fetched slice by slice. Nested columns and the
        long values of string views are not: they stay in the cache, or in the file's mapping.
        """
        if any(column.length != self.rows for column in self.columns):
            raise pa.ArrowInvalid("a column's length differs from its batch's")
        flat = {index: column for index, column in enumerate(self.columns) if is_flat(column.kind)}
        unsliced = [
            extent
            for index, column in enumerate(self.columns)
            for extent in (_long_values(column) if index in flat else column.extents)
        ]
        if stored.access.plan_only:
            reason = "nested columns and long string views of a large batch are not read by rows"
            yield Unit(stored.joined(unsliced), lambda _: [], share, whole_because=reason, is_streamed=True)
            kept, whole = {}, {}
        else:
            kept = {extent: stored.map_if_large(*extent) for extent in unsliced}
            whole = {
                index: checker.check_array(column.build(lambda *extent: kept[extent]))
                for index, column in enumerate(self.columns)
                if index not in flat
            }

        def decode(rows: range, cuts: dict[int, _Cut], parts: Parts) -> list[pa.RecordBatch]:
            if kept:
                stored.require_uncut()
            columns = {index: checker.check_array(cut.build(parts.read, kept)) for index, cut in cuts.items()}
            columns |= {index: column.slice(rows.start, len(rows)) for index, column in whole.items()}
            return [pa.RecordBatch.from_arrays([columns[i] for i in sorted(columns)], schema=self.schema)]

        is_cached = stored.access.cache is not None
        step = self.rows * min(largest, _SLICE_BYTES) // max(1, self.size)
        step = min(power_of_two(step), self._block_rows()) if is_cached else step
        step = max(1, step // _ROW_MULTIPLE) * _ROW_MULTIPLE
        for start in range(0, self.rows, step):
            rows = range(start, min(start + step, self.rows))
            cuts = {index: _Cut(stored, column, rows) for index, column in flat.items()}
            extents = stored.joined(extent for cut in cuts.values() for extent in cut.own if extent)
            unit = Unit(extents, functools.partial(decode, rows, cuts), share * len(rows) / self.rows)
            for cut in cuts.values() if is_cached else ():
                unit.blocks |= cut.blocks()
            yield unit

    def _block_rows(self) -> int:
        return min(
            (_block_rows(column) for column in self.columns if is_flat(column.kind)), default=_BLOCK_ROWS
        )


class _Cut:
    """Some rows of a flat column."""

    def __init__(self, stored: OpenFile, column: UnreadArray, rows: range) -> None:
        self._stored, self._column, self._rows = stored, column, rows
        validity, values, *data = (extent or (0, 0) for extent in column.own)
        self.own = [_items(validity, 1, rows.start, rows.stop) if validity[1] else None]
        if width := offset_width(column.kind):
            ends = (stored.read(*_items(values, 8 * width, row, row + 1)) for row in (rows.start, rows.stop))
            self._first, last = (int(np.frombuffer(end, f"i{width}")[0]) for end in ends)
            offsets = _items(values, 8 * width, rows.start, rows.stop + 1)
            self.own += offsets, _items(data[0], 8, self._first, last)
        else:
            bits = 128 if column.kind in VIEWS else column.kind.bit_width
            self.own.append(_items(values, bits, rows.start, rows.stop))

    def blocks(self) -> dict[Extent, Extent]:
        """Return the range around each extent that every budget and every mix of columns arrives at."""
        column, length = self._column, _block_rows(self._column)
        start = self._rows.start // length * length
        rows = range(start, min(start + length, column.length))
        around = column.own if len(rows) == column.length else _Cut(self._stored, column, rows).own
        return {
            extent: block
            for extent, block in zip(self.own, around, strict=False)
            # Offsets that are damaged may point outside their block.
            if extent and block and block[0] <= extent[0] and sum(extent) <= sum(block)
        }

    def build(self, read: _Read, kept: dict[Extent, pa.Buffer]) -> pa.Array:
        buffers: list[pa.Buffer] = [extent and read(*extent) for extent in self.own]
        if width := offset_width(self._column.kind):
            buffers[1] = pa.py_buffer(np.frombuffer(buffers[1], f"i{width}") - self._first)
        buffers += [kept[extent] for extent in _long_values(self._column)]
        return self._column.assemble(len(self._rows), buffers, [])


def whole_unit(stored: OpenFile, batches: list[UnreadBatch], checker: BoundsChecker, share: float) -> Unit:
    """Return a unit that fetches `batches` together."""

    def decode(parts: Parts) -> list[pa.RecordBatch]:
        return [checker.check(batch.build(parts.read), batch.index) for batch in batches]

    return Unit(stored.joined(extent for batch in batches for extent in batch.extents), decode, share)


def extent_of(buffer: pa.Buffer, stand_in: pa.Buffer, origin: int) -> Extent:
    """Return where `buffer` lies in a file whose byte `origin` the first of `stand_in` stands for."""
    start = buffer.address - stand_in.address
    if not buffer.size:
        return 0, 0
    if not 0 <= start < stand_in.size:
        raise ElsewhereError
    return origin + start, buffer.size


def _items(buffer: Extent, bits: int, start: int, stop: int) -> Extent:
    start, stop = start * bits // 8, -(-stop * bits // 8)
    if not 0 <= start <= stop <= buffer[1]:
        raise pa.ArrowInvalid("a column reaches outside its buffer")
    return (buffer[0] + start, stop - start) if stop > start else (0, 0)


def _long_values(column: UnreadArray) -> list[Extent]:
    return [extent or (0, 0) for extent in column.own[2:]] if column.kind in VIEWS else []


def _block_rows(column: UnreadArray) -> int:
    size = sum(size for _, size in column.extents) - sum(size for _, size in _long_values(column))
    return max(_ROW_MULTIPLE, min(_BLOCK_ROWS, power_of_two(_BLOCK_BYTES * column.length // max(1, size))))


def is_flat(kind: pa.DataType) -> bool:
    return is_fixed_width(kind) or pa.types.is_dictionary(kind) or kind in VIEWS or offset_width(kind) > 0


def _children(array: pa.Array) -> list[pa.Array]:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return [array.storage]
    if kind.num_fields == 0:
        return []
    if pa.types.is_struct(kind) or pa.types.is_union(kind):
        return [array.field(index) for index in range(kind.num_fields)]
    return [array.run_ends, array.values] if pa.types.is_run_end_encoded(kind) else [array.values]
