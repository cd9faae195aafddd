import gc

import numpy as np
import pytest

import memferry as mf


def test_an_array_is_where_it_was_asked_for():
    place = mf.machine().places[0]
    array = mf.empty((300, 1000), "f4", place=place.name)
    array[:] = 1
    assert (array.shape, array.dtype, place.kind) == ((300, 1000), np.float32, place.name.split(":")[0])
    assert mf.where(array) == {place.name: 1_200_000}


@pytest.mark.parametrize("shape", [0, 5, (), (2, 0), [2, 3], np.int64(4)])
@pytest.mark.parametrize("dtype", ["f8", "M8[s]", "S", "(2,)i2", [("a", "u1"), ("b", "f4")]])
def test_shapes_and_dtypes_are_as_in_numpy(shape, dtype):
    ours, theirs = mf.empty(shape, dtype), np.empty(shape, dtype)
    assert (ours.shape, ours.dtype, ours.flags.writeable) == (theirs.shape, theirs.dtype, True)


def test_a_view_keeps_its_memory():
    view = mf.empty(100_000, "u1")[5:]
    view[:] = 7
    gc.collect()
    mf.empty(100_000, "u1")[:] = 9
    assert (view == 7).all()


def test_an_array_in_a_scratch_file_streams(folder):
    array = mf.empty(100_000, "i8", place=f"file:{folder}")
    array[:] = np.arange(100_000)
    assert sum(tile.sum() for tile in mf.stream(array, copy=True)) == 4_999_950_000


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"shape": 4, "place": "darm"}, ValueError, "dram:"),
        ({"shape": (2**40, 2**40)}, MemoryError, "which holds"),
        ({"shape": -1}, ValueError, "at least 0"),
        ({"shape": 4, "dtype": object}, ValueError, "references"),
    ],
)
def test_bad_requests_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        mf.empty(**arguments)
