"""What both relays do with sockets."""

import contextlib
import errno
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator

LOOPBACK = "127.0.0.1"

_SILENT_SECONDS = 20  # After these, a machine that acknowledges nothing is taken for dead.
_PARTING_SECONDS = 0.5


class Switchboard:
    """Runs a thread for each connection. Closing it ends them all, and waits for that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._threads: list[threading.Thread] = []
        self._listening: list[tuple[socket.socket, threading.Thread]] = []
        self._closed = False

    def answer(self, listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        """Call `handle` with each connection, and close that afterwards."""

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    self.start(self.adopt(listener.accept()[0]), handle)

        self._listening.append((listener, thread := threading.Thread(target=accept, name="mf-accept")))
        thread.start()

    def start(self, connection: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        def run() -> None:
            with connection:
                handle(connection)

        with self._lock:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), threading.Thread(target=run)]
            self._threads[-1].start()

    def adopt(self, connection: socket.socket) -> socket.socket:
        """Make a connection send at once, and end when this closes."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._sockets.add(connection)
            if self._closed:
                hang_up(connection)
        return connection

    def close(self) -> None:
        for listener, thread in self._listening:
            hang_up(listener)
            thread.join()
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        with self._lock:
            self._closed = True
            for connection in self._sockets:
                hang_up(connection)
        for thread in self._threads:
            thread.join()


@contextlib.contextmanager
def ports_in_a_row(count: int) -> Iterator[list[socket.socket]]:
    """Give sockets that are bound to consecutive free ports of loopback."""
    for _ in range(100):
        with contextlib.ExitStack() as owned:
            row = [owned.enter_context(socket.socket()) for _ in range(count)]
            row[0].bind((LOOPBACK, 0))
            try:
                for offset in range(1, count):
                    row[offset].bind((LOOPBACK, port_of(row[0]) + offset))
            except (OSError, OverflowError):
                continue
            yield row
            return
    raise OSError(errno.EADDRINUSE, f"loopback has no {count} free ports in a row")


def notice_death(wire: socket.socket) -> None:
    """Make a connection fail once its peer takes nothing for long. A paused program's must not."""
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        wire.setsockopt(socket.IPPROTO_TCP, option, _SILENT_SECONDS // 4)
    wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENT_SECONDS)


def port_of(bound: socket.socket) -> int:
    return int(bound.getsockname()[1])


def name_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def hang_up(connection: socket.socket) -> None:
    """End a connection, and wake every thread that waits on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
