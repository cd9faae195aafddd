"""The examples for devices, against plain computations."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from support import place_or_skip, save_cold

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["cl", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request, monkeypatch, capsys):
    def example(name, *arguments, on_gpu):
        place = place_or_skip(request.param)
        pytest.importorskip(on_gpu if request.param == "gpu" else "pyopencl")
        # In this process, since starting Python and a driver takes longer than the example.
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), place])
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out

    return example


def test_the_sum(run, folder):
    numbers = np.random.default_rng(0).integers(0, 1000, (3001, 1000))
    assert int(run("device_sum.py", save_cold(folder / "x.npy", numbers), on_gpu="cupy")) == numbers.sum()


def test_the_stencil(run, folder):
    numbers = np.random.default_rng(0).random(5_000_001, np.float32)
    run("device_stencil.py", save_cold(folder / "x.npy", numbers), 4, on_gpu="cupy")
    for _ in range(4):
        numbers[1:-1] = (numbers[:-2] + numbers[1:-1] + numbers[2:]) / 3
    assert np.allclose(np.load(folder / "x.npy"), numbers, rtol=1e-5, atol=0)


def test_the_training_loop(run, folder):
    random = np.random.default_rng(0)
    x = random.standard_normal((2048, 16), np.float32)
    # With noise, the weights depend on the order of the samples.
    y = x @ np.arange(16, dtype=np.float32) + random.standard_normal(2048, np.float32)
    paths = save_cold(folder / "x.npy", x), save_cold(folder / "y.npy", y)
    weights = np.zeros(16)
    for epoch in range(2):
        for rows in np.random.default_rng(epoch).permutation(2048).reshape(-1, 256):
            weights -= 0.1 * 2 * x[rows].T @ (x[rows] @ weights - y[rows]) / 256
    trained = np.array(run("device_training.py", *paths, 2, on_gpu="torch").split(), float)
    assert np.allclose(trained, weights, atol=1e-3, rtol=0)
