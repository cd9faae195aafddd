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
    if not simulated:
        return [dataclasses.replace(row, bench="card") for row in rows]
    # The simulator's doorbell is a store to memory, and its driver runs in the caller's time.
    return [
        dataclasses.replace(
            row,
            bench="card",
            case=f"{place}, {row.case}",
            origin=row.origin if " to " in row.who else "model",
        )
        for row in rows
    ]
