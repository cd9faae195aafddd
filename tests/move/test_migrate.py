import asyncio
import gc
import weakref

import numpy as np
import pytest

import memferry as mf
from memferry import _core, move

LOCAL = mf.machine().places[0]


@pytest.mark.parametrize("exclusive", [False, True])
def test_keeps_the_address_and_the_values(exclusive):
    array = np.arange(1_000_000)
    address = array.ctypes.data
    migration = mf.migrate(array, LOCAL, exclusive=exclusive)
    assert migration.wait() and migration.done() and isinstance(migration, mf.Ticket)
    report = migration.report()
    assert (report.moved + report.already_there, report.absent, report.left) == (array.nbytes, 0, [])
    assert mf.where(array) == {LOCAL.name: array.nbytes} and array.ctypes.data == address
    np.testing.assert_array_equal(array, np.arange(1_000_000))


def test_takes_several_arrays_and_can_be_awaited():
    async def moved():
        migration = mf.migrate([mf.empty(100 << 20, "u1"), b"ferry", np.ones(0)], LOCAL)
        await migration
        return migration.report()

    report = asyncio.run(moved())
    assert (report.absent, report.moved + report.already_there) == (100 << 20, 5)


def test_lets_go_of_its_array_when_it_ends():
    array = np.ones(1_000_000)
    alive, migration = weakref.ref(array), mf.migrate(array, LOCAL)
    del array
    assert migration.report().absent == 0
    gc.collect()
    assert alive() is None


def test_the_promise_does_not_cover_the_gaps_of_a_strided_array(monkeypatch):
    promises = []
    monkeypatch.setattr(
        _core, "migrate", lambda arrays, place, exclusive, threads: promises.append(exclusive)
    )
    array = np.ones((4, 4))
    for data in (array, array.T, array[:, :2], [array, array[::2]]):
        mf.migrate(data, LOCAL, exclusive=True)
    assert promises == [True, True, False, False]


def test_a_report_names_its_causes():
    assert move._report(1, 2, 3, [(4096, 5, 0), (8192, 6, 4)]).left == [
        move.LeftBehind(4096, 5, "no_room"),
        move.LeftBehind(8192, 6, "cancelled"),
    ]


def test_bad_arguments(folder):
    with pytest.raises(ValueError, match=LOCAL.name):
        mf.migrate(np.ones(1), "dram:4000")
    with pytest.raises(ValueError, match="no memory node"):
        mf.migrate(np.ones(1), f"file:{folder}")
    for threads in (-1, 0):
        with pytest.raises(ValueError, match="threads"):
            mf.migrate(np.ones(1), LOCAL, threads=threads)
    with pytest.raises(TypeError, match="array or a buffer"):
        mf.migrate([1, 2], LOCAL)
