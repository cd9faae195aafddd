"""`memferry bench` and `memferry demo`. Each bench is a module with `cases(settings)`."""

import dataclasses
import importlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from memferry.cli import display
from memferry.cli.bench import report
from memferry.cli.bench.race import Case, Row, Settings

__all__ = ["NAMES", "Settings", "demo", "run"]

NAMES = ("query", "layouts", "stream", "copy")


def run(names: Sequence[str], settings: Settings, *, as_json: bool, plot: Path | None) -> None:
    modules = [importlib.import_module(f"{__name__}.{name}") for name in dict.fromkeys(names)]
    rows = _measure([case for module in modules for case in module.cases(settings)])
    if as_json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=1))
    else:
        report.print_rows(rows)
    if plot:
        report.plot(rows, plot)


def demo(settings: Settings) -> None:
    from memferry.cli.bench import query

    rows = _measure(query.cold_cases(settings))
    print(
        f"TPC-H at scale factor {settings.scale:g} in Arrow files, evicted from the page cache each time.\n"
    )
    report.print_rows(rows)
    chart = settings.data / "demo.png"
    report.plot(rows, chart)
    print(f"\nAll answers agree. The chart is in {chart}.")
    print("""Try your own file: memferry query "select count(*) from 'yours.parquet'" """)


def _measure(cases: Iterable[Case]) -> list[Row]:
    cases = list(cases)
    rows = []
    with display.progress(animated=False) as bar:
        task = bar.add_task("timing", total=len(cases))
        for case in cases:
            bar.refresh()
            rows += case()
            bar.advance(task)
    return rows
