"""The offload card: the thesis's experiments, in cycles of the RTL at 250 MHz, and its caller's CPU time."""

import dataclasses
import functools
import itertools
import sys

from memferry._core import format_size
from memferry.cli.bench import chart
from memferry.cli.bench.card_cpu import caller_rows
from memferry.cli.bench.program import program_path, run_program
from memferry.cli.bench.race import Case, Row, Settings
from memferry.cli.bench.report import counted

_BUS_GIB_PER_SECOND = 64 * 250e6 / 2**30
_DIRECTIONS = {"to the card": True, "from the card": False}
_MEMORIES = ("DRAM", "Optane")
_SIZES = (64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 1 << 20)
_MIXED_SIZES = [512, 1000, 2048, 4096, 4097, 10_000, 64 << 10, 1 << 20]
_SWEEP = r"(?P<title>{}), (?P<line>DRAM|Optane), (?P<x>{})"
_BY_THREADS = _SWEEP.format(".*", r"\d+") + " threads?"


@dataclasses.dataclass
class _Copies:
    case: str
    to_card: bool
    size: int
    count: int = 1
    functions: int = 1
    memory: str = "ideal"
    host_offset: int = 0
    card_offset: int = 0
    measure: str = "throughput"


def cases(settings: Settings) -> list[Case]:
    if not program_path("card").exists():
        print("memferry: not measured on the card: install Verilator and build again", file=sys.stderr)
        return []
    volume = int(min(max(settings.scale, 1 / 256), 4) * 256) * (16 << 10)
    simulated = [functools.partial(case, volume) for case in (_targets, _fairness, _by_size, _by_threads)]
    return [*simulated, functools.partial(caller_rows, settings)]


def panels(rows: list[Row]) -> list[chart.Panel]:
    """Return bars of the targets, and the like of the thesis's Figures 4.1 to 4.6."""
    return [
        *chart.bars([row for row in rows if row.case.startswith("rtl, ideal")]),
        *chart.curves(rows, _SWEEP.format("rtl, queued .*", r"\d+ ?\w*B"), "GiB/s", "size"),
        *chart.curves(rows, _SWEEP.format("rtl, alone .*", ".*"), "ns", "size", log_y=True),
        *chart.curves(rows, _BY_THREADS, "GiB/s", "threads"),
        *chart.curves(rows, _BY_THREADS, "ns", "threads"),
        *chart.bars([row for row in rows if row.unit == "cpu s"]),
    ]


def _simulate(*experiments: dict[str, object]) -> list[Row]:
    rows = run_program("card", experiments)
    return [dataclasses.replace(row, case=f"rtl, {row.case}", origin="rtl") for row in rows]


def _copies(experiments: list[_Copies]) -> list[Row]:
    return _simulate(*map(dataclasses.asdict, experiments))


def _count(volume: int, size: int) -> int:
    """Return how many copies make up `volume`, or fewer of small ones, which are slow to simulate."""
    return max(1, volume // max(size, 1024))


def _targets(volume: int) -> list[Row]:
    rows = _copies(
        [
            _Copies(
                f"ideal, {format_size(size)} {direction}{how}",
                to_card,
                size,
                _count(volume, size),
                host_offset=host_offset,
                card_offset=card_offset,
            )
            for size in sorted({min(volume, 1 << 20), 4 << 10}, reverse=True)
            for direction, to_card in _DIRECTIONS.items()
            for how, host_offset, card_offset in (("", 0, 0), (", unaligned", 1234, 77))
        ]
    )
    return rows + [dataclasses.replace(row, who="limit", value=_BUS_GIB_PER_SECOND) for row in rows]


def _fairness(volume: int) -> list[Row]:
    shares = {"measure": "shares", "memory": "ideal", "each": min(volume // 4, 1 << 20)}
    return _simulate(
        {"case": "translation, a request every cycle", "measure": "translation"},
        {"case": "8 functions, 4 KiB each", "sizes": [4096] * 8, **shares},
        {"case": "8 functions, 512 B to 1 MiB", "sizes": _MIXED_SIZES, **shares},
    )


def _by_size(volume: int) -> list[Row]:
    experiments = []
    for (direction, to_card), memory, size in itertools.product(_DIRECTIONS.items(), _MEMORIES, _SIZES):
        if size <= volume // 4:
            title = f"{direction}, {memory}, {format_size(size)}"
            experiments += [
                _Copies(f"queued {title}", to_card, size, _count(volume // 4, size), memory=memory),
                _Copies(f"alone {title}", to_card, size, memory=memory, measure="latency"),
            ]
    return _copies(experiments)


def _by_threads(volume: int) -> list[Row]:
    """The latency is that of the last copy, when each thread starts one at the same time."""
    experiments = []
    sweep = itertools.product((64, 4096), _DIRECTIONS.items(), _MEMORIES, (1, 2, 4, 8))
    for size, (direction, to_card), memory, threads in sweep:
        if size * threads <= volume // 4:
            title = f"{format_size(size)} {direction}, {memory}, {counted(threads, 'thread')}"
            experiments += [
                _Copies(title, to_card, size, _count(volume // 4 // threads, size), threads, memory),
                _Copies(title, to_card, size, 1, threads, memory, measure="latency"),
            ]
    return _copies(experiments)
