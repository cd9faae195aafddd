"""Carries one connection, both ways, between a local socket and the wire to another Tunnel.

A short write goes on at once, as it is. A long one is cut into batches, and each is packed while earlier ones
cross the link and are unpacked. The peer answers a batch once its program has taken it, which bounds the
memory at both ends and times the link. The thread that reads the wire waits for nothing else, so a program
that does not read cannot hold up the answers for the other direction.
"""

import collections
import contextlib
import enum
import errno
import ipaddress
import queue
import select
import socket
import struct
import threading
import time
import zlib
from collections.abc import Callable

import numpy as np

from memferry._core import FrameError
from memferry.cluster.relay.sockets import hang_up, reason
from memferry.cluster.transfer import batches
from memferry.cluster.transfer.batches import RAW, Batch, Method
from memferry.cluster.transfer.chooser import Chooser
from memferry.cluster.transfer.link import Link
from memferry.cluster.transfer.trials import Trials
from memferry.memory import Array

_SHORT = 16 << 10
_LARGEST_READ = 2 << 20
_LINGER_MS = 1  # For more of a long write, and only while the link has work.

# Batches that may be unanswered: a few, or more while they hold few bytes.
_WINDOW, _WINDOW_BYTES, _WIDEST_WINDOW = 4, 2 << 20, 64
_SHORT_RUN = 32  # One short write in so many is answered.

_FAREWELL_SECONDS = 3  # For an error to reach the peer.


class _Kind(enum.IntEnum):
    SHORT = 0  # Plain bytes that need no answer.
    PLAIN = 1
    FRAME = 2
    ANSWER = 3
    END = 4
    ERROR = 5


_HEADER = struct.Struct("<BIIQ")  # The kind, the plain and stored sizes, and the batch's checksum.
_HEADER_SIZE = _HEADER.size + 4  # With its own CRC.
_ANSWER = struct.Struct("<dd")  # The seconds for which the batch was held, and those of unpacking it.


class _PeerFailed(ConnectionError):  # noqa: N818
    """A failure that the peer need not be told of."""


