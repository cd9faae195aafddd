"""Arrays to, from and between real workers."""

import asyncio
import gc
import os
import re
import time
from pathlib import Path

import distributed
import numpy as np
import pytest
from clusters import eventually
from distributed.comm import inproc
from support import place_or_skip

import memferry as mf
from memferry.cluster.transfer import Rows, Transfers, WorkerLost, on_device, on_host

RANDOM = np.random.default_rng(8)
NUMBERS = RANDOM.integers(0, 1000, (3000, 100))


@pytest.fixture(scope="module")
def client(cluster):
    return cluster.client


@pytest.fixture
def transfers(client):
    return Transfers(client)


@pytest.fixture
def workers(client):
    return sorted(client.nthreads())


def assert_same(array, expected):
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.tobytes() == expected.tobytes()


@pytest.mark.parametrize("codec", ["auto", "raw", "842", "lz4", "zstd:3"])
def test_an_array_goes_out_across_and_back(client, transfers, workers, codec):
    first = transfers.put(NUMBERS, workers[0], codec=codec)
    second = transfers.put(first, workers[1], codec=codec)
    assert [list(client.who_has([one])[one.key]) for one in (first, second)] == [workers[:1], workers[1:]]
    assert client.submit(np.sum, second).result() == NUMBERS.sum()
    assert_same(transfers.get(second, codec=codec), NUMBERS)
    assert transfers.stats.plain_bytes == 3 * NUMBERS.nbytes
    if codec != "auto":
        assert set(transfers.stats.codecs) == {codec}
        assert (transfers.stats.wire_bytes < NUMBERS.nbytes) == (codec != "raw")


@pytest.mark.parametrize("codec", ["raw", "lz4"])
def test_any_layout_arrives_as_it_was(transfers, workers, codec):
    record = np.dtype([("name", "S3"), ("at", "M8[s]"), ("pair", ">f4", 2)])
    for array in (
        np.array(2.5),
        np.empty((0, 3)),
        np.empty((3, 0), "U2"),
        NUMBERS.T,
        NUMBERS[::-3, 1::2],
        np.broadcast_to(np.arange(5), (40_000, 5)),
        np.frombuffer(RANDOM.bytes(19 * 30_000), record),
        np.frombuffer(RANDOM.bytes(600_000), "V300000"),
    ):
        assert_same(transfers.get(transfers.put(array, workers[0], codec=codec), codec=codec), array)


def test_rows_of_every_kind_of_source_are_joined(client, transfers, workers, folder):
    np.save(folder / "a.npy", NUMBERS)
    here, there = (transfers.put(NUMBERS, worker) for worker in workers)
    sources = [
        NUMBERS,
        np.load(folder / "a.npy", mmap_mode="r"),
        mf.codec.Frame(mf.codec.compress(NUMBERS, "lz4")),
        mf.codec.Frame(mf.codec.compress(np.asfortranarray(NUMBERS), "lz4")),
        here,
        there,
    ]
    random = np.random.default_rng(1)
    for _ in range(3):
        bounds = [sorted(random.choice([0, 1, 700, 2999, 3000, 4000], 2)) for _ in sources]
        pieces = [(sources[index], *bounds[index]) for index in random.permutation(len(sources))]
        joined = transfers.put([Rows(*piece) for piece in pieces], workers[0], codec="lz4")
        assert_same(joined.result(), np.concatenate([NUMBERS[start:stop] for _, start, stop in pieces]))


def test_a_tuple_of_sources_is_one_value(transfers, workers):
    there = transfers.put(NUMBERS, workers[1])
    sources = (NUMBERS[:, 0], np.empty(0), [Rows(there, 0, 2), NUMBERS[2:]], np.float32(3))
    arrays = transfers.put(sources, workers[0], codec="lz4")
    for item, expected in enumerate((NUMBERS[:, 0], np.empty(0), NUMBERS, np.float32(3))):
        assert_same(transfers.get(Rows(arrays, item=item), holder=workers[0]), expected)


def test_get_waits_for_a_task_and_fills_out(client, transfers):
    pair = client.submit(lambda: time.sleep(0.1) or {"odd": np.arange(1, 200_000, 2), "count": 7})
    out = np.zeros((10, 2), int)
    assert transfers.get(Rows(pair, -10, item="odd"), out[:, 1]).base is out
    assert out.T.tolist() == [[0] * 10, list(range(199_981, 200_000, 2))]
    assert transfers.get(Rows(pair, item="count")) == 7
    with pytest.raises(ZeroDivisionError):
        transfers.get(client.submit(lambda: 1 / 0))


