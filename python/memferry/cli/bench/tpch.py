"""All 22 queries on cold Arrow files, beside DuckDB on its own."""

import functools
import re

from memferry.cli.bench import data
from memferry.cli.bench.query import beside_duckdb, make_cold
from memferry.cli.bench.race import Case, Row, Settings, race
from memferry.cli.bench.tpch_queries import QUERIES, tables_of


def cases(settings: Settings) -> list[Case]:
    def run(name: str, sql: str) -> list[Row]:
        files = {table: data.tpch(settings, table, "arrow") for table in tables_of(sql)}
        return race(
            "tpch", name, beside_duckdb(sql, files), settings.rounds, lambda: make_cold(files.values())
        )

    named = {f"Q{number}": sql for number, sql in QUERIES.items()}
    return [functools.partial(run, *pair) for pair in named.items() if re.search(settings.only, pair[0])]
