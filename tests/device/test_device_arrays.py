"""Arrays on each kind of device, with no other library: copies, streams and caches."""

import asyncio
import gc
import pickle
import time

import ml_dtypes
import numpy as np
import pytest
from support import place_or_skip, run_python, save_cold

import memferry as mf
from memferry import _core


@pytest.fixture(params=["cl", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    return place_or_skip(request.param)


def sent(array, place):
    """Return a copy that may still be under way."""
    there = mf.empty(array.shape, array.dtype, place=place)
    mf.copy(there, array)
    return there


def settles_at(used, place):
    """Whether the device memory in use comes down to `used`, which other threads may see to."""
    gc.collect()
    for _ in range(1000):
        if mf.device_memory(place).used <= used:
            return True
        time.sleep(0.01)
    return False


@pytest.mark.parametrize("shape", [(), (0,), (4, 0, 3), (5,), (1031, 509)])
@pytest.mark.parametrize("dtype", ["u1", ">f8", "i2,S3", "M8[s]", ml_dtypes.bfloat16])
def test_there_and_back(place, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    array = np.random.default_rng(0).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)
    there = sent(array, place)
    for name in ("shape", "dtype", "ndim", "size", "nbytes"):
        assert getattr(there, name) == getattr(array, name)
    back = there.to_numpy()
    assert (back.shape, back.dtype, back.tobytes()) == (shape, array.dtype, array.tobytes())
    assert mf.where(there) == ({place: size} if size else {}) and there.place == place


def test_a_device_is_listed_and_gives_back_what_is_idle(place):
    listed = mf.devices(place.split(":")[0])[0]
    assert listed.place == place and listed.model and listed.capacity > 0 and listed in mf.devices()
    sent(np.zeros(1 << 20, "u1"), place).to_numpy()
    assert mf.device_memory(place).idle >= 1 << 20 and mf.device_memory(place).pinned >= 1 << 20
    gc.collect()
    mf.trim_device(place)
    assert mf.device_memory(place).idle == mf.device_memory(place).pinned == 0
    with pytest.raises(ValueError, match="there are gpu and cl"):
        mf.devices("tpu")


def test_rows_are_views_as_in_numpy(place):
    array = np.arange(24).reshape(6, 4)
    there = sent(array, place)
    for rows in (0, -1, np.int64(2), slice(None), slice(2, 5), slice(-2, 99), slice(4, 2), slice(6, 6)):
        assert np.array_equal(there[rows].to_numpy(), array[rows])
    assert [row[1].to_numpy() for row in there] == list(array[:, 1])
    with pytest.raises(IndexError, match="no row 6"):
        there[6]
    for rows in (slice(0, 4, 2), (0, 1), [0], None, True):
        with pytest.raises(TypeError, match="a row or a slice with no step"):
            there[rows]


def test_random_copies_and_fills_agree_with_numpy(place):
    random, model = np.random.default_rng(1), np.arange(3000, dtype="i4")
    there = sent(model.copy(), place)
    there.to_numpy()
    for step in range(60):
        count = int(random.integers(0, 1500))
        one, other = (slice(start, start + count) for start in random.integers(0, 1500, 2).tolist())
        host = random.integers(0, 99, 2 * count, "i4")[:: 2 if step % 8 < 4 else -2]
        if step % 4 == 0:
            mf.copy(there[one], there[other]).wait()
            model[one] = model[other].copy()
        elif step % 4 == 1:
            mf.copy(there[one], host).wait()
            model[one] = host
        elif step % 4 == 2:
            mf.fill(there[one], step).wait()
            model[one].view("u1")[:] = step
        else:
            mf.copy(host, there[one]).wait()
            assert np.array_equal(host, model[one])
    assert np.array_equal(there.to_numpy(), model)


def test_files_pinned_memory_bytes_and_chains(place, folder):
    array = np.random.default_rng(2).random((1500, 1000))
    there, pinned = mf.empty(array.shape, place=place), mf.empty(array.shape, pinned_for=place)
    first = mf.copy(there, np.load(save_cold(folder / "x.npy", array), mmap_mode="r"))
    mf.copy(pinned, there, after=first).wait()
    assert np.array_equal(pinned, array) and mf.device_memory(place).pinned >= array.nbytes
    mf.copy(raw := bytearray(8000), there[7]).wait()
    assert raw == array[7].tobytes()

    async def transposed():
        await mf.copy(there[:1000], array[:1000].T)

    asyncio.run(transposed())
    assert np.array_equal(there[:1000].to_numpy(), array[:1000].T)


def test_numpy_takes_a_copy_through_dlpack(place):
    there = sent(np.arange(6.0), place)
    assert np.from_dlpack(there[2:], device="cpu").tolist() == [2, 3, 4, 5]
    with pytest.raises(BufferError, match="only as a copy in host memory"):
        np.from_dlpack(there, device="cpu", copy=False)
    with pytest.raises(BufferError, match="no type for items of dtype >f8"):
        mf.empty(1, ">f8", place=place).__dlpack__()


def test_a_capsule_describes_the_array_and_keeps_it(place):
    used = mf.device_memory(place).used
    there = sent(np.zeros((1000, 3), "f2"), place)
    assert there.__dlpack_device__() == (2 if place == "gpu:0" else 4, 0)
    whole, part = there.__dlpack__(), there[10:].__dlpack__(max_version=(1, 0))
    copied = there.__dlpack__(max_version=(2, 0), copy=True)
    data, offset, *rest = _core.read_dlpack(whole)
    assert rest == [(2, 16, 1), [1000, 3], [3, 1], None] and '"dltensor"' in repr(whole)
    later, later_offset, *rest = _core.read_dlpack(part)
    assert later + later_offset == data + offset + 60 and rest == [(2, 16, 1), [990, 3], [3, 1], 0]
    assert _core.read_dlpack(copied)[0] != data and _core.read_dlpack(copied)[-1] == 2
    del there, whole, copied
    assert _core.read_dlpack(mf.empty((1000, 3), "f2", place=place).__dlpack__())[0] != data
    del part
    assert settles_at(used, place)


def test_bad_arguments(place):
    there = mf.empty((4, 2), "f4", place=place)
    kind = place.split(":")[0]
    for error, message, action in [
        (ValueError, "32 bytes and the source 28", lambda: mf.copy(there, np.zeros(7, "f4"))),
        (ValueError, "does not cast int32 to float32", lambda: mf.copy(there, np.zeros(8, "i4"))),
        (ValueError, "both must be C-contiguous", lambda: mf.copy(there, np.zeros(16, "f4")[::2])),
        (ValueError, "read-only", lambda: mf.copy(bytes(32), there)),
        (ValueError, "read-only", lambda: mf.copy(np.broadcast_to(np.float32(0), (4, 2)), there)),
        (ValueError, "references", lambda: mf.empty(3, object, place=place)),
        (ValueError, f"{kind}:99", lambda: mf.empty(3, place=f"{kind}:99")),
        (ValueError, "either place or pinned_for", lambda: mf.empty(3, place=place, pinned_for=place)),
        (ValueError, "device", lambda: mf.empty(3, pinned_for="local")),
        (MemoryError, place, lambda: mf.empty(2**50, place=place)),
        (TypeError, "to_numpy", lambda: np.asarray(there)),
        (TypeError, "to_numpy", lambda: pickle.dumps(there)),
        (TypeError, "CPU cannot see", lambda: mf.stream(there)),
        (TypeError, "CPU cannot see", lambda: mf.migrate(there, "fast")),
        (ValueError, "no stream 0", lambda: there.__dlpack__(stream=0)),
    ]:
        with pytest.raises(error, match=message):
            action()


@pytest.mark.parametrize("source", ["file", "memory", "strided", "fortran"])
@pytest.mark.parametrize("how", [{"tile": 77, "halo": 2}, {"tile": 50, "order": range(299, 0, -3)}, {}])
def test_tiles_equal_those_on_the_host(place, folder, source, how):
    array = np.random.default_rng(3).random((300, 40))
    given = {"memory": array, "strided": array[::-1, ::3], "fortran": np.asfortranarray(array)}.get(source)
    given = save_cold(folder / "x.npy", array) if given is None else given
    tiles = list(mf.stream(given, np.arange(300), to=place, **how))
    expected = list(mf.stream(given, np.arange(300), **how))
    assert len(tiles) == len(expected)
    for (tile, numbers), (wanted, wanted_numbers) in zip(tiles, expected, strict=True):
        assert np.array_equal(tile.to_numpy(), wanted) and np.array_equal(numbers.to_numpy(), wanted_numbers)
        assert mf.where(tile) == {place: wanted.nbytes}
        assert _core.read_dlpack(tile.__dlpack__(max_version=(1, 0)))[-1] == 1
        with pytest.raises(ValueError, match="read-only"):
            mf.fill(tile)


def test_write_back_takes_the_interior_and_waits_for_copies_into_it(place, folder):
    array = np.random.default_rng(4).random((1000, 300))
    stream = mf.stream(save_cold(folder / "x.npy", array), to=place, tile=170, halo=3, write_back=True)
    for position, tile in stream.items():
        mf.fill(tile, 255).wait()
        mf.copy(tile[stream.interior(position)], -array[position])
    assert np.array_equal(np.load(folder / "x.npy"), -array)
    with pytest.raises(ValueError, match="read-only"):
        mf.fill(tile)


def test_a_stream_refuses_references(place):
    with pytest.raises(ValueError, match="references"):
        mf.stream(np.array([None]), to=place)


def test_a_cache_gives_the_copy_or_nothing(place, folder):
    array = np.random.default_rng(5).random((500, 400))
    cache = mf.Cache(place, "4MiB")
    entry = cache.access(array)
    copy = entry.wait()
    assert np.array_equal(copy.to_numpy(), array) and not copy.writable and entry.place == place
    for part in (array[100:200], array[3:, ::7], array.T, array[:0]):
        assert np.array_equal(cache.access(part).now().to_numpy(), part)
    assert cache.stats.misses == 1
    with pytest.raises(ValueError, match=f"the source at {place} is not C-contiguous"):
        mf.copy(np.empty((400, 500)), cache.access(array.T).wait())
    with pytest.raises(ValueError, match="negative strides"):
        cache.access(array[::-1])
    assert np.array_equal(cache.access(save_cold(folder / "x.npy", array)).wait().to_numpy(), array)

    too_large = cache.access(np.zeros(1 << 20))
    assert too_large.now() is None
    with pytest.raises(MemoryError):
        too_large.wait()
    cache.invalidate(array)
    assert entry.now() is None and np.array_equal(copy.to_numpy(), array)


def test_an_entry_keeps_its_cache_open(place):
    assert mf.Cache(place).access(np.ones(1 << 21)).wait()[-1].to_numpy() == 1


def test_a_caches_policies(place):
    def copier(dst, src):
        return mf.copy(dst, src + 1)

    assert mf.Cache(place, copier=copier).access(np.zeros(9, "u1")).wait().to_numpy().tolist() == [1] * 9
    with pytest.raises(ValueError, match="must lie on a device"):
        mf.Cache(place, placement=lambda _: "fast").access(np.zeros(9))
    with pytest.raises(ValueError, match="must lie in host memory"):
        mf.Cache("fast", placement=lambda _: place, copy=True).access(np.zeros(9))
    with pytest.raises(ValueError, match="takes no allocator"):
        mf.Cache(place, allocator=bytearray)


@pytest.mark.whole_process
def test_a_fork_gets_an_error_and_an_exit_needs_no_wait(place):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        there = mf.empty(1 << 24, "u1", place=sys.argv[1])
        if os.fork() == 0:
            uses = there.to_numpy, lambda: mf.fill(there).wait(), lambda: mf.empty(1, place=there.place)
            for action in uses:
                try:
                    action()
                except ValueError as error:
                    print("fork" in str(error))
            sys.exit()
        assert os.wait()[1] == 0
        tile, capsule = next(mf.stream(np.ones(1 << 23), to=there.place)), there.__dlpack__()
        mf.copy(there, np.ones(1 << 24, "u1"))
    """
    assert run_python(code, place).split() == ["True"] * 3
