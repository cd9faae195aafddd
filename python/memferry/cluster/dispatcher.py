"""Hands parts to devices as they come free, and hands them out again when a worker is lost.

A part's rows are on the client until it starts, so Dask's scheduler cannot be given the whole job: it gets
each part when its inputs have arrived, with a priority, a resource and a worker.
"""

import asyncio
import collections
import concurrent.futures
import dataclasses
import time
from collections.abc import Iterable
from typing import Any, Literal

from distributed import KilledWorker

from memferry._core import format_size
from memferry.cluster import placement
from memferry.cluster.devices import HOST, Device
from memferry.cluster.job import Part, Preference
from memferry.cluster.launch import Report
from memferry.cluster.members import TICK, Members
from memferry.cluster.placement import Bid
from memferry.cluster.plan import Plan
from memferry.cluster.run import Finished
from memferry.cluster.stage import Attempt, Link, Stage
from memferry.cluster.transfer import WorkerLost

Order = Literal["fifo", "round-robin"]

_MOST_LOSSES = 4  # Of one part. More, and its kernel is taken to be the cause.


@dataclasses.dataclass
class _Lane:
    """A device's attempts, and how long it is left alone after losing one."""

    attempts: set[Attempt] = dataclasses.field(default_factory=set)
    strikes: int = 0
    rests_until: float = 0

    def has_room(self, width: int, ahead: int) -> bool:
        """While `width` parts run, as many may be going back, and `ahead` more arriving or waiting."""
        most, arriving = width + ahead, sum(attempt.key is None for attempt in self.attempts)
        return len(self._dues()) < most and len(self.attempts) < most + width and arriving <= width

    def backlog(self, width: int, now: float) -> float:
        """Return the seconds until it could start another. An overdue part is taken to need as long again."""
        ends = sorted(abs(due - now) for due in self._dues())
        return ends[-width] if len(ends) >= width else 0

    def _dues(self) -> list[float]:
        return [attempt.due for attempt in self.attempts if not attempt.computed]