def test_many_transfers_at_once_keep_apart(transfers, workers):
    arrays = [np.full(200_000, number) for number in range(6)]
    puts = [transfers.start_put(array, workers[index % 2], codec="lz4") for index, array in enumerate(arrays)]
    gets = [transfers.start_get(put.result()) for put in puts]
    assert all(np.array_equal(get.result(), array) for get, array in zip(gets, arrays, strict=True))


def test_a_dropped_or_cancelled_put_leaves_nothing_on_the_worker(client, transfers, workers):
    def held():
        return set(client.run(lambda dask_worker: list(dask_worker.data), workers=workers[:1])[workers[0]])

    before = held()
    future = transfers.put(NUMBERS, workers[0])
    assert held() - before == {future.key}
    del future
    endless = transfers.start_put(np.broadcast_to(NUMBERS, (200, *NUMBERS.shape)), workers[0], codec="zstd:9")
    eventually(lambda: transfers.stats.plain_bytes > NUMBERS.nbytes)
    assert endless.cancel()
    gc.collect()
    eventually(lambda: held() <= before)
    assert_same(transfers.put(NUMBERS, workers[0]).result(), NUMBERS)
    assert transfers.stats.plain_bytes < 100 * NUMBERS.nbytes


def test_a_put_that_is_cancelled_just_after_it_landed_is_freed(client, transfers, workers, monkeypatch):
    landed, watched, before = [], transfers._watched, set(client.futures)

    async def land_and_linger(*arguments):
        await watched(*arguments)
        landed.extend(client.futures.keys() - before)
        await asyncio.sleep(60)

    monkeypatch.setattr(transfers, "_watched", land_and_linger)
    putting = transfers.start_put(NUMBERS, workers[0])
    eventually(lambda: landed)
    eventually(lambda: landed[0] in client.who_has())
    assert putting.cancel()
    eventually(lambda: landed[0] not in client.who_has(), 10)


def test_a_put_that_is_cancelled_as_it_lands_is_freed(client, transfers, workers):
    def hear_late(dask_scheduler):
        async def once(**told):
            dask_scheduler.handlers["update_data"] = dask_scheduler.update_data
            await asyncio.sleep(0.3)
            dask_scheduler.update_data(**told)

        dask_scheduler.handlers["update_data"] = once

    def held():
        return set(client.run(lambda dask_worker: list(dask_worker.data), workers=workers[:1])[workers[0]])

    before = held()
    client.run_on_scheduler(hear_late)
    putting = transfers.start_put(NUMBERS[:1], workers[0])
    eventually(lambda: held() - before)
    putting.cancel()
    del putting
    eventually(lambda: held() <= before)


def test_the_manuals_transfers(client, monkeypatch, capsys):
    manual = Path(__file__).parents[2] / "docs/cluster-transfers.md"
    connect = mf.cluster.connect
    monkeypatch.setattr(mf.cluster, "connect", lambda: connect(client))
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)), {})
    assert capsys.readouterr().out.startswith("499500 Stats(plain_bytes=8016000")


def test_a_device_decodes_and_encodes_842(client, transfers, workers, folder):
    place_or_skip("cl")
    client.run(lambda: mf._core.trace_start(), workers=workers[:1])  # noqa: PLW0108
    there = transfers.put(NUMBERS[:400], workers[0], to="cl:0", codec="842")
    client.run(lambda: mf._core.trace_stop(folder / "trace.json"), workers=workers[:1])
    assert "copy: 842" in (folder / "trace.json").read_text()
    assert client.submit(lambda value: on_device(value, "cl:0") is value, there, workers=workers[0]).result()
    for codec in ("842", "raw"):
        assert_same(transfers.get(Rows(there, 5, 390), codec=codec), NUMBERS[5:390])


