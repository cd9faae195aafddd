"""What a copy to the offload card costs its caller."""

import dataclasses

from memferry import _core
from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Row, Settings


def caller_rows(settings: Settings) -> list[Row]:
    """Use a card and persistent memory where the machine has them, and else the simulator and DRAM."""
    place = next(iter(_core.card_places()), "card:sim")
    simulated = place == "card:sim"
    peers = next(iter(_core.persistent_places()), "local")
    total = max(1, min(int(settings.scale * 8), 8) if simulated else min(int(settings.scale * 64), 64)) << 20
    rows = run_program(
        "card_cpu", place=place, peers=peers, total=total, size=[4 << 10, 1 << 20], rounds=settings.rounds
    )
    # The simulator's doorbell is a store to memory, and its driver runs in the caller's time.
    return [
        dataclasses.replace(
            row, bench="card", origin="model" if simulated and " to " not in row.who else row.origin
        )
        for row in rows
    ]
