"""The flow bench's workloads on a simulated multicore, with software queues, Virtual-Link and SPAMeR."""

import concurrent.futures
import dataclasses
import math
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from memferry import _core
from memferry.cli.bench import chart
from memferry.cli.bench.flow import WORKLOADS
from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Case, Row, Settings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SOFTWARE = ("lock-free", "locked", "channel")
SPAMER = ("spamer-zero-delay", "spamer-adaptive", "spamer-tuned", "spamer-paced")
QUEUES = (*SOFTWARE, "caf", "virtual-link", "ideal", *SPAMER)
THESIS = ("bitonic", "ping-pong", "halo", "sweep", "incast", "pipeline", "firewall", "FIR")
_MAIN_QUEUES = ("lock-free", "channel", "virtual-link", "spamer-paced")
_CHECK, _SUMMARY = "this machine", "the thesis's eight"
_GRAPH, _CORE_EACH = " as a Graph", ", a core each"
_MORE_THREADS_THAN_CORES = ("sweep", "FIR")
# Below scale 0.1, one case of each kind.
_QUICK = "^pipeline($| as|, router.latency)|STREAM|threads=4"
_SWEEPS = (
    ("FIR", "cores", (2, 8, 16, 36), _MAIN_QUEUES),
    ("FIR", "router.producer_entries", (64, 256, 1024), ("virtual-link",)),
    ("pipeline", "router.latency", (7, 14, 28, 56), ("virtual-link", "spamer-paced")),
    ("pipeline", "core.block", (1, 4, 16, 64), ("channel", "virtual-link")),
    ("bitonic", "library.ring_lines", (1, 2, 4, 16), ("spamer-zero-delay", "spamer-paced")),
    ("firewall", "tuned.delta", (8, 32, 128), ("spamer-tuned",)),
)


@dataclasses.dataclass
class Experiment:
    """The arguments of one part of bench/vlink.cpp."""

    case: str
    who: Sequence[str]
    workload: str | None = None
    run: str = "threads"
    replicas: int = 4
    changes: Sequence[str] = ()


def cases(settings: Settings) -> list[Case]:
    options = settings.model
    if unknown := [name for name in options.queues if name not in QUEUES]:
        raise ValueError(f"the model has no queue {unknown[0]!r}; it has {', '.join(QUEUES)}")
    only = settings.only or (_QUICK if settings.scale < 0.1 else "")
    chosen = [
        one
        for one in experiments(options.changes)
        if re.search(only, one.case) or (one.case in THESIS and re.search(only, _SUMMARY))
    ]
    if options.queues or options.trace:
        chosen = [dataclasses.replace(one, who=options.queues or ["virtual-link"]) for one in chosen]
    if options.trace and [len(one.who) for one in chosen] != [1]:
        raise ValueError("a trace shows one run; choose its case with --only '^NAME$', and one --queue")

    def simulate() -> list[Row]:
        with concurrent.futures.ThreadPoolExecutor(_core.machine().threads) as pool:
            rows = [row for some in pool.map(lambda one: _run(one, settings), chosen) for row in some]
        return rows + [row for variant in ("", _CORE_EACH, _GRAPH) for row in summary(rows, variant)]

    def check() -> list[Row]:
        if _core.machine().threads < 2:
            print("memferry: not measured: checking the model needs two CPUs", file=sys.stderr)
            return []
        return _run(Experiment(_CHECK, SOFTWARE, run="check"), settings)

    checks = options == type(options)() and re.search(settings.only, _CHECK)
    return [simulate, check] if checks else [simulate]


def experiments(changes: Sequence[str]) -> list[Experiment]:
    """Return all that the bench runs. A change is NAME=VALUE, or NAME=VALUE,VALUE,... for a sweep."""
    if malformed := [change for change in changes if "=" not in change]:
        raise ValueError(f"give --set as NAME=VALUE or NAME=VALUE,VALUE,..., not {malformed[0]!r}")
    fixed = [change for change in changes if "," not in change]
    swept = [change.split("=", 1) for change in changes if "," in change]
    if swept:
        found = _sweeps(
            (workload, name.strip(), values.split(","), _MAIN_QUEUES + SPAMER[2:3] * name.startswith("tuned"))
            for name, values in swept
            for workload in WORKLOADS
        )
    else:
        found = [
            *(Experiment(name, QUEUES, name) for name in WORKLOADS),
            *(Experiment(name + _GRAPH, _MAIN_QUEUES, name, "graph") for name in THESIS),
            *(
                Experiment(name + _CORE_EACH, QUEUES, name, changes=["cores=36"])
                for name in _MORE_THREADS_THAN_CORES
            ),
            *(
                Experiment(f"bitonic, threads={n}", (*SOFTWARE, "virtual-link"), "bitonic", replicas=n - 1)
                for n in (2, 4, 8, 16)
            ),
            Experiment("STREAM beside ping-pong", (*SOFTWARE, "virtual-link"), run="stream"),
            *_sweeps(_SWEEPS),
        ]
    return [dataclasses.replace(one, changes=[*fixed, *one.changes]) for one in found]


