"""The packed place from Python, packed bytes on their way to a device, and the kernels under NVRTC."""

import ctypes
import itertools
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import evict, place_or_skip, run_python, save_cold

import memferry as mf

KERNELS = Path(__file__).parents[2] / "src/move/packed/kernels"


def keys(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 4, shape).cumsum().reshape(shape) // 8


def packed(array):
    result = mf.empty(array.shape, array.dtype, place="packed")
    mf.copy(result, array).wait()
    return result


def test_any_rows_are_written_and_read_as_numpys_are():
    rng, model = np.random.default_rng(1), np.zeros((40_000, 3), "i2")
    array = mf.empty(model.shape, model.dtype, place="packed")
    for step in range(40):
        start, other = rng.integers(0, len(model), 2)
        count = rng.integers(0, len(model) - max(start, other))
        rows = slice(start, start + count)
        if step % 3 == 0:
            model[rows] = keys((count, 6), step).astype("i2")[:, ::2]
            mf.copy(array[rows], np.asfortranarray(model[rows])).wait()
        elif step % 3 == 1:
            model[rows] = model[other : other + count].copy()
            mf.copy(array[rows], array[other : other + count]).wait()
        else:
            model[start] = 0x0101
            mf.fill(array[start], 1).wait()
        mf.copy(part := np.empty_like(model[other:]), array[other:]).wait()
        assert np.array_equal(part, model[other:])
    assert np.array_equal(array, model) and array[-1].shape == (3,) and array[9:2].to_numpy().size == 0
    assert mf.where(array) == {"packed": array.stored_size}


def test_what_a_packed_array_cannot_do_is_said():
    array = packed(keys(100))
    for error, words, action in [
        (ValueError, "must match", lambda: mf.copy(array, np.zeros(99, "i8"))),
        (ValueError, "does not cast", lambda: mf.copy(array, np.zeros(100))),
        (TypeError, "no step", lambda: array[::2]),
        (IndexError, "no row 100", lambda: array[100]),
        (ValueError, "to_numpy", lambda: np.asarray(array, copy=False)),
        (ValueError, "read-only", lambda: mf.stream(array, write_back=True)),
        (TypeError, "cannot leave", lambda: pickle.dumps(array)),
        (MemoryError, "of packed", lambda: mf.empty(2**60, "u1", place="packed")),
        (ValueError, "read-only", lambda: mf.copy(mf.codec.Frame(mf.codec.compress(keys(100))), array)),
    ]:
        with pytest.raises(error, match=words):
            action()


def test_a_frame_is_a_source_of_a_copy(folder):
    table = keys((50_000, 4))
    mf.codec.save(folder / "table.mfz", table, "lz4")
    evict([folder / "table.mfz"])
    mf.copy(got := np.empty_like(table), mf.codec.Frame(folder / "table.mfz")).wait()
    assert np.array_equal(got, table)
    with pytest.raises(ValueError, match="Fortran"):
        mf.copy(got, mf.codec.Frame(mf.codec.compress(np.asfortranarray(table))))


def test_a_packed_cache_holds_more_than_its_capacity(folder):
    columns = [keys((100_000, 2), seed) for seed in range(4)]
    sources = [*columns[:2], columns[2].T[::-1], save_cold(folder / "cold.npy", columns[3])]
    cache = mf.Cache("packed", "2MiB")
    entries = [cache.access(source) for source in sources]
    for entry, expected in zip(entries, [*sources[:3], columns[3]], strict=True):
        assert np.array_equal(array := entry.wait(), expected) and not array.flags.writeable
        assert entry.place.name == "packed" and not np.shares_memory(array, expected)
    assert cache.stats.bytes_held <= cache.capacity < cache.stats.bytes_copied / 3
    assert np.array_equal(cache.access(columns[0][777:900]).now(), columns[0][777:900])
    assert (cache.stats.hits, cache.stats.evictions) == (1, 0)


def test_an_entry_gives_its_packed_bytes(folder):
    table = keys((100_000, 2))
    cache = mf.Cache("packed", "2MiB")
    for source in (table, np.load(save_cold(folder / "cold.npy", table), mmap_mode="r")):
        whole, part = cache.access(source).packed(), cache.access(source[777:9000]).packed()
        cache.clear()
        assert np.array_equal(whole, table) and np.array_equal(part, table[777:9000])
        assert whole.stored_size < table.nbytes / 4
    assert cache.access(table[:0]).packed().shape == (0, 2)
    noise, plain = np.random.default_rng(0).bytes(3 << 20), mf.Cache("local", "2MiB", copy=True)
    for error, words, action in [
        (ValueError, "read-only", lambda: mf.fill(whole)),
        (ValueError, "C-contiguous", cache.access(table.T).packed),
        (MemoryError, "cache holds", cache.access(noise).packed),
        (ValueError, "not packed", plain.access(table).packed),
    ]:
        with pytest.raises(error, match=words):
            action()


