"""SQL over files: DuckDB computes, and its plan says what to prefetch."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import overload

import duckdb
import pyarrow as pa

from memferry.base import Size, StrPath, to_bytes
from memferry.cache.entries import Cache
from memferry.query import outputs, text
from memferry.query.database import Connection, Lease, has_own_reader, identifier, interruptibly, own_reader
from memferry.query.duck_source import BLANK, TableSource, select_as_arrow
from memferry.query.head_start import ExpectedScan, HeadStarts
from memferry.query.open_file import Access
from memferry.query.pipeline import DEFAULT_BUDGET, Allowance
from memferry.query.references import References, find_references
from memferry.query.sources import Format
from memferry.query.table import FileTable
from memferry.query.unread import is_flat

Tables = Mapping[str, object]


@overload
def sql(
    query: str,
    tables: Tables | None = None,
    *,
    budget: Size | None = None,
    cache: Cache | None = None,
    output: None = None,
) -> pa.Table: ...
@overload
def sql(
    query: str,
    tables: Tables | None = None,
    *,
    budget: Size | None = None,
    cache: Cache | None = None,
    output: StrPath,
) -> None: ...
def sql(
    query: str,
    tables: Tables | None = None,
    *,
    budget: Size | None = None,
    cache: Cache | None = None,
    output: StrPath | None = None,
) -> pa.Table | None:
    """Run `query` with DuckDB, and return its result.

    tables: names for files: a path, a glob, a folder or a list of those. Arrow tables and data frames
        may stand beside them. A query may also name a path in quotes.
    budget: bounds memory. A quarter, up to 256 MiB, is for prefetching, and DuckDB gets the rest.
    cache: keeps the columns that are read from Arrow and Parquet files, for later queries.
    output: streams the result to this .parquet, .arrow, .arrows, .csv or .json file, and returns None.

    >>> sql("select sum(a)::int as total from t", {"t": pa.table({"a": [1, 2]})}).to_pylist()
    [{'total': 3}]
    """
    file_format = None if output is None else outputs.format_for(output)
    with opened(query, tables, budget, access=Access(cache)) as session:
        if output is None or file_format is None:
            return interruptibly(session.connection, session.to_table)
        outputs.write(session.connection, session.sql, output, file_format)
        return None


@dataclasses.dataclass
class Session:
    """A connection on which the tables of one query are registered."""

    connection: Connection
    references: References
    tables: dict[str, FileTable] = dataclasses.field(default_factory=dict)
    sources: dict[str, TableSource] = dataclasses.field(default_factory=dict)

    @property
    def sql(self) -> str:
        return self.references.sql

    def to_table(self) -> pa.Table:
        if self.references.is_one_select:
            return select_as_arrow(self.connection, self.sql)
        result = self.connection.sql(self.sql)
        return pa.table({}) if result is None else result.to_arrow_table()


@contextlib.contextmanager
def opened(
    query: str,
    tables: Tables | None,
    budget: Size | None = None,
    on_read: Callable[[int], None] | None = None,
    *,
    access: Access,
) -> Iterator[Session]:
    """Give a session for `query`. `on_read` hears, on any thread, each count of bytes that was read.

    For a plan, every table but text is a source, and its columns' names in the plan say which.
    """
    if not isinstance(tables, Mapping | None):
        raise TypeError(f'tables maps names to sources, as in {{"t": "file.arrow"}}, not {tables!r:.60}')
    if "\0" in query:
        raise ValueError("the query holds a NUL character")
    total = None if budget is None else to_bytes(budget, "budget")
    ours = DEFAULT_BUDGET if total is None else min(DEFAULT_BUDGET, total // 4)
    head_starts = HeadStarts(Allowance(ours, on_read, bursts=True))
    with Lease() as lease:
        references = find_references(lease.connection, query)
        lease.reusable = references.names is not None
        if references.names == [] and not lease.connection.extract_statements(query):
            raise ValueError("the query is empty")
        session = Session(lease.connection, references)
        try:
            for name, source in _named(tables or {}, references.names, references.paths).items():
                if isinstance(source, str | os.PathLike | list | tuple):
                    session.tables[name] = FileTable(source, access, references.mentions(name))
                else:
                    lease.connection.register(name, source)
            own = filter(has_own_reader, session.tables.values())
            parquet = [table for table in own if table.format is Format.PARQUET]
            if parquet and not references.opens_files:
                lease.cache_parquet_metadata([path for table in parquet for path in table.files])
            for name in session.tables:
                _register(session, name, head_starts)
            if total is not None:
                lease.limit_memory(total - ours if session.sources else total)
            if not access.plan_only:
                head_starts.begin(_expected_scans(session))
            yield session
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            raise next((source.error for source in session.sources.values() if source.error), error) from None
        finally:
            # First, so that no thread of DuckDB's is inside a scan.
            lease.connection.interrupt()
            lease.connection.close()
            head_starts.close()
            for source in session.sources.values():
                source.close()


def _named(tables: Tables, mentioned: list[str] | None, paths: list[str]) -> dict[str, object]:
    """Return the tables to register: those given, and the quoted paths that the query reads."""
    named = dict(tables)
    given = {name.lower() for name in named}
    for path in paths:
        is_path = os.path.lexists(path) or re.search("[./*]", path)
        if is_path and path.lower() not in given and "://" not in path:
            named[path] = path
    seen: dict[str, str] = {}
    for name in named:
        if seen.setdefault(name.lower(), name) != name:
            raise ValueError(f"SQL cannot tell {name!r} from {seen[name.lower()]!r}; give them other names")
    used = {name.lower() for name in mentioned or ()}
    # If a name matches nothing, DuckDB needs the others to suggest one, or the query reaches it indirectly.
    if not used or not used <= seen.keys():
        return named
    return {name: source for name, source in named.items() if name.lower() in used}


def _is_read_by_name(name: str, table: FileTable, references: References) -> bool:
    """Return whether the query names a column that DuckDB will have to read.

    A filter that the source applies, on folders or on Parquet, may leave it needing none.
    """
    return table.format is not Format.PARQUET and bool(
        references.named_among(name, table.stored_schema.names)
    )


def _register(session: Session, name: str, head_starts: HeadStarts) -> None:
    connection, table = session.connection, session.tables[name]
    for_plan, references = table.access.plan_only, session.references
    joins = references.joins
    if table.is_text:
        rows = text.rows_of(table, connection)
    elif has_own_reader(table) and not for_plan:
        rows = own_reader(table)
    elif joins and not for_plan and _is_read_by_name(name, table, references):
        # A view takes milliseconds, and is only there for a scan that needs no column.
        session.sources[name] = TableSource(table, connection, head_starts, joins=joins, blank=False)
        connection.register(name, session.sources[name])
        return
    else:
        prefix = f"{len(session.sources)}:" if for_plan else ""
        session.sources[name] = TableSource(table, connection, head_starts, joins=joins, prefix=prefix)
        hidden = f"memferry source {len(session.sources)}"
        connection.register(hidden, session.sources[name])
        columns = f"* exclude ({identifier(prefix + BLANK.name)})"
        rows = f"(select {columns} from {identifier(hidden)})"
        if for_plan:
            rows = rf"(select columns('(?s)^\d+:(.*)$') as '\1' from {rows})"
    connection.execute(f"create temporary view {identifier(name)} as from {rows}")


def _expected_scans(session: Session) -> list[ExpectedScan]:
    """Guess a join's scans from the names in it. The smaller come first, as they tend to in DuckDB."""
    references, scans = session.references, []
    mentions = [name.lower() for name in references.names or ()]
    file_scans = sum(mentions.count(name.lower()) for name in session.tables)
    if file_scans < 2 or not references.is_one_select or references.has_star:
        return []
    for name, source in sorted(session.sources.items(), key=lambda pair: pair[1].rows() or 0):
        table, schema = source.table, source.table.stored_schema
        columns = references.named_among(name, schema.names) if name.lower() in mentions else ()
        # A filter on folders might skip the files, a wrong guess would crowd a cache, and planning may
        # read a nested column whole.
        is_plain = table.format is Format.ARROW_FILE and not table.partitions and table.access.cache is None
        if columns and is_plain and all(is_flat(schema.field(column).type) for column in columns):
            scans.append((table, columns))
    return scans