class Dispatcher:
    """Every member is for its loop's thread alone."""

    def __init__(self, link: Link, order: Order, patience: float) -> None:
        self.link, self.patience = link, patience
        self.members = Members(link.client, self._dispatch)
        self._order = order
        self._speeds = placement.Speeds()
        self._lanes: dict[Device, _Lane] = collections.defaultdict(_Lane)
        self._stages: list[Stage] = []
        self._watcher: asyncio.Task[None] | None = None

    async def execute(self, stage: Stage) -> None:
        """Return when the stage's parts are done. Each round first restores what earlier stages lost."""
        try:
            while stage.left:
                await self._restore_inputs(stage)
                stage.waiting.extend(stage.plan.parts[index] for index in sorted(stage.left))
                stage.round = asyncio.get_running_loop().create_future()
                self._stages.append(stage)
                try:
                    if self._watcher is None or self._watcher.done():
                        self._watcher = asyncio.create_task(self._watch())
                    self._dispatch()
                    await stage.round
                finally:
                    self._stages.remove(stage)
        finally:
            stage.waiting.clear()
            stage.forget_wholes()
            if tasks := [attempt.task for attempt in stage.attempts]:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            stage.sources.clear()

    def suitable(self, is_python: bool, preference: Preference) -> list[Device]:
        return [one for one in self.members.all_devices() if placement.suits(one, is_python, preference)]

    async def _restore_inputs(self, stage: Stage) -> None:
        lost: dict[Plan, set[int]] = collections.defaultdict(set)
        for part in stage.left if stage.sources else ():
            for plan, index in stage.missing(stage.plan.parts[part]):
                lost[plan].add(index)
        for plan, parts in lost.items():
            again = Stage(self.link, stage.run, plan, parts, None, stage.sources[plan])
            again.last_served = time.monotonic()
            # As a task, so that a long chain of stages needs no deep stack.
            await asyncio.create_task(self.execute(again))

    async def _watch(self) -> None:
        try:
            while self._stages:
                await asyncio.sleep(TICK)
                await self.members.refresh()
                self._interrupt_the_lost()
                await self._interrupt_the_stranded()
                self._dispatch()
        except Exception as error:
            for stage in self._stages:
                _end(stage, error)
        self._speeds.forget_stale()

    def _interrupt_the_lost(self) -> None:
        for device, lane in list(self._lanes.items()):
            gone = device.worker not in self.members.present
            for attempt in lane.attempts:
                if gone or any(future.status in ("lost", "cancelled") for future in attempt.watched):
                    attempt.task.cancel()
            if gone and not lane.attempts:
                del self._lanes[device]

    async def _interrupt_the_stranded(self) -> None:
        """A worker that is short of memory pauses, perhaps for good. What it has not begun goes elsewhere."""
        for device, lane in list(self._lanes.items()):
            if device.worker in self.members.running:
                continue
            if queued := {one.key: one for one in lane.attempts if one.key and not one.computed}:
                for key in await self.members.not_begun(device.worker, list(queued)):
                    queued[key].stranded = queued[key].task.cancel()

    def _dispatch(self) -> None:
        """The first tier: the oldest job, or the one whose turn was longest ago, has the first pick."""
        able = [stage for stage in self._stages if not stage.round.done()]
        while able:
            fifo = self._order == "fifo"
            stage = min(able, key=lambda one: (0 if fifo else one.run._last_turn, one.run._submitted))
            try:
                if not (stage.waiting and self._start_a_part(stage)):
                    able.remove(stage)
                    if not stage.waiting and not stage.attempts:
                        _end(stage, None)
            except Exception as error:
                able.remove(stage)
                _end(stage, error)

    def _start_a_part(self, stage: Stage) -> bool:
        """The second tier. Return whether a part has left the stage's queue."""
        plan, now = stage.plan, time.monotonic()
        suitable = self.suitable(plan.is_python, plan.preference)
        running = {device for device in suitable if device.worker in self.members.running}
        if running or stage.attempts:
            stage.last_served = now
        else:
            self._go_on_waiting(stage, now, paused=bool(suitable))
        ready = {device for device in running if self._lanes[device].rests_until <= now}
        # Among unlike devices, one gets parts ahead only once its speed is known.
        alike = len({(device.kind, device.model) for device in ready}) == 1
        paces, work = self._speeds.paces(plan.digest), plan.work(stage.waiting[0])
        free = {
            one
            for one in ready
            if self._lanes[one].has_room(
                one.width, placement.parts_ahead(paces[one] * work) if one in paces else int(alike)
            )
        }
        if not free:
            return False
        part = _next_part(stage, {device.worker for device in free})
        if not stage.missing(part):  # Or else it is for the next round.
            devices = [device for device in _large_enough(plan, part, suitable) if device in ready]
            bid = placement.choose(
                self._bids(stage, part, devices, free), len(stage.waiting), plan.preference
            )
            if bid is None:
                return False
            self._start(Attempt(stage, part, bid.device, now + bid.finish))
        stage.waiting.remove(part)
        return True

    def _go_on_waiting(self, stage: Stage, now: float, *, paused: bool) -> None:
        """Raise if the workers that are there cannot serve a new stage, or if none has come for too long."""
        kind = {"cpu": "CPU", "gpu": "GPU"}.get(stage.plan.preference, "device")
        wanted = "a worker" if stage.plan.is_python else f"an OpenCL {kind}"
        if stage.last_served is None:
            if (found := self.members.all_devices()) and self.members.settled and not paused:
                raise ValueError(f"the job needs {wanted}, but the cluster has only {_listed(found)}")
            stage.last_served = now
        if now - stage.last_served > self.patience:
            cause = "all have paused, short of memory" if paused else "start one with `memferry worker`"
            raise TimeoutError(f"the job has waited {self.patience:g} s for {wanted}; {cause}")

    def _bids(self, stage: Stage, part: Part, devices: list[Device], free: set[Device]) -> list[Bid]:
        plan, now, bids = stage.plan, time.monotonic(), []
        size = sum(plan.arrays_bytes(part))
        to_move = stage.bytes_to_move(part, (device.worker for device in devices))
        computing = self._speeds.seconds(plan.digest, devices, plan.work(part), plan.preference)
        for device, count, seconds in zip(devices, to_move, computing, strict=True):
            lane = self._lanes[device]
            fits = (len(lane.attempts) + 1) * size <= device.capacity
            moving = self.link.transfers.seconds(count, device.worker)
            bids.append(
                Bid(device, device in free and fits, lane.backlog(device.width, now), moving, seconds)
            )
        return bids

    def _start(self, attempt: Attempt) -> None:
        attempt.stage.run._take_turn()
        attempt.task = asyncio.create_task(self._try(attempt))
        attempt.task.add_done_callback(lambda _: self._settle(attempt))
        attempt.stage.attempts.add(attempt)
        self._lanes[attempt.device].attempts.add(attempt)

    async def _try(self, attempt: Attempt) -> None:
        stage, device = attempt.stage, attempt.device
        options: dict[str, Any] = {
            "workers": [device.worker],
            # Dask runs the higher first, whichever client it came from.
            "priority": -(stage.run._submitted if self._order == "fifo" else stage.run._parts_started),
        }
        if device.place == HOST:
            # Dask may then move it to a worker that has fallen idle.
            options["allow_other_workers"] = not self.members.unfit
        else:
            # Not loosely: Dask would drop the resource along with the worker.
            options["resources"] = {device.place: 1}
        finished = []

        def computed(report: Report) -> None:
            where = next(
                (one for one in self.members.devices.get(report.worker, ()) if one.place == device.place),
                device,
            )
            self._speeds.record(stage.plan.digest, where, stage.plan.work(attempt.part), report.seconds)
            finished.append(Finished(attempt.part, where, report.seconds))
            attempt.computed = True
            self._dispatch()

        await stage.carry_out(attempt, self._dispatch, computed, **options)
        stage.run.parts += finished

    def _settle(self, attempt: Attempt) -> None:
        stage, part, device = attempt.stage, attempt.part, attempt.device
        lane = self._lanes[device]
        lane.attempts.remove(attempt)
        stage.attempts.remove(attempt)
        error = (
            WorkerLost(f"{device.worker} is gone") if attempt.task.cancelled() else attempt.task.exception()
        )
        attempt.drop_inputs()
        attempt.watched.clear()
        if stage.round.done():
            pass
        elif error is None:
            lane.strikes = 0
            stage.left.remove(part.index)
            stage.advanced(len(stage.left))
        elif attempt.stranded:
            stage.waiting.appendleft(part)
        elif not isinstance(error, WorkerLost | KilledWorker | concurrent.futures.CancelledError):
            error.add_note(f"in rows {part.start} to {part.stop}, on {device.place} of {device.worker}")
            _end(stage, error)
        elif stage.losses[part.index] + 1 == _MOST_LOSSES:
            cause = "its kernel may crash them or exhaust their memory, or they cannot be reached"
            _end(stage, OSError(f"part {part.index} lost its worker {_MOST_LOSSES} times: {cause} ({error})"))
        else:
            # The scheduler may not know yet, and the part must not go straight back there.
            lane.rests_until = time.monotonic() + 2 * TICK * 2 ** min(lane.strikes, 6)
            lane.strikes += 1
            stage.losses[part.index] += 1
            stage.forget_wholes(device.worker)
            stage.waiting.appendleft(part)
        self._dispatch()


