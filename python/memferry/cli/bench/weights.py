"""A model's weights, from a cold safetensors file to the host."""

import functools
import importlib.util
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import memferry
from memferry.cli.bench import data
from memferry.cli.bench.race import Answer, Case, Row, Settings, evict, race
from memferry.memory import Array


def cases(settings: Settings) -> list[Case]:
    return [functools.partial(_race, data.model(settings), settings.rounds)]


def _touch(tensors: Mapping[str, Array]) -> Answer:
    """Read every byte, as quickly as NumPy can."""
    return [int(np.bitwise_xor.reduce(tensors[name].reshape(-1).view(np.uint64))) for name in sorted(tensors)]


def _race(path: Path, rounds: int) -> list[Row]:
    import safetensors.numpy

    def read_alone() -> None:
        sum(map(len, memferry.stream(np.memmap(path, mode="r"))))

    contenders: dict[str, Callable[[], Answer]] = {
        "memferry": lambda: _touch(memferry.load_tensors(path)),
        "safetensors": lambda: _touch(safetensors.numpy.load_file(path)),
        "safetensors, pread": lambda: _touch(safetensors.numpy.load_file(path, backend="pread")),
    }
    if importlib.util.find_spec("torch"):
        from safetensors.torch import load_file

        # It alone maps the file and copies nothing.
        contenders["safetensors, PyTorch"] = lambda: _touch({n: t.numpy() for n, t in load_file(path).items()})
    contenders["limit"] = read_alone
    return race("weights", "cold file to the host, every byte read", contenders, rounds, lambda: evict([path]))