@pytest.mark.parametrize("options", [{"tile": 7000, "halo": 2}, {"order": [19_999, 0, 7, 7] * 3, "tile": 5}])
def test_a_packed_array_streams(options):
    table = keys((30_000, 3))
    steps = list(mf.stream(table[10_000:], packed(table)[10_000:], **options))
    assert len(steps) == 3 and all(np.array_equal(*tiles) for tiles in steps)


@pytest.mark.parametrize("place", ["cl", "gpu"])
def test_a_stream_decodes_tiles_where_it_is_told(place, folder):
    table, place = keys((50_000, 3)), place_or_skip(place)
    mf.codec.save(folder / "table.mfz", table, "842")
    for source, there in itertools.product((packed(table), folder / "table.mfz"), (True, False)):
        evict([folder / "table.mfz"])
        with mf.trace(folder / "trace.json"):
            tiles = mf.stream(source, to=place, tile=11_111, decode_on_device=there)
            assert np.array_equal(np.concatenate([tile.to_numpy() for tile in tiles]), table)
        assert ("copy: 842" in (folder / "trace.json").read_text()) == there
        assert f"decoded on the {'device' if there else 'host'}" in tiles.explain()


@pytest.mark.parametrize("place", ["cl", "gpu"])
def test_a_hint_says_where_packed_bytes_are_decoded(place, folder):
    column = keys(300_000)
    there = mf.empty(column.shape, column.dtype, place=place_or_skip(place))
    mf.codec.save(folder / "column.mfz", column, "842", shuffle=True)
    for source in (packed(column), mf.codec.Frame(folder / "column.mfz"), column):
        assert not mf.plan(there, source).compressed
        for compress in (True, False):
            plan = mf.plan(there, source, compress=compress)
            assert plan.compressed == compress and "a hint" in plan.why
            mf.fill(there).wait()
            with mf.trace(folder / "trace.json"):
                mf.copy(there, source, compress=compress).wait()
            assert ("copy: 842" in (folder / "trace.json").read_text()) == compress
            assert np.array_equal(there.to_numpy(), column)


@pytest.mark.parametrize("place", ["cl", "gpu"])
def test_a_device_encodes_a_frame(place, folder):
    table = keys((70_001, 3))
    mf.copy(there := mf.empty(table.shape, table.dtype, place=place_or_skip(place)), table).wait()
    back = mf.empty(table.shape, table.dtype, place="packed")
    with mf.trace(folder / "trace.json"):
        mf.copy(back, there, compress=True).wait()
    trace = (folder / "trace.json").read_text()
    assert "copy: 842" in trace and "copy: packed" not in trace
    frame = back.to_frame()
    assert len(frame) < table.nbytes / 4
    np.testing.assert_array_equal(mf.codec.Frame(frame), table, strict=True)


def test_any_rows_become_the_frame_that_compress_makes():
    array = packed(table := keys((30_000, 4)))
    for rows in (slice(None), slice(2048, 8192), slice(2048, 8000), slice(5, None), slice(0), 7):
        assert array[rows].to_frame() == mf.codec.compress(table[rows])


def test_a_process_may_exit_with_compressed_copies_in_flight():
    code = """
        column = np.arange(2_000_000) // 8
        mf.copy(mf.empty(column.shape, "i8", place="packed"), column)
        mf.copy(mf.empty(column.shape, "i8", place=sys.argv[1]), column, compress=True)
    """
    assert run_python(code, place_or_skip("cl")) == ""


def test_probe_shows_the_place_and_its_routes():
    report = json.loads(
        run_python("from memferry.cli import probe; probe.run(measure=0, explain=0, as_json=1)")
    )
    routes = {(route["from"], route["to"]): route["engines"] for route in report["routes"]}
    assert (
        routes["packed", report["names"]["local"]] == routes[report["names"]["local"], "packed"] == ["packed"]
    )


@pytest.mark.parametrize("kernel", ["decode", "encode"])
def test_nvrtc_compiles_a_kernel_that_keeps_to_its_registers(kernel):
    libraries = sorted(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")).glob("lib64/libnvrtc.so.*"))
    if not libraries:
        pytest.skip("needs NVRTC, from the CUDA toolkit in CUDA_HOME or /usr/local/cuda")
    nvrtc = ctypes.CDLL(libraries[0])
    source = b"".join((KERNELS / f"{part}.h").read_bytes() for part in ("dialect", "tasks", "format", kernel))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None) == 0
    options = (ctypes.c_char_p * 2)(b"--gpu-architecture=sm_90", b"--ptxas-options=-v")
    status = nvrtc.nvrtcCompileProgram(program, 2, options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    text = log.value.decode()
    assert status == 0 and f"'{kernel}842'" in text and " 0 bytes stack frame" in text, text
