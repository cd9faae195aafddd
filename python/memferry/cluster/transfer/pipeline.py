"""One run of bytes over one of Dask's comms, in batches.

The sender reads and packs a batch while earlier ones cross the link, and the receiver unpacks one while later
ones arrive. It answers for those that have landed, which bounds the memory at both ends and times the link.
Either side may send an error in place of its next message.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import errno
import functools
import struct
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator
from typing import Any, TypeVar

import numpy as np
from distributed.comm.core import Comm, CommClosedError
from distributed.comm.tcp import TCP
from distributed.core import ConnectionPool, clean_exception
from tornado.iostream import StreamClosedError

from memferry._core import FrameError
from memferry.cluster.transfer import batches, hooks
from memferry.cluster.transfer.batches import RAW, Batch, Stats, count
from memferry.cluster.transfer.chooser import Chooser
from memferry.cluster.transfer.ends import TILE, Source, flat_bytes
from memferry.cluster.transfer.link import Link
from memferry.cluster.transfer.trials import Trials
from memferry.device.array import DeviceArray
from memferry.memory import Array

T = TypeVar("T")
Room = Array | DeviceArray  # A flat array of bytes, to be filled.

# Batches that may be unanswered, or more if they are short. Together they must last for a round trip.
_WINDOW = 4
_WINDOW_BYTES = 2 << 20

_JUMPS_THE_QUEUE = 64 << 10

# Less work than this takes no longer than waking a thread and waiting for the GIL would.
_PACKS_ON_THE_LOOP = 0.0015  # Seconds.
_UNPACKS_ON_THE_LOOP = 256 << 10

# Dask takes long to weigh a message of many fields, so those of each batch are plain bytes.
_HEADER = struct.Struct("<16sQQQ")  # The codec, the plain size, the stored size and the checksum.
_ANSWER = struct.Struct("<dd")  # The seconds since the batch arrived, and those of unpacking it.
_ANSWERS_GATHER = 0.001  # Seconds.

# It starts no thread until it is used, and its work is in native code that releases the GIL.
_threads = concurrent.futures.ThreadPoolExecutor(32, "mf-transfer")


class Peer:
    """The link to one process. Long runs take turns on it, so that the first is not slowed by the second."""

    def __init__(self) -> None:
        self.link = Link()
        self.turn = asyncio.Lock()
        self._remote: bool | None = None

    def is_remote(self, comm: Comm) -> bool:
        if self._remote is None:
            self._remote = not comm.same_host  # It resolves names.
        return self._remote


def peers() -> Callable[[str], Peer]:
    """Return a function that gives the Peer of each name, for use on one event loop."""
    return functools.lru_cache(4096)(lambda name: Peer())


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Return what `work` does. When cancelled it still waits for that, which may be writing to an array."""
    running = asyncio.get_running_loop().run_in_executor(_threads, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await running
        raise


async def together(*steps: Coroutine[Any, Any, None]) -> None:
    """Run the steps at once. The first error cancels the others, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for step in steps:
                group.create_task(step)
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return
    raise first


@contextlib.asynccontextmanager
async def borrowed(pool: ConnectionPool, address: str) -> AsyncIterator[Comm]:
    """Give one of the pool's comms. After an error it is closed, since messages may be under way."""
    try:
        comm = await pool.connect(address)
    except OSError as error:
        raise CommClosedError(f"cannot reach {address}: {error}") from error
    try:
        yield comm
    except BaseException:
        comm.abort()
        raise
    finally:
        pool.reuse(address, comm)


async def read(comm: Comm) -> Any:
    """Return the next message, or raise the error that came in its place."""
    # A comm aborts when its read is cancelled, and could then not carry the error that caused that.
    reading = asyncio.ensure_future(comm.read())
    reading.add_done_callback(lambda _: reading.cancelled() or reading.exception())
    message = await asyncio.shield(reading)
    if isinstance(message, dict) and message.get("status") in ("error", "uncaught-error"):
        _, error, traceback = clean_exception(**message)
        raise (error or OSError(message["exception_text"])).with_traceback(traceback)
    return message


async def send(
    comm: Comm, sources: list[Source], peer: Peer, codec: str, to_device: bool, stats: Stats
) -> None:
    """Send the bytes of `sources`, and return when all have landed."""
    size = sum(source.layout.nbytes for source in sources)
    unanswered: collections.deque[tuple[Batch, Chooser, float]] = collections.deque()
    answered = asyncio.Event()

    async def wait_while(holds: Callable[[], bool]) -> None:
        while holds():
            answered.clear()
            await answered.wait()

    async def write_batches(source: Source, chooser: Chooser) -> None:
        async with contextlib.aclosing(_packed(source, chooser, codec)) as packed:
            async for batch, packing in packed:
                # Until the link is measured batches go uncompressed, so few go ahead.
                await wait_while(lambda: _is_full(unanswered) if peer.link.measured else len(unanswered) >= 2)
                chooser.packed(batch, packing)
                unanswered.append((batch, chooser, time.perf_counter()))
                await _write_batch(comm, batch)

    async def write_all() -> None:
        async with peer.turn if size > _JUMPS_THE_QUEUE else contextlib.nullcontext():
            for position, source in enumerate(sources):
                trials = _trials(position, source.layout.dtype, source.layout.shape[1:], source.layout.width)
                await write_batches(source, Chooser(peer.link, trials, codec, to_device=to_device))
            # The next run has a connection of its own, and would share the link with what is still queued.
            await wait_while(lambda: len(unanswered) > 1)

    async def read_answers() -> None:
        left = size
        while left:
            answers, now = await read(comm), time.perf_counter()
            over = comm.stream.socket if isinstance(comm, TCP) and comm.stream else None
            for held, unpacking in _ANSWER.iter_unpack(answers):
                batch, chooser, sent = unanswered.popleft()
                peer.link.delivered(len(batch.stored), sent, now - held, over)
                chooser.unpacked(batch, unpacking)
                count(stats, batch)
                left -= batch.size
            answered.set()

    await together(write_all(), read_answers())
    if peer.link.measured and peer.is_remote(comm):
        hooks.network.rate = peer.link.rate


def _is_full(unanswered: collections.deque[tuple[Batch, Chooser, float]]) -> bool:
    return len(unanswered) >= _WINDOW and sum(batch.size for batch, _, _ in unanswered) >= _WINDOW_BYTES


@functools.lru_cache(256)
def _trials(position: int, dtype: np.dtype[Any], row: tuple[int, ...], width: int) -> Trials:
    """The parts of a job come one after another, with like data in the same position."""
    return Trials(width)


async def _packed(source: Source, chooser: Chooser, codec: str) -> AsyncGenerator[tuple[Batch, float]]:
    """Give each batch, and the seconds that packing it took."""
    if codec == "842" and isinstance(source.data, DeviceArray):
        flat = flat_bytes(source.data)
        for at in range(0, len(flat), TILE):
            yield await in_thread(batches.pack_on_device, flat[at : at + TILE]), 0.0
        return
    with contextlib.closing(source.tiles()) as tiles:
        left = source.layout.nbytes
        while left:
            tile = next(tiles) if source.at_hand else await in_thread(next, tiles)
            left -= len(tile)
            while len(tile):
                plain, method = chooser.next_batch(tile)
                tile, start = tile[len(plain) :], time.perf_counter()
                if chooser.seconds_to_pack(len(plain)) < _PACKS_ON_THE_LOOP:
                    batch = batches.pack(plain, method, threads=1)
                else:
                    batch = await in_thread(batches.pack, plain, method)
                yield batch, time.perf_counter() - start


async def receive(comm: Comm, rooms: list[Room], sender: str, codec: str, stats: Stats) -> None:
    """Fill each of `rooms` with the bytes of one source of `send`. `sender` is its name in errors."""
    arrived: asyncio.Queue[tuple[Batch, Room, int, float]] = asyncio.Queue()
    left = sum(map(len, rooms))
    landed: list[tuple[float, float]] = []  # When each unanswered batch arrived, and how long it unpacked.
    has_landed = asyncio.Event()

    async def read_batches() -> None:
        for into in rooms:
            done = 0
            while done < len(into):
                batch, room = await _read_batch(comm, into[done:], sender)
                arrived.put_nowait((batch, room, done, time.perf_counter()))
                done += batch.size

    async def land_batches() -> None:
        nonlocal left
        while left:
            batch, room, at, arrival = await arrived.get()
            start = time.perf_counter()
            try:
                if batch.lies_in(room) or (
                    batch.size <= _UNPACKS_ON_THE_LOOP and isinstance(room, np.ndarray)
                ):
                    batches.unpack(batch, room, threads=1)
                else:
                    await in_thread(functools.partial(batches.unpack, batch, room, on_device=codec == "842"))
            except FrameError as error:
                raise FrameError(
                    errno.EBADMSG,
                    f"bytes {at} to {at + batch.size} of an array from {sender} arrived damaged: "
                    f"{error.strerror}; check the network and the memory of both machines",
                ) from None
            count(stats, batch)
            left -= batch.size
            landed.append((arrival, time.perf_counter() - start))
            has_landed.set()

    async def answer() -> None:
        while left or landed:
            await has_landed.wait()
            if left:
                await asyncio.sleep(_ANSWERS_GATHER)
            now = time.perf_counter()
            answers = b"".join(_ANSWER.pack(now - arrival, unpacking) for arrival, unpacking in landed)
            landed.clear()
            has_landed.clear()
            await comm.write(answers)

    await together(read_batches(), land_batches(), answer())


# A comm reads each message into memory of its own. So over TCP and TLS the stored bytes follow the message on
# the comm's stream, where uncompressed ones can be read straight into the array.


async def _write_batch(comm: Comm, batch: Batch) -> None:
    await comm.write(_HEADER.pack(batch.codec.encode(), batch.size, len(batch.stored), batch.checksum))
    if not isinstance(comm, TCP):
        await comm.write(bytes(batch.stored))
        return
    with _stream_of(comm) as stream:
        stream.write(batch.stored)


async def _read_batch(comm: Comm, unfilled: Room, sender: str) -> tuple[Batch, Room]:
    """Return the next batch, and the start of `unfilled` that it is for."""
    name, size, stored_size, checksum = _HEADER.unpack(await read(comm))
    codec, room = name.rstrip(b"\0").decode("latin-1"), unfilled[:size]
    if not 0 < size == len(room) or stored_size > 2 * size + 4096 or (codec == RAW and stored_size != size):
        raise FrameError(errno.EBADMSG, f"a batch from {sender} has a damaged header")
    if not isinstance(comm, TCP):
        return Batch(codec, size, memoryview(await read(comm)), checksum), room
    stored = room if codec == RAW and isinstance(room, np.ndarray) else np.empty(stored_size, np.uint8)
    with _stream_of(comm) as stream:
        await stream.read_into(stored.data)
    return Batch(codec, size, stored.data, checksum), room


@contextlib.contextmanager
def _stream_of(comm: TCP) -> Generator[Any]:
    try:
        if comm.stream is None:
            raise StreamClosedError
        yield comm.stream
    except StreamClosedError as error:
        raise CommClosedError(f"the connection to {comm.peer_address} closed during a transfer") from error
