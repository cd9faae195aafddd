"""The cases of the gpu bench in which packed bytes go to a device and back, beside the raw pinned copy."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import memferry
from memferry.cli.bench.gpu_peers import Device
from memferry.cli.bench.race import Answer, Row, Settings, race
from memferry.memory import Array

# Enough for the planner to have tried both ways, and to have built its kernel.
_LEARNING_SECONDS = 3


def _column(size: int) -> Array:
    """Return 64-bit quantities below 256, of which 842 keeps about a third."""
    return np.resize(np.random.default_rng(0).integers(0, 256, 1_000_003, np.int64), max(size // 8, 1))


def both_ways(device: Device, size: int, settings: Settings) -> list[Row]:
    column = _column(size)
    packed = memferry.empty(column.shape, column.dtype, place="packed")
    memferry.copy(packed, column).wait()
    there = memferry.empty(column.shape, column.dtype, place=device.place)
    pinned = device.links(column.view(np.uint8))["limit"]
    pinned.host[:] = column.view(np.uint8)
    ratio = packed.stored_size / packed.nbytes

    def measure(title: str, work: str, dst: Any, src: Any, raw_copy: Callable[[], object]) -> list[Row]:
        def send(compress: bool | None) -> Answer:
            memferry.copy(dst, src, compress=compress).wait()
            return None

        def send_raw() -> Answer:
            raw_copy()
            return None

        ways = {"memferry": None, f"{work} on the device": True, f"{work} on the host": False}
        contenders = {who: functools.partial(send, compress) for who, compress in ways.items()}
        for who, contender in contenders.items():
            memferry.fill(dst, 0xFF).wait()
            contender()
            if not np.array_equal(dst.to_numpy(), column):
                raise ValueError(f"the bytes differ once {who} has brought them to {dst.place}")
        until = time.perf_counter() + (0 if device.is_cpu else min(settings.scale, 1) * _LEARNING_SECONDS)
        while time.perf_counter() < until:
            send(None)
        case = f"{device.label}, {title}, at a ratio of {ratio:.2f}"
        timed = race("gpu", case, {**contenders, "the raw pinned copy": send_raw}, settings.rounds)
        rows = [row for row in timed if row.unit != "MB read"]
        times = [row for row in rows if row.unit == "s"]
        rates = [
            dataclasses.replace(row, value=column.nbytes / row.value / 1e9, unit="GB/s") for row in times
        ]
        return rates + rows

    up = measure("packed to the device", "memferry, decoding", there, packed, pinned.up)
    return up + measure("the device to packed", "memferry, encoding", packed, there, pinned.down)
