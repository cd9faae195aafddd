"""The cost of a task, a loop, a yield, a lock and a signal, beside oneTBB, OpenMP and pthreads."""

from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Case, Settings


def cases(settings: Settings) -> list[Case]:
    turn = min(max(500, int(settings.scale * 25_000)), 50_000)
    return [lambda: run_program("tasks", rounds=3 * settings.rounds - 2, microseconds=turn)]
