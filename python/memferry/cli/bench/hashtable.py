"""Insertions and searches in a HashTable beside oneTBB's, in the CPU's cache and beyond it."""

import memferry
from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Case, Settings


def cases(settings: Settings) -> list[Case]:
    large = min(max(2000, int(settings.scale * 500_000)), 4_000_000)
    threads = sorted({1, 2, max(2, memferry.machine().threads)})
    return [
        lambda: run_program("hashtable", keys=[large // 10, large], threads=threads, rounds=settings.rounds)
    ]
