"""The workers that are there now, and their devices."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from distributed import Client

from memferry.cluster import devices
from memferry.cluster.devices import Device

TICK = 0.2  # Seconds between looks at the scheduler's workers, while there is work.

_Result = TypeVar("_Result")


def on_dask(client: Client, start: Callable[[], Awaitable[_Result]]) -> "asyncio.Future[_Result]":
    """Await a call on the client's own loop, where its methods do not block."""

    async def call() -> _Result:
        return await start()

    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), client.loop.asyncio_loop))


def _not_begun(keys: list[str], dask_worker: Any) -> list[str]:
    known, begun = dask_worker.state.tasks, ("executing", "long-running", "memory", "error")
    return [key for key in keys if key not in known or known[key].state not in begun]


def survey(client: Client, timeout: float) -> "Members":
    """Return the workers that are there now. It leaves nothing behind on the cluster."""
    members = Members(client, lambda: None)
    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has a loop already.
        thread.submit(asyncio.run, members.settle(timeout)).result()
    return members


class Members:
    """Follows the scheduler's list. `changed` is called when a new worker has described itself."""

    def __init__(self, client: Client, changed: Callable[[], None]) -> None:
        self._client, self._changed = client, changed
        self._asking: dict[str, asyncio.Task[None]] = {}
        self.devices: dict[str, list[Device]] = {}
        self.present: set[str] = set()
        self.running: set[str] = set()
        """Those that take work: not paused for lack of memory, and not leaving."""
        self.unfit: dict[str, str] = {}
        """Why a worker can run no job at all."""

    def all_devices(self) -> list[Device]:
        return [device for worker in sorted(self.devices) for device in self.devices[worker]]

    @property
    def settled(self) -> bool:
        return not self._asking

    async def refresh(self) -> None:
        """Raises ConnectionError if the scheduler is gone."""
        present, running = await self._listed()
        self.present, self.running = set(present), set(running)
        for worker in (self.devices.keys() | self._asking.keys()) - self.present:
            self.devices.pop(worker, None)
            self.unfit.pop(worker, None)
            if task := self._asking.pop(worker, None):
                task.cancel()
        for worker in self.present - self.devices.keys() - self._asking.keys():
            self._asking[worker] = asyncio.create_task(self._ask(worker))

    async def settle(self, timeout: float) -> None:
        """Refresh, and give new workers that long to describe themselves."""
        await self.refresh()
        if self._asking:
            await asyncio.wait(self._asking.values(), timeout=timeout)

    async def ask_one(self, question: Callable[[Any], Any], argument: object, patience: float) -> Any:
        """Return any worker's answer. It is no task, so it does not wait behind the parts of other jobs."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            if worker := min(self.devices.keys() - self.unfit.keys(), default=None):
                try:
                    return await self._run(worker, question, argument)
                except OSError:
                    await self.refresh()
                    if worker in self.present:
                        raise
            else:
                await asyncio.sleep(TICK)
                await self.refresh()
        raise TimeoutError(
            f"the job has waited {patience:g} s for a worker; start one with `memferry worker`"
        )

    async def not_begun(self, worker: str, keys: list[str]) -> list[str]:
        """Return those of these tasks that a worker has not begun; none if it is too busy to say."""
        try:
            found: list[str] = await asyncio.wait_for(self._run(worker, _not_begun, keys), 5 * TICK)
        except OSError:
            return []
        return found

    async def _run(self, worker: str, function: Callable[..., Any], *arguments: object) -> Any:
        client = self._client
        answers: Any = await on_dask(client, lambda: client.run(function, *arguments, workers=[worker]))
        return answers[worker]

    async def _listed(self) -> tuple[dict[str, int], dict[str, int]]:
        client = self._client
        scheduler, asking = client.scheduler, None
        try:
            # A busy scheduler may take long. The client notices one that is gone.
            while client.status == "running" and not (asking and asking.done()):
                asking = asking or on_dask(
                    client, lambda: asyncio.gather(scheduler.ncores(), scheduler.ncores_running())
                )
                await asyncio.wait([asking], timeout=0.5)
            if asking and asking.done() and not asking.exception():
                return asking.result()
        finally:
            if asking:
                asking.cancel()
        raise ConnectionError("the connection to the scheduler is lost")

    async def _ask(self, worker: str) -> None:
        try:
            answer = await self._run(worker, devices.describe)
            problem = devices.mismatch(answer["versions"])
        except OSError:  # It has just left, or the next refresh asks again.
            return
        except Exception as error:
            problem = devices.cannot_run(error)
        finally:
            self._asking.pop(worker, None)
        if problem:
            self.unfit[worker] = problem
            self.devices[worker] = [
                Device(worker, devices.HOST, "cpu", "Python", 0, 0, why_unavailable=problem)
            ]
        else:
            self.devices[worker] = [Device(**fields) for fields in answer["devices"]]
        self._changed()
