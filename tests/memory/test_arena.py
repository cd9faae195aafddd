import asyncio
import concurrent.futures
import gc

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import memferry as mf


def is_placed():
    return get_handler_name(np.empty(10)) == "memferry"


def test_numpy_allocates_in_the_innermost_place():
    outer, inner = mf.Arena("local"), mf.Arena("fast")
    with mf.place(outer):
        a = np.zeros(1 << 20, "u1")
        with mf.place(inner):
            b = a + 1
        c = np.ones(1 << 19, "u1")
    assert not is_placed()
    assert (outer.stats.used, inner.stats.used) == (a.nbytes + c.nbytes, b.nbytes)
    assert not a.any() and b.all()
    assert mf.where(b) == {inner.places[0].name: b.nbytes}
    assert mf.where(inner)[inner.places[0].name] >= b.nbytes
    del a, b, c
    assert outer.stats.used == inner.stats.used == 0


def test_an_array_outlives_its_arena_and_can_still_grow():
    with mf.place(mf.Arena("local")):
        a = np.arange(1000)
    gc.collect()
    with mf.place(mf.Arena("local")):
        np.full(1000, -1)
    a.resize(5_000_000, refcheck=False)
    assert a[:1000].tolist() == list(range(1000)) and not a[1000:].any()


def test_a_migration_keeps_its_arena_alive():
    with mf.place(arena := mf.Arena("local")):
        a = np.arange(1 << 20)
    moving = mf.migrate(arena, "big")
    del arena
    report = moving.report()
    assert report.moved + report.already_there >= a.nbytes and not report.left


def test_a_full_arena_raises_or_spills():
    full = pytest.raises(MemoryError, match=r"the arena at \w+:\d+ is full")
    with full, mf.place(mf.Arena("local", "1MiB")):
        np.empty(2 << 20, "u1")
    assert not is_placed()
    arena = mf.Arena("local", "1MiB", spill_to="big")
    with mf.place(arena):
        assert np.empty(2 << 20, "u1").size
    assert arena.stats.spilled == 2 << 20


def test_a_place_belongs_to_its_thread_or_task():
    async def placed_only_here(place):
        with mf.place(place):
            await asyncio.sleep(0.01)
            return is_placed()

    async def unplaced():
        return is_placed()

    async def both():
        return await asyncio.gather(placed_only_here("local"), unplaced())

    assert asyncio.run(both()) == [True, False]
    with concurrent.futures.ThreadPoolExecutor() as pool, mf.place("local"):
        assert not pool.submit(is_placed).result()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: mf.place("hbm:99").__enter__(), mf.machine().places[0].name),
        (lambda: mf.place("file:.").__enter__(), "memory node"),
        (lambda: mf.place(mf.Arena("local"), spill=True).__enter__(), "its own setting"),
        (lambda: mf.Arena("local", "lots"), "not a size"),
        (lambda: mf.Arena("local", "1MiB", spill=True, spill_to="nowhere"), "nowhere"),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()
