"""Fourteen dataflow workloads, on memferry's graphs and on its peers."""

import functools
import statistics

from memferry import _core
from memferry.cli.bench import chart, report
from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Case, Row, Settings

WORKLOADS = (
    *("ping-pong", "halo", "sweep", "bitonic", "incast", "outcast", "pipeline"),
    *("firewall", "FIR", "chasing", "search", "tc", "dc", "bc"),
)
_OF_EACH_GRAIN = ["pipeline", "chasing", "bc"]
_PEERS = [
    "threads, Boost queues",
    "oneTBB flow graph",
    "oneTBB flow graph, lightweight",
    "oneTBB parallel_pipeline",
]
_QUEUES = [f"memferry, queues {size}" for size in ("of 64", "of 65536", "that grow from 64 to 65536")]


def cases(settings: Settings) -> list[Case]:
    cores = _core.machine().threads

    def run(workloads: list[str], title: str = "", longer: int = 1, **changes: object) -> list[Row]:
        per_mille = min(max(1, round(settings.scale * 500 * longer)), 20_000)
        usual = {"per_mille": per_mille, "replicas": max(4, cores), "threads": cores}
        once = {"at_once": 1, "processes": 1, "rounds": settings.rounds}
        return run_program("flow", workload=workloads, title=title, **usual | once | changes)

    def all_workloads() -> list[Row]:
        rows = run(list(WORKLOADS))
        return rows + summary(rows)

    beside_peers = ["memferry", *_PEERS]
    return [
        all_workloads,
        lambda: run(_OF_EACH_GRAIN, ", 4 threads for each core", threads=4 * cores, who=beside_peers),
        lambda: run(_OF_EACH_GRAIN, ", two at once", at_once=2, who=beside_peers),
        # Giving up a core takes tens of milliseconds.
        lambda: run(["outcast", "chasing", "bc"], ", two processes", 8, processes=2, who=beside_peers),
        lambda: run(["outcast", "firewall"], ", by size of queue", who=_QUEUES),
        *(
            functools.partial(
                run, ["outcast"], f" * {count}", replicas=count, who=["memferry", "memferry, polling"]
            )
            for count in (1, 2, 4, 8, 16)
        ),
    ]


def summary(rows: list[Row]) -> list[Row]:
    """Return each schedule's throughput as a multiple of the fastest peer's: the mean, and the least."""
    ratios: dict[str, list[float]] = {}
    for own in report.by_case(rows).values():
        rates = {row.who: row.value for row in report.leading(own)}
        best = max(rate for who, rate in rates.items() if who in _PEERS)
        for who in rates.keys() - _PEERS:
            ratios.setdefault(who, []).append(rates[who] / best)
    return [
        Row("flow", case, who, of(ratios[who]), "x the fastest peer", 0)
        for case, of in (("geometric mean", statistics.geometric_mean), ("worst workload", min))
        for who in sorted(ratios)
    ]


def panels(rows: list[Row]) -> list[chart.Panel]:
    swept = chart.curves(rows, r"(?P<title>\w+) \* (?P<x>\d+)", "k/s", "replicas")
    return chart.bars([row for row in rows if " * " not in row.case]) + swept