def test_a_device_array_moves_by_either_way(client, transfers, workers):
    place_or_skip("cl")
    there = transfers.put(NUMBERS, workers[0], to="cl:0", codec="zstd")
    for worker in workers:
        joined = transfers.put([Rows(there, 10), NUMBERS[:10]], worker, to="cl:0", codec="raw")
        assert_same(transfers.get(joined), np.roll(NUMBERS, -10, axis=0))
    by_dask = client.submit(lambda value: on_host(on_device(value, "cl:0")), there, workers=workers[1])
    assert_same(by_dask.result(), NUMBERS)
    assert client.nbytes([there.key], summary=False)[there.key] == NUMBERS.nbytes


@pytest.mark.parametrize("codec", ["raw", "842", "zstd"])
def test_a_damaged_chunk_is_an_error_in_each_direction(client, transfers, workers, codec):
    def damage(undo=False):
        """Flip a bit of each batch that this process sends."""
        from memferry.cluster.transfer import pipeline

        sound = pipeline.__dict__.setdefault("sound", pipeline._write_batch)

        def write(comm, batch):
            stored = bytearray(batch.stored)
            stored[len(stored) // 2] ^= 4
            return sound(comm, batch._replace(stored=memoryview(stored)))

        pipeline._write_batch = sound if undo else write

    there = transfers.put(NUMBERS, workers[0])
    try:
        damage()
        client.run(damage)
        for sender, transfer in (
            ("the client", lambda: transfers.put(NUMBERS, workers[0], codec=codec)),
            (workers[0], lambda: transfers.put(there, workers[1], codec=codec)),
            (workers[0], lambda: transfers.get(there, codec=codec)),
        ):
            with pytest.raises(mf.codec.FrameError, match=f"bytes 0 to .* from {sender} arrived damaged"):
                transfer()
    finally:
        damage(undo=True)
        client.run(damage, undo=True)
    assert_same(transfers.get(there), NUMBERS)


def test_bad_requests_name_their_cause(client, transfers, workers):
    there, worker = transfers.put(NUMBERS, workers[0]), workers[0]
    for kind, cause, request in (
        (ValueError, "gzip.*raw", lambda: transfers.put(NUMBERS, worker, codec="gzip")),
        (ValueError, "references", lambda: transfers.put(np.array([None]), worker)),
        (ValueError, "cannot join", lambda: transfers.put([there, NUMBERS.T], worker)),
        (ValueError, "nothing to send", lambda: transfers.put([], worker)),
        ((ValueError, OSError), "cl:99", lambda: transfers.put(NUMBERS, worker, to="cl:99")),
        (MemoryError, "allocate", lambda: transfers.put(np.broadcast_to(0, (2**32, 2**16)), worker)),
        (ValueError, r"out is float64 \(3,\)", lambda: transfers.get(there, np.empty(3))),
        (TypeError, "not str", lambda: transfers.get(client.submit(str, 1))),
        (TypeError, "takes a Dask future", lambda: transfers.get(NUMBERS)),
    ):
        with pytest.raises(kind, match=cause):
            request()
    assert_same(transfers.get(there), NUMBERS)


def test_a_worker_that_is_not_there_is_lost(transfers):
    with pytest.raises(WorkerLost, match="tcp://127.0.0.1:9"):
        transfers.put(NUMBERS, "tcp://127.0.0.1:9")


def test_a_worker_that_dies_in_a_transfer_is_lost_and_the_next_one_serves(client, transfers, workers):
    there = transfers.put(NUMBERS, workers[1])
    pid = client.run(os.getpid)[workers[1]]
    endless = transfers.start_put(np.broadcast_to(NUMBERS, (200, *NUMBERS.shape)), workers[1], codec="zstd:9")
    eventually(lambda: transfers.stats.plain_bytes > NUMBERS.nbytes)
    os.kill(pid, 9)
    with pytest.raises(WorkerLost, match=workers[1]):
        endless.result()
    with pytest.raises(WorkerLost):
        transfers.get(there)
    eventually(lambda: len(set(client.nthreads()) - {workers[1]}) == 2)
    for worker in client.nthreads():
        assert_same(transfers.get(transfers.put(NUMBERS, worker)), NUMBERS)


def test_workers_in_this_process_need_no_sockets(monkeypatch):
    monkeypatch.setattr(inproc.global_manager, "_ip", "127.0.0.1")  # Or Dask would look for one.
    options = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, processes=False, **options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        transfers, (one, other) = Transfers(client), client.nthreads()
        assert one.startswith("inproc")
        assert_same(transfers.get(transfers.put(transfers.put(NUMBERS, one), other, codec="lz4")), NUMBERS)
