"""`memferry bench` and `memferry demo`.

Each bench is a module with `cases(settings)`. With `panels(rows)` too, it draws its own part of the chart.
"""

import dataclasses
import gc
import importlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from memferry.cli import display
from memferry.cli.bench import chart, report
from memferry.cli.bench.race import Case, ModelOptions, Row, Settings

__all__ = ["NAMES", "ModelOptions", "Settings", "demo", "run"]

NAMES = (
    "query",
    "tpch",
    "layouts",
    "stream",
    "copy",
    "gpu",
    "migrate",
    "codec",
    "cache",
    "qdp",
    "tiers",
    "stencil",
    "channel",
    "flow",
    "alloc",
    "tasks",
    "hashtable",
    "placement",
    "cluster",
    "card",
    "vlink",
)
# More cases of a bench, which need none of its set-up.
_ANNEXES = {"cluster": "cluster.opencl"}


def run(names: Sequence[str], settings: Settings, *, as_json: bool, plot: Path | None) -> None:
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    annexes = [importlib.import_module(f"{__name__}.{_ANNEXES[name]}") for name in names if name in _ANNEXES]
    rows = _measure([case for module in (*modules.values(), *annexes) for case in module.cases(settings)])
    if not (rows := [row for row in rows if re.search(settings.only, row.case)]) and settings.only:
        raise ValueError(f"no case that could be measured matches {settings.only!r}")
    if as_json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=1))
    else:
        report.print_rows(rows)
    if plot:
        panels: list[chart.Panel] = []
        for name, module in modules.items():
            panels += getattr(module, "panels", chart.bars)([row for row in rows if row.bench == name])
        chart.save(panels, plot)


def demo(settings: Settings) -> None:
    from memferry.cli.bench import query

    rows = _measure(query.cold_cases(settings))
    print(
        f"TPC-H at scale factor {settings.scale:g} in Arrow files, evicted from the page cache each time.\n"
    )
    report.print_rows(rows)
    picture = settings.data / "demo.png"
    chart.save(chart.bars(rows), picture)
    print(f"\nAll answers agree. The chart is in {picture}.")
    print("""Try your own file: memferry query "select count(*) from 'yours.parquet'" """)


def _measure(cases: Iterable[Case]) -> list[Row]:
    cases = list(cases)
    gc.freeze()  # Each eviction collects garbage, and would walk all that was imported.
    rows = []
    with display.progress(animated=False) as bar:
        task = bar.add_task("timing", total=len(cases))
        for case in cases:
            bar.refresh()
            rows += case()
            bar.advance(task)
    return rows
