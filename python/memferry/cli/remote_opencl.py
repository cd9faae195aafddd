"""`memferry serve-opencl` and `memferry run-opencl`."""

import contextlib
import functools
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from memferry.cluster.relay import far, greeting, near
from memferry.cluster.relay.pocl import Installation
from memferry.cluster.relay.sockets import LOOPBACK, name_of

_say = functools.partial(print, file=sys.stderr, flush=True)


def serve(host: str, port: int | None, prefix: Path | None) -> None:
    pocl = Installation.find(prefix)
    versions, devices = greeting.versions(pocl.library.name), pocl.devices()
    _on_signals(lambda number: sys.exit(128 + number))
    with (
        far.listen(host, greeting.PORT if port is None else port) as listener,
        pocl.daemon() as (pocld, target),
        far.serving(listener, target, versions, devices, functools.partial(_say, "memferry:")) as bound,
    ):
        for index, name in enumerate(devices):
            _say(f"device {index}: {name}")
        _say(f"Running OpenCL code for whoever reaches {name_of(host, bound)}")
        raise OSError(f"pocld ended with status {_as_a_shell_has(pocld.wait())}")


def run(
    command: Sequence[str],
    server: tuple[str, int],
    devices: Sequence[int],
    codec: str,
    prefix: Path | None,
    timeout: float,
) -> int:
    """Return the program's status. If the relay fails, end the program and raise that."""
    pocl = Installation.find(prefix)
    versions = greeting.versions(pocl.library.name)
    events: queue.SimpleQueue[signal.Signals | int | Exception] = queue.SimpleQueue()
    with near.relaying(server, versions, devices, codec, timeout, events.put) as port:
        # Before the program starts, so that no signal leaves it behind.
        _on_signals(lambda number: events.put(signal.Signals(number)))
        with pocl.program(command, (LOOPBACK, port), devices) as program:
            threading.Thread(target=lambda: events.put(program.wait())).start()
            while isinstance(event := events.get(), signal.Signals):
                # The terminal sends Ctrl-C to the program too, which may need its device to wind up.
                if event != signal.SIGINT or not _in_the_foreground():
                    program.send_signal(event)
            if isinstance(event, Exception):
                raise event
            return _as_a_shell_has(event)


def _on_signals(handle: Callable[[int], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: handle(number))


def _in_the_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _as_a_shell_has(status: int) -> int:
    return 128 - status if status < 0 else status
