"""Queries from a path to an answer, on cold and on warm files."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

import memferry
from memferry import _core
from memferry.cli.bench import data
from memferry.cli.bench.queries import FILTER_AND_SUM, TPCH, Query
from memferry.cli.bench.race import Answer, Case, Row, Settings, evict, race, warm
from memferry.query import notes
from memferry.query.database import literal
from memferry.query.open_file import Access
from memferry.query.pipeline import Allowance
from memferry.query.table import FileTable, column_numbers

Files = dict[str, Path]
Contenders = dict[str, Callable[[], Answer]]


def cold_cases(settings: Settings) -> list[Case]:
    return [functools.partial(_cold, query, files, settings.rounds) for query, files in _on_arrow(settings)]


def cases(settings: Settings) -> list[Case]:
    found = cold_cases(settings)

    def add(case: str, contenders: Contenders, before: Callable[[list[Path]], None], files: Files) -> None:
        scene = functools.partial(before, list(files.values()))
        found.append(functools.partial(race, "query", case, contenders, settings.rounds, scene))

    for query, files in _on_arrow(settings):
        contenders = _arrow_contenders(query, files)
        add(f"{query.name}, warm", contenders, warm, files)
        repeated = {who: functools.partial(_five_times, run) for who, run in contenders.items()}
        add(f"{query.name}, five runs from cold", dict(repeated), make_cold, files)
        found.append(functools.partial(_five_evicted_runs, query, files, settings.rounds))
    for query in TPCH:
        files = {table: data.tpch(settings, table, "parquet") for table in query.tables}
        for state, before in (("cold", make_cold), ("warm", warm)):
            for function, contenders in _parquet_contenders(query, files).items():
                add(f"{query.name}, Parquet, {function}, {state}", contenders, before, files)
    return found


def _on_arrow(settings: Settings) -> Iterator[tuple[Query, Files]]:
    for query in TPCH:
        yield query, {table: data.tpch(settings, table, "arrow") for table in query.tables}
    yield FILTER_AND_SUM, {"t": data.filter_and_sum(settings)}


def _cold(query: Query, files: Files, rounds: int) -> list[Row]:
    contenders = {**_arrow_contenders(query, files), "limit": _read_needed_bytes(query, files)}
    return race("query", f"{query.name}, cold", contenders, rounds, lambda: make_cold(files.values()))


def _five_evicted_runs(query: Query, files: Files, rounds: int) -> list[Row]:
    """Time a repeated query on a machine whose page cache is taken by other work between the runs."""
    needed = sum(sum(plan.routes.values()) for plan in memferry.explain(query.sql, files))
    capacity = min(2 * needed + (16 << 20), memferry.machine().available_memory() // 2)
    cache = memferry.Cache("fast", capacity)
    peers = _arrow_contenders(query, files)
    contenders = {"memferry, no cache": peers.pop("memferry"), **peers}
    contenders = {"memferry": lambda: _with_memferry(query.sql, files, cache), **contenders}

    def start() -> None:
        cache.clear()
        make_cold(files.values())

    case = f"{query.name}, five runs, evicted between"
    return race("query", case, contenders, rounds, start, between=[lambda: evict(files.values())] * 4)


def make_cold(paths: Iterable[Path]) -> None:
    """Set the scene of a first query: nothing in the page cache, and no notes on any file."""
    notes.forget_all()
    evict(paths)


def _five_times(run: Callable[[], Answer]) -> Answer:
    return [run() for _ in range(5)][-1]


def _with_memferry(sql: str, files: Files, cache: memferry.Cache | None = None) -> Answer:
    table = memferry.sql(sql, files, cache=cache)
    return [value for row in zip(*table.to_pydict().values(), strict=True) for value in row]


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    """Return the peers' database: started once, as memferry's is, and likewise holding no file's bytes."""
    database = duckdb.connect(config={"enable_external_file_cache": False})
    return database.execute("set global parquet_metadata_cache = true")


def _with_duckdb(sql: str, files: Files, open_table: Callable[[Path], object]) -> Answer:
    with _database().cursor() as connection:
        for name, path in files.items():
            connection.register(name, open_table(path))
        return [value for row in connection.execute(sql).fetchall() for value in row]


def _with_duckdb_on_parquet(query: Query, files: Files) -> Answer:
    # A common table expression is inlined, so each file is opened once, as if the query named it.
    named = ", ".join(
        f"{name} as not materialized (from {literal(str(path))})" for name, path in files.items()
    )
    return [value for row in _database().execute(f"with {named} {query.sql}").fetchall() for value in row]


def _with_polars(query: Query, files: Files, scan: Callable[[Path], pl.LazyFrame]) -> Answer:
    frame = query.polars(*map(scan, files.values())).collect(engine="streaming")
    return [value for row in frame.rows() for value in row]


def beside_duckdb(sql: str, files: Files) -> Contenders:
    """Return memferry, and DuckDB's two ways to read Arrow files. A table may be a folder of them."""

    def mapped(path: Path) -> pa.Table:
        parts = sorted(path.iterdir()) if path.is_dir() else [path]
        return pa.concat_tables(pa.ipc.open_file(pa.memory_map(str(part))).read_all() for part in parts)

    return {
        "memferry": lambda: _with_memferry(sql, files),
        "DuckDB on pyarrow.dataset": lambda: _with_duckdb(
            sql, files, lambda path: ds.dataset(path, format="ipc")
        ),
        "DuckDB on a memory map": lambda: _with_duckdb(sql, files, mapped),
    }


def _arrow_contenders(query: Query, files: Files) -> Contenders:
    return {**beside_duckdb(query.sql, files), "Polars": lambda: _with_polars(query, files, pl.scan_ipc)}


def _parquet_contenders(query: Query, files: Files) -> dict[str, Contenders]:
    return {
        "sql": {
            "memferry": lambda: _with_memferry(query.sql, files),
            "DuckDB": lambda: _with_duckdb_on_parquet(query, files),
        },
        "scan_polars": {
            "memferry": lambda: _with_polars(query, files, memferry.scan_polars),
            "Polars": lambda: _with_polars(query, files, pl.scan_parquet),
        },
    }


def _read_needed_bytes(query: Query, files: Files) -> Callable[[], None]:
    """Return a run that is told the needed ranges, reads them directly, and computes nothing."""
    reads = []
    for plan in memferry.explain(query.sql, files):
        # Otherwise the plan would name no ranges for what happens to be resident now.
        table = FileTable(files[plan.table], Access(copy=True, plan_only=True))
        jobs = table.jobs(column_numbers(table.schema, plan.columns), Allowance().largest_unit)
        reads.append((files[plan.table], [job.unit.extents for job in jobs]))

    def run() -> None:
        for path, units in reads:
            file = _core.File.open(path)
            window: collections.deque[_core.Fetch] = collections.deque()
            for extents in units:
                window.append(_core.Fetch(file, extents, _core.Route.direct))
                if len(window) * sum(size for _, size in extents) > 48 << 20:
                    window.popleft().wait()
            for fetch in window:
                fetch.wait()

    return run
