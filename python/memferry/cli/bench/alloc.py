"""An arena's blocks beside other allocators'."""

import functools

from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Case, Settings

_SIZES = ("16", "256", "4KiB", "64KiB", "1MiB", "8MiB", "64MiB")


def cases(settings: Settings) -> list[Case]:
    microseconds = min(max(200, int(settings.scale * 10_000)), 50_000)
    run = functools.partial(run_program, "alloc", rounds=settings.rounds, microseconds=microseconds)
    sizes = _SIZES if settings.scale >= 0.1 else _SIZES[::3][:2]
    return [functools.partial(run, size=size) for size in sizes]
