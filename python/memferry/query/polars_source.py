"""Files as a Polars LazyFrame, whose plan says what to prefetch."""

from collections.abc import Iterator

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from memferry.base import Size, to_bytes
from memferry.cache.entries import Cache
from memferry.query.open_file import Access, OpenFile
from memferry.query.pipeline import DEFAULT_BUDGET, Allowance
from memferry.query.scan import batches_of, schema_of
from memferry.query.sources import Format, Source, partitions
from memferry.query.table import FileTable, column_numbers


def scan_polars(source: Source, *, budget: Size | None = None, cache: Cache | None = None) -> pl.LazyFrame:
    """Return a LazyFrame over a path, a glob, a folder or a list of those.

    Parquet, and an Arrow file that is all resident, go to Polars' own readers, which are faster there.
    budget: bounds the memory of the batches in flight.
    cache: keeps the columns that are read, for later queries. Polars' own readers cannot use it.
    """
    table = FileTable(source, Access(cache, copy=True))  # A frame must not change with the file.
    size = DEFAULT_BUDGET if budget is None else to_bytes(budget, "budget")
    if table.format is Format.PARQUET and cache is None:
        partitioned = not table.is_one_file and bool(partitions(table.files))
        return pl.scan_parquet(table.files, glob=False, hive_partitioning=partitioned)
    schema = schema_of(table)
    if (
        budget is None
        and cache is None
        and table.format is Format.ARROW_FILE
        and table.is_one_file
        and _is_resident(table.files[0])
    ):
        return pl.scan_ipc(table.files[0], glob=False, hive_partitioning=False)

    def read(
        with_columns: list[str] | None, predicate: pl.Expr | None, n_rows: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        wanted = schema.names if with_columns is None else with_columns
        tested = [] if predicate is None else predicate.meta.root_names()
        columns = column_numbers(schema, list(dict.fromkeys([*wanted, *tested])))
        # n_rows counts the rows before the predicate, so then no file may be skipped.
        files = None if predicate is None or n_rows is not None else _files_where(table, predicate)
        for batch in batches_of(table.for_new_pass(), columns, Allowance(size), files):
            frame = pl.DataFrame(batch) if columns else pl.DataFrame(height=batch.num_rows)
            if n_rows is not None:
                frame = frame.head(n_rows)
                n_rows -= frame.height
            frame = frame if predicate is None else frame.filter(predicate)
            yield frame[wanted] if wanted else frame.drop(frame.columns)
            if n_rows == 0:
                return

    return register_io_source(
        read, schema=pl.DataFrame(pa.Table.from_batches([], schema)).schema, explain_name="memferry"
    )


def _is_resident(path: str) -> bool:
    stored = OpenFile(path, Access())
    return stored.in_place([(0, stored.size)])


def _files_where(table: FileTable, predicate: pl.Expr) -> list[int] | None:
    """Return the files that meet a predicate on folder names alone."""
    names = set(predicate.meta.root_names())
    if table.is_text or not names or not names <= table.partitions.keys():
        return None
    meets = pl.DataFrame(pa.table(table.partitions)).select(predicate).to_series()
    return [number for number, met in enumerate(meets) if met]
