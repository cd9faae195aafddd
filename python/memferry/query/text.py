"""CSV and JSON as Arrow batches, by DuckDB's readers."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from memferry.query.database import Lease, own_reader
from memferry.query.table import FileTable


def schema_of(table: FileTable) -> pa.Schema:
    with Lease() as lease:
        return lease.connection.sql(f"from {own_reader(table)} limit 0").to_arrow_table().schema


def batches_of(table: FileTable, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
    distinct = sorted(set(columns))
    chosen = ", ".join(f"#{column + 1}" for column in distinct or [0])
    with Lease() as lease:
        for batch in lease.connection.sql(f"select {chosen} from {own_reader(table)}").to_arrow_reader():
            yield batch.select([distinct.index(column) for column in columns])
