"""What a query would read, and how, without running it."""

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

from memferry import _core
from memferry.base import Size
from memferry.cache.entries import Cache
from memferry.query import routes
from memferry.query.database import has_own_reader
from memferry.query.duck import Tables, opened
from memferry.query.duck_source import BLANK, TableSource, names_in_sql
from memferry.query.open_file import Access
from memferry.query.pipeline import Job
from memferry.query.table import FileTable
from memferry.query.unit import Extent

# Programs read the keys, and people the phrases.
ROUTES = {
    "direct": "direct reads into pooled buffers",
    "page_cache": "prefetched into the page cache",
    "resident": "resident, so used in place",
    "cache": "from the cache",
    "into_cache": "copied into the cache",
    "duckdb": "DuckDB's own reader",
}
_IS_RESIDENT = "they are in the page cache already"


@dataclasses.dataclass
class ScanPlan:
    """One scan of a table. A self-join has two."""

    table: str
    format: str  # "arrow_file", "arrow_stream", "parquet", "csv" or "json".
    files: int
    columns: list[str] | None  # None for text, which is read whole.
    size: int  # The bytes of the table's files.

    # Bytes by the keys of ROUTES, before LIMIT and Parquet's statistics save any.
    routes: dict[str, int] = dataclasses.field(default_factory=dict)
    reasons: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Why each route was chosen.


def explain(
    query: str,
    tables: Tables | None = None,
    *,
    budget: Size | None = None,
    cache: Cache | None = None,
) -> list[ScanPlan]:
    """Return the scans that `sql` would do: columns, bytes, routes and why. It reads only metadata."""
    with opened(query, tables, budget, access=Access(cache, plan_only=True)) as session:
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
        return plans + [_plan_text(name, table) for name, table in session.tables.items() if table.is_text]


def _plan_scan(name: str, source: TableSource, columns: list[str], conditions: list[str]) -> ScanPlan:
    table = source.table
    files = source.files_where(conditions)
    count = len(table.files if files is None else files)
    plan = ScanPlan(name, table.format.name.lower(), count, columns, _size_of(table.files))
    numbers = [number for number, column in enumerate(names_in_sql(table.schema)) if column in columns]
    tally = _Tally(plan)
    for job in table.jobs(numbers, source.allowance.largest_unit, files):
        if has_own_reader(table):
            tally.add("duckdb", job.unit.stored_size, "decoding bounds Parquet, and DuckDB's is the fastest")
        else:
            tally.add_job(job)
    return plan


def _plan_text(name: str, table: FileTable) -> ScanPlan:
    plan = ScanPlan(name, table.format.name.lower(), len(table.files), None, _size_of(table.files))
    _Tally(plan).add("duckdb", plan.size, "text has no columns to pick, so none is prefetched or cached")
    return plan


class _Tally:
    """Adds up the routes of a scan, deciding as Fetch would."""

    def __init__(self, plan: ScanPlan) -> None:
        self._plan = plan

    def add(self, route: str, size: int, *reasons: str) -> None:
        if size:
            self._plan.routes[route] = self._plan.routes.get(route, 0) + size
            known = self._plan.reasons.setdefault(route, [])
            known += [reason for reason in reasons if reason and reason not in known]

    def add_job(self, job: Job) -> None:
        stored, unit = job.stored, job.unit
        self.add("resident", unit.resident_size, _IS_RESIDENT)
        others = [extent for extent in unit.extents if not self._goes_by_cache(job, extent)]
        size = sum(size for _, size in others)
        if all(stored.file.resident(*extent) for extent in others):
            self.add("resident", size, _IS_RESIDENT)
        elif unit.is_streamed and stored.access.cache is None:
            self.add("page_cache", size, unit.whole_because)
        else:
            cold = job.cold or routes.choose(stored, unit, 1)
            self.add(cold.route.name, size, cold.reason, unit.whole_because)

    def _goes_by_cache(self, job: Job, extent: Extent) -> bool:
        stored, size = job.stored, extent[1]
        if stored.access.cache is None:
            return False
        block = job.unit.blocks.get(extent, extent)
        is_admitted = stored.access.quota.admits(stored.path, block)
        verdict = _core.why_not_cached(stored.access.cache._core, stored.file, *block)
        if verdict is None:
            self.add("cache", size, "an earlier query left them there")
        elif verdict.startswith("copy") and is_admitted:
            # After that comes the engine, which varies with the size.
            self.add("into_cache", size, verdict.partition("; by ")[0], job.unit.whole_because)
        else:
            return False
        return True


def _size_of(files: list[str]) -> int:
    return sum(os.path.getsize(path) for path in files)


def _scans(nodes: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for node in nodes:
        if node["name"] == "PYTHON_ARROW_SCAN":
            yield node["extra_info"]
        yield from _scans(node["children"])


def _as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) and value else list(value or [])
