"""The card from Python, over its simulator."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import memferry as mf

CARD = "card:sim"

pytestmark = pytest.mark.skipif(not shutil.which("verilator"), reason="needs Verilator")


@pytest.fixture(scope="module")
def kept():
    """Keep a page, so that each test does not scrub one."""
    return mf.empty(1, place=CARD)


@pytest.fixture
def arrays(kept):
    model = np.arange(30_000, dtype="i4").reshape(-1, 3)
    there = mf.empty(model.shape, model.dtype, place=CARD)
    mf.copy(there, model, engine="card").wait()
    return model, there


def test_copies_moves_and_fills(arrays):
    model, there = arrays
    mf.copy(there[1:], there[:-1]).wait()
    model[1:] = model[:-1].copy()
    mf.fill(there[5:9], 255).wait()
    model[5:9] = -1
    pinned = mf.empty(model.shape, model.dtype, pinned_for=CARD)
    mf.copy(pinned[::-1], there).wait()
    assert np.array_equal(pinned[::-1], model)
    assert mf.where(there) == {CARD: model.nbytes} and mf.plan(there, model).engines == ["card"]
    with pytest.raises(BufferError, match="to_numpy"):
        np.from_dlpack(there)


def test_a_mapped_file_gets_there(arrays, folder):
    model, there = arrays
    np.save(folder / "x.npy", -model)
    mf.copy(there, np.load(folder / "x.npy", mmap_mode="r")).wait()
    assert np.array_equal(there.to_numpy(), -model)


@pytest.mark.parametrize("options", [{}, {"halo": 2}, {"order": [7, 9999, 3, 4, 5000]}], ids=str)
def test_a_stream_reads_it_and_writes_back(arrays, options):
    model, there = arrays
    with mf.stream(there, tile=3000, write_back=True, **options) as tiles:
        for position, tile in tiles.items():
            assert np.array_equal(tile[tiles.interior(position)], model[position])
            tile[...] += 1
            model[position] += 1
    assert np.array_equal(np.concatenate(list(mf.stream(there, tile=4000))), model)
    assert tiles.stats.bytes_copied and not tiles.stats.bytes_decoded


def test_a_stream_puts_tiles_there(arrays):
    model = arrays[0]
    expected = model.copy()
    for position, tile in mf.stream(model, tile=4000, to=CARD, write_back=True).items():
        assert tile.place.name == CARD and np.array_equal(tile.to_numpy(), expected[position])
        mf.fill(tile[0], 0)
        expected[position.start] = 0
    assert np.array_equal(model, expected)


def test_it_is_a_caches_source_or_its_place(arrays):
    model, there = arrays
    cache = mf.Cache("fast", "1MiB")
    assert cache.peek(there) is None
    assert np.array_equal(cache.access(there).wait(), model)
    assert np.array_equal(cache.access(there[10:20]).now(), model[10:20]) and cache.stats.hits == 1
    mf.fill(there[11], 0).wait()
    cache.invalidate(there[11])
    assert not cache.access(there[10:20]).wait()[1].any()
    assert np.array_equal(mf.Cache(CARD, "1MiB").access(model).wait().to_numpy(), model)


def test_the_example_finds_its_journal_again(kept, folder):
    def run():
        example = Path(__file__).parents[2] / "examples/card_journal.py"
        return subprocess.check_output([sys.executable, example, f"card:sim:{folder}/card"], text=True)

    assert (run(), run()) == ("entry 1 is durable\n", "entry 2 is durable\n")


def test_a_process_may_exit_with_copies_in_flight(kept):
    code = f"import memferry as mf; a = mf.empty(9000, place='{CARD}'); [mf.fill(a, 1) for _ in range(999)]"
    subprocess.run([sys.executable, "-c", code], check=True)
