"""The two tiers, and workers that are lost."""

import os
import signal
import time

import numpy as np
import pytest
from clusters import eventually
from distributed.core import Status
from support import place_or_skip

import memferry as mf
from memferry.cluster import Device, Job, inout, out, placement, whole
from memferry.cluster.placement import Bid
from memferry.cluster.transfer import WorkerLost
from memferry.cluster.workloads import search

CPU, GPU = (Device(kind, "cl:0", kind, kind, 1, 1) for kind in ("cpu", "gpu"))


def busy(device, backlog, computing):
    return Bid(device, False, backlog, 0, computing)


def free(device, computing, moving=0):
    return Bid(device, True, 0, moving, computing)


@pytest.mark.parametrize(
    ("bids", "waiting", "preference", "chosen"),
    [
        ([free(CPU, 2), free(GPU, 1)], 1, "any", GPU),
        ([free(CPU, 2), free(GPU, 1, moving=2)], 1, "any", CPU),
        ([free(CPU, 2), free(GPU, 1)], 1, "prefer-cpu", CPU),
        ([free(CPU, 10), busy(GPU, 2, 1)], 5, "any", None),
        ([free(CPU, 10), busy(GPU, 2, 1)], 50, "any", CPU),
        ([free(CPU, 10), busy(GPU, 2, 1)], 50, "prefer-gpu", CPU),
        ([free(CPU, 10), busy(GPU, 2, 1)], 5, "prefer-cpu", CPU),
        ([free(CPU, 1, moving=5), busy(GPU, 2, 1)], 1, "any", None),
        ([free(CPU, 1), busy(GPU, 0, 1)], 1, "any", CPU),
    ],
)
def test_the_choice_of_device(bids, waiting, preference, chosen):
    bid = placement.choose(bids, waiting, preference)
    assert (bid and bid.device) == chosen


@pytest.mark.parametrize("order", ["fifo", "round-robin"])
def test_the_order_between_jobs(cluster, order):
    def stamp():
        time.sleep(0.02)
        return time.monotonic()

    with mf.cluster.connect(cluster.client, order=order) as ordered:
        first = ordered.submit(Job(stamp, parts=48))
        eventually(lambda: first.parts)
        second = ordered.submit(Job(stamp, parts=2))
        overtaken = sum(when > max(second.result()) for when in first.result())
    held_by_workers = 8
    assert (overtaken > held_by_workers) == (order == "round-robin")


@pytest.fixture
def no_stealing(cluster):
    """Once a second, Dask may hand a waiting part to an idle worker, however slow."""
    cluster.client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.periodic_callbacks["stealing"].stop()
    )
    yield
    cluster.client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.periodic_callbacks["stealing"].start()
    )


def test_a_slow_worker_gets_few_parts(cluster, no_stealing):
    slow, pid = min(cluster.client.run(os.getpid).items())
    job = Job(lambda: time.sleep(0.25 if os.getpid() == pid else 0.001), parts=4)
    cluster.run(job)
    run = cluster.submit(job)
    run.result()
    assert slow not in {done.device.worker for done in run.parts}


def test_preferences(mixed):
    for device, parts in (("gpu", 3), ("cpu", 3), ("prefer-gpu", 1), ("prefer-cpu", 1)):
        run = mixed.submit(search.job(np.zeros(9, "u1"), np.zeros(1, "u1"), device=device, parts=parts))
        assert run.result().sum() == 9
        assert {done.device.kind for done in run.parts} == {device[-3:]}


def test_a_worker_that_pauses_gives_back_what_it_has_not_begun(cluster):
    def pause_at_the_next_put(dask_worker):
        put = dask_worker.handlers["memferry_put"]

        def once(comm, **request):
            dask_worker.handlers["memferry_put"] = put
            dask_worker.memory_manager.memory_pause_fraction = 0
            dask_worker.status = Status.paused
            return put(comm, **request)

        dask_worker.handlers["memferry_put"] = once

    def resume(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 0.8

    place_or_skip("cl")
    paused, other = sorted(cluster.client.nthreads())
    with mf.cluster.connect(cluster.client) as fresh:
        cluster.client.run(pause_at_the_next_put, workers=[paused])
        try:
            run = fresh.submit(search.job(np.zeros(9, "u1"), np.zeros(1, "u1"), parts=4))
            assert run.result(30).sum() == 9
        finally:
            cluster.client.run(resume)
    assert {done.device.worker for done in run.parts} == {other}
    eventually(lambda: len(cluster.client.sync(cluster.client.scheduler.ncores_running)) == 2)


def test_a_killed_workers_parts_and_stages_run_again(cluster, folder):
    def step(tile, total, everything, part, die):
        tile[1:-1] += tile[:-2] * tile[2:]
        total += tile[part.interior].sum()
        if die and part.index == 2 and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def run(die):
        job = np.random.default_rng(0).random(1000)
        for last in (False, False, True):
            # Each part takes the whole of the stage before, so whatever the worker held is missed.
            arrays = inout(job, halo=1), out((), reduce=np.add), whole(job)
            job = Job(step, *arrays, die=die and last, parts=4)
            job = job if last else job[0]
        started = cluster.submit(job)
        return *started.result(), len(started.parts)

    rows, total, parts = run(die=False)
    rows_again, total_again, parts_again = run(die=True)
    assert (rows.tolist(), total) == (rows_again.tolist(), total_again)
    assert parts_again > parts
    cluster.client.wait_for_workers(2, timeout=60)


def test_a_part_that_always_loses_its_worker_ends_the_job(cluster, monkeypatch):
    def lost(*arguments, **options):
        raise WorkerLost("no answer")

    with mf.cluster.connect(cluster.client) as cut_off:
        monkeypatch.setattr(cut_off.transfers, "start_put", lost)
        with pytest.raises(OSError, match="part 0 lost its worker 4 times.*no answer"):
            cut_off.run(Job(len, np.arange(3), parts=1))
