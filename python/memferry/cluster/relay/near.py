"""The relay beside the program."""

import contextlib
import functools
import select
import socket
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memferry.cluster.relay import greeting
from memferry.cluster.relay.sockets import (
    Switchboard,
    hang_up,
    name_of,
    notice_death,
    port_of,
    ports_in_a_row,
    reason,
)
from memferry.cluster.relay.tunnel import Tunnel
from memferry.cluster.transfer.chooser import check_codec


def parse_address(address: str) -> tuple[str, int]:
    """Return the host and the port of "HOST" or "HOST:PORT".

    >>> parse_address("[::1]:7000")
    ('::1', 7000)
    """
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(f"//{address}")
        if parts.hostname and parts.netloc == address and parts.username is None:
            return parts.hostname, greeting.PORT if parts.port is None else parts.port
    raise ValueError(f"{address!r} is not HOST or HOST:PORT")


@contextlib.contextmanager
def relaying(
    server: tuple[str, int],
    versions: str,
    devices: Sequence[int],
    codec: str,
    timeout: float,
    failed: Callable[[Exception], None],
) -> Iterator[int]:
    """Give a port of loopback that, with the next one, leads to the pocld behind the far relay at `server`.

    Raises OSError unless that answers within `timeout` seconds, and ValueError unless it has these `devices`.
    Later failures, and a silence as long, go to `failed`, on any thread, before the program can notice them.
    """
    check_codec(codec)
    peer = f"the server {name_of(*server)}"

    def call(offset: int | None) -> tuple[socket.socket, dict[str, Any]]:
        try:
            wire = board.adopt(socket.create_connection(server, timeout))
        except OSError as error:
            raise OSError(
                f"cannot reach {peer}: {reason(error)}; run `memferry serve-opencl --host ...` there"
            ) from None
        try:
            notice_death(wire)
            greeting.say(wire, versions=versions, offset=offset, codec=codec)
            return wire, greeting.hear(wire)
        except OSError as error:
            wire.close()
            raise OSError(f"cannot use {peer}: {why(error)}") from None

    def why(error: OSError) -> str:
        return f"it was silent for {timeout:g} s" if isinstance(error, TimeoutError) else reason(error)

    def watch(wire: socket.socket) -> None:
        try:
            while True:
                greeting.hear(wire)
        except OSError as error:
            if not finished:
                failed(OSError(f"lost {peer}: {why(error)}"))

    def carry(offset: int, local: socket.socket) -> None:
        def ended(failure: Exception | None) -> None:
            # PoCL-Remote would try for ever to rejoin a session that pocld has dropped.
            if not finished and (failure or not _has_hung_up(local)):
                failed(failure or OSError(f"pocld on {peer} closed the connection; see the server's output"))

        try:
            with call(offset)[0] as wire:
                wire.settimeout(None)
                Tunnel(local, wire, peer, codec).run(ended)
        except OSError as error:
            ended(error)

    finished = False
    with ports_in_a_row(2) as listeners, contextlib.closing(Switchboard()) as board:
        watched, answer = call(None)
        board.start(watched, watch)
        try:
            if max(devices) >= len(names := answer["devices"]):
                listed = ", ".join(f"{number} ({name})" for number, name in enumerate(names))
                raise ValueError(f"{peer} has no device {max(devices)}, only {listed}")
            for offset, listener in enumerate(listeners):
                listener.listen()
                board.answer(listener, functools.partial(carry, offset))
            yield port_of(listeners[0])
        finally:
            finished = True
            hang_up(watched)


def _has_hung_up(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))
