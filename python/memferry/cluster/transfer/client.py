"""The client's side of transfers. The client opens each connection itself, so it needs no open port."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import pickle
import uuid
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar

import numpy as np
from distributed import Client, Future
from distributed.comm.core import CommClosedError

from memferry.cluster.transfer import hooks, pipeline
from memferry.cluster.transfer.batches import Stats, count
from memferry.cluster.transfer.chooser import check_codec
from memferry.cluster.transfer.ends import Layout, Source, flat_bytes, joined
from memferry.cluster.transfer.link import ASSUMED_RATE
from memferry.cluster.transfer.worker import Held, Piece, TransferPlugin, ask_for
from memferry.memory import Array, is_device
from memferry.move import copy

T = TypeVar("T")

# Dask tries for half a minute to reach a dead worker, so the scheduler is asked this often if it is there.
_WATCH_SECONDS = 0.5
_LOOKS = 120


class WorkerLost(ConnectionError):  # noqa: N818
    """A worker at one end of a transfer is gone, or so is the data that it held."""


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """`source[item][start:stop]` of an array, a Frame or a Dask future, which is read when it is sent."""

    source: Any
    start: int | None = None
    stop: int | None = None
    item: int | str | None = None


class _Remote(NamedTuple):
    holder: str
    held: Held
    layout: Layout


class Transfers:
    """Moves arrays to, from and between the workers of `client`. Any thread may call any member.

    codec: "auto", "raw", or a name such as "842", "lz4" or "zstd:3". Each call may give another.
    """

    def __init__(self, client: Client, codec: str = "auto") -> None:
        if client.asynchronous:
            raise ValueError("transfers need a Client that is not asynchronous")
        self._client, self.codec = client, check_codec(codec)
        self._peer = pipeline.peers()
        self.stats = Stats()
        hooks.compress_dask()
        client.register_plugin(TransferPlugin())
        self._start(self._measure()).result()

    def put(
        self, source: Any, worker: str, *, to: str | None = None, codec: str | None = None
    ) -> Future[Any]:
        """Send `source` to the worker at that address, and return a future of it there, as `scatter` does.

        source: an array, a Frame, a Dask future, Rows of one, or a list of these to join along axis 0.
            A tuple of such sources gives a tuple of arrays, for less than the cost of a put for each.
            A future's data goes straight from the worker that holds it.
        to: a place of that worker. At a device the value is a DeviceArray.
        """
        return _result(self.start_put(source, worker, to=to, codec=codec))

    def get(
        self,
        source: Future[Any] | Rows,
        out: Array | None = None,
        *,
        codec: str | None = None,
        holder: str | None = None,
    ) -> Array:
        """Return the array of a Dask future, or Rows of it. With `out` it lands there.

        holder: a worker that is known to have it, which saves asking the scheduler.
        """
        return _result(self.start_get(source, out, codec=codec, holder=holder))

    def start_put(
        self, source: Any, worker: str, *, to: str | None = None, codec: str | None = None
    ) -> concurrent.futures.Future[Future[Any]]:
        """Start `put`. Cancelling the result stops it."""
        future: Future[Any] = Future(f"array-{uuid.uuid4().hex}", self._client)
        putting = self._start(self._put(future, source, worker, to, codec))

        def release_unless_given(ended: concurrent.futures.Future[Future[Any]]) -> None:
            if ended.cancelled() or ended.exception():
                self._client.loop.add_callback(_release_once_known, future, _LOOKS)

        putting.add_done_callback(release_unless_given)
        return putting

    def start_get(
        self,
        source: Future[Any] | Rows,
        out: Array | None = None,
        *,
        codec: str | None = None,
        holder: str | None = None,
    ) -> concurrent.futures.Future[Array]:
        """Start `get`. Cancelling the result stops it."""
        return self._start(self._get(source, out, codec, holder))

    def seconds(self, nbytes: int, worker: str) -> float:
        """Return how long so many plain bytes should take to `worker`, if they shrink as others did."""
        ratio = self.stats.wire_bytes / self.stats.plain_bytes if self.stats.plain_bytes else 1.0
        link = self._peer(worker).link
        # One stalled batch must not make a link look so slow that nothing is sent to measure it again.
        return nbytes * max(ratio, 0.05) / (link.rate if link.measured else ASSUMED_RATE)

    def _start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if self._client.status != "running":
            work.close()
            raise ConnectionError(f"the Dask client is {self._client.status}; connect again")
        return asyncio.run_coroutine_threadsafe(work, self._client.loop.asyncio_loop)

    async def _measure(self) -> None:
        if workers := await self._client.scheduler.ncores():
            await hooks.measure(self._client.rpc, max(workers))

    async def _put(
        self, future: Future[Any], source: Any, worker: str, to: str | None, codec: str | None
    ) -> Future[Any]:
        codec, is_tuple = self.codec if codec is None else check_codec(codec), isinstance(source, tuple)
        arrays = [
            [await self._locate(_as_rows(part), worker) for part in (one if isinstance(one, list) else [one])]
            for one in (source if is_tuple else [source])
        ]
        ends = [
            worker,
            *(piece.holder for pieces in arrays for piece in pieces if isinstance(piece, _Remote)),
        ]
        await self._watched(ends, self._send(future.key, arrays, is_tuple, worker, to and str(to), codec))
        if future.status == "pending":
            self._client.futures[future.key].finish()
        return future

    async def _get(self, source: Any, out: Array | None, codec: str | None, holder: str | None) -> Array:
        codec, rows = self.codec if codec is None else check_codec(codec), _as_rows(source)
        if not isinstance(rows.source, Future):
            raise TypeError(f"get takes a Dask future or Rows of one, not {type(rows.source).__name__}")
        if out is not None and not (isinstance(out, np.ndarray) and out.flags.writeable):
            raise ValueError("out must be a writable NumPy array")
        holder = holder or await self._holder(rows.source, None)
        return await self._watched([holder], self._fetch(holder, _held(rows), out, codec))

    async def _send(
        self,
        key: str,
        arrays: list[list[Source | _Remote]],
        is_tuple: bool,
        worker: str,
        to: str | None,
        codec: str,
    ) -> None:
        layouts = [joined([piece.layout for piece in pieces]) for pieces in arrays]
        wanted = pickle.dumps((layouts, [[*map(_described, pieces)] for pieces in arrays]))
        following = [piece for pieces in arrays for piece in pieces if isinstance(piece, Source)]
        request = {"key": key, "wanted": wanted, "is_tuple": is_tuple, "to": to, "codec": codec}
        async with pipeline.borrowed(self._client.rpc, worker) as comm:
            await comm.write({"op": "memferry_put", "client": self._client.id, **request})
            await pipeline.send(comm, following, self._peer(worker), codec, is_device(to), self.stats)
            count(self.stats, pickle.loads((await pipeline.read(comm))["pulled"]))

    async def _fetch(self, holder: str, held: Held, out: Array | None, codec: str) -> Array:
        async with pipeline.borrowed(self._client.rpc, holder) as comm:
            shape, dtype = await ask_for(comm, held, self._client.id, codec, False)
            if out is not None and (out.shape, out.dtype) != (shape, dtype):
                raise ValueError(f"out is {out.dtype} {out.shape}, but the array is {dtype} {shape}")
            array = out if out is not None and out.flags.c_contiguous else np.empty(shape, dtype)
            await pipeline.receive(comm, [flat_bytes(np.asarray(array))], holder, codec, self.stats)
        if out is None or out is array:
            return array
        await copy(out, array)
        return out

    async def _locate(self, rows: Rows, worker: str) -> Source | _Remote:
        if not isinstance(rows.source, Future):
            return Source.of(rows.source, rows.start, rows.stop, rows.item)
        holder = await self._holder(rows.source, worker)

        async def describe() -> _Remote:
            async with pipeline.borrowed(self._client.rpc, holder) as comm:
                await comm.write({"op": "memferry_describe", "held": _held(rows)})
                return _Remote(holder, _held(rows), pickle.loads((await pipeline.read(comm))["layout"]))

        return await self._watched([holder], describe())

    async def _holder(self, future: Future[Any], preferred: str | None) -> str:
        """Wait for `future`, and return a worker that holds its value. Raises the error of its task."""
        state = self._client.futures.get(future.key)
        if state is not None:
            await state.wait()
            if state.status == "error":
                raise state.exception.with_traceback(state.traceback)
        holders: list[str] = (await self._client.scheduler.who_has(keys=[future.key])).get(future.key, [])
        if not holders:
            raise WorkerLost(f"no worker holds {future.key} any more; send or compute it again")
        return preferred if preferred in holders else holders[0]

    async def _watched(self, workers: list[str], work: Coroutine[Any, Any, T]) -> T:
        """Return what `work` does, or raise WorkerLost soon after one of `workers` has gone."""
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
                present = await self._client.scheduler.ncores(workers=workers)
                if (gone := set(workers) - set(present)) and not task.done():
                    raise WorkerLost(f"the cluster has no worker at {min(gone)}; use another")
            return task.result()
        except CommClosedError as error:
            ends = " and ".join(dict.fromkeys(workers))
            raise WorkerLost(f"a transfer with {ends} broke off: {error}") from error
        finally:
            if task.cancel():
                with contextlib.suppress(Exception, asyncio.CancelledError):
                    await task


def _release_once_known(future: Future[Any], looks: int) -> None:
    """A put that broke off may have landed. The scheduler ignores a release of what it has yet to hear of."""
    if looks and future.status == "pending":
        asyncio.get_running_loop().call_later(_WATCH_SECONDS, _release_once_known, future, looks - 1)
    else:
        future.release()


def _as_rows(source: Any) -> Rows:
    return source if isinstance(source, Rows) else Rows(source)


def _described(piece: Source | _Remote) -> Piece:
    size = piece.layout.nbytes
    return (size, piece.holder, piece.held) if isinstance(piece, _Remote) else (size, None, None)


def _held(rows: Rows) -> Held:
    start, stop = (None if row is None else int(row) for row in (rows.start, rows.stop))
    return rows.source.key, start, stop, rows.item


def _result(running: concurrent.futures.Future[T]) -> T:
    try:
        return running.result()
    finally:
        running.cancel()  # After Ctrl-C.
