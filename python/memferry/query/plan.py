"""What a query would read, and how, without running it."""

import collections
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

from memferry import _core
from memferry.base import Size
from memferry.query.database import own_reader
from memferry.query.duck import Tables, opened
from memferry.query.duck_source import BLANK, TableSource
from memferry.query.pipeline import Allowance

_ROUTES = {
    _core.Route.direct: "direct reads into pooled buffers",
    _core.Route.page_cache: "prefetched into the page cache",
    _core.Route.resident: "resident, so used in place",
}
_OWN_READER = "DuckDB's own reader"


@dataclasses.dataclass
class ScanPlan:
    """One scan of a table. A self-join has two."""

    table: str
    format: str
    files: int
    columns: list[str] | None  # None for text, which is read whole.
    size: int  # The bytes of the table's files.
    routes: dict[str, int]  # Bytes by route, before LIMIT and Parquet's statistics save any.


def explain(query: str, tables: Tables | None = None, *, budget: Size | None = None) -> list[ScanPlan]:
    """Return the scans that `sql` would do: their columns, bytes and routes. It reads only metadata."""
    with opened(query, tables, budget, for_plan=True) as session:
        *setup, last = session.connection.extract_statements(session.sql)
        if setup:
            raise ValueError("explain takes one statement")
        plan = session.connection.execute(f"explain (format json) {last.query}").fetchall()[0][1]
        sources = list(session.sources.items())
        plans = []
        for info in _scans(json.loads(plan)):
            marked = [name.partition(":") for name in _as_list(info.get("Projections"))]
            if marked and marked[0][0].isdigit():
                name, source = sources[int(marked[0][0])]
                columns = [column for _, _, column in marked if column != BLANK.name]
                plans.append(_plan_scan(name, source, columns, _as_list(info.get("Filters"))))
        for name, table in session.tables.items():
            if table.is_text:
                size = _size_of(table.files)
                plans.append(
                    ScanPlan(name, table.format.value, len(table.files), None, size, {_OWN_READER: size})
                )
        return plans


def _plan_scan(name: str, source: TableSource, columns: list[str], conditions: list[str]) -> ScanPlan:
    table = source.table
    files = source.files_where(conditions)
    numbers = [number for number, column in enumerate(table.schema.names) if column in columns]
    routes: collections.Counter[str] = collections.Counter()
    for job in table.jobs(numbers, Allowance().largest_unit, files, leave_marks=False):
        resident = all(job.stored.file.resident(*extent) for extent in job.unit.extents)
        route = _ROUTES[_core.Route.resident if resident else job.cold]
        routes[_OWN_READER if own_reader(table) else route] += job.unit.stored_size
    count = len(table.files if files is None else files)
    return ScanPlan(name, table.format.value, count, columns, _size_of(table.files), dict(+routes))


def _size_of(files: list[str]) -> int:
    return sum(os.path.getsize(path) for path in files)


def _scans(nodes: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for node in nodes:
        if node["name"] == "PYTHON_ARROW_SCAN":
            yield node["extra_info"]
        yield from _scans(node["children"])


def _as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) and value else list(value or [])
