"""How a connection between the relays opens: a line from the near one, and a line in answer.

The near relay asks for one of pocld's ports by its offset, or for none. With a port, a Tunnel follows.
Without, the far relay names its devices and goes on sending lines, to show that it lives and to say why it
stops.
"""

import json
import socket
from typing import Any

import memferry

PORT = 10990
BEAT_SECONDS = 0.5

_START = b"memferry-relay "
_LONGEST = 1 << 16


def versions(pocl: str) -> str:
    """Return what both ends must agree on. PoCL-Remote itself checks nothing."""
    return f"memferry {memferry.__version__} and {pocl}"


def say(wire: socket.socket, **fields: object) -> None:
    wire.sendall(_START + json.dumps(fields).encode() + b"\n")


def hear(wire: socket.socket) -> dict[str, Any]:
    """Return the next line's fields, and read no further. Raises OSError, also if they hold an error."""
    line = b""
    while not line.endswith(b"\n") and len(line) < _LONGEST and _START.startswith(line[: len(_START)]):
        if not (byte := wire.recv(1)):
            raise ConnectionError("it closed the connection")
        line += byte
    try:
        fields = json.loads(line[len(_START) :]) if line.startswith(_START) else None
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ConnectionError("it does not speak as memferry's relay does")
    if "error" in fields:
        raise ConnectionError(fields["error"])
    return fields