def _sweeps(sweeps: Iterable[tuple[str, str, Sequence[object], Sequence[str]]]) -> list[Experiment]:
    return [
        Experiment(f"{workload}, {name}={value}", queues, workload, changes=[f"{name}={value}"])
        for workload, name, values, queues in sweeps
        for value in values
    ]


def _run(experiment: Experiment, settings: Settings) -> list[Row]:
    # A smaller sort would have fewer blocks than workers.
    per_mille = min(max(1, round(settings.scale * (125 if experiment.workload == "bitonic" else 25))), 1000)
    part = dataclasses.asdict(experiment) | {"per_mille": per_mille, "rounds": settings.rounds}
    part |= {"who": list(experiment.who), "set": list(experiment.changes)}
    del part["changes"]
    rows = run_program("vlink", [part], machine=settings.model.machine, trace=settings.model.trace)
    return [row if row.who == "hardware" else dataclasses.replace(row, origin="model") for row in rows]


def summary(rows: list[Row], variant: str = "") -> list[Row]:
    """Return each queue's figures over the thesis's eight workloads, if all were run.

    The cases whose names end in `variant` stand in for the plain ones.
    """
    values = {(row.case, row.who, row.unit): row.value for row in rows}
    varied = _MORE_THREADS_THAN_CORES if variant == _CORE_EACH else THESIS
    names = [name + variant if name in varied else name for name in THESIS]

    def of(who: str, unit: str) -> list[float]:
        return [values.get((name, who, unit), math.nan) for name in names]

    def gain(who: str, baseline: str) -> float:
        pairs = zip(of(baseline, "µs"), of(who, "µs"), strict=True)
        return math.exp(statistics.fmean(math.log(theirs / own) for theirs, own in pairs))

    def share(who: str, unit: str, baseline: str) -> float:
        return 100 * sum(of(who, unit)) / (sum(of(baseline, unit)) or math.nan)

    figures = [
        (who, value, unit)
        for who in QUEUES
        for value, unit in (
            *((gain(who, other), f"x {other}") for other in ("lock-free", "channel", "virtual-link")),
            (share(who, "DRAM lines", "lock-free"), "% of lock-free's DRAM lines"),
            (share(who, "failed", SPAMER[0]), "% of zero delay's failed"),
        )
    ]
    return [
        Row("vlink", _SUMMARY + variant, who, value, unit, 0, "model")
        for who, value, unit in figures
        if not math.isnan(value)
    ]


def panels(rows: list[Row]) -> list[chart.Panel]:
    plain = [row for row in rows if row.case in WORKLOADS]
    graphs = [row for row in rows if row.case.endswith(_GRAPH)]
    drawn = [
        *(
            _grouped(plain, unit)
            for unit in ("µs", "snoops", "invalidations", "DRAM lines", "% bus", "failed")
        ),
        _grouped(graphs, "µs", "as a Graph, "),
        _grouped([row for row in rows if row.case.startswith("STREAM")], "µs"),
        _grouped([row for row in rows if re.match(f"{_CHECK}.*, (round trip|stream)", row.case)], "ns"),
    ]
    found = [panel for panel in drawn if panel]
    labelled = [dataclasses.replace(row, bench="vlink, model") for row in rows]
    for name in dict.fromkeys(swept[1] for row in rows if (swept := re.search(r", (\S+)=", row.case))):
        found += chart.curves(labelled, rf"(?P<title>.*), {re.escape(name)}=(?P<x>.*)", "µs", name)
    return found or chart.bars(labelled)


def _grouped(rows: list[Row], unit: str, title: str = "") -> chart.Panel | None:
    """Return a panel with a group of bars for each case, or None if no row has the unit."""
    values = {(row.case, row.who): row.value for row in rows if row.unit == unit}
    groups, queues = (list(dict.fromkeys(key[at] for key in values)) for at in (0, 1))

    def draw(axes: "Axes") -> None:
        for index, who in enumerate(queues):
            places = [at + 0.8 * (index + 0.5) / len(queues) - 0.4 for at in range(len(groups))]
            heights = [values.get((case, who), 0) for case in groups]
            colour = f"C{QUEUES.index(who) if who in QUEUES else 7 + index}"
            axes.vlines(places, 0, heights, colour, lw=min(250 / len(values or groups), 20), label=who)
        names = [case.removesuffix(_GRAPH).removeprefix(f"{_CHECK}, ") for case in groups]
        axes.set_xticks(range(len(groups)), names, rotation=30 * (len(groups) > 1), ha="right", fontsize=8)
        least = min(filter(None, values.values()), default=0)
        is_wide = unit != "% bus" and max(values.values()) > 20 * least
        axes.set(yscale="log" if is_wide else "linear", ylabel=unit)
        axes.set_ylim(bottom=least / 2 * is_wide)
        axes.set_title(f"vlink, model: {title}{unit}", loc="right", fontsize=10)
        legend = axes.legend(fontsize=6, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        for line in legend.get_lines():
            line.set_linewidth(4)
        axes.spines[["top", "right"]].set_visible(False)

    return draw if values else None
