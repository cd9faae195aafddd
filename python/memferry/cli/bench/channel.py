"""Channels beside other queues: between threads, between processes, and between Python processes."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue
from typing import Any

import numpy as np

from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Case, Row, Settings
from memferry.flow.channel import Channel

_MESSAGES: dict[str, Any] = {"64 B": bytes(range(64)), "1 MiB arrays": np.arange(1 << 17, dtype="f8")}


def cases(settings: Settings) -> list[Case]:
    seconds = min(max(settings.scale / 50, 2e-4), 0.1)
    return [
        lambda: run_program("channel", rounds=settings.rounds, microseconds=int(seconds * 1e6)),
        lambda: _between_pythons(seconds, settings.rounds),
    ]


def _send(name: str, queue: "Queue[Any]", pipe: Connection) -> None:
    """In the child: send what each request asks for, and then the CPU time that this took."""
    with Channel(name, "w") as channel:
        senders: dict[str, Callable[[Any], None]] = {
            "memferry": channel.push,
            "multiprocessing.Queue": queue.put,
            "multiprocessing.Pipe": pipe.send_bytes,
        }
        for who, what, count in iter(pipe.recv, None):
            send, message, start = senders[who], _MESSAGES[what], time.process_time()
            for _ in range(count):
                send(message)
            # A Queue's own thread works on until the parent has it all.
            pipe.recv()
            pipe.send(time.process_time() - start)


@contextlib.contextmanager
def _receivers() -> Iterator[tuple[Connection, dict[str, Callable[[], Any]]]]:
    context = multiprocessing.get_context("spawn")
    name, queue, (pipe, far_end) = f"memferry-bench-{os.getpid()}", context.Queue(1000), context.Pipe()
    child = context.Process(target=_send, args=(name, queue, far_end), daemon=True)
    with Channel(name, "r") as channel:
        child.start()
        far_end.close()
        yield (
            pipe,
            {
                "memferry": channel.pop,
                "multiprocessing.Queue": queue.get,
                "multiprocessing.Pipe": pipe.recv_bytes,
            },
        )
        pipe.send(None)
        child.join()


def _between_pythons(seconds: float, rounds: int) -> list[Row]:
    rows = []
    with _receivers() as (pipe, receivers):

        def sample(who: str, what: str, count: int) -> tuple[float, float]:
            """Return the time and both processes' CPU time for one message."""
            receive, wall, cpu = receivers[who], time.perf_counter(), time.process_time()
            pipe.send((who, what, count))
            for _ in range(count):
                message = receive()
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            pipe.send("done")
            if bytes(message) != bytes(_MESSAGES[what]):
                raise ValueError(f"channel, {what}: {who} changed a message")
            return wall / count, (cpu + pipe.recv()) / count

        for what in _MESSAGES:
            counts = dict.fromkeys(receivers, 2)
            for who in [*receivers] * 4:
                counts[who] = max(2, int(seconds / sample(who, what, counts[who])[0]))
            turns = [{who: sample(who, what, count) for who, count in counts.items()} for _ in range(rounds)]
            rows += [
                Row.of(
                    "channel", f"Python processes, {what}", who, unit, [turn[who][index] for turn in turns]
                )
                for who in receivers
                for index, unit in enumerate(("s", "cpu s"))
            ]
    return rows
