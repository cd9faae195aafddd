"""Starting Dask's servers so that they listen on loopback alone, unless told otherwise.

Dask's dashboards bind every interface by default, and without a host it looks for its own address by way of a
public one. So each address is given here.
"""

import asyncio
import contextlib
import ipaddress
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
from distributed import LocalCluster, Nanny, Security, Worker
from distributed.comm import connect, get_address_host, parse_address
from distributed.core import send_recv

from memferry import _core
from memferry.cluster import devices
from memferry.cluster.transfer import compress_dask

LOOPBACK = "127.0.0.1"
_ANY_PORT = f"{LOOPBACK}:0"


class LocalServers:
    """A scheduler and its workers, under a process that ends when this one does.

    Dask starts a worker by importing the main script again. Here that script is this module, so the user's
    needs no `if __name__ == "__main__"`.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        answers, answer_end = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import _host; _host({answer_end})"],
            stdin=subprocess.PIPE,
            pass_fds=[answer_end],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the job, and must spare the workers.
        )
        os.close(answer_end)
        assert self._process.stdin
        self._orders = self._process.stdin
        try:
            with open(answers, "rb") as file:
                pickle.dump((dask.config.config, options), self._orders)
                self._orders.flush()
                answer = pickle.load(file) if file.peek(1) else OSError("the process ended")
            if isinstance(answer, Exception):
                kind = ValueError if isinstance(answer, TypeError | ValueError) else OSError
                raise kind(f"cannot start local workers: {answer}")
        except BaseException:
            self.close()
            raise
        self.address: str = answer

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._orders.close()
        self._process.wait()


def _host(answer_end: int) -> None:
    config, options = pickle.load(sys.stdin.buffer)
    dask.config.update(dask.config.config, config)
    compress_dask()
    defaults = {
        "host": LOOPBACK,
        # With processes=False, Dask would pick a protocol that no other process can use.
        "protocol": "tls" if (options["security"] or Security()).require_encryption else "tcp",
        "resources": devices.resources(),
        "silence_logs": logging.CRITICAL,  # A part's error is raised in the client.
    }
    for name in ("dashboard_address", "worker_dashboard_address"):
        options[name] = options.get(name) or _ANY_PORT  # With None a server still starts, on the host.
    if "interface" in options:
        del defaults["host"]
    with open(answer_end, "wb", buffering=0) as answers:
        try:
            cluster = LocalCluster(**{**defaults, **options})
        except Exception as error:
            pickle.dump(error.__cause__ or error, answers)
            return
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(cluster.scheduler_address, answers)
    with cluster:
        sys.stdin.buffer.read()
        # Closing would call for half a minute on a scheduler that a client has shut down.
        dask.config.set({"distributed.comm.timeouts.connect": "0.5s"})


def tls(ca_file: str | None, cert: str | None, key: str | None) -> Security:
    """Return Dask's own TLS settings, or else these files for any role."""
    if not (ca_file or cert or key):
        return Security()
    if not (ca_file and cert):
        raise ValueError("TLS needs both the authority's file and a certificate")
    for path in filter(None, (ca_file, cert, key)):
        open(path, "rb").close()
    files = {
        f"tls_{role}_{name}": path
        for role in ("client", "worker")
        for name, path in (("cert", cert), ("key", key))
    }
    return Security(tls_ca_file=ca_file, require_encryption=True, **files)


def checked_address(address: str, security: Security) -> str:
    """Return `address` with its protocol, or raise ValueError if it cannot be a scheduler's."""
    full = address if "://" in address else f"{'tls' if security.require_encryption else 'tcp'}://{address}"
    try:
        get_address_host(full)
    except ValueError as error:
        raise ValueError(f"{address!r} is no address such as tcp://host:8786: {error}") from None
    protocol = parse_address(full)[0]
    if security.require_encryption and protocol == "tcp":
        raise ValueError(f"TLS is asked for, but {address} is not encrypted; use tls://")
    if protocol == "tls" and not security.tls_ca_file:
        raise ValueError(f"{address} needs TLS settings: the authority's file, a certificate and its key")
    return full


class _QuietWorker(Worker):  # type: ignore[misc]
    """Logs no traceback when it finds the scheduler gone, or its own queue closed: both mean that it ends."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        logging.getLogger("distributed.worker").addFilter(
            lambda record: not (record.funcName == "heartbeat" and isinstance(sys.exception(), OSError))
        )
        logging.getLogger("distributed.nanny").addFilter(lambda record: record.funcName != "watch_stop_q")
        super().__init__(*arguments, **options)


def serve_worker(
    address: str,
    *,
    host: str | None,
    threads: int | None,
    memory_limit: int | None,
    security: Security,
    timeout: float,
    started: Callable[[str], None],
) -> None:
    """Work for the scheduler at `address` until it closes, or until SIGINT or SIGTERM.

    Dask's nanny starts the worker again if a kernel crashes it. `started` is told the worker's address.
    """
    address = checked_address(address, security)
    if host is None and not _is_loopback(get_address_host(address)):
        raise ValueError(
            f"a worker listens on loopback, where the scheduler at {address} cannot reach it; "
            "give --host, with an address of this machine on a network that you trust"
        )
    require_scheduler(address, security, "worker", timeout)
    compress_dask()

    async def serve() -> None:
        nanny = Nanny(
            address,
            worker_class=_QuietWorker,
            host=host or LOOPBACK,
            protocol=parse_address(address)[0],
            dashboard_address=_ANY_PORT,
            nthreads=threads or _core.machine().threads,
            memory_limit=memory_limit or "auto",
            resources=devices.resources(),
            security=security,
            silence_logs=logging.WARNING,
        )
        try:
            await nanny
        except RuntimeError as error:
            raise OSError(f"cannot start a worker on {host or LOOPBACK}: {error.__cause__}") from None
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        started(nanny.worker_address)
        ends = [asyncio.create_task(stop.wait()), asyncio.create_task(nanny.finished())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        await nanny.close()

    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    asyncio.run(serve())


def require_scheduler(address: str, security: Security, role: str, timeout: float) -> None:
    """Raise ConnectionError unless one answers in time. Dask would wait for ever on a port that is silent."""

    async def ask() -> Any:
        # Dask's own limit comes first where it holds, since its error has the cause.
        async with asyncio.timeout(timeout + 0.5):
            comm = await connect(address, timeout, **security.get_connection_args(role))
            try:
                return await send_recv(comm, op="identity")
            finally:
                comm.abort()

    try:
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has a loop already.
            answered = thread.submit(asyncio.run, ask()).result()["type"]
    except Exception as error:
        cause = str(error.__cause__ or error).rpartition(">: ")[2]
        raise ConnectionError(
            f"no scheduler answered at {address} within {timeout:g} s{f' ({cause})' if cause else ''}; "
            "check the address, and that both ends have the same TLS settings"
        ) from None
    if answered in ("Worker", "Nanny"):
        raise ConnectionError(f"{address} is a worker's address; give the scheduler's")


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except socket.gaierror as error:
        raise OSError(f"cannot find the host {host}: {error.strerror}") from None
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
