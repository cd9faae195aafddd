"""Times contenders in turns, after checking that they agree."""

import ctypes
import dataclasses
import functools
import gc
import math
import mmap
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from memferry import _core

# What a contender computed, as numbers and text; None for `limit`, which computes nothing.
Answer = Sequence[object] | None


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """What the vlink bench simulates, where that is not its usual."""

    machine: Path | None = None
    changes: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()
    trace: Path | None = None


@dataclasses.dataclass
class Settings:
    data: Path
    scale: float
    rounds: int
    only: str = ""  # A regular expression that picks cases by name.
    model: ModelOptions = dataclasses.field(default_factory=ModelOptions)


@functools.cache
def _origin() -> str:
    """Return "guest" in the emulated machine of scripts/guest.sh, whose times mean nothing."""
    product = Path("/sys/class/dmi/id/product_name")
    return "guest" if product.exists() and product.read_text().strip() == "memferry-guest" else "hardware"


@dataclasses.dataclass
class Row:
    bench: str
    case: str
    who: str  # "memferry", a peer, or "limit".
    value: float  # The median.
    unit: str  # A case is judged by its first unit.
    spread: float  # From the least sample to the greatest, as a share of the median.
    origin: str = dataclasses.field(default_factory=_origin)

    @classmethod
    def of(cls, bench: str, case: str, who: str, unit: str, samples: Sequence[float]) -> "Row":
        median = statistics.median(samples)
        return cls(bench, case, who, median, unit, (max(samples) - min(samples)) / median if median else 0.0)


Case = Callable[[], list[Row]]


def race(
    bench: str,
    case: str,
    contenders: Mapping[str, Callable[[], Answer]],
    rounds: int,
    before: Callable[[], None] = lambda: None,
    between: Sequence[Callable[[], None]] = (),
) -> list[Row]:
    """Return each contender's time, CPU time and bytes read. `before` sets the scene for every sample.

    A sample is one run, and one more after each of `between`, which are not timed.
    """
    expected = contenders["memferry"]()
    for who, contender in contenders.items():
        if (answer := contender()) is not None and not _agree(answer, expected or ()):
            raise ValueError(f"{bench}, {case}: {who} answers {answer}, but memferry {expected}")
    order = list(contenders)
    samples: dict[str, list[tuple[float, ...]]] = {who: [] for who in order}
    for turn in range(rounds):
        for who in order[turn % len(order) :] + order[: turn % len(order)]:
            used = np.zeros(3)
            for set_scene in (before, *between):
                set_scene()
                start = _meters()
                contenders[who]()
                used += np.subtract(_meters(), start)
            samples[who].append(tuple(used.tolist()))
    return [
        Row.of(bench, case, who, unit, [sample[index] for sample in samples[who]])
        for who in order
        for index, unit in enumerate(("s", "cpu s", "MB read"))
    ]


def _meters() -> tuple[float, float, float]:
    """Return the time, the whole process's CPU time, and the megabytes that it has had from disks."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return time.perf_counter(), time.process_time(), int(counters["read_bytes"]) / 1e6


def _agree(one: Sequence[object], other: Sequence[object]) -> bool:
    # Polars rounds each product of decimals to cents, and sums of floats depend on their order.
    return len(one) == len(other) and all(
        a == b or (not isinstance(a, str | int) and math.isclose(float(str(a)), float(str(b)), rel_tol=1e-5))
        for a, b in zip(one, other, strict=True)
    )


def resident_bytes(path: Path) -> int:
    """Return how much of a file of one's own is in the page cache."""
    mapped = np.frombuffer(_core.File.open(path).mapped(), np.uint8)
    pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None, use_errno=True).mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), pages.ctypes):
        raise OSError(ctypes.get_errno(), f"cannot ask what is cached of {path}")
    return int((pages & 1).sum()) * mmap.PAGESIZE


def evict(paths: Iterable[Path]) -> None:
    """Empty the page cache of these files, and check that."""
    gc.collect()
    for path in paths:
        for pause in (0, 0.01, 0.1, 1):
            # Pages stay while a contender's mapping or read-ahead lingers.
            time.sleep(pause)
            with path.open("rb") as file:
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if resident_bytes(path) == 0:
                break
        else:
            raise OSError(f"{path} cannot be evicted from the page cache; give --data a folder on a disk")


def warm(paths: Iterable[Path]) -> None:
    """Read these files into the page cache as `cat` would, unless they are there."""
    cold = [path for path in paths if resident_bytes(path) < path.stat().st_size]
    evict(cold)
    for path in cold:
        with path.open("rb", buffering=0) as file:
            while file.read(4 << 20):
                pass
