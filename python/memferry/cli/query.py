"""`memferry query`."""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import typer
from rich.progress import FileSizeColumn

import memferry
from memferry._core import format_size
from memferry.base import scratch_folder
from memferry.cli import display, ends
from memferry.query import outputs
from memferry.query.database import interruptibly
from memferry.query.duck import Session, Tables, opened
from memferry.query.open_file import Access
from memferry.query.plan import ROUTES
from memferry.query.sources import Format

_MOST_TABLE_ROWS = 1000


def run(
    sql: str,
    tables: Tables,
    format_name: str | None,
    output: Path | None,
    budget: str | None,
    trace: Path | None,
    *,
    escape_formulas: bool,
) -> None:
    file_format = {"csv": Format.CSV, "json": Format.JSON}.get(format_name or "")
    if output:
        file_format = file_format or outputs.format_for(output)
    if escape_formulas and file_format is not Format.CSV:
        raise typer.BadParameter("it needs --format csv or a .csv --output", param_hint="--escape-formulas")
    with ends.unwinding_on_signals(), contextlib.ExitStack() as stack:
        if trace:
            stack.enter_context(memferry.trace(trace))
        # A query that fails halfway then prints no rows, and a large result needs no memory.
        staged = (
            output or Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch_folder()))) / "result"
        )
        with display.progress(FileSizeColumn()) as bar:
            task = bar.add_task("querying", total=None)
            with opened(
                sql, tables, budget, lambda size: bar.advance(task, size), access=Access()
            ) as session:
                if file_format:
                    outputs.write(
                        session.connection, session.sql, staged, file_format, escape_formulas=escape_formulas
                    )
                else:
                    first_rows = interruptibly(session.connection, lambda: _first_rows(session))
        if not file_format:
            _print_rows(*first_rows)
        elif not output:
            with staged.open("rb") as result:
                shutil.copyfileobj(result, sys.stdout.buffer)


def _first_rows(session: Session) -> tuple[pa.Table, list[int]]:
    """Return the first rows as DuckDB spells their values, and which columns are numbers."""
    result = session.connection.sql(session.sql)
    if result is None:
        return pa.table({}), []
    numeric = [i for i, kind in enumerate(result.types) if outputs.is_number(kind)]
    session.connection.register("memferry result", result)
    as_text = f'select columns(*)::varchar from "memferry result" limit {_MOST_TABLE_ROWS + 1}'
    return session.connection.sql(as_text).to_arrow_table().rename_columns(result.columns), numeric


def _print_rows(table: pa.Table, numeric: list[int]) -> None:
    columns = [column.to_pylist()[:_MOST_TABLE_ROWS] for column in table.columns]
    rows = (["NULL" if value is None else value for value in row] for row in zip(*columns, strict=True))
    display.print_table(table.column_names, rows, numeric)
    if table.num_rows > _MOST_TABLE_ROWS:
        print(
            f"These are the first {_MOST_TABLE_ROWS} rows; --format csv or --output gives all.",
            file=sys.stderr,
        )


def explain(sql: str, tables: Tables, budget: str | None, *, as_json: bool) -> None:
    plans = memferry.explain(sql, tables, budget=budget)
    if as_json:
        print(json.dumps([dataclasses.asdict(plan) for plan in plans], indent=2))
        return
    for plan in plans:
        print(f"{plan.table}: {Format[plan.format.upper()].value}, {format_size(plan.size)} in all")
        print(f"  files    {plan.files}")
        print(f"  columns  {'all' if plan.columns is None else ', '.join(plan.columns) or 'none'}")
        for route, size in plan.routes.items() or [("", 0)]:
            print(f"  route    {ROUTES.get(route, 'the metadata alone')}: {format_size(size)} ({size} bytes)")
            for reason in plan.reasons.get(route, ()):
                print(f"  why      {reason}")
    if not plans:
        print("The query reads no file.")
