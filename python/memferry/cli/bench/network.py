"""Hosts on a switch, made of network namespaces, veth pairs and tbf. Nothing leads out of them.

    with Network() as network:
        client, worker = network.add_host(), network.add_host()
        network.shape(100e6)
        worker.start("server", "--bind", worker.address)

The namespaces have no names. Each lasts while its processes do, which end with the thread that started them.
"""

import contextlib
import dataclasses
import os
import subprocess
from typing import Any, Self

# It says when its namespace is ready, and then holds it open.
_HOLD = ["sh", "-c", "ip link set lo up && echo && exec cat"]
_MORTAL = ["setpriv", "--pdeathsig", "KILL"]


@dataclasses.dataclass
class Host:
    address: str
    prefix: list[str]  # Runs a command there.
    _processes: list[subprocess.Popen[Any]]

    def start(self, *command: str, **options: Any) -> subprocess.Popen[Any]:
        """Start a process there, as Popen does. It ends when the network closes."""
        options.setdefault("stdin", subprocess.DEVNULL)
        # The signal is set once more past the prefix, since a change of user namespace may clear it.
        mortal = [*_MORTAL, *self.prefix, *_MORTAL, *command]
        process = subprocess.Popen(mortal, start_new_session=True, **options)
        self._processes.append(process)
        return process


class Network:
    """Without the right to make namespaces, `why_unshaped` says so and every host is this one's loopback."""

    def __init__(self) -> None:
        self.why_unshaped: str | None = None
        self._processes: list[subprocess.Popen[Any]] = []
        self._ports: list[tuple[list[str], str]] = []  # Both ends of each cable.
        self._rate: float | None = None
        self._user: list[str] = []
        for self._user in ([], ["--user", "--preserve-credentials"]):
            try:
                self._switch_pid = self._hold(["unshare", "-rn" if self._user else "-n"])
                self._switch = self._entering(self._switch_pid)
                _run(self._switch, "ip", "link add switch up type bridge")
                _run(self._switch, "tc", f"qdisc add dev lo root {_tbf(1e9)}")
            except OSError as error:
                self.close()
                self.why_unshaped = f"cannot make shaped network namespaces ({error})"
            else:
                self.why_unshaped = None
                break

    def add_host(self) -> Host:
        if self.why_unshaped:
            return Host("127.0.0.1", [], self._processes)
        number = len(self._ports) // 2 + 1
        pid, port = self._hold([*self._switch, "unshare", "-n"]), f"port{number}"
        host = Host(f"10.0.0.{number}", self._entering(pid), self._processes)
        _run(self._switch, "ip", f"link add {port} up master switch type veth peer name eth0 netns {pid}")
        _run(host.prefix, "ip", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        self._ports += [(self._switch, port), (host.prefix, "eth0")]
        if self._rate:
            self._limit(self._ports[-2:], self._rate)
        return host

    def shape(self, rate: float | None) -> None:
        """Limit each host's link to `rate` bits a second in each direction, or with None lift the limit."""
        if rate and self.why_unshaped:
            raise OSError(self.why_unshaped)
        if rate != self._rate:
            self._limit(self._ports, rate)
            self._rate = rate

    def close(self) -> None:
        while self._processes:
            with contextlib.suppress(BrokenPipeError), self._processes.pop() as process:
                process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _limit(self, ports: list[tuple[list[str], str]], rate: float | None) -> None:
        for prefix, port in ports:
            change = f"replace dev {port} root {_tbf(rate)}" if rate else f"delete dev {port} root"
            _run(prefix, "tc", f"qdisc {change}")

    def _hold(self, unshare: list[str]) -> int:
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = Host("", unshare, self._processes).start(*_HOLD, env=_environment(), text=True, **pipes)
        assert holder.stdout and holder.stderr
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read().strip())
        return holder.pid

    def _entering(self, pid: int) -> list[str]:
        return ["nsenter", f"--target={pid}", *self._user, "--net"]


def _tbf(rate: float) -> str:
    # The bucket holds a millisecond, so that short transfers gain little by it.
    return f"tbf rate {rate:.0f}bit burst {max(rate / 8e3, 16384):.0f} latency 100ms"


def _environment() -> dict[str, str]:
    return {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"}


def _run(prefix: list[str], tool: str, *lines: str) -> None:
    command = [*prefix, tool, "-batch", "-"]
    done = subprocess.run(
        command,
        input="\n".join(lines) + "\n",
        env=_environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise OSError(f"{tool} {lines[0]}: {done.stderr.strip().splitlines()[0]}")
