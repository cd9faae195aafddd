"""Splits, joins, reductions, stages and files, with Python functions as the kernels."""

import asyncio
import concurrent.futures
import gc
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from clusters import eventually, held_keys

import memferry as mf
from memferry.cluster import Job, RemoteArray, files, inout, out, rows, whole

X = np.arange(6)


def smoother():
    def smooth(tile):
        tile[1:-1] = (tile[:-2] + tile[1:-1] + tile[2:]) / 3

    return smooth


@pytest.mark.parametrize(("length", "parts", "halo"), [(0, 3, 1), (1, 3, 2), (7, 5, 3), (5000, 3, 1)])
def test_each_part_sees_its_rows_and_their_halo(cluster, length, parts, halo):
    x = np.arange(2 * length).reshape(length, 2)[:, ::-1]
    job = Job(lambda a, b, part: (part, a.tolist(), b.tolist()), rows(x, halo=halo), x, parts=parts)
    seen = cluster.run(job)
    assert [row for _, _, b in seen for row in b] == x.tolist()
    for part, a, b in seen:
        assert a == x[max(0, part.start - halo) : part.stop + halo].tolist()
        assert a[part.interior] == b


def test_results_are_joined_scaled_and_reduced(cluster):
    x = np.random.default_rng(0).integers(5, 1000, 60)

    def kernel(x, fewer, more, least, total, own, offset):
        fewer[:], more[:], own[:] = x.reshape(-1, 4).sum(axis=1), np.repeat(x, 2), own + offset
        np.minimum(least, x.min(), out=least)
        total += x.sum()

    reduced = out(1, reduce=np.minimum), out((), "f8", reduce=np.add)
    results = cluster.run(Job(kernel, x, out(15), out(120, "i2"), *reduced, offset=3, own=inout(x), parts=4))
    expected = x.reshape(-1, 4).sum(axis=1), np.repeat(x, 2).astype("i2"), [x.min()], x.sum() * 1.0, x + 3
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_a_reduction_keeps_the_order_of_the_parts(cluster):
    def number(digit, part):
        time.sleep(0.1 * (part.index == 0))
        digit[...] = part.index + 1

    assert cluster.run(Job(number, out((), int, reduce=lambda a, b: 10 * a + b), parts=4)) == 1234


def test_returned_values_are_joined_listed_or_combined(cluster):
    x = np.arange(20)
    odd, halves = cluster.run(Job(lambda x: (x[(x % 2 == 1) & (x > 10)], x / 2), x, parts=3))
    assert (odd.tolist(), halves.tolist()) == ([11, 13, 15, 17, 19], (x / 2).tolist())
    assert cluster.run(Job(len, x, parts=2)) == [10, 10]
    assert cluster.run(Job(np.bincount, x % 2, parts=2, combine=sum)).tolist() == [10, 10]


def test_a_whole_array_is_sent_once_to_each_worker_and_cannot_be_written(cluster):
    a, b = np.ones((12, 1), "u1"), np.ones((1, 100_000), "u1")
    before = cluster.transfers.stats.plain_bytes
    run = cluster.submit(Job(lambda a, b: int((a @ b).sum()), a, whole(b), parts=6, combine=sum))
    assert run.result() == 1_200_000
    workers = {done.device.worker for done in run.parts}
    assert cluster.transfers.stats.plain_bytes - before == a.nbytes + len(workers) * b.nbytes
    with pytest.raises(ValueError, match="read-only"):
        cluster.run(Job(lambda b: b.fill(0), whole(b), parts=1))


def test_stages_stay_on_the_workers_until_they_are_dropped(cluster):
    x = np.random.default_rng(1).random(40_000)
    job, expected = x, x.copy()
    for _ in range(3):
        job = Job(smoother(), inout(job, halo=1), parts=2)
        smoother()(expected)
    kept = cluster.run(job, keep=True)
    assert isinstance(kept, RemoteArray)
    assert (kept.shape, kept.dtype) == (x.shape, x.dtype)
    eventually(lambda: len(held_keys(cluster)) == 2)

    before = cluster.transfers.stats.plain_bytes
    assert cluster.run(Job(np.max, Job(np.negative, kept), combine=max)) == -expected.min()
    assert cluster.transfers.stats.plain_bytes - before <= x.nbytes  # Each stage would move that much.
    np.testing.assert_array_equal(kept, expected)
    del kept
    eventually(lambda: not held_keys(cluster))


