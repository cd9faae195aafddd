import json
import os
import random

import numpy as np
import pytest
from support import evict, resident_bytes, run_python, save_cold, small_disk

import memferry as mf


def joined(stream):
    return np.concatenate(list(stream))


def random_view(rng):
    """Return a shape, a memory order, and a way to make a view of such an array."""
    shape = rng.choice(
        [(200_003,), (5000, 37), (41, 9001), (60_000, 5), (13, 7, 3000), (300, 40, 9), (1, 4), (9, 16384)]
    )
    index = tuple(
        slice(rng.choice([None, None, length // 3]), None, rng.choice([1, 1, 1, 2, -1, 5, -700]))
        for length in shape
    )
    axes = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    return shape, rng.choice("CCF"), lambda array: array[index].transpose(axes)


def random_order(rng, length, *, repeats):
    rows = rng.sample(range(length), min(length, 300))
    cuts = sorted({0, length, *rows[:6]})
    slices = [slice(start, stop) for start, stop in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    rng.shuffle(slices)
    return rng.choice([None, None, rows + rows[:3] * repeats, slices])


@pytest.mark.parametrize("seed", range(120))
def test_any_view_streams_and_writes_back_as_numpy_would(folder, seed):
    rng = random.Random(seed)
    shape, memory_order, view_of = random_view(rng)
    expected = (
        np.arange(np.prod(shape)).astype(rng.choice(["u1", "i4", ">f8"])).reshape(shape, order=memory_order)
    )
    path = save_cold(folder / "a.npy", expected)
    state = rng.choice(["cold", "cold", "warm", "memory", "private"])
    whole = np.load(path, mmap_mode={"memory": None, "private": "c"}.get(state, "r+"))
    if state == "warm":
        whole.sum()
    elif state == "private":
        whole.flat[whole.size // 2] = expected.flat[whole.size // 2] = 77
    view, writes = view_of(whole), rng.random() < 0.5
    before = view_of(expected).copy()
    order = random_order(rng, len(view), repeats=not writes)
    halo = rng.choice([0, 1, 9]) if order is None else 0
    tile = rng.choice([None, len(view) // 7 + 1])
    stream = mf.stream(view, tile=tile, halo=halo, order=order, write_back=writes, copy=rng.random() < 0.2)
    positions = []
    for position, part in stream.items():
        around = slice(max(0, position.start - halo), position.stop + halo) if halo else position
        assert (type(part), part.dtype, part.flags.writeable) == (np.ndarray, before.dtype, writes)
        np.testing.assert_array_equal(part, before[around])
        np.testing.assert_array_equal(part[stream.interior(position)], before[position])
        positions.append(np.arange(len(view))[position])
        if writes:
            part[...] += 1
            view_of(expected)[position] += 1
    everything = np.arange(len(view))
    wanted = [everything] if order is None else [np.atleast_1d(everything[entry]) for entry in order]
    assert len(positions) == len(stream)
    np.testing.assert_array_equal(np.concatenate([[], *positions]), np.concatenate([[], *wanted]))
    np.testing.assert_array_equal(whole, expected)
    if state in ("cold", "warm"):
        np.testing.assert_array_equal(np.load(path), expected)


@pytest.mark.parametrize("dtype", ["?", "f2", "c16", "M8[ns]", "U7", [("a", "u1"), ("b", ">f8", (2,))]])
def test_any_dtype(folder, dtype):
    array = (np.arange(50_000) % 1000).astype(dtype)
    tiles = list(mf.stream(save_cold(folder / "a.npy", array), tile=7000))
    assert {tile.dtype for tile in tiles} == {array.dtype}
    assert b"".join(tile.tobytes() for tile in tiles) == array.tobytes()


def test_objects_are_sliced_but_never_written_back():
    words = np.array(["a", None, 3, "d"], object)
    assert [tile.tolist() for tile in mf.stream(words, tile=2, halo=1)] == [["a", None, 3], [None, 3, "d"]]
    assert joined(mf.stream(words, order=[3, -4])).tolist() == ["d", "a"]
    with pytest.raises(ValueError, match="references"):
        mf.stream(words, write_back=True)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_empty_arrays(folder, shape):
    tiles = list(mf.stream(save_cold(folder / "a.npy", np.zeros(shape)), write_back=True))
    assert [tile.shape for tile in tiles] == ([shape] if shape[0] else [])


@pytest.mark.parametrize("choose", [lambda y: y, lambda y: [y], lambda _: [False, True]])
def test_arrays_go_in_step_and_only_the_chosen_are_written(folder, choose):
    x = save_cold(folder / "x.npy", np.arange(600_000).reshape(-1, 3))
    y = np.load(save_cold(folder / "y.npy", np.zeros(200_000)), mmap_mode="r+")
    for source, target in mf.stream(x, y, budget="1MiB", write_back=choose(y)):
        assert not source.flags.writeable
        target[:] = source.sum(axis=1)
    np.testing.assert_array_equal(np.load(folder / "y.npy"), 9 * np.arange(200_000) + 3)


def test_interleaved_columns_are_written_without_undoing_each_other(folder):
    both = np.load(save_cold(folder / "a.npy", np.zeros((100_000, 2))), mmap_mode="r+")
    for left, right in mf.stream([both[:, 0], both[:, 1]], tile=9000, write_back=True):
        left[:], right[:] = 1, 2
    assert np.load(folder / "a.npy").sum(axis=0).tolist() == [100_000, 200_000]


def test_leaving_early_writes_the_current_tile_and_then_seals_it(folder):
    path = save_cold(folder / "a.npy", np.zeros(100))
    for tile in mf.stream(path, tile=10, write_back=True):
        tile[:] = 1
        break
    assert np.load(path).sum() == 10
    with pytest.raises(ValueError, match="read-only"):
        tile[:] = 2


def test_kept_tiles_outlive_the_budget_the_stream_and_the_file(folder):
    array = np.arange(3_000_000)
    path = save_cold(folder / "a.npy", array)
    views = [tile[::2] for tile in mf.stream(path, budget="1MiB", tile=10_000)]
    path.unlink()
    np.testing.assert_array_equal(np.concatenate(views), array[::2])


def test_resident_data_is_not_copied_unless_asked(folder):
    np.save(folder / "a.npy", np.zeros(1_000_000))
    mapped = np.load(folder / "a.npy", mmap_mode="r+")
    seen, isolated = next(mf.stream(mapped, to="local")), next(mf.stream(mapped, copy=True))
    mapped[0] = 5
    assert (seen[0], isolated[0]) == (5, 0)


@pytest.mark.parametrize("change", ["delete", "replace"])
def test_a_mapping_outlives_its_path(folder, change):
    array = np.arange(2_000_000)
    mapped = np.load(save_cold(folder / "a.npy", array), mmap_mode="r")
    if change == "replace":
        os.replace(save_cold(folder / "b.npy", -array), folder / "a.npy")
    else:
        (folder / "a.npy").unlink()
    stream = mf.stream(mapped)
    np.testing.assert_array_equal(joined(stream), array)
    assert stream.stats.bytes_read >= array.nbytes


def test_a_budget_of_two_rows_is_enough(folder):
    array = np.arange(300).reshape(30, 10)
    np.testing.assert_array_equal(joined(mf.stream(save_cold(folder / "a.npy", array), budget=160)), array)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"budget": 79}, "too small for tiles of 1 row; give at least 160 bytes"),
        ({"budget": 1000, "tile": 20}, "or a smaller tile"),
        ({"budget": "lots"}, "'lots' is not a size"),
        ({"budget": 0}, "more than 0"),
        ({"tile": 0}, "tile must be at least 1"),
        ({"halo": -1}, "halo must be at least 0"),
        ({"to": "darm"}, "dram:"),
        ({"order": [0, 30]}, "row 30, but the array has 30"),
        ({"order": [0.5]}, "slices with no step, or row numbers"),
        ({"order": [slice(0, 9, 2)]}, "slices with no step"),
        ({"order": [1, 2, 1], "write_back": True}, "row 1 twice"),
        ({"order": [1], "halo": 1}, "a halo needs slices"),
        ({"write_back": [np.zeros(3)]}, "write_back takes"),
        ({"write_back": [0]}, "write_back takes"),
    ],
)
def test_bad_options_are_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        mf.stream(np.zeros((30, 10)), **arguments)


def test_bad_arrays_are_named(folder):
    array = np.zeros(9)
    path = save_cold(folder / "a.npy", array)
    with pytest.raises(ValueError, match="overlap in one file"):
        mf.stream(path, path, write_back=[False, True])
    with pytest.raises(ValueError, match="items overlap"):
        mf.stream(np.lib.stride_tricks.sliding_window_view(array, 3, writeable=True), write_back=True)
    with pytest.raises(ValueError, match="have 9 and 8"):
        mf.stream(array, np.zeros(8))
    with pytest.raises(ValueError, match="overlap"):
        mf.stream(array[1:], array[:-1], write_back=[True, False])
    with pytest.raises(ValueError, match="read-only"):
        mf.stream(np.broadcast_to(0, 9), write_back=True)
    with pytest.raises(ValueError, match="no rows"):
        mf.stream(np.array(1))
    with pytest.raises(ValueError, match="mask"):
        mf.stream(np.ma.masked_array(array))


@pytest.mark.parametrize("write_back", [False, True])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:40], "cannot read"),
        (lambda data: b"not an array", "magic string"),
        (lambda data: data.replace(b"'shape': (", b"'shape': (("), "cannot read"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(folder, spoil, words, write_back):
    path = save_cold(folder / "it's ü.npy", np.zeros(1000))
    spoilt = spoil(path.read_bytes())
    path.write_bytes(spoilt)
    with pytest.raises(ValueError, match=words) as raised:
        mf.stream(path, write_back=write_back)
    assert str(path) in str(raised.value) and path.read_bytes() == spoilt
    with pytest.raises(FileNotFoundError):
        mf.stream(folder / "absent.npy")


@pytest.mark.parametrize("write_back", [False, True])
@pytest.mark.parametrize("cold", [False, True])
def test_a_file_cut_short_under_the_stream_is_an_error(folder, cold, write_back):
    path = folder / "a.npy"
    np.save(path, np.ones(4_000_000))
    evict([path] * cold)
    with pytest.raises(OSError, match="cut short"):
        for tile in mf.stream(path, budget="2MiB", write_back=write_back):
            assert tile.all()
            os.truncate(path, 9_000_000)
    assert path.stat().st_size == 9_000_000


def test_a_trace_shows_copies_against_compute(folder):
    with mf.trace(folder / "trace.json"):
        stream = mf.stream(save_cold(folder / "a.npy", np.ones(3_000_000)))
        assert sum(tile.sum() for tile in stream) == 3_000_000
    tracks = [event.get("cat") for event in json.loads((folder / "trace.json").read_text())["traceEvents"]]
    assert tracks.count("compute") == tracks.count("copy: file") == len(stream)


@pytest.mark.whole_process
@pytest.mark.parametrize("view", ["x", "x[::2]"])
def test_a_full_disk_during_write_back_is_an_error(folder, view):
    code = f"""
        x = np.lib.format.open_memmap(sys.argv[1], "w+", float, (1_000_000,))
        try:
            for tile in mf.stream({view}, tile=20_000, write_back=True):
                tile[:] = 1
        except OSError as error:
            print(error)
    """
    assert "No space left on device" in run_python(code, folder / "a.npy", prefix=small_disk(folder))


@pytest.mark.whole_process
@pytest.mark.parametrize(
    "options", ["", "write_back=True, halo=1", "order=np.random.permutation(2560)", "tile=50"]
)
def test_ten_budgets_of_file_fit_in_one_and_leave_the_page_cache_alone(disk, options):
    path = disk / "large.npy"
    if not path.exists():
        np.save(path, np.ones((2560, 32768)))
    evict([path])
    code = f"""
        import time
        def memory(field):
            return int(open("/proc/self/status").read().split(field)[1].split()[0]) << 10
        list(mf.stream(np.ones(9)))
        idle, rows = memory("VmRSS:"), 0
        stream = mf.stream(sys.argv[1], budget="64MiB", {options})
        for step, (position, tile) in enumerate(stream.items()):
            rows += tile[stream.interior(position)].sum() / 32768
            time.sleep(0.05 if step % 30 == 0 else 0)  # Bursts make it use all that it may.
        print(rows, memory("VmHWM:") - idle)
    """
    rows, growth = map(float, run_python(code, path).split())
    assert rows == 2560
    assert growth < (64 + 16) << 20
    assert resident_bytes(path) < 2 << 20


@pytest.mark.whole_process
@pytest.mark.parametrize("setting", ["MEMFERRY_IO_URING", "MEMFERRY_DIRECT_IO"])
def test_works_without(folder, setting):
    code = """
        for tile in mf.stream(sys.argv[1], budget="4MiB", write_back=True):
            tile *= 2
    """
    path = save_cold(folder / "a.npy", np.arange(2_000_001))
    run_python(code, path, env={**os.environ, setting: "0"})
    np.testing.assert_array_equal(np.load(path), 2 * np.arange(2_000_001))


@pytest.mark.whole_process
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_a_file_that_may_only_be_read_still_goes_past_the_page_cache(folder):
    code = """
        x, stream = np.load(sys.argv[1], mmap_mode="r"), mf.stream
        os.seteuid(65534)
        print(sum(tile.sum() for tile in stream(x)))
    """
    path = save_cold(folder / "a.npy", np.ones(5_000_000))
    assert run_python(code, path) == "5000000.0"
    assert resident_bytes(path) < 2 << 20


@pytest.mark.whole_process
def test_a_forked_child_streams_afresh_and_leaves_the_parents_stream_alone(folder):
    code = """
        import warnings
        warnings.simplefilter("ignore")
        stream = mf.stream(sys.argv[1], tile=100_000, write_back=True)
        next(stream)[:] += 1
        if os.fork() == 0:
            try:
                next(stream)
            except ValueError as error:
                print("fork" in str(error), sum(tile.sum() for tile in mf.stream(sys.argv[1])))
            sys.exit()
        os.wait()
        for tile in stream:
            tile += 1
    """
    path = save_cold(folder / "a.npy", np.ones(3_000_000))
    assert run_python(code, path) == "True 3000000.0"
    assert (np.load(path) == 2).all()
