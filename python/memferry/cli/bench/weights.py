"""The cases of the gpu bench that load a model's weights from a cold safetensors file."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import memferry
from memferry.cli.bench.gpu_peers import Device, Kernels
from memferry.cli.bench.race import Answer, Row, evict, race
from memferry.memory import Array


def read_alone(path: Path) -> None:
    """Read the file into a few buffers that are used again and again."""
    sum(map(len, memferry.stream(np.memmap(path, mode="r"))))


def _touch(tensors: Mapping[str, Array]) -> Answer:
    """Read every byte, as quickly as NumPy can."""
    return [int(np.bitwise_xor.reduce(tensors[name].reshape(-1).view(np.uint64))) for name in sorted(tensors)]


def to_host(path: Path, rounds: int) -> list[Row]:
    import safetensors.numpy

    contenders: dict[str, Callable[[], Answer]] = {
        "memferry": lambda: _touch(memferry.load_tensors(path)),
        "safetensors": lambda: _touch(safetensors.numpy.load_file(path)),
        "safetensors, pread": lambda: _touch(safetensors.numpy.load_file(path, backend="pread")),
    }
    if importlib.util.find_spec("torch"):
        from safetensors.torch import load_file

        # It alone maps the file and copies nothing.
        contenders["safetensors, PyTorch"] = lambda: _touch(
            {n: t.numpy() for n, t in load_file(path).items()}
        )
    contenders["limit"] = lambda: read_alone(path)
    return race("gpu", "cold weights to the host, every byte read", contenders, rounds, lambda: evict([path]))


def to_device(device: Device, make_kernels: Callable[[], Kernels], path: Path, rounds: int) -> list[Row]:
    kernels = make_kernels()

    def total(tensors: Iterable[Any]) -> Answer:
        for tensor in tensors:
            kernels.add(tensor, 0)
        return [kernels.take_total()]

    contenders: dict[str, Callable[[], Answer]] = {
        "memferry": lambda: total(map(kernels.share, memferry.load_tensors(path, device.place).values())),
        "safetensors": lambda: total(kernels.load_file(path)),
        "limit": lambda: read_alone(path),
    }
    return race(
        "gpu", f"{device.label}, cold weights, every byte read", contenders, rounds, lambda: evict([path])
    )
