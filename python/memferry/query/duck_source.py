"""A FileTable as a source of DuckDB's Arrow scan, which says what columns each scan needs.

The source protocol is not public, so pyproject.toml holds DuckDB to the versions tested. The public way,
a Dataset, would make pyarrow apply the filters, which is slower, and could give no row count for joins.
"""

import contextlib
import functools
import operator
import threading
import time
from collections.abc import Generator, Iterator, Sequence

import pyarrow as pa
from duckdb import _seam
from duckdb._sources import ArrowScanSource, nodes
from duckdb._sources.to_arrow import nan_may_satisfy, to_arrow

from memferry import _core
from memferry.query.database import Connection, identifier
from memferry.query.head_start import HeadStarts
from memferry.query.row_filter import RowFilter
from memferry.query.sources import Format
from memferry.query.table import FileTable, select
from memferry.query.unit import blaming

# DuckDB reads the first column when it needs none, as for count(*). This one, which a view hides, is free.
BLANK = pa.field("memferry blank column", pa.null())


def select_as_arrow(connection: Connection, sql: str) -> pa.Table:
    """Run one SELECT. The public way, through a relation, would bind it twice."""
    return _seam.submit(connection, sql, None, "arrow", _seam.DEFAULT_BATCH_SIZE).arrow_table()


def names_in_sql(schema: pa.Schema) -> list[str]:
    """DuckDB names a column that has no name by its position, which BLANK would shift."""
    return [name or f"v{position}" for position, name in enumerate(schema.names)]


class TableSource(ArrowScanSource):
    schema_is_stable = True

    def __init__(
        self,
        table: FileTable,
        connection: Connection,
        head_starts: HeadStarts,
        *,
        joins: bool,
        prefix: str = "",
        blank: bool = True,
    ) -> None:
        """`joins` says whether the row count is worth finding. `prefix` goes before each column's name.
        `blank` makes BLANK the first column.
        """
        super().__init__(table)
        self.table = table
        self.error: BaseException | None = None  # DuckDB passes on only the text of an error.
        self._connection = connection
        self._head_starts = head_starts
        self.allowance = head_starts.allowance
        self._rows = table.count_rows() if joins else None
        self._prefix = prefix
        self._blanks = int(blank)
        named = zip(table.schema, names_in_sql(table.schema), strict=True)
        fields = [BLANK] * blank + [field.with_name(name) for field, name in named]
        self._schema = pa.schema([field.with_name(prefix + field.name) for field in fields])
        self._scans: list[Generator[pa.RecordBatch, None, None]] = []

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.stream(None, ())[0]

    def rows(self) -> int | None:
        return self._rows

    def accepts(self, predicate: nodes.Node) -> bool:
        """Take the predicates that save reads: on folder names alone, or ruling out Parquet row groups."""
        # DuckDB renames a column whose name differs from another only by case.
        distinct = len({name.lower() for name in self._schema.names}) == len(self._schema)
        return distinct and (self._is_on_folders(predicate) or self._skips_row_groups(predicate))

    def stream(self, columns: Sequence[int] | None, filters: Sequence[nodes.Node]) -> tuple[object, bool]:
        wanted = list(range(len(self._schema)) if columns is None else columns)
        schema = select(self._schema, wanted)
        self._scans.append(self._scan(wanted, filters))
        reader = pa.RecordBatchReader.from_batches(schema, self._scans[-1])
        return reader.__arrow_c_stream__(), columns is not None

    def close(self) -> None:
        """Stop the scans that DuckDB left unfinished."""
        for scan in self._scans:
            scan.close()
        self._scans.clear()

    def files_where(self, conditions: Sequence[str]) -> list[int] | None:
        """Return the files whose folder names meet these SQL conditions, as DuckDB judges them."""
        if not conditions:
            return None
        columns = {self._prefix + key: values for key, values in self.table.partitions.items()}
        with self._connection.cursor() as cursor:
            cursor.register("files", pa.table({**columns, BLANK.name: range(len(self.table.files))}))
            query = (
                f"select {identifier(BLANK.name)} from files where ({') and ('.join(conditions)}) order by 1"
            )
            return [number for (number,) in cursor.execute(query).fetchall()]

    def _is_on_folders(self, predicate: nodes.Node) -> bool:
        return _columns_of(predicate) <= {self._prefix + key for key in self.table.partitions}

    def _skips_row_groups(self, predicate: nodes.Node) -> bool:
        """Judge by the first file and the last. Other predicates are left to DuckDB, which is faster."""
        table = self.table
        if table.format is not Format.PARQUET or table.access.plan_only:
            return False
        try:
            row_filter = RowFilter(to_arrow(predicate, table.schema), table.schema, [])
        except (nodes.Untranslatable, ValueError):
            return False
        if nan_may_satisfy(predicate, table.schema):
            return False
        for number in {0, len(table.files) - 1}:
            # The scan will meet any damage again, and name it.
            with contextlib.suppress(ValueError, OSError), blaming(table.files[number]):
                if row_filter.skip_row_groups(table, table.reader(number)):
                    return True
        return False

    def _batches(self, columns: list[int], filters: Sequence[nodes.Node]) -> Iterator[pa.RecordBatch]:
        table = self.table
        if not filters and (started := self._head_starts.take(table, columns)):
            return started
        files = self.files_where([one.fragment() for one in filters if self._is_on_folders(one)])
        on_rows = [to_arrow(one, table.schema) for one in filters if not self._is_on_folders(one)]
        if not on_rows:
            return table.batches(columns, self.allowance, files)
        rows = RowFilter(functools.reduce(operator.and_, on_rows), table.schema, columns)
        skip = functools.partial(rows.skip_row_groups, table)
        return rows.apply(table.batches(rows.columns_to_read, self.allowance, files, skip))

    def _scan(
        self, wanted: list[int], filters: Sequence[nodes.Node]
    ) -> Generator[pa.RecordBatch, None, None]:
        try:
            batches = self._batches(
                [column - self._blanks for column in wanted if column >= self._blanks], filters
            )
            for batch in _timing_compute(batches) if _core.trace_enabled() else batches:
                if self._blanks and 0 in wanted:
                    batch = batch.add_column(wanted.index(0), BLANK, pa.nulls(batch.num_rows))  # noqa: PLW2901
                yield batch
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error
            raise


def _columns_of(predicate: nodes.Node) -> set[str]:
    names, pending = set(), [predicate]
    while pending:
        node = pending.pop()
        if isinstance(node, nodes.Col):
            names.add(node.parts[0])
        pending += node._children()
    return names


def _timing_compute(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Trace as compute the time from when a thread takes a batch until it comes back for another."""
    taken: dict[int, int] = {}
    while True:
        if begin := taken.pop(threading.get_native_id(), None):
            _core.trace_record("compute", "DuckDB", begin, time.monotonic_ns())
        if (batch := next(batches, None)) is None:
            return
        taken[threading.get_native_id()] = time.monotonic_ns()
        yield batch
