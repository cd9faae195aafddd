"""A pyopencl program's buffers over shaped links: through the relay, and through bare PoCL-Remote.

`python -m` this module to get the processes in the namespaces: the program, and a parent for its bare form.
"""

import contextlib
import functools
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from memferry.cli.bench import codec_data
from memferry.cli.bench.network import Network
from memferry.cli.bench.race import Case, Row, Settings

# Each with its bits a second, and the bytes at scale 1.
_LINKS = {"unshaped": (None, 32 << 20), "1 Gbit/s": (1e9, 12 << 20), "100 Mbit/s": (1e8, 2 << 20)}
_KINDS = ("random", "decimals", "sparse matrix")
_WORD = 8  # A buffer this short times a command's round trip.
_WORD_REPEATS = 50
_BARE_PORT = 10998


def cases(settings: Settings) -> list[Case]:
    plans = [
        (f"OpenCL {way} of {kind}, {link}", rate, {"way": way, "kind": kind, "size": _scaled(size, settings)})
        for link, (rate, size) in _LINKS.items()
        for kind in _KINDS
        for way in ("write", "read")
    ]
    plans.append(("OpenCL read of a word, 1 Gbit/s", 1e9, {"way": "read", "kind": "random", "size": _WORD}))
    plans = [plan for plan in plans if re.search(settings.only, plan[0])]

    def measure() -> list[Row]:
        with Network() as network, contextlib.ExitStack() as owned:
            try:
                prefix = _pocl(network)
            except OSError as why:
                print(f"memferry: not measured with PoCL-Remote: {why}", file=sys.stderr)
                return []
            programs = _start(network, prefix, owned)
            rows = []
            for case, rate, request in plans:
                network.shape(rate)
                rows += _race(case, programs, request, settings.rounds)
            return rows

    return [measure] if plans else []


def _scaled(size: int, settings: Settings) -> int:
    return max(round(size * settings.scale) >> 16, 1) << 16


def _pocl(network: Network) -> Path:
    if network.why_unshaped:
        raise OSError(network.why_unshaped)
    if missing := [name for name in ("psutil", "pyopencl", "xxhash") if not importlib.util.find_spec(name)]:
        raise OSError(f"it needs {missing[0]}; install memferry[cluster]")
    from memferry.cluster.relay.pocl import Installation

    if prefix := os.environ.get("MEMFERRY_POCL"):
        return Installation.find(Path(prefix)).prefix
    with contextlib.suppress(FileNotFoundError):
        return Installation.find(None).prefix
    raise OSError("put its pocld on the PATH, or its prefix in MEMFERRY_POCL")


def _start(network: Network, prefix: Path, owned: contextlib.ExitStack) -> dict[str, subprocess.Popen[str]]:
    """Return each contender's program."""
    from memferry.cluster.relay.pocl import server_environment

    client, server = network.add_host(), network.add_host()
    command, myself = [sys.executable, "-m", "memferry"], [sys.executable, "-m", __name__]
    bare = [str(prefix / "bin/pocld"), "--address", server.address, "--port", str(_BARE_PORT)]
    server.start(*bare, env=server_environment(), stderr=subprocess.DEVNULL)
    serve = [*command, "serve-opencl", "--host", server.address, "--pocl", str(prefix)]
    relay = server.start(*serve, stderr=subprocess.PIPE, text=True)
    assert relay.stderr
    if not any(line.startswith("Running") for line in relay.stderr):
        raise OSError(f"`memferry serve-opencl` ended with status {relay.wait()}")
    parents = {
        "memferry": [*command, "run-opencl", "--server", server.address, "--pocl", str(prefix), "--"],
        "PoCL-Remote": [*myself, str(prefix), server.address],
    }
    programs = {}
    for who, parent in parents.items():
        programs[who] = client.start(
            *parent, *myself, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        owned.callback(_dismiss, programs[who])
    return programs


def _dismiss(program: subprocess.Popen[str]) -> None:
    """Let it end by itself, so that its parent removes its temporary files."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        program.communicate(timeout=2)


def _race(
    case: str, programs: dict[str, subprocess.Popen[str]], request: Mapping[str, object], rounds: int
) -> list[Row]:
    def seconds(who: str) -> float:
        program = programs[who]
        assert program.stdin and program.stdout
        print(json.dumps(request), file=program.stdin, flush=True)
        if not (answer := program.stdout.readline()):
            raise OSError(f"{case}: the program of {who} ended")
        return float(answer)

    samples: dict[str, list[float]] = {who: [] for who in programs}
    for turn in range(rounds):
        for who in list(programs)[:: -1 if turn % 2 else 1]:
            samples[who].append(seconds(who))
    if (size := request["size"]) == _WORD:
        return [Row.of("cluster", case, who, "s", own) for who, own in samples.items()]
    assert isinstance(size, int)
    return [
        Row.of("cluster", case, who, "MB/s", [size / 1e6 / one for one in own])
        for who, own in samples.items()
    ]


def _program() -> None:
    """Answer each request with its seconds. Each kind of data is first written, read back and checked."""
    import pyopencl as cl

    (device,) = (one for platform in cl.get_platforms() for one in platform.get_devices())
    commands = cl.CommandQueue(context := cl.Context([device]))

    @functools.lru_cache(1)
    def ready(kind: str, size: int) -> tuple[cl.Buffer, codec_data.Array, codec_data.Array]:
        data, buffer = codec_data.sample(kind, size), cl.Buffer(context, cl.mem_flags.READ_WRITE, size)
        cl.enqueue_copy(commands, buffer, data)
        cl.enqueue_copy(commands, back := np.empty_like(data), buffer)
        if not np.array_equal(back, data):
            raise ValueError(f"a buffer of {kind} came back changed")
        return buffer, data, back

    for text in sys.stdin:
        request = json.loads(text)
        buffer, data, back = ready(request["kind"], request["size"])
        times = []
        for _ in range(_WORD_REPEATS if data.nbytes == _WORD else 1):
            start = time.perf_counter()
            if request["way"] == "write":
                cl.enqueue_copy(commands, buffer, data)
            else:
                cl.enqueue_copy(commands, back, buffer)
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


def _bare(prefix: str, host: str, *command: str) -> int:
    from memferry.cluster.relay.pocl import Installation

    with Installation(Path(prefix)).program(command, (host, _BARE_PORT), [0]) as program:
        return program.wait()


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(_bare(*sys.argv[1:]))
    _program()
