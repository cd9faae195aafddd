"""The relay beside pocld."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator, Sequence

from memferry.cluster.relay import greeting
from memferry.cluster.relay.sockets import LOOPBACK, Switchboard, name_of, notice_death, port_of, reason
from memferry.cluster.relay.tunnel import Tunnel
from memferry.cluster.transfer.chooser import check_codec

_GREETING_SECONDS = 10


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = reason(error).partition(" (while")[0]
        raise OSError(
            f"cannot listen on {name_of(host, port)}: {cause}; try another --host or --port"
        ) from None


@contextlib.contextmanager
def serving(
    listener: socket.socket, target: int, versions: str, devices: Sequence[str], log: Callable[[str], None]
) -> Iterator[int]:
    """Join near relays to the ports `target` and `target + 1` of loopback. Gives the listener's port.

    `devices` has the names of those behind them.
    A client's failure goes to `log` and ends only that client. An OSError from the block reaches them all.
    """
    stopping, last_words = threading.Event(), "it was stopped"

    def handle(wire: socket.socket) -> None:
        client = "a client"

        def ended(failure: Exception | None) -> None:
            if failure and not stopping.is_set():
                log(reason(failure))

        try:
            client = f"the client {name_of(*wire.getpeername()[:2])}"
            notice_death(wire)
            wire.settimeout(_GREETING_SECONDS)
            asked = greeting.hear(wire)
            if (theirs := asked.get("versions")) != versions:
                raise ValueError(
                    f"the server has {versions}, but the client {theirs}; install the same on both"
                )
            if asked.get("offset") not in (0, 1):
                beat(wire)
                return
            codec = check_codec(str(asked.get("codec")))
            with board.adopt(_reach_pocld(target + asked["offset"])) as local:
                greeting.say(wire)
                wire.settimeout(None)
                Tunnel(local, wire, client, codec).run(ended)
        except (OSError, ValueError) as error:
            log(f"refused {client}: {reason(error)}")
            with contextlib.suppress(OSError):
                greeting.say(wire, error=reason(error))

    def beat(wire: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client has finished.
            greeting.say(wire, devices=devices)
            while not stopping.wait(greeting.BEAT_SECONDS):
                greeting.say(wire)
            greeting.say(wire, error=last_words)

    with contextlib.closing(Switchboard()) as board:
        board.answer(listener, handle)
        try:
            yield port_of(listener)
        except OSError as error:
            last_words = reason(error)
            raise
        finally:
            stopping.set()


def _reach_pocld(port: int) -> socket.socket:
    try:
        return socket.create_connection((LOOPBACK, port))
    except OSError as error:
        raise OSError(f"pocld does not answer: {reason(error)}") from None