def test_stages_may_branch_change_length_and_be_taken_whole(cluster):
    x = np.arange(30)
    both = Job(lambda x: (x[x >= 20], x[:1]), x, parts=3)
    total = Job(lambda x, total: np.add(total, x.sum(), out=total), both[0], out((), reduce=np.add))
    job = Job(
        lambda x, firsts, total: x + firsts.sum() + total, both[0], whole(both[1]), whole(total), parts=3
    )
    assert cluster.run(job).tolist() == (x[20:] + 30 + 245).tolist()


def test_a_run_is_a_future_with_progress(cluster):
    run = cluster.submit(Job(np.negative, Job(np.negative, np.arange(4), parts=2)))
    called = concurrent.futures.Future()
    run.add_done_callback(lambda _: called.set_result(cluster.run(Job(len, np.arange(4), parts=1))))

    async def wait():
        return await run

    assert asyncio.run(wait()).tolist() == [0, 1, 2, 3]
    assert (run.progress, len(run.parts), run.cancel(), called.result(30)) == (1, 4, False, [4])


def test_closing_leaves_no_results_on_the_scheduler(cluster):
    with mf.cluster.connect(cluster.client) as passing:
        passing.run(Job(len, X, parts=1))
        topic = passing._dispatcher.link.topic
        assert cluster.client.get_events(topic)
    assert not cluster.client.get_events(topic)


def test_cancelling_stops_the_parts_and_leaves_no_file(cluster, folder):
    before = set(cluster.client.who_has())
    arguments = np.arange(5000), whole(X), out(output=folder / "y.npy")
    run = cluster.submit(Job(lambda *_: time.sleep(0.02), *arguments, parts=5000))
    eventually(lambda: run.progress > 0)
    assert run.cancel()
    assert concurrent.futures.wait([run], timeout=30).done == {run}
    eventually(lambda: not list(folder.iterdir()))
    eventually(lambda: not cluster.client.who_has().keys() - before)
    assert run.progress < 0.5


def test_a_chain_that_is_cancelled_at_any_time_leaves_nothing_on_the_workers(cluster):
    job = np.arange(50_000)
    for _ in range(20):
        job = Job(lambda *_: None, inout(job, halo=1), whole(X), parts=4)
    before = set(cluster.client.who_has())
    gc.disable()
    try:
        for seconds in np.random.default_rng(2).uniform(0, 0.2, 6):
            run = cluster.submit(job)
            time.sleep(seconds)
            run.cancel()
        eventually(lambda: not cluster.client.who_has().keys() - before)
    finally:
        gc.enable()


def test_a_functions_error_names_its_rows_and_keeps_the_old_file(cluster, folder):
    (folder / "y.npy").write_text("old")
    with pytest.raises(ZeroDivisionError, match="in rows 5 to 10, on host of tcp"):
        cluster.run(Job(lambda y, part: 1 / (part.index - 1), out(10, int, output=folder / "y.npy"), parts=2))
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("y.npy", "old")]


@pytest.mark.parametrize("shared", [False, True])
def test_files_of_arrays_plain_and_packed(cluster, folder, shared):
    x = np.asfortranarray(np.arange(600).reshape(200, 3))
    np.save(folder / "x.npy", x)
    mf.codec.save(folder / "x.mfz", np.ascontiguousarray(x))
    sources = rows(folder / "x.npy", shared=shared), whole(folder / "x.mfz", shared=shared)
    own = inout(folder / "x.mfz", halo=2, shared=shared, output=folder / "y.npy")
    before = cluster.transfers.stats.plain_bytes
    y = cluster.run(Job(lambda a, b, y, part: y[part.interior].__iadd__(a + b[-1]), *sources, own, parts=2))
    assert y.tolist() == np.load(folder / "y.npy").tolist() == (2 * x + x[-1]).tolist()
    assert (cluster.transfers.stats.plain_bytes - before <= x.nbytes) == shared


