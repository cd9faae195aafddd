"""Loops over a cold .npy file."""

import dataclasses
import functools
import mmap
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

import memferry
from memferry.cli.bench import data
from memferry.cli.bench.race import Answer, Case, Row, Settings, evict, race
from memferry.memory import Array

_TILE_ROWS = 16  # 4 MiB, for the peers; memferry chooses its own.

Kernel = Callable[[Array], float]


def cases(settings: Settings) -> list[Case]:
    path = data.matrix(settings)
    count = len(np.load(path, mmap_mode="r"))
    run = functools.partial(_race, path, settings.rounds)
    return [
        lambda: run("sum", _sum, np.arange(count)),
        lambda: run("sum of a tenth", _sum, np.arange(count // 10)),
        lambda: run("kernel as long as the I/O", _kernel_as_long_as_reading(path, count), np.arange(count)),
        lambda: run("shuffled 256 KiB rows", _sum, np.random.default_rng(0).permutation(count)),
    ]


def _sum(tile: Array) -> float:
    return float(tile.sum())


def _kernel_as_long_as_reading(path: Path, count: int) -> Kernel:
    """Return a sum of all items, and of the sines of enough of each row to last as long as a cold read."""

    def seconds(action: Callable[[], object], before: Callable[[], None] = lambda: None) -> float:
        samples = []
        for _ in range(5):
            before()
            start = time.perf_counter()
            action()
            samples.append(time.perf_counter() - start)
        return float(np.median(samples))

    tile = np.random.default_rng(0).random((_TILE_ROWS, data.ROW_ITEMS))
    reading = (
        seconds(lambda: sum(map(len, memferry.stream(path))), lambda: evict([path])) * _TILE_ROWS / count
    )
    share = (reading - seconds(tile.sum)) / seconds(lambda: np.sin(tile).sum())
    passes, columns = divmod(max(1, int(share * data.ROW_ITEMS)), data.ROW_ITEMS)
    return lambda tile: (
        _sum(tile) + _sum(np.sin(tile[:, :columns])) + sum(_sum(np.sin(tile)) for _ in range(passes))
    )


def _race(path: Path, rounds: int, case: str, kernel: Kernel, rows: Array) -> list[Row]:
    shuffled = bool((np.diff(rows) != 1).any())
    # The peers take shuffled rows one by one, which spares them a gathering copy.
    step = 1 if shuffled else _TILE_ROWS
    runs = [(int(rows[at]), min(step, len(rows) - at)) for at in range(0, len(rows), step)]
    resident = np.random.default_rng(0).random((min(len(rows), 1024), data.ROW_ITEMS))

    def total(tiles: Iterable[Array]) -> Answer:
        return [sum(map(kernel, tiles))]

    def ours() -> Iterator[Array]:
        return memferry.stream(np.load(path, mmap_mode="r")[: len(rows)], order=rows if shuffled else None)

    def mapped(advice: int) -> Iterator[Array]:
        array = np.load(path, mmap_mode="r")
        array.base.madvise(advice)
        return (np.asarray(array)[start : start + count] for start, count in runs)

    def read_into() -> Iterator[Array]:
        offset, tile = np.load(path, mmap_mode="r").offset, np.empty((step, data.ROW_ITEMS))
        with path.open("rb", buffering=0) as file:
            for start, count in runs:
                file.seek(offset + start * tile.strides[0])
                file.readinto(tile[:count].data)
                yield tile[:count]

    def read_alone() -> None:
        sum(map(len, ours()))

    def compute_alone() -> None:
        starts = (at % len(resident) for at in range(0, len(rows), _TILE_ROWS))
        total(resident[start : start + _TILE_ROWS] for start in starts)

    contenders: dict[str, Callable[[], Answer]] = {
        "memferry": lambda: total(ours()),
        "np.memmap": lambda: total(mapped(mmap.MADV_NORMAL)),
        "np.memmap, huge pages": lambda: total(mapped(mmap.MADV_HUGEPAGE)),
        "readinto": lambda: total(read_into()),
        "I/O alone": read_alone,
        "compute alone": compute_alone,
    }
    measured = race("stream", case, contenders, rounds, lambda: evict([path]))
    alone = [row for row in measured if row.who.endswith(" alone")]
    slower = max((row for row in alone if row.unit == "s"), key=lambda row: row.value).who
    limit = [dataclasses.replace(row, who="limit") for row in alone if row.who == slower]
    return [row for row in measured if row not in alone] + limit
