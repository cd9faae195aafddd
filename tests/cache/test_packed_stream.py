"""mf.stream reads a packed array as it reads a .npy file."""

import numpy as np
import pytest
from support import counting_reads, evict, run_python

import memferry as mf

NUMBERS = np.arange(36_000) // 3
ARRAYS = {
    "column": NUMBERS,
    "matrix": NUMBERS.reshape(300, 4, 30).astype(">f4"),
    "fortran": np.asfortranarray(NUMBERS.reshape(300, 4, 30)),
    "records": NUMBERS.astype([("a", "u1"), ("b", "f8", (2,))]),
    "no columns": np.empty((300, 0)),
}
OPTIONS = {
    "plain": {},
    "halo": {"tile": 70, "halo": 3},
    "budget": {"budget": "400kB"},
    "slices": {"order": [slice(200, 290), slice(5, 5), slice(0, 7), slice(3, 250)], "halo": 1},
    "rows": {"order": [299, 0, 7, 7, 8, -1, 150] * 5, "tile": 8},
    "to": {"to": "local", "copy": True, "tile": 299},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_tiles_are_those_of_the_array(array, options, folder):
    mf.codec.save(folder / "a.mfz", array, "lz4", chunk_size=1024)
    evict([folder / "a.mfz"])
    in_memory = mf.codec.Frame(mf.codec.compress(array, chunk_size=4096))
    steps = mf.stream(array, folder / "a.mfz", in_memory, **options)
    count = 0
    for want, *tiles in steps:
        count += 1
        for tile in tiles:
            np.testing.assert_array_equal(tile, want, strict=True)
            assert not tile.flags.writeable
    assert count == len(steps) > 0


def test_another_array_is_written_back_and_a_frame_of_bytes_streams():
    frame, out = mf.codec.Frame(mf.codec.compress(b"ferry" * 100)), np.zeros(500, np.uint8)
    steps = mf.stream(frame, out, write_back=out, tile=64)
    for tile, result in steps:
        result[:] = tile
    assert out.tobytes() == b"ferry" * 100
    assert steps.stats.bytes_decoded == 500 and "decoded from the frame" in steps.explain()
    with pytest.raises(ValueError, match="packed array, which is read-only"):
        mf.stream(frame, write_back=True)
    with pytest.raises(ValueError, match="0-dimensional"):
        mf.stream(mf.codec.Frame(mf.codec.compress(np.array(1))))
    assert list(mf.stream(mf.codec.Frame(mf.codec.compress(b"")))) == []


def test_only_the_wanted_chunks_are_read_and_damage_ends_the_loop(folder):
    array = np.random.default_rng(0).integers(0, 1 << 30, 1 << 20)
    mf.codec.save(path := folder / "a.mfz", array, "lz4")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")
    evict([path])
    with counting_reads() as read:
        (tile,) = mf.stream(path, order=[slice(100_000, 110_000)])
    assert (tile == array[100_000:110_000]).all() and read.bytes < path.stat().st_size / 4
    rows = 0
    with pytest.raises(mf.codec.FrameError, match="a.mfz is damaged: chunk"):
        for tile in mf.stream(path, tile=1 << 17):
            rows += len(tile)
    assert 0 < rows < len(array)


@pytest.mark.whole_process
def test_the_budget_bounds_memory(folder):
    mf.codec.save(folder / "a.mfz", np.broadcast_to(np.arange(1024), (32 * 1024, 1024)), "lz4")
    grown = run_python(
        """
        def held():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) << 10
        list(mf.stream(sys.argv[1], order=[slice(0, 1)]))
        before = held()
        print(max(held() for tile in mf.stream(sys.argv[1], budget="16MiB")) - before)
        """,
        folder / "a.mfz",
    )
    assert int(grown) < 48 << 20
