"""What the caller holds: a job under way, and an array that stays on the workers."""

import asyncio
import concurrent.futures
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from memferry.base import StrPath
from memferry.cluster.devices import Device
from memferry.cluster.job import Job, Part, Splittable, inout
from memferry.cluster.plan import Stored
from memferry.memory import Array


@dataclasses.dataclass(frozen=True)
class Finished:
    """Where a part ran, and the seconds that its kernel took."""

    part: Part
    device: Device
    seconds: float


class Run(concurrent.futures.Future[Any]):
    """A submitted job. It is a standard future, can be awaited, and can be cancelled until it is done."""

    _turns = itertools.count(1)

    def __init__(self) -> None:
        super().__init__()
        self.progress = 0.0
        """From 0 to 1. Each stage has an equal share."""
        self.parts: list[Finished] = []
        """Those of every stage so far, in the order in which they ended."""
        self._submitted = time.time_ns()
        self._parts_started = 0
        self._last_turn = 0

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self).__await__()

    def _take_turn(self) -> None:
        self._parts_started += 1
        self._last_turn = next(self._turns)


class RemoteArray(Splittable):
    """A result whose rows stay on the workers until this is dropped. Other jobs take it as an array.

    Rows that are lost with a worker are computed again from the job's inputs, which must not change.
    """

    def __init__(self, stored: Stored, run: Callable[[Job], Any]) -> None:
        self._stored, self._pieces, self._run = stored, stored.plan.pieces(), run

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stored.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._stored.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def to_numpy(self) -> Array:
        """Return a copy in the client's memory."""
        return self.save(None)

    def save(self, path: StrPath | None) -> Array:
        """Write it to a `.npy` file of the client's, a part at a time, and return that file mapped."""
        array: Array = self._run(Job(_leave, inout(self, output=path)))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("the array is on the workers, so it must be copied")
        return np.asarray(self.to_numpy(), dtype)

    def __repr__(self) -> str:
        return f"<RemoteArray {self.shape} {self.dtype}>"


def _leave(rows: Array) -> None:
    pass
