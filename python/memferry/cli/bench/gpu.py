"""Copies to and from a device, a cold file to a device that computes, and a model's weights."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import memferry
from memferry import _core
from memferry._core import format_size
from memferry.cli.bench import data, gpu_packed, weights
from memferry.cli.bench.gpu_peers import TILE_WORDS, Device, Kernels, Link, find_device
from memferry.cli.bench.race import Answer, Case, Row, Settings, evict, race
from memferry.memory import Array

_SIZES = [4 << 10, 256 << 10, 4 << 20, 64 << 20, 256 << 20, 1 << 30, 4 << 30]


def cases(settings: Settings) -> list[Case]:
    model = data.model(settings)
    found: list[Case] = [functools.partial(weights.to_host, model, settings.rounds)]
    for kind in ("gpu", "cl"):
        if isinstance(device := find_device(kind), str):
            _say_not_measured(f"at {kind}: {device}")
            continue
        # Each contender has buffers of its own. On the CPU, large sizes would only time memcpy.
        room = min(memferry.machine().available_memory(), _core.find_place(device.place).capacity) / 6
        largest = min(settings.scale * (128 << 20 if device.is_cpu else 2 << 30), room)
        found += [functools.partial(_copies, device, size, settings) for size in _SIZES if size <= largest]
        packed_size = int(largest / (4 if device.is_cpu else 2))
        found.append(functools.partial(gpu_packed.both_ways, device, packed_size, settings))
        if device.kernels is None:
            _say_not_measured(f"at {device.place}: files and weights, whose peers need PyTorch with CUDA")
            continue
        found.append(functools.partial(_file_cases, device, device.kernels, model, settings.rounds))
        found.append(functools.partial(weights.to_device, device, device.kernels, model, settings.rounds))
    return found


def _say_not_measured(text: str) -> None:
    print(f"memferry: not measured {text}", file=sys.stderr)


def _our_link(place: str, host: Array) -> Link:
    there = memferry.empty(host.shape, host.dtype, place=place)
    return Link(host, lambda: memferry.copy(there, host).wait(), lambda: memferry.copy(host, there).wait())


def _copies(device: Device, size: int, settings: Settings) -> list[Row]:
    expected = np.resize(np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8), size)
    pageable = np.empty(size, np.uint8)
    links = {"memferry": _our_link(device.place, pageable), **device.links(pageable)}
    for who, link in links.items():
        link.host[:] = expected
        link.up()
        link.host[:] = 0
        link.down()
        if not np.array_equal(link.host, expected):
            raise ValueError(f"{size} bytes differ after {who} has copied them to {device.place} and back")
    repeats = max(1, round(min(settings.scale, 1) * min((256 << 20) // size, 1000)))

    def repeated(copy: Callable[[], object]) -> Answer:
        for _ in range(repeats):
            copy()
        return None

    rows = []
    for way, title in (("up", "to the device"), ("down", "back")):
        contenders = {who: functools.partial(repeated, getattr(link, way)) for who, link in links.items()}
        timed = race("gpu", f"{device.label}, {format_size(size)} {title}", contenders, settings.rounds)
        each = [dataclasses.replace(row, value=row.value / repeats) for row in timed if row.unit != "MB read"]
        rates = [row for row in each if row.unit == "s"]
        rows += [dataclasses.replace(row, value=size / row.value / 1e9, unit="GB/s") for row in rates] + each
    return rows


def _words(path: Path) -> Array:
    """Map the tensors of a safetensors file as one array. PyTorch wants it to be writable."""
    with path.open("rb") as file:
        return np.memmap(path, np.int32, "c", 8 + int.from_bytes(file.read(8), "little"))


def _tiles(words: Array) -> Iterator[Array]:
    return (words[start : start + TILE_WORDS] for start in range(0, len(words), TILE_WORDS))


def _seconds(action: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    samples = []
    for _ in range(3):
        before()
        start = time.perf_counter()
        action()
        samples.append(time.perf_counter() - start)
    return float(np.median(samples))


def _file_cases(device: Device, make_kernels: Callable[[], Kernels], path: Path, rounds: int) -> list[Row]:
    kernels, count = make_kernels(), len(_words(path))
    lengths = [len(tile) for tile in _tiles(_words(path))]
    one_tile = memferry.empty(lengths[0], np.int32, place=device.place)
    memferry.fill(one_tile).wait()
    resident = kernels.share(one_tile)
    pinned = device.links(np.zeros(4 * lengths[0], np.uint8))["limit"]

    def total(tiles: Iterable[Any], effort: int) -> Answer:
        for tile in tiles:
            kernels.add(tile, effort)
        return [kernels.take_total()]

    def in_turn() -> Iterator[Any]:
        for tile in _tiles(_words(path)):
            memferry.copy(there := one_tile[: len(tile)], tile).wait()
            yield kernels.share(there)
            kernels.finish()

    def link_alone() -> None:
        for _ in range(round(count / lengths[0])):
            pinned.up()

    def kernel_alone(effort: int, tiles: int = len(lengths)) -> None:
        total((resident[:length] for length in lengths[:tiles]), effort)

    def measure(title: str, effort: int) -> list[Row]:
        contenders: dict[str, Callable[[], Answer]] = {
            "memferry": lambda: total(
                map(kernels.share, memferry.stream(_words(path), to=device.place)), effort
            ),
            "memferry, with no overlap": lambda: total(in_turn(), effort),
            f"np.memmap and {kernels.sender}": lambda: total(map(kernels.send, _tiles(_words(path))), effort),
            "safetensors": lambda: total(kernels.each_tensor(path), effort),
            "reading alone": lambda: weights.read_alone(path),
            "link alone": link_alone,
            "kernel alone": lambda: kernel_alone(effort),
        }
        rows = race("gpu", f"{device.label}, cold file, {title}", contenders, rounds, lambda: evict([path]))
        alone = [row for row in rows if row.who.endswith(" alone")]
        slowest = max((row for row in alone if row.unit == "s"), key=lambda row: row.value).who
        limit = [dataclasses.replace(row, who="limit") for row in alone if row.who == slowest]
        return [row for row in rows if row not in alone] + limit

    # The kernel's time is about linear in its effort, so a second guess comes close.
    reading, effort = _seconds(lambda: weights.read_alone(path), lambda: evict([path])), 16
    share = count / sum(lengths[:8])
    least = share * _seconds(lambda: kernel_alone(0, 8))
    for _ in range(2):
        added = share * _seconds(functools.partial(kernel_alone, effort, 8)) - least
        effort = max(1, round(effort * min((reading - least) / max(added, 1e-6), 100)))
    return measure("a sum", 0) + measure("a kernel as long as the I/O", effort)
