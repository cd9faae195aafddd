"""Real PyTorch and CuPy, where they are installed. A long kernel goes first, so that a missing wait shows."""

import contextlib
import gc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import place_or_skip, save_cold

import memferry as mf

CYCLES = 200_000_000  # About a tenth of a second.


class PyTorch:
    def __init__(self):
        self.xp = pytest.importorskip("torch")
        if not self.xp.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")

    def send(self, array):
        return self.xp.from_numpy(array).cuda()

    def get(self, array):
        return array.cpu().numpy()

    def address(self, array):
        return array.data_ptr()

    def by_interface(self, array):
        return self.xp.as_tensor(array, device="cuda")

    def side_stream(self):
        return self.xp.cuda.stream(self.xp.cuda.Stream())

    def stall(self):
        self.xp.cuda._sleep(CYCLES)

    def finish(self):
        self.xp.cuda.synchronize()


class CuPy:
    def __init__(self):
        self.xp = pytest.importorskip("cupy")
        self.send = self.by_interface = self.xp.asarray
        self.get = self.xp.asnumpy
        self.finish = self.xp.cuda.runtime.deviceSynchronize
        spin = f"for (long long start = clock64(); clock64() - start < {CYCLES};) {{}}"
        self.spin = self.xp.RawKernel(f'extern "C" __global__ void spin() {{ {spin} }}', "spin")

    def address(self, array):
        return array.data.ptr

    def side_stream(self):
        return self.xp.cuda.Stream(non_blocking=True)

    def stall(self):
        self.spin((1,), (1,), ())


@pytest.fixture(params=[PyTorch, CuPy])
def library(request):
    place_or_skip("gpu")
    return request.param()


@pytest.fixture(params=["default stream", "side stream"])
def lib(request, library):
    """The library, with that stream current."""
    # A kernel's first launch compiles or loads it, and may wait for the device.
    warm = library.send(np.zeros(1000, "i4"))
    warm[:] = warm + 1
    warm += 1
    library.stall()
    library.finish()
    with library.side_stream() if request.param == "side stream" else contextlib.nullcontext():
        yield library
    library.finish()


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_an_array_is_shared_after_its_copy_and_outlives_its_source(lib, protocol):
    array = np.arange(1 << 25, dtype="i4")
    there = mf.empty(array.shape, array.dtype, place="gpu")
    mf.copy(there, array)
    shared = (lib.xp.from_dlpack if protocol == "dlpack" else lib.by_interface)(there[5:])
    assert lib.address(shared) == there.__cuda_array_interface__["data"][0] + 20
    del there
    gc.collect()
    mf.fill(mf.empty(array.shape, array.dtype, place="gpu")).wait()
    assert np.array_equal(lib.get(shared), array[5:])


@pytest.mark.gpu
def test_a_copy_waits_for_the_producer(lib):
    theirs, back = lib.send(np.zeros(1000, "i4")), np.zeros(1000, "i4")
    lib.stall()
    theirs += 7
    mf.copy(back, theirs).wait()
    assert (back == 7).all() and mf.where(theirs) == {"gpu:0": 4000}
    lib.stall()
    read = theirs + 1
    mf.copy(theirs, np.arange(1000, dtype="i4")).wait()
    assert (lib.get(read) == 8).all() and np.array_equal(lib.get(theirs), np.arange(1000))


@pytest.mark.gpu
def test_a_copy_waits_for_work_on_a_shared_array(lib):
    there = mf.empty(1000, "i4", place="gpu")
    mf.fill(there)
    shared = lib.xp.from_dlpack(there)
    lib.stall()
    shared += 7
    assert (there.to_numpy() == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("write_back", [False, True])
def test_a_stream_never_runs_over_a_slow_consumer(lib, folder, write_back):
    array = np.arange(40 * 4096, dtype="i4")
    result, path = lib.send(np.zeros_like(array)), save_cold(folder / "x.npy", array)
    lib.stall()
    for position, tile in mf.stream(
        path, to="gpu", tile=4096, budget="256KiB", write_back=write_back
    ).items():
        rows = lib.xp.from_dlpack(tile)
        result[position] = rows
        if write_back:
            rows += 1
    assert np.array_equal(lib.get(result), array) and np.array_equal(np.load(path), array + write_back)


@pytest.mark.gpu
def test_an_array_may_outlive_its_consumers_stream(library):
    there = mf.empty(1000, "i4", place="gpu")
    with library.side_stream():
        library.xp.from_dlpack(there)[:] = 3
    gc.collect()
    assert (there.to_numpy() == 3).all()


@pytest.mark.gpu
def test_a_strided_array_is_refused(library):
    with pytest.raises(ValueError, match="the source at gpu:0 is not C-contiguous"):
        mf.copy(np.zeros((4, 4)), library.send(np.zeros((4, 4))).T)


@pytest.mark.gpu
def test_pinned_tensors():
    place_or_skip("gpu")
    torch = PyTorch().xp
    pinned, there = torch.arange(1 << 20).pin_memory(), torch.zeros(1 << 20, dtype=torch.int64, device="cuda")
    mf.copy(there, pinned).wait()
    assert torch.equal(there.cpu(), pinned)


@pytest.mark.parametrize("to", [None, pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "bool", "complex64"])
def test_pytorch_takes_weights_in_place(folder, to, name):
    torch = PyTorch().xp if to and place_or_skip(to) else pytest.importorskip("torch")
    values = np.array([[0, 1, 1.5], [-2, 0.25, 3]], "f4").astype(getattr(ml_dtypes, name, name))
    save_file({"matrix": values, "scalar": values[0, 1, ...].copy(), "none": values[:0]}, folder / "m")
    loaded = mf.load_tensors(folder / "m", to)
    taken = {key: torch.from_dlpack(tensor) for key, tensor in loaded.items()}
    assert {tensor.dtype for tensor in taken.values()} == {getattr(torch, name)}
    assert (taken["scalar"].shape, taken["none"].shape) == ((), (0, 3))
    wide = taken["matrix"].cpu() if name == "complex64" else taken["matrix"].cpu().float()
    assert wide.tolist() == values.astype(wide.numpy().dtype).tolist()
    mf.fill(loaded["matrix"]).wait()
    assert not taken["matrix"].view(torch.uint8).any()


def test_pytorchs_tensors_in_host_memory():
    torch = pytest.importorskip("torch")
    src = torch.arange(12).reshape(3, 4).to(torch.bfloat16)
    dst, there = torch.zeros_like(src).T, mf.empty((4, 3), ml_dtypes.bfloat16, place=place_or_skip("cl"))
    mf.copy(dst, there, after=mf.copy(there, src.T)).wait()
    assert torch.equal(dst, src.T)
    assert [tile.tolist() for tile in mf.stream(torch.arange(3), tile=2)] == [[0, 1], [2]]
    with pytest.raises(BufferError, match="detach"):
        mf.copy(np.zeros(2, "f4"), torch.zeros(2, requires_grad=True))
