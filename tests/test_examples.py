"""The programs in examples/, against plain computations."""

import collections
import re
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from support import evict

ROOT = Path(__file__).parent.parent
BUILT = ROOT / "build/release/examples"


def smoothed(numbers, iterations):
    numbers = numbers.copy()
    for _ in range(iterations):
        numbers[1:-1] = (numbers[:-2] + numbers[1:-1] + numbers[2:]) / 3
    return numbers


# The last is larger than the examples' budget.
SHAPES = pytest.mark.parametrize(("count", "iterations"), [(1, 3), (5, 9), (2_500_001, 7)])


@SHAPES
def test_the_python_stencil(folder, count, iterations):
    numbers, path = np.random.default_rng(count).random(count), folder / "x.npy"
    np.save(path, numbers)
    subprocess.run([sys.executable, ROOT / "examples/stencil.py", path, str(iterations)], check=True)
    assert np.array_equal(np.load(path), smoothed(numbers, iterations))


@SHAPES
@pytest.mark.skipif(not (BUILT / "stencil").exists(), reason="needs `cmake --build --preset release`")
def test_the_cpp_stencil(folder, count, iterations):
    numbers, path = np.random.default_rng(count).random(count), folder / "x"
    numbers.tofile(path)
    subprocess.run([BUILT / "stencil", path, str(iterations)], check=True)
    assert np.array_equal(np.fromfile(path), smoothed(numbers, iterations))


@pytest.mark.parametrize("rows", [3, 5_000_001])
@pytest.mark.parametrize("language", ["python", "cpp"])
def test_filter_and_sum(folder, language, rows):
    if language == "cpp" and not (BUILT / "filter_and_sum").exists():
        pytest.skip("needs `cmake --build --preset release`")
    a, b = np.random.default_rng(rows).integers(0, 100, (2, rows), np.int32)
    paths = [folder / "a.npy", folder / "b.npy"]
    for path, column in zip(paths, (a, b), strict=True):
        np.save(path, column) if language == "python" else column.tofile(path)
        evict([path])
    python = [sys.executable, ROOT / "examples/filter_and_sum.py"]
    program = python if language == "python" else [BUILT / "filter_and_sum"]
    assert int(subprocess.check_output([*program, *paths])) == b[a < 50].sum()


@pytest.mark.skipif(not (BUILT / "placement").exists(), reason="needs `cmake --build --preset release`")
def test_placement(folder):
    def run(*arguments):
        return subprocess.check_output([BUILT / "placement", *arguments])

    manual = b"".join(page.read_bytes() for page in (ROOT / "docs").glob("*.md"))
    books = {
        folder / "long": manual * (1 + 2**20 // len(manual)),
        folder / "word": b"a",
        folder / "none": b"",
    }
    for path, text in books.items():
        path.write_bytes(text)
    counts = collections.Counter(re.findall(rb"[A-Za-z]+", b" ".join(books.values())))
    assert sorted(run("words", *books).splitlines()) == sorted(b"%s %d" % pair for pair in counts.items())

    packed, pieces = run("compress", folder / "long"), []
    while packed:
        stream = zlib.decompressobj()
        pieces.append(stream.decompress(packed))
        packed = stream.unused_data
    assert len(pieces) == 2 and b"".join(pieces) == books[folder / "long"]

    for count in (0, 1, 16, 17, 70_001):
        assert int(run("lookups", str(count))) == sum(range(count))


@pytest.mark.parametrize("count", [0, 1, 1_000_003])
@pytest.mark.skipif(not (BUILT / "near_data").exists(), reason="needs `cmake --build --preset release`")
def test_near_data(count):
    assert int(subprocess.check_output([BUILT / "near_data", str(count)])) == sum(range(count))