class Tunnel:
    """`peer` names the other end in errors, and `codec` is as a Chooser takes it. Both sockets must block."""

    def __init__(self, local: socket.socket, wire: socket.socket, peer: str, codec: str = "auto") -> None:
        self._local, self._wire, self._peer = local, wire, peer
        self._out = _Outlet(wire)
        # A wire to loopback may lead on through ssh, and then the kernel knows nothing of the link.
        forwarded = ipaddress.ip_address(wire.getpeername()[0]).is_loopback
        self._sender = _Sender(local, self._out, codec, None if forwarded else wire)
        self._arrived: queue.SimpleQueue[tuple[_Kind, Batch, Array, float] | None] = queue.SimpleQueue()
        self._queued = self._landed = 0  # Each is written by one thread.
        self._outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run(self, ended: Callable[[Exception | None], None]) -> None:
        """Carry bytes until either program hangs up or something fails, and then shut both sockets down.

        `ended` gets the failure, if any, before the local program can notice it.
        """
        steps = (self._receive, self._land, self._sender.run, self._out.run)
        threads = [threading.Thread(target=self._guard, args=(step,), name="mf-relay") for step in steps]
        for thread in threads:
            thread.start()
        try:
            failure = self._outcome.get()
            if failure and not isinstance(failure, _PeerFailed):
                self._out.send(_Kind.ERROR, _plain(reason(failure).encode()))
                threads[0].join(_FAREWELL_SECONDS)
            ended(failure)
        finally:
            hang_up(self._local)
            hang_up(self._wire)
            self._arrived.put(None)
            self._sender.answers.put(None)
            self._out.stop()
            for thread in threads:
                thread.join()

    def _guard(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            self._outcome.put(error)

    def _receive(self) -> None:
        with self._wire.makefile("rb") as wire:
            try:
                while self._take(wire.readinto):
                    pass
            except FrameError as error:
                self._outcome.put(self._damaged(error))
                # To close with bytes unread would reset the connection, and the error might be lost.
                with contextlib.suppress(OSError):
                    while wire.read1():
                        pass
            except _PeerFailed:
                raise
            except OSError as error:
                if not self._sender.ended:
                    raise _PeerFailed(f"lost the connection to {self._peer}: {reason(error)}") from None
                self._outcome.put(None)

    def _take(self, read_into: Callable[[memoryview], int]) -> bool:
        """Deal with the next message, and return whether more will come."""

        def read(room: memoryview) -> memoryview:
            if read_into(room) < len(room):
                raise ConnectionError("it closed without notice")
            return room

        header = read(memoryview(bytearray(_HEADER_SIZE)))
        kind, size, stored_size, checksum = _HEADER.unpack_from(header)
        if header != _sealed(kind, size, stored_size, checksum):
            raise FrameError(errno.EBADMSG, "its header fails its checksum")
        if kind > max(_Kind) or max(size, stored_size // 2) > _LARGEST_READ:
            raise FrameError(errno.EBADMSG, "its header is out of range")
        stored = np.empty(stored_size, np.uint8)
        batch = Batch("frame" if kind == _Kind.FRAME else RAW, size, read(stored.data), checksum)
        if kind in (_Kind.PLAIN, _Kind.FRAME):
            self._queue(kind, batch, stored)
            return True
        batches.unpack(batch, stored)
        if kind == _Kind.SHORT:
            taken = _send_now(self._local, batch.stored) if self._landed == self._queued else 0
            if taken < size:
                self._queue(kind, batch, stored[taken:])
        elif kind == _Kind.ANSWER:
            held, unpacking = _ANSWER.unpack(batch.stored)
            self._sender.answers.put((time.perf_counter() - held, unpacking))
        elif kind == _Kind.ERROR:
            raise _PeerFailed(f"{self._peer} says: {stored.tobytes().decode(errors='replace')}")
        else:
            self._arrived.put(None)
        return bool(kind != _Kind.END)

    def _queue(self, kind: _Kind, batch: Batch, stored: Array) -> None:
        self._queued += 1
        self._arrived.put((kind, batch, stored, time.perf_counter()))

    def _land(self) -> None:
        room = np.empty(_LARGEST_READ, np.uint8)
        while arrived := self._arrived.get():
            kind, batch, plain, arrival = arrived
            start = time.perf_counter()
            if kind != _Kind.SHORT:
                plain = room[: batch.size] if kind == _Kind.FRAME else plain
                try:
                    batches.unpack(batch, plain)
                except FrameError as error:
                    raise self._damaged(error) from None
            unpacking = time.perf_counter() - start
            with contextlib.suppress(OSError):  # The sender will see that the program has gone.
                self._local.sendall(plain.data)
            self._landed += 1
            if kind != _Kind.SHORT:
                self._out.send(_Kind.ANSWER, _plain(_ANSWER.pack(time.perf_counter() - arrival, unpacking)))
        self._outcome.put(None)

    def _damaged(self, error: FrameError) -> FrameError:
        return FrameError(
            errno.EBADMSG,
            f"a chunk from {self._peer} arrived damaged: {reason(error)}; "
            "check the network and the memory of both machines",
        )


class _Sender:
    """Reads the local socket, packs, and keeps to the window."""

    def __init__(
        self, local: socket.socket, out: "_Outlet", codec: str, direct: socket.socket | None
    ) -> None:
        self.ended = False
        # When each batch arrived and how long it took to unpack; None once no more will come.
        self.answers: queue.SimpleQueue[tuple[float, float] | None] = queue.SimpleQueue()
        self._local, self._out, self._direct = local, out, direct
        self._link = Link()
        self._chooser = Chooser(self._link, Trials(), codec)
        self._unanswered: collections.deque[tuple[Batch, int, float]] = collections.deque()
        self._readable = select.poll()
        self._readable.register(local, select.POLLIN)

    def run(self) -> None:
        shorts = 0
        with contextlib.suppress(OSError):  # A reset is one more way to hang up.
            while first := self._local.recv(_SHORT):
                if len(first) == _SHORT:
                    self._send_long(self._read_on(first))
                elif (shorts := shorts + 1) % _SHORT_RUN:
                    self._out.send(_Kind.SHORT, _plain(first))
                else:
                    self._wait_for_room()
                    self._send(_plain(first))
        self.ended = True
        self._out.send(_Kind.END, _plain(b""))

    def _read_on(self, first: bytes) -> Array:
        plain, size = np.empty(_LARGEST_READ, np.uint8), len(first)
        plain.data[:size] = first
        linger = _LINGER_MS if len(self._unanswered) > self.answers.qsize() else 0
        deadline = time.perf_counter() + 4e-3 * _LINGER_MS
        while size < len(plain) and self._readable.poll(linger if time.perf_counter() < deadline else 0):
            if not (more := self._local.recv_into(plain.data[size:])):
                break
            size += more
        return plain[:size]

    def _send_long(self, rest: Array) -> None:
        while len(rest):
            self._wait_for_room()
            plain, method = self._chooser.next_batch(rest)
            rest, start = rest[len(plain) :], time.perf_counter()
            self._send(batch := batches.pack(plain, method))
            self._chooser.packed(batch, time.perf_counter() - start)

    def _send(self, batch: Batch) -> None:
        self._unanswered.append(
            (batch._replace(stored=memoryview(b"")), len(batch.stored), time.perf_counter())
        )
        self._out.send(_Kind.PLAIN if batch.codec == RAW else _Kind.FRAME, batch)

    def _wait_for_room(self) -> None:
        while self._is_full() or not self.answers.empty():
            if (answer := self.answers.get()) is None:
                raise ConnectionAbortedError
            batch, stored_size, sent = self._unanswered.popleft()
            self._link.delivered(stored_size, sent, answer[0], over=self._direct)
            self._chooser.unpacked(batch, answer[1])

    def _is_full(self) -> bool:
        count, size = len(self._unanswered), sum(batch.size for batch, _, _ in self._unanswered)
        if count >= _WIDEST_WINDOW:
            return True
        # Until the link is measured batches go uncompressed, so few go ahead.
        if not self._link.measured:
            return count >= 2 and size >= _WINDOW_BYTES // 8
        return count >= _WINDOW and size >= _WINDOW_BYTES


class _Outlet:
    """Writes messages in order and never waits: `run` sends what the socket would not take at once."""

    def __init__(self, wire: socket.socket) -> None:
        self._wire = wire
        self._lock = threading.Lock()
        self._backlog: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._waiting = 0

    def send(self, kind: _Kind, batch: Batch) -> None:
        parts = memoryview(_sealed(kind, batch.size, len(batch.stored), batch.checksum)), batch.stored
        with self._lock:
            taken = 0 if self._waiting else _send_now(self._wire, *parts)
            for part in parts:
                if taken < len(part):
                    self._waiting += 1
                    self._backlog.put(part[taken:])
                taken = max(taken - len(part), 0)

    def run(self) -> None:
        while (part := self._backlog.get()) is not None:
            with contextlib.suppress(OSError):  # The wire's reader reports it.
                self._wire.sendall(part)
            with self._lock:
                self._waiting -= 1

    def stop(self) -> None:
        self._backlog.put(None)


def _send_now(connection: socket.socket, *parts: memoryview) -> int:
    try:
        return connection.sendmsg(parts, (), socket.MSG_DONTWAIT)
    except OSError:
        return 0


def _plain(data: bytes) -> Batch:
    return batches.pack(np.frombuffer(data, np.uint8), Method(RAW))


def _sealed(*fields: int) -> bytes:
    header = _HEADER.pack(*fields)
    return header + zlib.crc32(header).to_bytes(4, "little")
