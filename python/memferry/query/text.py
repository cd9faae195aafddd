"""CSV and JSON by DuckDB's readers, kept from their silent mistakes."""

import os
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from memferry.query import sources
from memferry.query.database import Connection, Lease, identifier, literal, own_reader
from memferry.query.sources import Format
from memferry.query.table import FileTable

_JSON_SAMPLED_WHOLE = 32 << 20


def rows_of(table: FileTable, connection: Connection) -> str:
    """Return SQL for the rows. DuckDB would round a fraction that follows a sample of whole numbers."""
    if table.format is Format.JSON:
        is_small = sum(map(os.path.getsize, table.files)) <= _JSON_SAMPLED_WHOLE
        return own_reader(table, *["sample_size = -1", "maximum_sample_files = -1"] * is_small)
    options = ["header = true"] * _has_index_of_pandas(table.files[0])
    sampled = connection.execute(f"describe from {own_reader(table, *options)}").fetchall()
    _check_was_split(table, sampled[0][0])
    from_folders = {} if table.is_one_file else sources.partitions(table.files)
    whole = [name for name, kind, *_ in sampled if kind == "BIGINT" and name not in from_folders]
    if not whole:
        return own_reader(table, *options)
    as_text = "types = {" + ", ".join(f"{literal(name)}: 'varchar'" for name in whole) + "}"
    checked = ", ".join(map(_as_whole_number, whole))
    return f"(select * replace ({checked}) from {own_reader(table, *options, as_text)})"


def _as_whole_number(name: str) -> str:
    value = identifier(name)
    cause = f"column {name!r} begins with whole numbers but later has "
    advice = "; query read_csv(PATH, sample_size = -1)"
    return (
        f"case when contains({value}, '.') and {value}::double % 1 <> 0 "
        f"then error({literal(cause)} || {value} || {literal(advice)}) else {value}::bigint end as {value}"
    )


def _has_index_of_pandas(path: str) -> bool:
    """Above columns of text, DuckDB would take a header whose first name is empty for a row."""
    with pa.input_stream(path) as file:
        header, _, rows = file.read(4096).partition(b"\n")
    return bool(header.startswith(b",") and rows.startswith(b"0,"))


def _check_was_split(table: FileTable, first_column: str) -> None:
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


def schema_of(table: FileTable) -> pa.Schema:
    with Lease() as lease:
        return (
            lease.connection.sql(f"from {rows_of(table, lease.connection)} limit 0").to_arrow_table().schema
        )


def batches_of(table: FileTable, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
    distinct = sorted(set(columns))
    chosen = ", ".join(f"#{column + 1}" for column in distinct or [0])
    with Lease() as lease:
        rows = rows_of(table, lease.connection)
        for batch in lease.connection.sql(f"select {chosen} from {rows}").to_arrow_reader():
            yield batch.select([distinct.index(column) for column in columns])
