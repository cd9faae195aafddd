"""A connection to a Dask cluster, on which jobs run."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import math
import threading
import traceback
import warnings
from collections.abc import Coroutine
from typing import Any, Self, TypeVar, get_args

from distributed import Client, Security
from distributed.versions import VersionMismatchWarning

from memferry.base import at_least
from memferry.cluster import devices, servers
from memferry.cluster.chain import Chain
from memferry.cluster.devices import Device
from memferry.cluster.dispatcher import Dispatcher, Order
from memferry.cluster.job import Job
from memferry.cluster.members import survey
from memferry.cluster.run import Run
from memferry.cluster.stage import Link
from memferry.cluster.transfer import Transfers, compress_dask
from memferry.cluster.transfer.chooser import check_codec

_Result = TypeVar("_Result")


def connect(
    address: str | Client | Any = None,
    *,
    workers: int | None = None,
    order: Order = "fifo",
    codec: str = "auto",
    security: Security | None = None,
    timeout: float = 10,
    patience: float = 60,
    **local_options: Any,
) -> "Cluster":
    """Return a Cluster, which is a context manager. Raises ValueError if a worker has other versions.

    address: a scheduler's address, a Dask Client, or a cluster object such as SSHCluster's. Without one,
        workers start on this machine and listen on loopback.
    workers: how many to start, by default 2; or, with an address, how many to wait for.
    order: between jobs, "fifo" or "round-robin".
    codec: for transfers: "auto", "raw", "842", "lz4" or "zstd".
    security: Dask's TLS settings; by default, those of its configuration.
    timeout: the seconds in which the scheduler must answer.
    patience: the seconds for which a job waits while it has no worker.
    local_options: for Dask's LocalCluster, such as `threads_per_worker`, `memory_limit` or `host`.
    """
    if order not in get_args(Order):
        raise ValueError(f'order must be "fifo" or "round-robin", not {order!r}')
    if not (0 < timeout < math.inf and patience > 0):
        raise ValueError("timeout and patience must be more than 0 seconds")
    if address is not None and local_options:
        raise TypeError(f"{', '.join(local_options)} is for local workers, and no option of a connection")
    if not isinstance(security, Security | None):
        raise TypeError(f"security must be a distributed.Security, not {security!r}")
    check_codec(codec)
    if workers is not None:
        at_least(0, workers, "workers")
    with contextlib.ExitStack() as owned:
        if address is None:
            count = 2 if workers is None else workers
            local = servers.LocalServers({"n_workers": count, "security": security, **local_options})
            owned.callback(local.close)
            address = local.address
        if not isinstance(address, Client):
            address = owned.enter_context(client_of(address, security, timeout))
        elif security is not None or address.asynchronous:
            raise ValueError("a Client must be synchronous, and brings its own security")
        if workers:
            address.wait_for_workers(workers, timeout=patience)
        _refuse_the_unfit(address, patience)
        cluster = Cluster(address, order=order, codec=codec, patience=patience)
        cluster._owned.enter_context(owned.pop_all())
    return cluster


def _refuse_the_unfit(client: Client, patience: float) -> None:
    """It comes before the plugins, which would fail there with a bare ImportError."""
    try:
        problem = devices.mismatch(client.run_on_scheduler(devices.versions))
    except (ImportError, AttributeError) as error:
        problem = devices.cannot_run(error)
    if problem:
        raise ValueError(f"the scheduler {client.scheduler.address} cannot be used: {problem}")
    for worker, problem in survey(client, patience).unfit.items():
        raise ValueError(f"the worker {worker} cannot be used: {problem}")


def client_of(address: Any, security: Security | None, timeout: float) -> Client:
    """Return a new Client, or raise ConnectionError within about `timeout` seconds."""
    if isinstance(address, str):
        address = servers.checked_address(address, security or Security())
        servers.require_scheduler(address, security or Security(), "client", timeout)
    elif not hasattr(address, "scheduler_address"):
        raise TypeError(f"expected an address, a Client or a Dask cluster, not {type(address).__name__}")
    compress_dask()
    with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):  # Ours is an error.
        return Client(address, security=security, timeout=timeout)


class Cluster:
    """Runs jobs for any thread; see `connect`. Closing it cancels its jobs, and ends what it started."""

    def __init__(
        self, client: Client, *, order: Order = "fifo", codec: str = "auto", patience: float = 60
    ) -> None:
        self.client = client
        """Dask's own client."""
        self.transfers = Transfers(client, codec)
        client.register_plugin(devices.Advertiser())
        self._owned = contextlib.ExitStack()
        self._runs: set[Run] = set()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._dispatcher = Dispatcher(Link(client, self.transfers, self._loop), order, patience)
        self._thread = threading.Thread(target=self._loop.run_forever, name="memferry jobs", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def address(self) -> str:
        """The scheduler's, which more workers can join."""
        return str(self.client.scheduler.address)

    def devices(self) -> list[Device]:
        """Return every device of every worker that is there now."""

        async def ask() -> list[Device]:
            await self._dispatcher.members.settle(self._dispatcher.patience)
            return self._dispatcher.members.all_devices()

        return self._start(ask()).result()

    def submit(self, job: Job, *, keep: bool = False) -> Run:
        """Start `job` and return its future. Its arrays must not change until that is done.

        keep: leave the joined results on the workers, and give a RemoteArray for each.
        """
        if not isinstance(job, Job):
            raise TypeError(f"expected a Job, not {type(job).__name__}")
        run = Run()
        driving = self._start(self._drive(job, run, keep))
        self._runs.add(run)

        def ended(run: Run) -> None:
            self._runs.discard(run)
            if run.cancelled():
                driving.cancel()
                run.set_running_or_notify_cancel()

        run.add_done_callback(ended)  # type: ignore[arg-type]
        return run

    def run(self, job: Job, *, keep: bool = False, progress: bool = False) -> Any:
        """Return the job's result, or a tuple if it has several. Ctrl-C cancels it.

        progress: show a bar on standard error meanwhile.
        """
        run = self.submit(job, keep=keep)
        try:
            if progress:
                _show_progress(run)
            return run.result()
        finally:
            run.cancel()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        for run in list(self._runs):
            run.cancel()
        asyncio.run_coroutine_threadsafe(_end_other_tasks(), self._loop).result()
        self._dispatcher.link.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, work: Coroutine[Any, Any, _Result]) -> concurrent.futures.Future[_Result]:
        if self._closed:
            work.close()
            raise ValueError("the cluster is closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _drive(self, job: Job, run: Run, keep: bool) -> None:
        # On another thread, where the caller's callbacks may block, or run more jobs.
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # It was cancelled just now.
            try:
                outcome = await Chain(self._dispatcher, run, self.run).outcome(job, keep=keep)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They would keep arrays on the workers.
                await asyncio.to_thread(run.set_exception, error)
            else:
                await asyncio.to_thread(run.set_result, outcome)


async def _end_other_tasks() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _show_progress(run: Run) -> None:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task("job", total=1)
        while not run.done():
            concurrent.futures.wait([run], timeout=0.1)
            bar.update(task, completed=run.progress)
