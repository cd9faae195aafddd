"""A pyarrow expression as a filter on a table: what it needs, what it skips and what it keeps."""

import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from memferry.query.table import FileTable, select
from memferry.query.unit import Reader

_PLAIN = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class RowFilter:
    def __init__(self, condition: "pa.compute.Expression", schema: pa.Schema, columns: list[int]) -> None:
        """`schema` is the table's, and `columns` are those to give."""
        self._condition, self._schema = condition, schema
        self._tested = _columns_in(condition, _without_views(schema))
        self._kept = list(range(len(columns)))
        self.columns_to_read = columns + [column for column in self._tested if column not in columns]

    def apply(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Give the wanted rows and columns of batches of `columns_to_read`."""
        schema = select(self._schema, self.columns_to_read)
        plain = _without_views(schema)
        has_views = not plain.equals(schema)
        for batch in batches:
            table = pa.Table.from_batches([batch])
            if not has_views:
                kept = table.filter(self._condition).select(self._kept)
            else:
                kept = table.cast(plain).filter(self._condition).select(self._kept)
                kept = kept.cast(table.select(self._kept).schema) if self._kept else kept
            yield from kept.to_batches()

    def skip_row_groups(self, table: FileTable, reader: Reader) -> bool:
        """Tell a Parquet reader to leave out what its statistics rule out. Return whether there is any."""
        from memferry.query.parquet import ParquetReader

        # Statistics leave out NaN, which fails every plain comparison but may meet anything else.
        kinds = " ".join(str(self._schema.field(column).type) for column in self._tested)
        if re.search("float|double", kinds) and re.search(r"!=|\w\(", str(self._condition)):
            return False
        if not isinstance(reader, ParquetReader) or not reader.schema.equals(table.stored_schema):
            return False
        return reader.skip_by_statistics(self._condition, self._schema)


def _without_views(schema: pa.Schema) -> pa.Schema:
    """pyarrow cannot filter string views, which are how Polars saves all text."""

    def plain(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(kind):
            return pa.dictionary(kind.index_type, plain(kind.value_type), kind.ordered)
        if pa.types.is_struct(kind):
            return pa.struct([field.with_type(plain(field.type)) for field in kind])
        if pa.types.is_large_list(kind):
            return pa.large_list(kind.value_field.with_type(plain(kind.value_type)))
        return _PLAIN.get(kind, kind)

    return pa.schema([field.with_type(plain(field.type)) for field in schema])


def _columns_in(condition: "pa.compute.Expression", schema: pa.Schema) -> list[int]:
    """Return the columns that `condition` cannot do without; pyarrow does not list them."""
    import pyarrow.compute as pc

    if not isinstance(condition, pc.Expression):
        raise TypeError(f"filter takes a pyarrow expression, such as pc.field('a') < 50, not {condition!r}")
    empty = pa.Table.from_batches([], schema)

    def binds(columns: list[int]) -> bool:
        try:
            empty.select(columns).filter(condition)
        except pa.ArrowException:
            return False
        return True

    try:
        empty.filter(condition)
    except pa.ArrowException as error:
        raise ValueError(f"the filter does not fit the table: {str(error).splitlines()[0]}") from None
    named = [number for number, name in enumerate(schema.names) if name in str(condition)]
    if "FieldPath(" in str(condition) or not binds(named):
        raise ValueError("the filter must refer to columns by name")
    return [number for number in named if not binds([other for other in named if other != number])]