def test_each_shared_file_goes_to_one_part(cluster, folder):
    paths = [folder / f"{number}.csv" for number in range(5)]
    for path in paths:
        path.touch()
    shares = cluster.run(Job(list, files(folder), parts=2))
    assert shares == [list(map(str, paths[:2])), list(map(str, paths[2:]))]


def test_the_clients_memory_stays_flat(cluster, folder):
    def peak_with(megabytes):
        np.lib.format.open_memmap(folder / "x.npy", "w+", "u1", (megabytes << 20,))
        job = Job(lambda x: None, inout(folder / "x.npy", output=folder / "y.npy"), parts=megabytes // 2)
        Path("/proc/self/clear_refs").write_text("5")
        assert len(cluster.run(job)) == megabytes << 20
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    small = peak_with(8)
    assert peak_with(80) < small + 35


def test_a_damaged_chunk_is_an_error(cluster, folder):
    mf.codec.save(folder / "x.mfz", np.arange(100_000))
    damaged = bytearray((folder / "x.mfz").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (folder / "x.mfz").write_bytes(damaged)
    for shared in (False, True):
        with pytest.raises(mf.codec.FrameError, match="chunk"):
            cluster.run(Job(np.sum, rows(folder / "x.mfz", shared=shared), parts=1))


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: Job(np.add, X, X[1:]), ValueError, "argument 0 has 6, argument 1 has 5"),
        (lambda: Job(np.add, X, out(4)), ValueError, "no whole multiple or fraction"),
        (lambda: Job(np.add, whole(X)), ValueError, "nothing to split"),
        (lambda: Job(np.add, rows(X, halo=1), rows(X, halo=2)), ValueError, "halos"),
        (lambda: Job(np.add, X, device="tpu"), ValueError, "prefer-gpu"),
        (lambda: Job(np.add, X, device="gpu"), ValueError, "runs on CPUs"),
        (lambda: Job(lambda x, device="": x, X, device="cpu"), TypeError, "option of Job and a parameter"),
        (lambda: Job(np.add, X, parts=0), ValueError, "at least 1"),
        (lambda: Job(np.add, X, codec="zip"), ValueError, "zip"),
        (lambda: Job(np.add, X.astype(object)), ValueError, "references"),
        (lambda: Job(np.add, np.ma.array(X)), ValueError, "mask"),
        (lambda: Job(np.add, X, [Job(np.add, X)]), TypeError, "not inside another"),
        (lambda: Job(lambda: sys.exit(3), parts=1), RuntimeError, r"raised SystemExit\(3\)"),
        (lambda: Job(len, X, parts=1, combine=lambda _: next(iter(()))), RuntimeError, "StopIteration"),
        (lambda: Job(np.negative, X, out(6, reduce=lambda *_: sys.exit()), parts=6), RuntimeError, "Exit"),
        (lambda: Job(7, X), TypeError, "a kernel is"),
        (lambda: Job("kernel void k() {}", X), ValueError, "no result"),
        (lambda: Job(np.sum, Job(len, X, parts=1)), ValueError, "only arrays"),
        (lambda: Job(np.sum, Job(np.modf, X, parts=1)), ValueError, "name one"),
        (lambda: Job(np.sum, rows("missing.npy")), FileNotFoundError, "missing.npy"),
        (lambda: Job(np.sum, rows("missing.npy", shared=True)), FileNotFoundError, "missing.npy"),
        (lambda: Job(len, files("missing/*.arrow")), FileNotFoundError, "no files"),
        (lambda: Job(np.add, X, out(output="missing/y.npy")), FileNotFoundError, "no folder"),
        (lambda: Job(len, whole(np.broadcast_to(0, 1 << 45)), parts=1), MemoryError, "needs 256 TiB"),
    ],
)
def test_bad_jobs(cluster, make, kind, message):
    with pytest.raises(kind, match=message):
        cluster.run(make())
