"""Migration beside move_pages; on one node, only the copy and remap that it is made of."""

import sys

import memferry
from memferry import _core
from memferry.cli.bench import places
from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Case, Settings


def cases(settings: Settings) -> list[Case]:
    if reason := _core.why_no_migration():
        print(f"The migrate bench cannot run: {reason}.", file=sys.stderr)
        return []
    slow, fast = places.slowest_and_fastest(settings)
    if slow.kind == "file":
        slow = fast
    size = min(max(int(settings.scale * 512), 8) << 20, slow.capacity // 4, fast.capacity // 4)
    threads = min(memferry.machine().threads, 8)
    route = {"from": slow, "to": fast}
    return [lambda: run_program("migrate", rounds=settings.rounds, size=size, threads=threads, **route)]
