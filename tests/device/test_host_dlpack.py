"""DLPack for host memory, which is how PyTorch's tensors there come in, and the life of a capsule."""

import ctypes
import gc
import inspect
import weakref

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from support import place_or_skip, run_python

import memferry as mf
from memferry.device import dlpack


class OnlyDLPack:
    def __init__(self, array, kind=1):
        self.array, self.kind = array, kind

    def __dlpack_device__(self):
        return self.kind, 0

    def __dlpack__(self, **arguments):
        return self.array.__dlpack__(**arguments)


class Legacy(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-2, 1:], np.s_[:0], np.s_[1, 1, ...]])
@pytest.mark.parametrize("kind", [1, 3], ids=["pageable", "pinned"])
def test_copies_between_views(view, kind):
    src, dst, expected = np.arange(20.0).reshape(5, 4), np.zeros((5, 4)), np.zeros((5, 4))
    mf.copy(OnlyDLPack(dst[view], kind), Legacy(src[view])).wait()
    expected[view] = src[view]
    assert np.array_equal(dst, expected)


def test_what_may_not_be_written_or_reached():
    fixed = np.frombuffer(bytes(8))
    for dst in (OnlyDLPack(fixed), Legacy(np.zeros(1))):
        with pytest.raises(ValueError, match="read-only"):
            mf.copy(dst, fixed)
    with pytest.raises(ValueError, match="device of DLPack's type 10"):
        mf.copy(np.zeros(1), OnlyDLPack(fixed, kind=10))


@pytest.mark.parametrize("dtype", ["i8", "M8[s]"])
def test_arrow_arrays_with_and_without_a_dlpack_type(dtype):
    values, dst = np.arange(5).astype(dtype), np.zeros(5, dtype)
    mf.copy(dst, pa.array(values)).wait()
    assert np.array_equal(dst, values)


def test_a_borrowed_array_lives_as_long_as_its_tiles():
    array = np.arange(10)
    alive, tiles = weakref.ref(array), list(mf.stream(OnlyDLPack(array), tile=5))
    del array
    assert alive() is not None and tiles[1].tolist() == [5, 6, 7, 8, 9]
    del tiles
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("max_version", [None, (0, 8), (1, 0), (7, 0)])
def test_numpy_consumes_both_kinds_of_capsule(max_version):
    array = np.arange(12, dtype="c8").reshape(3, 4)
    capsule = array[:, ::2].view(dlpack.ExtendedArray).__dlpack__(max_version=max_version)
    assert ("versioned" in repr(capsule)) == (max_version is not None and max_version >= (1, 0))
    taken = np.from_dlpack(type("Given", (), {"__dlpack__": lambda _, **__: capsule})())
    assert np.array_equal(taken, array[:, ::2]) and np.shares_memory(taken, array)
    alive = weakref.ref(array)
    del array, taken
    assert alive() is None


def test_flags_reach_numpy():
    array = np.frombuffer(bytes(8)).view(dlpack.ExtendedArray)
    assert not np.from_dlpack(array).flags.writeable
    assert np.from_dlpack(array, copy=True).flags.writeable


def take(capsule):
    """Consume a versioned capsule as a C library would, and return its pointer and deleter."""
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    managed = api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
    api.PyCapsule_SetName(ctypes.py_object(capsule), b"used_dltensor_versioned")
    return managed, ctypes.c_void_p.from_address(managed + 16).value


def test_the_deleter_runs_on_a_thread_that_python_does_not_know():
    array = dlpack.exportable(np.zeros(4, ml_dtypes.bfloat16))
    alive, (managed, deleter) = weakref.ref(array), take(array.__dlpack__(max_version=(1, 0)))
    del array
    assert alive() is not None
    # This thread keeps the GIL while it waits.
    libc, thread = ctypes.PyDLL(None), ctypes.c_ulong()
    assert libc.pthread_create(ctypes.byref(thread), None, *map(ctypes.c_void_p, (deleter, managed))) == 0
    libc.pthread_join(thread, None)
    mf.copy(bytearray(1), b"x").wait()
    assert alive() is None


@pytest.mark.whole_process
@pytest.mark.parametrize("place", ["local", "cl", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_deleter_runs_after_python_has_ended(place):
    code = f"""
import ctypes, ml_dtypes
from memferry.device import dlpack
{inspect.getsource(take)}
array = mf.empty(1000, ml_dtypes.bfloat16, place=sys.argv[1])
array = dlpack.exportable(array) if isinstance(array, np.ndarray) else array
managed, deleter = take(array.__dlpack__(max_version=(1, 0)))
at_exit = getattr(ctypes.CDLL(None), "__cxa_atexit")
last_words = ctypes.CDLL(None).strdup
last_words.restype = ctypes.c_void_p
at_exit(ctypes.CDLL(None).puts, ctypes.c_void_p(last_words(b"deleted")), None)
at_exit(ctypes.c_void_p(deleter), ctypes.c_void_p(managed), None)
"""
    assert run_python(code, place_or_skip(place)) == "deleted"
