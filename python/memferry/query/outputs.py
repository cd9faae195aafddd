"""Streams a query's result to a file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import duckdb
import pyarrow as pa

from memferry.base import StrPath, naming, replacing
from memferry.query.database import Connection, identifier, interruptibly, literal
from memferry.query.sources import Format, format_by_name

_COMPRESSORS = {".gz": "gzip", ".zst": "zstd"}

# Where a formula could start. A spreadsheet that expects another separator also begins a cell after each of
# those, and one may drop blanks and quotes. The last four signs are the full-width forms.
_FORMULA = '(^|[;\t\r\n])([\\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])'
_AS_TEXT = r"\1'\2"


def format_for(path: StrPath) -> Format:
    found = format_by_name(path)
    if found is None or (
        found not in (Format.CSV, Format.JSON) and Path(path).suffix.lower() in _COMPRESSORS
    ):
        raise ValueError(
            f"cannot tell a format from the name {path}; end it in .parquet, .arrow, .csv or .json"
        )
    return found


def _batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except OSError as error:
        # Arrow's stream interface keeps only the text of DuckDB's error, which starts with its kind.
        kinds = {"IO": duckdb.IOException, "Out of Memory": duckdb.OutOfMemoryException}
        raise kinds.get(str(error).partition(" Error")[0], duckdb.Error)(str(error)) from None


def is_number(kind: duckdb.sqltypes.DuckDBPyType) -> bool:
    return kind.id.endswith(("int", "integer", "decimal", "double", "float"))


def write(
    connection: Connection, sql: str, path: StrPath, file_format: Format, *, escape_formulas: bool = False
) -> None:
    """Write the result of `sql`. An earlier file at `path` stays until the new one is whole."""

    def run() -> None:
        result = connection.sql(sql)
        if result is None:
            raise ValueError("the query gives no rows to write")
        if escape_formulas:
            result = _without_formulas(connection, result)
        if file_format is Format.PARQUET:
            result = _with_exact_sums(connection, result)
        _write(connection, result, temporary, path, file_format)

    with replacing(os.path.expanduser(path)) as temporary:
        interruptibly(connection, run)


def _without_formulas(connection: Connection, result: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """Put an apostrophe before each name and value that a spreadsheet would compute. Numbers stay."""
    columns = []
    for position, (name, kind) in enumerate(zip(result.columns, result.types, strict=True), 1):
        text = f"regexp_replace(#{position}::varchar, {literal(_FORMULA)}, {literal(_AS_TEXT)}, 'g')"
        header = identifier(re.sub(_FORMULA, _AS_TEXT, name))
        columns.append(f"{f'#{position}' if is_number(kind) else text} as {header}")
    return _select(connection, columns, result)


def _with_exact_sums(connection: Connection, result: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """A sum of integers has 128 bits, which DuckDB would write to Parquet as a double."""
    casts = ["::decimal(38, 0)" if kind.id in ("hugeint", "uhugeint") else "" for kind in result.types]
    if not any(casts):
        return result
    pairs = enumerate(zip(casts, result.columns, strict=True), 1)
    columns = [f"#{position}{cast} as {identifier(name)}" for position, (cast, name) in pairs]
    return _select(connection, columns, result)


def _select(
    connection: Connection, columns: list[str], result: duckdb.DuckDBPyRelation
) -> duckdb.DuckDBPyRelation:
    connection.register("memferry unconverted", result)
    return connection.sql(f'select {", ".join(columns)} from "memferry unconverted"')


def _write(
    connection: Connection,
    result: duckdb.DuckDBPyRelation,
    temporary: Path,
    path: StrPath,
    file_format: Format,
) -> None:
    if file_format in (Format.ARROW_FILE, Format.ARROW_STREAM):
        reader = result.to_arrow_reader()
        new = pa.ipc.new_file if file_format is Format.ARROW_FILE else pa.ipc.new_stream
        with naming(path), new(temporary, reader.schema) as writer:
            for batch in _batches(reader):
                writer.write_batch(batch)
        return
    options = [f"format {file_format.name}", "use_tmp_file false"]
    suffixes = [suffix.lower() for suffix in Path(path).suffixes[-2:]] or [""]
    if suffixes[-1] in _COMPRESSORS:
        options.append(f"compression {_COMPRESSORS[suffixes.pop()]}")
    if file_format is Format.CSV and suffixes[-1:] == [".tsv"]:
        options.append("delimiter '\t'")
    if file_format is Format.JSON and suffixes[-1:] not in ([".jsonl"], [".ndjson"]):
        options.append("array true")
    connection.register("memferry result", result)
    try:
        connection.execute(f'copy "memferry result" to {literal(str(temporary))} ({", ".join(options)})')
    except duckdb.IOException as error:
        raise duckdb.IOException(str(error).replace(str(temporary), os.fspath(path))) from None
