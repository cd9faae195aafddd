"""memferry and Dask on one cluster, and races between them."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import dask
from distributed import Client, Worker

import memferry.cluster
from memferry.cli.bench.race import Row

HOOK = "memferry, through Dask's hook"
# Dask's compression setting for each way of running it. memferry's hook stands in for the default, False.
DASKS = {"Dask": None, "Dask, lz4": "lz4", HOOK: False}

# A contender sits out once its runs add up to this for each round. Slow ones are steady, held by the link.
_SECONDS_PER_ROUND = 0.08


class NotMeasured(Exception):  # noqa: N818
    """What could not be measured, and why."""


class Contender(NamedTuple):
    run: Callable[[], Any]
    check: Callable[[Any], bool]  # Of what `run` returned.
    prepare: Callable[[], None] = lambda: None  # It is not timed.


class Run(NamedTuple):
    seconds: float
    wire_bytes: int  # Of memferry's transfers alone.


class Rivals:
    """A client for each, since a connection keeps the compression that was set when it opened."""

    def __init__(self, address: str, workers: int, rate: float | None) -> None:
        self.rate = rate
        self.dasks = {who: Client(address, set_as_default=False, direct_to_workers=True) for who in DASKS}
        self.dasks["Dask"].wait_for_workers(workers, timeout=120)
        self.workers = sorted(self.dasks["Dask"].nthreads())
        self._setting: str | bool | None = False
        self.cluster = memferry.cluster.connect(address)

    def give_turn_to(self, who: str) -> None:
        setting = DASKS.get(who, False)
        if setting != self._setting:
            self._setting = setting
            dask.config.set({"distributed.comm.compression": setting})
            self.cluster.client.run(_set_compression, setting)

    def close(self) -> None:
        self.give_turn_to("memferry")
        for connection in (self.cluster, *self.dasks.values()):
            connection.close()


def _set_compression(setting: str | bool | None, dask_worker: Worker) -> None:
    dask.config.set({"distributed.comm.compression": setting})
    # Comms between workers are not any one client's, so Dask's own open anew.
    for address in list(dask_worker.rpc.available):
        if address != dask_worker.scheduler.address:
            dask_worker.rpc.remove(address)


@dataclasses.dataclass
class Trial:
    rivals: Rivals
    case: str
    rounds: int

    def race(self, contenders: Mapping[str, Contender], warm_up: bool) -> dict[str, list[Run]]:
        """Return each contender's runs. They take turns, and the first answer of each is checked."""
        order, stats = list(contenders), self.rivals.cluster.transfers.stats
        runs: dict[str, list[Run]] = {who: [] for who in order}
        for turn in range(warm_up + self.rounds):
            for who in order[turn % len(order) :] + order[: turn % len(order)]:
                if sum(run.seconds for run in runs[who][warm_up:]) > _SECONDS_PER_ROUND * self.rounds:
                    continue
                self.rivals.give_turn_to(who)
                contenders[who].prepare()
                time.sleep(0.01)  # For Dask to release what the last one left.
                start, before = time.perf_counter(), stats.wire_bytes
                answer = contenders[who].run()
                runs[who].append(Run(time.perf_counter() - start, stats.wire_bytes - before))
                if turn == 0 and not contenders[who].check(answer):
                    raise ValueError(f"cluster, {self.case}: the answer of {who} is wrong")
                del answer
        return {who: own[warm_up:] for who, own in runs.items()}

    def row(self, who: str, unit: str, samples: list[float]) -> Row:
        return Row.of("cluster", self.case, who, unit, samples)
