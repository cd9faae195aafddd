"""PoCL-Remote as of version 7.1: where it is installed, how to start each half, and its faults."""

import contextlib
import dataclasses
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from memferry.cluster.relay.sockets import LOOPBACK, port_of, ports_in_a_row

_DRIVERS = Path("/etc/OpenCL/vendors")
_START_SECONDS = 60  # A GPU's driver may be slow to load.
_STOP_SECONDS = 2


@dataclasses.dataclass(frozen=True)
class Installation:
    prefix: Path

    @classmethod
    def find(cls, prefix: Path | None) -> Self:
        """Return the one at `prefix`, or else the one whose pocld is on the PATH."""
        pocld = shutil.which("pocld", path=prefix and prefix / "bin")
        if pocld is None:
            where = f"in {prefix}/bin" if prefix else "on the PATH"
            raise FileNotFoundError(
                f"there is no pocld {where}; install PoCL-Remote with "
                "`micromamba create -p DIR -c conda-forge pocl-remote`, and give --pocl DIR"
            )
        return cls(Path(pocld).resolve().parent.parent)

    @property
    def library(self) -> Path:
        """The client's OpenCL driver. Its name has its version."""
        for found in self.prefix.glob("lib*/libpocl.so.2"):
            return found.resolve()
        raise FileNotFoundError(f"{self.prefix} has pocld, but no lib/libpocl.so.2")

    @contextlib.contextmanager
    def daemon(self) -> Iterator[tuple["subprocess.Popen[str]", int]]:
        """Run pocld on loopback. Gives its process and the first of its two ports, once they answer."""
        # conda's OpenCL loader would look in its own prefix alone.
        drivers = {"OCL_ICD_VENDORS": str(_DRIVERS)} if any(_DRIVERS.glob("*.icd")) else {}
        with ports_in_a_row(3) as (commands, buffers, peers):
            port = port_of(commands)
            commands.close()
            buffers.close()
            # pocld opens its third port, for other pocld's, on every interface whatever address it is given.
            # While that port is taken, it goes on without it.
            with running(
                [str(self.prefix / "bin/pocld"), "--address", LOOPBACK, "--port", str(port)],
                env={**drivers, **os.environ},
                pass_fds=[peers.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                start_new_session=True,
            ) as process:
                assert process.stderr
                (log := threading.Thread(target=_pass_on, args=(process.stderr,), daemon=True)).start()
                try:
                    _wait_for_port(process, port + 1)
                    yield process, port
                finally:
                    stop(process)
                    log.join(_STOP_SECONDS)

    @contextlib.contextmanager
    def program(
        self, command: Sequence[str], server: tuple[str, int], devices: Sequence[int]
    ) -> Iterator["subprocess.Popen[str]"]:
        """Run a program whose OpenCL devices are these of the pocld at `server`."""
        if shutil.which(command[0]) is None:
            raise FileNotFoundError(f"cannot run {command[0]}: there is no such program")
        with tempfile.TemporaryDirectory(prefix="memferry-") as folder, _input(Path(folder)) as stdin:
            Path(folder, "pocl.icd").write_text(f"{self.library}\n")
            settings = {"OCL_ICD_VENDORS": folder, "POCL_DEVICES": " ".join("remote" for _ in devices)}
            for number, device in enumerate(devices):
                settings[f"POCL_REMOTE{number}_PARAMETERS"] = f"{server[0]}:{server[1]}/{device}"
            with running(command, env=os.environ | settings, stdin=stdin, close_fds=False) as process:
                yield process


@contextlib.contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Start a process, as Popen does, that outlives neither the block nor this thread."""
    with subprocess.Popen(["setpriv", "--pdeathsig", "KILL", "--", *command], **options) as process:
        try:
            yield process
        finally:
            stop(process)


def stop(process: "subprocess.Popen[str]") -> None:
    """End a process that still runs and all that it started, by force if they do not go when asked."""
    if process.poll() is not None:
        return
    family = psutil.Process(process.pid).children(recursive=True)
    for member in (process, *family):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    for member in (process, *family):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _wait_for_port(process: "subprocess.Popen[str]", port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)):
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"pocld did not open its ports in {_START_SECONDS} s")
        time.sleep(0.02)
    raise OSError(f"pocld ended with status {process.returncode} as it started")


def _pass_on(lines: Iterable[str]) -> None:
    for line in lines:
        if "listen_peers" not in line and "peer listener bind" not in line:
            sys.stderr.write(line)


@contextlib.contextmanager
def _input(folder: Path) -> Iterator[int | None]:
    """Give the program's standard input, or None for this process's own.

    The driver polls descriptor 0 in place of a pipe of its own, and takes what it reads there for a call to
    reconnect. So it hangs on /dev/null and on files, which can always be read.
    """
    given = os.fstat(0)
    if stat.S_ISREG(given.st_mode):
        raise ValueError("PoCL-Remote hangs when standard input is a file; pipe it in, as `cat FILE |` does")
    if not os.path.samestat(given, os.stat(os.devnull)):
        yield None
        return
    # A FIFO that never had a writer reads as empty too, but is never reported as ready.
    os.mkfifo(folder / "empty")
    empty = os.open(folder / "empty", os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield empty
    finally:
        os.close(empty)
