"""PoCL-Remote as of version 7.1: where it is installed, how to start each half, and its faults."""

import contextlib
import dataclasses
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from memferry import _core
from memferry.cluster.relay import list_devices
from memferry.cluster.relay.sockets import LOOPBACK, port_of, ports_in_a_row

_DRIVERS = Path("/etc/OpenCL/vendors")
_FIXES = Path(_core.__file__).parent / "libpocl_fixes.so"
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
                "`micromamba create -p DIR -c conda-forge pocl-remote=7.1`, and give --pocl DIR"
            )
        return cls(Path(pocld).resolve().parent.parent)

    @property
    def library(self) -> Path:
        """The client's OpenCL driver. Its name has its version."""
        for found in self.prefix.glob("lib*/libpocl.so.2"):
            return found.resolve()
        raise FileNotFoundError(f"{self.prefix} has pocld, but no lib/libpocl.so.2")

    def devices(self) -> list[str]:
        """Return the names of the devices that pocld will serve. Raises OSError if there is none."""
        loader = next(self.prefix.glob("lib*/libOpenCL.so.1"), "libOpenCL.so.1")
        try:
            names = subprocess.check_output(
                [sys.executable, "-I", "-S", list_devices.__file__, loader],
                env=server_environment(),
                stdin=subprocess.DEVNULL,
                text=True,
                timeout=_START_SECONDS,
            ).splitlines()
        except subprocess.SubprocessError:
            raise OSError("an OpenCL driver failed or hung as it listed its devices") from None
        if not names:
            raise OSError(
                "this machine has no OpenCL device; install its driver, or for the CPU add pocl-cpu to "
                f"{self.prefix}, or name the drivers' folder in OCL_ICD_VENDORS"
            )
        return names

    @contextlib.contextmanager
    def daemon(self) -> Iterator[tuple["subprocess.Popen[str]", int]]:
        """Run pocld on loopback. Gives its process and the first of its two ports, once they answer."""
        with ports_in_a_row(3) as (commands, buffers, peers):
            port = port_of(commands)
            commands.close()
            buffers.close()
            # pocld opens its third port, for other pocld's, on every interface whatever address it is given.
            # While that port is taken, it goes on without it.
            with running(
                [str(self.prefix / "bin/pocld"), "--address", LOOPBACK, "--port", str(port)],
                env=server_environment() | _preloading_fixes(),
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
        with tempfile.TemporaryDirectory(prefix="memferry-") as folder:
            Path(folder, "pocl.icd").write_text(f"{self.library}\n")
            settings = {
                **_preloading_fixes(),
                "OCL_ICD_VENDORS": folder,
                "POCL_DEVICES": " ".join("remote" for _ in devices),
            }
            for number, device in enumerate(devices):
                settings[f"POCL_REMOTE{number}_PARAMETERS"] = f"{server[0]}:{server[1]}/{device}"
            with running(command, env=os.environ | settings, close_fds=False) as process:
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


def server_environment() -> dict[str, str]:
    """Return the environment for conda's OpenCL loader, which would look in its own prefix alone."""
    drivers = {"OCL_ICD_VENDORS": str(_DRIVERS)} if any(_DRIVERS.glob("*.icd")) else {}
    return {**drivers, **os.environ}


def _preloading_fixes() -> dict[str, str]:
    # LD_PRELOAD splits at spaces, and LD_LIBRARY_PATH does not.
    by_name = {"LD_PRELOAD": _FIXES.name, "LD_LIBRARY_PATH": str(_FIXES.parent)}
    added = by_name if " " in str(_FIXES) else {"LD_PRELOAD": str(_FIXES)}
    return {name: ":".join(filter(None, [os.environ.get(name), last])) for name, last in added.items()}


def _wait_for_port(process: "subprocess.Popen[str]", port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None:
        # From another address, or TCP may connect the socket to itself, and so take the port.
        with (
            contextlib.suppress(ConnectionRefusedError),
            socket.create_connection((LOOPBACK, port), source_address=("127.0.0.2", 0)),
        ):
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"pocld did not open its ports in {_START_SECONDS} s")
        time.sleep(0.02)
    raise OSError(f"pocld ended with status {process.returncode} as it started")


def _pass_on(lines: Iterable[str]) -> None:
    for line in lines:
        if "listen_peers" not in line and "peer listener bind" not in line:
            sys.stderr.write(line)
