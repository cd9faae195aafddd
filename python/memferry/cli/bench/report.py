"""Bench rows as a table and as a chart."""

import itertools
from pathlib import Path

from memferry.base import replacing
from memferry.cli import display
from memferry.cli.bench.race import Row

_COLOURS = {"memferry": "#d9480f", "limit": "#ced4da"}
_PEER_COLOUR = "#748ffc"


def _by_case(rows: list[Row]) -> dict[tuple[str, str], list[Row]]:
    return {key: list(group) for key, group in itertools.groupby(rows, lambda row: (row.bench, row.case))}


def _duration(seconds: float) -> str:
    scale, unit = next(
        pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "ns")) if seconds >= pair[0]
    )
    return f"{seconds / (scale or 1e-9):#.3g}".rstrip(".") + f" {unit}"


def _standing(times: dict[str, Row]) -> str:
    ours = times["memferry"].value
    fastest = min(row.value for who, row in times.items() if who not in ("memferry", "limit"))
    of_limit = f", {times['limit'].value / ours:.0%} of limit" if "limit" in times else ""
    return f"{fastest / ours:.2f}x{of_limit}"


def print_rows(rows: list[Row]) -> None:
    lines = []
    for (bench, case), own in _by_case(rows).items():
        times = {row.who: row for row in own if row.unit == "s"}
        for index, (who, time) in enumerate(times.items()):
            others = {row.unit: row.value for row in own if row.who == who and row.unit != "s"}
            cpu = _duration(others.pop("cpu s"))
            rest = ", ".join(f"{value:.{0 if value >= 10 else 1}f} {unit}" for unit, value in others.items())
            standing = _standing(times) if who == "memferry" else ""
            title = "" if index else f"{bench}: {case}"
            lines.append([title, who, _duration(time.value), f"{time.spread:.0%}", cpu, rest, standing])
    display.print_table(
        ["case", "who", "time", "spread", "CPU", "", "beside fastest peer"], lines, right=(2, 3, 4, 5)
    )
    print(f"\nMedians, measured on {' and '.join(sorted({row.origin for row in rows}))}.")


def plot(rows: list[Row], path: Path) -> None:
    """Save a panel of bars for each case."""
    from matplotlib.figure import Figure

    cases = _by_case([row for row in rows if row.unit == "s"])
    across = 2 if len(cases) <= 8 else 3
    down = -(-len(cases) // across)
    figure = Figure(figsize=(6 * across, 2 * down + 0.4), layout="constrained")
    for number, ((bench, case), times) in enumerate(cases.items(), start=1):
        axes = figure.add_subplot(down, across, number)
        colours = [_COLOURS.get(row.who, _PEER_COLOUR) for row in times]
        bars = axes.barh([row.who for row in times], [row.value for row in times], color=colours)
        axes.bar_label(bars, [_duration(row.value) for row in times], padding=3)
        axes.set_title(
            f"{bench}: {case} ({_standing({row.who: row for row in times})})", loc="right", fontsize=10
        )
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Median time; shorter is better. In brackets: memferry's speed beside the fastest peer.")
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=120)