def _end(stage: Stage, error: BaseException | None) -> None:
    if stage.round.done():
        return
    if error is None:
        stage.round.set_result(None)
    else:
        stage.round.set_exception(error)


def _next_part(stage: Stage, free_workers: set[str]) -> Part:
    """Return the first whose rows lie mostly on a free worker, or else the first."""
    for part in stage.waiting if stage.sources else ():
        held = stage.bytes_at(part)
        if not held or held.most_common(1)[0][0] in free_workers:
            return part
    return stage.waiting[0]


def _large_enough(plan: Plan, part: Part, devices: list[Device]) -> list[Device]:
    sizes = plan.arrays_bytes(part)
    total, largest = sum(sizes), max(sizes, default=0)
    if fitting := [one for one in devices if total <= one.capacity and largest <= one.largest_array]:
        return fitting
    best = max(devices, key=lambda device: device.capacity)
    raise MemoryError(
        f"part {part.index} needs {format_size(total)}, with {format_size(largest)} in one array, but the "
        f"largest device ({best.model}) has {format_size(best.capacity)}, with "
        f"{format_size(best.largest_array)} in one; give more parts=, or smaller whole() arrays"
    )


def _listed(devices: Iterable[Device]) -> str:
    found = collections.Counter(f"{one.model} ({one.why_unavailable or one.kind.upper()})" for one in devices)
    return ", ".join(f"{count} x {name}" for name, count in found.items())
