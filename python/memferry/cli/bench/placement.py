"""Three programs with their data and tasks placed, beside the same code under OpenMP."""

import memferry
from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Case, Settings


def cases(settings: Settings) -> list[Case]:
    share = min(settings.scale / 2, 1)
    threads = memferry.machine().threads
    return [
        lambda: run_program(
            "placement",
            books=max(8, int(share * 200)) * threads,
            book=max(20_000, int(share * 360_000)),
            pieces=8 * threads,
            piece=max(50_000, int(share * 4_000_000)),
            keys=max(200_000, int(share * 16_000_000)),
            rounds=settings.rounds,
        )
    ]
