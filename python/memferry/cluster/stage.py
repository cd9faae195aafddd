"""Some parts of one plan, on their way through the workers."""

import asyncio
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import pickle
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from distributed import Client, Future

from memferry.cluster import launch
from memferry.cluster.devices import HOST, Device
from memferry.cluster.job import Key, Part
from memferry.cluster.launch import Blank, Mapped, Order, Report, Sent, Slot
from memferry.cluster.members import on_dask
from memferry.cluster.plan import Piece, Pieces, Plan, Shared, Stored
from memferry.cluster.results import Results
from memferry.cluster.run import Run
from memferry.cluster.transfer import Rows, Transfers, WorkerLost
from memferry.memory import Array

_MOST_SENDS = 16  # From the client at once, whose memory would otherwise grow with the workers.


class Link:
    """The client's ways to the workers: transfers, tasks, and the reports that tasks publish."""

    def __init__(self, client: Client, transfers: Transfers, loop: asyncio.AbstractEventLoop) -> None:
        self.client, self.transfers = client, transfers
        self.sends = asyncio.Semaphore(_MOST_SENDS)
        self.topic = f"memferry-{secrets.token_hex(8)}"
        self.reports: dict[str, asyncio.Future[Report]] = {}
        client.subscribe_topic(
            self.topic, lambda event: loop.is_closed() or loop.call_soon_threadsafe(self._hear, *event[1])
        )

    def close(self) -> None:
        if self.client.status == "running":
            self.client.unsubscribe_topic(self.topic)
            with contextlib.suppress(OSError):
                self.client.run_on_scheduler(_forget_reports, self.topic)

    def _hear(self, key: str, pickled: bytes) -> None:
        if (report := self.reports.get(key)) and not report.done():
            report.set_result(pickle.loads(pickled))


def _forget_reports(topic: str, dask_scheduler: Any) -> None:
    """A scheduler would keep them for as long as it runs, and has no public call for this."""
    dask_scheduler._broker.truncate(topic)


@dataclasses.dataclass(eq=False)
class Attempt:
    """One try at a part, on one device."""

    stage: "Stage"
    part: Part
    device: Device
    due: float
    """When its kernel should have ended."""
    key: str | None = None
    """That of its task, once its inputs have arrived."""
    computed: bool = False
    stranded: bool = False
    """Whether it was taken back from a worker that has paused."""
    watched: list[Future] = dataclasses.field(default_factory=list)
    """What it waits for in vain if one of them is lost."""
    sending: "asyncio.Task[Future] | None" = None
    task: "asyncio.Task[None]" = dataclasses.field(init=False)

    def drop_inputs(self) -> None:
        if self.sending:
            _drop(self.sending)


