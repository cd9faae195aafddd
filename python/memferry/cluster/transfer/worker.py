"""A worker's side of transfers: three more operations on Dask's own server."""

import asyncio
import contextlib
import pickle
from collections.abc import AsyncIterator
from typing import Any

from distributed import Worker, WorkerPlugin
from distributed.comm.core import Comm, CommClosedError
from distributed.core import Status, error_message

from memferry.cluster.transfer import pipeline
from memferry.cluster.transfer.batches import Stats
from memferry.cluster.transfer.ends import Layout, Source, flat_bytes
from memferry.cluster.transfer.hooks import compress_dask, measure
from memferry.device.array import DeviceArray
from memferry.memory import Array
from memferry.move import copy

# Rows of a value that a worker holds: its key, then `start`, `stop` and `item` as in Rows.
Held = tuple[Any, int | None, int | None, int | str | None]
# Part of an array: its bytes, and the worker and the rows to fetch, unless the client sends it.
Piece = tuple[int, str | None, Held | None]


class TransferPlugin(WorkerPlugin):  # type: ignore[misc]
    name = "memferry-transfer"
    idempotent = True

    async def setup(self, worker: Worker) -> None:
        service = _Service(worker)
        worker.handlers.update(
            memferry_describe=service.describe, memferry_get=service.get, memferry_put=service.put
        )
        compress_dask()
        worker.rpc.collect()  # Comms agree on compression when they open.
        await measure(worker.rpc, worker.scheduler.address)


class _Service:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._peer = pipeline.peers()

    async def describe(self, comm: Comm, held: Held) -> Status:
        async with _answering(comm):
            await comm.write({"layout": pickle.dumps(self._source(held).layout)})
        return Status.dont_reply

    async def get(self, comm: Comm, held: Held, asker: str, codec: str, to_device: bool) -> Status:
        async with _answering(comm):
            source = self._source(held)
            await comm.write({"layout": pickle.dumps(source.layout)})
            await pipeline.send(comm, [source], self._peer(asker), codec, to_device, Stats())
        return Status.dont_reply

    async def put(
        self, comm: Comm, key: str, wanted: bytes, is_tuple: bool, to: str | None, codec: str, client: str
    ) -> Status:
        """Make the value of `key`. `wanted` has each array's Layout and its list of Piece, pickled."""
        async with _answering(comm):
            layouts, pieces = pickle.loads(wanted)

            def allocate() -> list[Array | DeviceArray]:
                return [layout.allocate(to) for layout in layouts]

            arrays = allocate() if to is None else await pipeline.in_thread(allocate)
            following, pulls, pulled = [], [], Stats()
            for flat, own in zip(map(flat_bytes, arrays), pieces, strict=True):
                done = 0
                for size, holder, held in own:
                    room, done = flat[done : done + size], done + size
                    if holder is None:
                        following.append(room)
                    else:
                        pulls.append(self._pull(holder, held, room, codec, pulled))
            await pipeline.together(pipeline.receive(comm, following, "the client", codec, Stats()), *pulls)
            if comm.closed():
                raise CommClosedError("the client has left")
            # From here on it is as if scattered.
            sizes = self._worker.update_data({key: tuple(arrays) if is_tuple else arrays[0]})["nbytes"]
            await self._worker.scheduler.update_data(
                who_has={key: [self._worker.address]}, nbytes=sizes, client=client
            )
            await comm.write({"pulled": pickle.dumps(pulled)})
        return Status.dont_reply

    def _source(self, held: Held) -> Source:
        key, start, stop, item = held
        if key not in self._worker.data:
            raise CommClosedError(f"{self._worker.address} no longer holds {key}")
        return Source.of(self._worker.data[key], start, stop, item)

    async def _pull(
        self, holder: str, held: Held, room: Array | DeviceArray, codec: str, stats: Stats
    ) -> None:
        if holder == self._worker.address:
            await pipeline.in_thread(_copy_here, room, self._source(held))
            return
        async with pipeline.borrowed(self._worker.rpc, holder) as comm:
            await ask_for(comm, held, self._worker.address, codec, isinstance(room, DeviceArray))
            await pipeline.receive(comm, [room], holder, codec, stats)


async def ask_for(comm: Comm, held: Held, asker: str, codec: str, to_device: bool) -> Layout:
    """Ask a worker for rows that it holds. Their bytes follow, for `pipeline.receive`."""
    await comm.write(
        {"op": "memferry_get", "held": held, "asker": asker, "codec": codec, "to_device": to_device}
    )
    layout: Layout = pickle.loads((await pipeline.read(comm))["layout"])
    return layout


def _copy_here(room: Array | DeviceArray, source: Source) -> None:
    if isinstance(source.data, DeviceArray):
        source.data._copies.wait()
        copy(room, flat_bytes(source.data)).wait()
        return
    for tile in source.tiles():
        copy(room[: len(tile)], tile).wait()
        room = room[len(tile) :]


@contextlib.asynccontextmanager
async def _answering(comm: Comm) -> AsyncIterator[None]:
    """Send an error of the block to the peer, and end the comm, on which batches may be under way."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):
            await comm.write(error_message(error))
            # Closing first, with bytes unread, would reset the connection and could lose the error.
            for _ in range(100):
                if comm.closed():
                    break
                await asyncio.sleep(0.05)
        comm.abort()
