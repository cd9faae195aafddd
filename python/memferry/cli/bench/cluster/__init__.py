"""Transfers and jobs over shaped links, beside Dask.

This process only lays the network and starts the others, since it cannot enter their namespaces. `roles` has
the scheduler and the workers, and `transfers` and `jobs` run in the client.
"""

import contextlib
import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from memferry.cli.bench import codec_data, report
from memferry.cli.bench.cluster import model
from memferry.cli.bench.network import Host, Network
from memferry.cli.bench.race import Case, Row, Settings

WORKLOADS = ("matmul", "query", "search", "downscale")


class _Link(NamedTuple):
    name: str
    rate: float | None  # In bits a second.
    transfer_size: int  # At scale 1. The sizes keep a run to a fraction of a second.
    job_size: int


_LINKS = (
    _Link("unshaped", None, 32 << 20, 12 << 20),
    _Link("1 Gbit/s", 1e9, 24 << 20, 12 << 20),
    _Link("100 Mbit/s", 1e8, 3 << 20, 4 << 20),
)


class _Plan(NamedTuple):
    case: str
    link: _Link
    workers: int
    measure: str  # A function of the client, by its module and name.
    arguments: dict[str, Any]


def cases(settings: Settings) -> list[Case]:
    if missing := [name for name in ("distributed", "lz4", "xxhash") if not importlib.util.find_spec(name)]:
        _not_measured("on a cluster", f"it needs {missing[0]}; install memferry[cluster,bench]")
        return []
    plans = [plan for plan in _plans(settings) if re.search(settings.only, plan.case)]
    if not plans:
        return []
    testbed, rows = _Testbed(settings), list[Row]()

    def run(plan: _Plan) -> list[Row]:
        measured = testbed.measure(plan)
        rows.extend(measured)
        return measured

    def finish() -> list[Row]:
        testbed.close()
        return model.rows(rows, {link.name: link.rate for link in _LINKS})

    return [*(functools.partial(run, plan) for plan in plans), finish]


def _plans(settings: Settings) -> Iterator[_Plan]:
    """Give the cases by their number of workers, so that none is ever stopped."""

    def scaled(size: int) -> int:
        return max(round(size * settings.scale) >> 16, 1) << 16

    def transfer(kind: str, way: str, link: _Link, workers: int) -> _Plan:
        arguments = {"kind": kind, "way": way, "size": scaled(link.transfer_size)}
        return _Plan(f"{kind} {way}, {link.name}", link, workers, "transfers.measure", arguments)

    for times in (1, 10):
        arguments = {"size": times * scaled(32 << 20), "folder": str(settings.data)}
        case = f"client's memory, a file of {arguments['size']:,} bytes"
        yield _Plan(case, _LINKS[0], 1, "jobs.client_memory", arguments)
    parts = max(4, round(20 * settings.scale))
    yield _Plan("client's time for a part", _LINKS[0], 1, "jobs.client_time", {"parts": parts})
    for workers in (1, 2, 4):
        for link in _LINKS:
            if workers == 1:
                yield from (transfer(kind, "to a worker", link, 1) for kind in codec_data.KINDS)
                yield from (transfer(kind, "from a worker", link, 1) for kind in ("random", "decimals"))
                yield transfer("decimals", "to a device", link, 1)
            if workers == 2:
                yield from (transfer(kind, "between workers", link, 2) for kind in ("random", "decimals"))
            for name in WORKLOADS:
                case = f"{name} on {report.counted(workers, 'worker')}, {link.name}"
                yield _Plan(
                    case, link, workers, "jobs.measure", {"name": name, "size": scaled(link.job_size)}
                )


class _Testbed:
    """The client and the scheduler on one host, and each worker on its own. It starts with the first case."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._owned = contextlib.ExitStack()
        self._workers = 0
        self._said: set[str] = set()

    def measure(self, plan: _Plan) -> list[Row]:
        try:
            if plan.link.rate and self._network.why_unshaped:
                return self._skip(
                    "on shaped links, but only unshaped on loopback", self._network.why_unshaped
                )
            for _ in range(self._workers, plan.workers):
                host = self._network.add_host()
                self._start(host, "worker", host.address, self._scheduler)
                self._workers += 1
            self._network.shape(plan.link.rate)
            request = {**plan._asdict(), "link": plan.link.rate, "rounds": self._settings.rounds}
            assert self._client.stdin
            print(json.dumps(request), file=self._client.stdin, flush=True)
            answer = json.loads(_answer(self._client, f"client, in the case {plan.case!r},"))
            if "skipped" in answer:
                return self._skip(*answer["skipped"])
            return [Row(**row) for row in answer["rows"]]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._owned.close()

    @functools.cached_property
    def _network(self) -> Network:
        network = self._owned.enter_context(Network())
        self._home = network.add_host()
        return network

    @functools.cached_property
    def _scheduler(self) -> str:
        return _answer(self._start(self._home, "scheduler", self._home.address), "scheduler").strip()

    @functools.cached_property
    def _client(self) -> subprocess.Popen[str]:
        return self._start(self._home, "client", self._scheduler)

    def _start(self, host: Host, *arguments: str) -> subprocess.Popen[str]:
        environment = {**os.environ, "DASK_TEMPORARY_DIRECTORY": str(self._settings.data.resolve())}
        self._settings.data.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", f"{__name__}.roles", *arguments]
        return host.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)

    def _skip(self, what: str, why: str) -> list[Row]:
        if what not in self._said:
            self._said.add(what)
            _not_measured(what, why)
        return []


def _answer(process: subprocess.Popen[str], role: str) -> str:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise OSError(f"the cluster bench's {role} ended with status {process.wait()}")
    return str(line)


def _not_measured(what: str, why: str) -> None:
    print(f"memferry: not measured {what}: {why}", file=sys.stderr)
