"""CSV and JSON as Arrow batches, by DuckDB's readers."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from memferry.query.database import Lease, own_reader
from memferry.query.sources import Format
from memferry.query.table import FileTable


def schema_of(table: FileTable) -> pa.Schema:
    with Lease() as lease:
        schema = lease.connection.sql(f"from {own_reader(table)} limit 0").to_arrow_table().schema
    if table.format is Format.CSV:
        check_was_split(table, schema.names[0])
    return schema


def check_was_split(table: FileTable, first_column: str) -> None:
    """Where a CSV file's lines differ in their number of fields, DuckDB takes each line as one value."""
    path = table.files[0]
    if not re.search("[,;\t|]", first_column) or re.search(r"\.txt(\.\w+)?$", path.lower()):
        return
    with pa.input_stream(path) as file:
        start = file.read(len(first_column.encode()) + 16).decode("utf-8-sig", "replace")
    if start.splitlines()[0].strip() == first_column:
        raise ValueError(
            f"the lines of {path} differ in their number of fields, or one holds only blanks; "
            "mend it, or query read_csv(PATH, delim = ',', null_padding = true)"
        )


def batches_of(table: FileTable, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
    distinct = sorted(set(columns))
    chosen = ", ".join(f"#{column + 1}" for column in distinct or [0])
    with Lease() as lease:
        for batch in lease.connection.sql(f"select {chosen} from {own_reader(table)}").to_arrow_reader():
            yield batch.select([distinct.index(column) for column in columns])
