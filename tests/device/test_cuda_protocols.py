"""The stream rules of DLPack and __cuda_array_interface__, with CUDA's driver as the other library.

A gate holds a stream still, so that a missing wait shows every time.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from support import place_or_skip

import memferry as mf
from memferry import _core

HERE = Path(__file__).parent
STAND_IN = HERE.parents[1] / "build/release/tests/device/stand_in"
LEGACY = 1


class Driver:
    def __init__(self):
        self.library, self.libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)

    def __call__(self, name, *arguments):
        wide = [ctypes.c_uint64(one) if isinstance(one, int) else one for one in arguments]
        assert getattr(self.library, name)(*wide) == 0, name

    def new_stream(self):
        self("cuStreamCreate", ctypes.byref(stream := ctypes.c_uint64()), 1)
        return stream.value

    @contextlib.contextmanager
    def gate(self, stream):
        """Hold all that is put on `stream` during the block."""
        self.libc.sem_init(semaphore := ctypes.create_string_buffer(64), 0, 0)
        self("cuLaunchHostFunc", stream, self.libc.sem_wait, semaphore)
        try:
            yield
        finally:
            self.libc.sem_post(semaphore)
            self("cuStreamSynchronize", stream)


@pytest.fixture
def cuda():
    place = _core.find_place(place_or_skip("gpu"))
    # The driver may hold up an allocation behind a closed gate, so the pools are filled first.
    for array in [mf.empty(1000, "u1", place=place) for _ in range(4)]:
        mf.copy(array, bytes(1000)).wait()
        array.to_numpy()
    driver = Driver()
    driver("cuCtxPushCurrent_v2", _core.native_context(place))
    yield driver
    driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def zeros():
    array = mf.empty(1000, "u1", place="gpu")
    mf.fill(array).wait()
    return array


def address_of(array):
    return sum(_core.native_memory(array._region))


def with_interface(array, **changes):
    interface = {"version": 3, "shape": (1000,), "typestr": "|u1", "data": (address_of(array), False)}
    return types.SimpleNamespace(__cuda_array_interface__=interface | changes, kept=array)


def ends_only_after(gate, action):
    """Whether `action` blocks while the gate is closed. It has ended when this returns."""
    thread = threading.Thread(target=action)
    with gate:
        thread.start()
        thread.join(0.05)
        blocked = thread.is_alive()
    thread.join()
    return blocked


TAKERS = {
    "no stream": lambda array, _: (LEGACY, array.__dlpack__()),
    "the legacy stream": lambda array, _: (LEGACY, array.__dlpack__(stream=LEGACY)),
    "another stream": lambda array, stream: (stream, array.__dlpack__(stream=stream)),
    "the interface": lambda array, stream: (stream, array.__cuda_array_interface__),
}


@pytest.mark.gpu
@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_copies_and_reuse_wait_for_the_consumer(cuda, take):
    there, back = zeros(), np.zeros(1000, "u1")
    address, (stream, taken) = address_of(there), take(there, cuda.new_stream())
    with cuda.gate(stream):
        cuda("cuMemsetD8Async", address, 7, 1000, stream)
        ticket = mf.copy(back, there)
        assert not ticket.wait(0.05)
    assert ticket.wait() and (back == 7).all()
    with cuda.gate(stream):
        del there, taken
        assert address_of(mf.empty(1000, "u1", place="gpu")) != address


@pytest.mark.gpu
@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_the_consumer_waits_for_a_copy(cuda, take):
    there, other, stream = zeros(), zeros(), cuda.new_stream()

    @contextlib.contextmanager
    def held_copy():
        with cuda.gate(stream):
            mf.fill(there, 7, after=_core.queued_work(other._region, stream))
            yield

    assert ends_only_after(held_copy(), lambda: take(there, stream))
    assert not ends_only_after(held_copy(), lambda: there.__dlpack__(stream=-1))


@pytest.mark.gpu
def test_the_interface_describes_views_and_read_only_tiles(cuda):
    array = np.arange(24, dtype="f4").reshape(6, 4)
    tile = next(mf.stream(array, to="gpu"))
    described = tile[2:].__cuda_array_interface__
    assert described["data"] == (address_of(tile) + 32, True)
    assert (described["shape"], described["typestr"], described["strides"]) == ((4, 4), "<f4", None)
    assert tile[:0].__cuda_array_interface__["data"][0] == 0
    assert mf.Cache("gpu").access(array.T).wait().__cuda_array_interface__["strides"] == (4, 16)


@pytest.mark.gpu
def test_a_copy_waits_for_a_producer_of_dlpack(cuda, monkeypatch):
    there, back, calls = zeros(), np.zeros(1000, "u1"), []

    class Tensor:
        device = "its device"

        def __dlpack_device__(self):
            return there.__dlpack_device__()

        def __dlpack__(self, *, stream, **others):
            calls.append(stream)
            return there.__dlpack__(stream=-1, **others)

    def select(device):
        return contextlib.nullcontext(calls.append(device))

    torch = types.SimpleNamespace(Tensor=Tensor, cuda=types.SimpleNamespace(device=select))
    monkeypatch.setitem(sys.modules, "torch", torch)
    with cuda.gate(LEGACY):
        cuda("cuMemsetD8Async", address_of(there), 7, 1000, LEGACY)
        ticket = mf.copy(back, Tensor())
        assert not ticket.wait(0.05)
    assert ticket.wait() and (back == 7).all() and calls == ["its device", LEGACY]


@pytest.mark.gpu
@pytest.mark.parametrize("version", [2, 3])
def test_a_copy_waits_for_a_producer_of_the_interface(cuda, version):
    there, back, stream = zeros(), np.zeros(1000, "u1"), cuda.new_stream()
    theirs = with_interface(there, version=version, **{"stream": stream} if version == 3 else {})

    @contextlib.contextmanager
    def producing():
        with cuda.gate(stream):
            cuda("cuMemsetD8Async", address_of(there), 7, 1000, stream)
            yield

    assert ends_only_after(producing(), lambda: mf.copy(back, theirs))
    assert (back == 7).all()


@pytest.mark.gpu
def test_an_interface_that_cannot_be_written(cuda):
    there, host = zeros(), np.zeros(1000, "u1")
    for message, changes in [
        ("read-only", {"data": (address_of(there), True)}),
        ("stream 0", {"stream": 0}),
        ("not C-contiguous", {"shape": (10, 100), "strides": (1, 10)}),
        ("reach outside", {"shape": (1 << 40,)}),
        ("no device memory", {"data": (host.ctypes.data, False)}),
        ("mask", {"mask": host}),
    ]:
        with pytest.raises(ValueError, match=message):
            mf.copy(with_interface(there, **changes), host)


@pytest.mark.whole_process
@pytest.mark.skipif(not (STAND_IN / "libcuda.so.1").exists(), reason="needs the stand-in for CUDA's driver")
def test_the_gpu_tests_pass_on_a_stand_in_for_the_driver():
    files = [__file__, HERE / "test_device_arrays.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", *files]
    command += ["-k", "not there_and_back and not tiles_equal and not fork"]  # The C++ tests cover these.
    path = os.pathsep.join(filter(None, [str(STAND_IN), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_LIBRARY_PATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