class Stage:
    """Lives on the dispatcher's loop. Without `results`, it only computes lost pieces again."""

    def __init__(
        self,
        link: Link,
        run: Run,
        plan: Plan,
        parts: Iterable[int],
        results: Results | None,
        pieces: Pieces | None,
    ) -> None:
        self.run, self.plan = run, plan
        self.left = set(parts)
        self.waiting: collections.deque[Part] = collections.deque()
        self.attempts: set[Attempt] = set()
        self.losses: collections.Counter[int] = collections.Counter()
        self.advanced: Callable[[int], None] = lambda left: None
        self.last_served: float | None = None
        """When a device that suits it was last there."""
        self.round: asyncio.Future[None]
        self.sources = {
            one.source.plan: one.source.plan.pieces()
            for one in plan.inputs.values()
            if isinstance(one.source, Stored)
        }
        self._link, self._results, self._pieces = link, results, pieces
        self._sends_own_arrays = any(
            not isinstance(one.source, Stored | Shared) for one in plan.inputs.values()
        )
        self._wholes: dict[tuple[Key, str], dict[str, asyncio.Task[Future]]] = collections.defaultdict(dict)

    def missing(self, part: Part) -> set[tuple[Plan, int]]:
        """Return the pieces of earlier stages that `part` needs and no worker holds."""
        return {
            (source.plan, index)
            for key, source in self._stored_inputs()
            for index, _, _ in self._spans(key, source, part)
            if not self.sources[source.plan].has(index)
        }

    def bytes_at(self, part: Part) -> collections.Counter[str]:
        """Return how many bytes of the part's split inputs each worker holds."""
        held: collections.Counter[str] = collections.Counter()
        for key, source in self._stored_inputs():
            for index, start, stop in self._spans(key, source, part) if self.plan.inputs[key].split else ():
                if piece := self.sources[source.plan].get(index):
                    held[piece.worker] += (stop - start) * source.row_bytes
        return held

    def bytes_to_move(self, part: Part, workers: Iterable[str]) -> Iterator[int]:
        """Give, for each worker, the bytes that would have to go there if it took `part`."""
        held, split, wholes = self.bytes_at(part), 0, {}
        for key, one in self.plan.inputs.items():
            if one.split and not one.shared:
                split += self.plan.input_bytes(key, part)
            elif not one.shared:
                wholes[key] = self.plan.input_bytes(key, part)
        for worker in workers:
            yield (
                split
                - held[worker]
                + sum(size for key, size in wholes.items() if (key, worker) not in self._wholes)
            )

    def forget_wholes(self, worker: str | None = None) -> None:
        for found in [found for found in self._wholes if worker in (None, found[1])]:
            for task in self._wholes.pop(found).values():
                _drop(task)

    async def carry_out(
        self,
        attempt: Attempt,
        arrived: Callable[[], None],
        computed: Callable[[Report], None],
        **options: Any,
    ) -> None:
        """Send the part's inputs, run it with Dask's `options`, and take its results."""
        part, link = attempt.part, self._link
        slots, sent = await self._send_inputs(attempt)
        attempt.watched += sent
        attempt.key = key = f"memferry_{self.plan.digest.hex()[:8]}-{secrets.token_hex(16)}"
        order = self._order(attempt, slots, key)
        future = link.client.submit(launch.run_part, order, *sent, key=key, **options)
        link.reports[key] = asyncio.get_running_loop().create_future()
        try:
            arrived()
            if (error := await on_dask(link.client, future.exception)) is not None:
                raise error.with_traceback(await on_dask(link.client, future.traceback))
            if future.status != "finished":
                raise WorkerLost(f"the worker {attempt.device.worker} is gone")
            attempt.watched = [future]
            attempt.drop_inputs()
            report = await link.reports[key]
            computed(report)
            await self._take(part, future, report)
        except BaseException:
            future.release()  # The traceback would keep it, and so its task or its value.
            raise
        finally:
            del link.reports[key]

    async def _take(self, part: Part, future: Future, report: Report) -> None:
        shapes = [shape for shape, _ in report.layouts or ()]
        if self._results:
            await self._results.take(part, report, functools.partial(self._fetch, future, report))
        elif shapes != self.plan.kept_shapes[part.index]:
            raise ValueError(
                "a lost part gave other shapes when it ran again; its function must be deterministic"
            )
        if self._pieces is not None:
            self._pieces[part.index] = Piece(future, report.worker)
            self.plan.kept_shapes[part.index] = shapes

    def _stored_inputs(self) -> Iterator[tuple[Key, Stored]]:
        return ((key, one.source) for key, one in self.plan.inputs.items() if isinstance(one.source, Stored))

    def _spans(self, key: Key, source: Stored, part: Part) -> Iterator[tuple[int, int, int]]:
        rows = self.plan.input_rows(key, part) or slice(0, source.shape[0])
        return source.spans(rows.start, rows.stop)

    async def _send_inputs(self, attempt: Attempt) -> tuple[dict[Key, Slot], list[Future]]:
        part, device, plan = attempt.part, attempt.device, self.plan
        if self.missing(part):
            raise WorkerLost("an earlier stage's rows are gone")
        slots: dict[Key, Slot] = {
            key: [path for path, _ in listed[part.start : part.stop]] for key, listed in plan.files.items()
        }
        sent: list[Future] = []
        to_send: dict[Key, object] = {}
        for key, one in plan.inputs.items():
            source, rows = one.source, plan.input_rows(key, part)
            if isinstance(source, Shared):
                slots[key] = Mapped(source.path, rows)
            elif isinstance(source, Stored):
                spans, pieces = list(self._spans(key, source, part)), self.sources[source.plan]
                attempt.watched += [pieces[index].future for index, _, _ in spans]
                index, start, stop = spans[0]
                is_piece = len(spans) == 1 and stop - start == source.bounds[index + 1] - source.bounds[index]
                if is_piece and one.split and pieces[index].worker == device.worker:
                    slots[key] = Sent(len(sent), source.item, is_piece=True)
                    sent.append(pieces[index].future)
                else:
                    to_send[key] = [
                        Rows(pieces[at].future, start, stop, source.item) for at, start, stop in spans
                    ]
            else:
                to_send[key] = source if rows is None else Rows(source, rows.start, rows.stop)
        for key, result in plan.results.items():
            if key not in plan.inputs:
                assert result.dtype is not None
                slots[key] = Blank(plan.result_shape(result, part), result.dtype, result.fill)

        split = [key for key in to_send if plan.inputs[key].split]
        wholes = [key for key in to_send if key not in split]
        slots |= {key: Sent(len(sent) + at) for at, key in enumerate(wholes)}
        slots |= {key: Sent(len(sent) + len(wholes), item) for item, key in enumerate(split)}
        sends = [self._whole(key, to_send[key], device) for key in wholes]
        if split:
            attempt.sending = asyncio.create_task(self._put(tuple(map(to_send.get, split)), device))
            sends.append(attempt.sending)
        return slots, sent + await asyncio.gather(*sends)

    def _whole(self, key: Key, source: object, device: Device) -> asyncio.Future[Future]:
        """It crosses the network once for each worker, whose other devices copy it from the first."""
        copies = self._wholes[key, device.worker]

        async def copy(first: asyncio.Task[Future] | None) -> Future:
            return await self._put(source if first is None else await first, device)

        if device.place not in copies:
            copies[device.place] = asyncio.create_task(copy(next(iter(copies.values()), None)))
        return asyncio.shield(copies[device.place])

    async def _put(self, source: object, device: Device) -> Future:
        place = None if device.place == HOST or self._works_in_place(device) else device.place
        async with self._link.sends if self._sends_own_arrays else contextlib.nullcontext():
            putting = self._link.transfers.start_put(source, device.worker, to=place, codec=self.plan.codec)
            try:
                return await asyncio.wrap_future(putting)
            except asyncio.CancelledError:
                putting.add_done_callback(_drop)  # It may have arrived all the same.
                raise

    def _works_in_place(self, device: Device) -> bool:
        """An OpenCL CPU needs no upload, unless it is to decode 842 itself."""
        codec = self.plan.codec or self._link.transfers.codec
        return device.place != HOST and device.kind == "cpu" and codec != "842"

    async def _fetch(self, future: Future, report: Report, item: int | None, into: Array | None) -> Any:
        link = self._link
        if report.enclosed is not None:
            value = pickle.loads(report.enclosed)
            if into is not None:
                into[...] = value[item]
            return value if item is None else value[item]
        if item is not None:
            getting = link.transfers.start_get(
                Rows(future, item=item), into, codec=self.plan.codec, holder=report.worker
            )
            return await asyncio.wrap_future(getting)
        try:
            return await on_dask(link.client, lambda: link.client.gather(future, direct=True))
        except concurrent.futures.CancelledError as error:
            raise WorkerLost(str(error)) from None

    def _order(self, attempt: Attempt, slots: dict[Key, Slot], key: str) -> bytes:
        plan, part = self.plan, attempt.part
        results = {
            name: part.interior if name in plan.inputs and plan.inputs[name].halo else None
            for name in plan.results
        }
        keep = self._pieces is not None
        return pickle.dumps(
            Order(
                plan.recipe,
                part,
                plan.sizes[part.index],
                attempt.device.place,
                self._works_in_place(attempt.device),
                slots,
                results,
                keep,
                self._link.topic,
                key,
            )
        )


def _drop(sending: asyncio.Task[Future] | concurrent.futures.Future[Future]) -> None:
    """Stop a transfer, or free what it has put on its worker. An error's traceback may hold on to that."""
    if not sending.cancel() and not sending.cancelled() and not sending.exception():
        sending.result().release()
