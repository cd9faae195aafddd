"""A job with its shapes known, cut into parts. Any part can be run again from it."""

import bisect
import dataclasses
import hashlib
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
from distributed import Future

from memferry.cluster.job import Files, Input, Job, Key, Out, Part
from memferry.cluster.kernels import kernel_of, work_items

PART_BYTES = 32 << 20
PARTS_PER_SLOT = 4
MOST_PARTS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Piece:
    """A part's tuple of results, on a worker."""

    future: Future
    worker: str


class Pieces(dict[int, Piece]):
    """A plan's results on the workers, by part. Dask frees them when the last reference to this goes."""

    def has(self, index: int) -> bool:
        return index in self and self[index].future.status == "finished"

    def release(self) -> None:
        """Free them now. The traceback of a cancelled part may refer to them until a garbage collection."""
        while self:
            self.popitem()[1].future.release()


@dataclasses.dataclass(frozen=True)
class Shared:
    """An array in a file that the workers can see."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """One result of an earlier plan, whose part `i` gave rows `bounds[i]` to `bounds[i + 1]`."""

    plan: "Plan"
    item: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    bounds: list[int]

    @property
    def row_bytes(self) -> int:
        return _bytes(self.shape[1:], self.dtype)

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Give each part that holds some of these rows, with the first and last of them in its own count."""
        if start == stop:
            yield 0, 0, 0
        while start < stop:
            index = bisect.bisect_right(self.bounds, start) - 1
            end = min(stop, self.bounds[index + 1])
            yield index, start - self.bounds[index], end - self.bounds[index]
            start = end


class Plan:
    """Requires `inputs` to be the job's own, each with its source opened, and `listed` the files' sizes.

    It holds no Job and no Pieces, so that keeping the last stage of a chain does not keep the others' data.
    """

    def __init__(
        self, job: Job, inputs: dict[Key, Input], listed: dict[Key, list[tuple[str, int]]], slots: int
    ) -> None:
        self.inputs, self.files = inputs, listed
        self.is_python, self.preference, self.codec, self.combine = (
            job._is_python,
            job.device,
            job.codec,
            job.combine,
        )
        constants = {
            key: value for key, value in job._arguments.items() if not isinstance(value, Input | Out | Files)
        }
        self.recipe: bytes = cloudpickle.dumps((kernel_of(job), constants))
        self.digest = hashlib.sha256(self.recipe).digest()

        self._split = {key: one.source for key, one in inputs.items() if one.split}
        self.rows = self._count_rows(job)
        self.results: dict[Key, Out] = {}
        for key, value in job._arguments.items():
            if isinstance(value, Out):
                self.results[key] = self._complete(value)
            elif isinstance(value, Input) and value.returned:
                self.results[key] = Out(
                    inputs[key].source.shape, inputs[key].source.dtype, output=value.output
                )
        self.parts = self._cut(job, slots)
        self.sizes = [work_items((job.size or self._default_size)(part), "size") for part in self.parts]
        self.kept_shapes: dict[int, list[tuple[int, ...]]] = {}
        self._pieces: weakref.ref[Pieces] = weakref.ref(Pieces())

    def pieces(self) -> Pieces:
        """Return those that someone still holds, or else none."""
        found = self._pieces()
        if found is None:
            self._pieces = weakref.ref(found := Pieces())
        return found

    def input_rows(self, key: Key, part: Part) -> slice | None:
        one = self.inputs[key]
        if not one.split:
            return None
        return (
            slice(part.start - part.before, part.stop + part.after)
            if one.halo
            else slice(part.start, part.stop)
        )

    def result_rows(self, result: Out, part: Part) -> slice:
        assert result.shape
        length, rows = result.shape[0], max(self.rows, 1)
        return slice(part.start * length // rows, part.stop * length // rows)

    def result_shape(self, result: Out, part: Part) -> tuple[int, ...]:
        assert result.shape is not None
        if result.reduce:
            return result.shape
        rows = self.result_rows(result, part)
        return (rows.stop - rows.start, *result.shape[1:])

    def input_bytes(self, key: Key, part: Part) -> int:
        source, rows = self.inputs[key].source, self.input_rows(key, part)
        shape = source.shape if rows is None else (rows.stop - rows.start, *source.shape[1:])
        return _bytes(shape, source.dtype)

    def arrays_bytes(self, part: Part) -> list[int]:
        """Return the size of each array that must be in the device's memory at once."""
        loaded = [
            key for key, one in self.inputs.items() if one.returned or not (one.shared and self.is_python)
        ]
        blank = [one for key, one in self.results.items() if key not in self.inputs]
        return [self.input_bytes(key, part) for key in loaded] + [
            _bytes(self.result_shape(one, part), one.dtype) for one in blank
        ]

    def work(self, part: Part) -> int:
        """Return what a part's time should be in proportion to."""
        files = sum(size for listed in self.files.values() for _, size in listed[part.start : part.stop])
        return max(1, files or part.rows)

    def _count_rows(self, job: Job) -> int:
        for key, source in self._split.items():
            if not source.shape:
                raise ValueError(
                    f"argument {key!r} has no dimensions, so no rows to split; give it as whole()"
                )
        counts = {key: source.shape[0] for key, source in self._split.items()}
        counts |= {key: len(listed) for key, listed in self.files.items()}
        if len(set(counts.values())) > 1:
            lengths = ", ".join(f"argument {key!r} has {count}" for key, count in counts.items())
            raise ValueError(
                f"split arguments must have the same number of rows, but {lengths}; is one meant whole()?"
            )
        outs = [one for one in job._arguments.values() if isinstance(one, Out) and not one.reduce]
        first = [
            *counts.values(),
            *(one.shape[0] for one in outs if one.shape and one.shape[0] >= 0),
            job.parts,
        ][0]
        if first is None:
            raise ValueError(
                "the job has nothing to split; give it an array, rows(PATH), an out() with a shape, or parts="
            )
        return first

    def _complete(self, result: Out) -> Out:
        shape, dtype, like = result.shape, result.dtype, next(iter(self._split.values()), None)
        if like is not None:
            shape, dtype = like.shape if shape is None else shape, like.dtype if dtype is None else dtype
        if shape is None or dtype is None:
            raise ValueError(
                "out() needs a shape and a dtype, since the job has no split array to take them from"
            )
        if shape[:1] == (-1,):
            shape = (self.rows, *shape[1:])
        if not result.reduce and shape[0] != self.rows:
            fewer, more = sorted((shape[0], self.rows))
            if not fewer or more % fewer:
                raise ValueError(
                    f"a result of {shape[0]} rows is no whole multiple or fraction of the job's {self.rows}; "
                    "if each part writes all of it, give reduce="
                )
        fill = _identity(result.reduce, dtype) if result.fill is None else result.fill
        return dataclasses.replace(result, shape=shape, dtype=dtype, fill=np.full((), fill, dtype)[()])

    def _cut(self, job: Job, slots: int) -> list[Part]:
        wanted = job.parts
        joined = [one for one in self.results.values() if one.shape and not one.reduce]
        # Each part must give whole rows of each result.
        units = math.gcd(self.rows, *(one.shape[0] for one in joined))  # type: ignore[index]
        if job.local_size is not None and job.size is None:  # And whole work-groups.
            items = joined[0].shape[0] if joined else self.rows  # type: ignore[index]
            group = work_items(job.local_size, "local_size")[0]
            units = math.gcd(units, items // group) if group and not items % group else units
        grain = self.rows // units if units else 1
        stored = next((one for one in self._split.values() if isinstance(one, Stored)), None)
        size = sum(_bytes(one.shape, one.dtype) for one in (*self._split.values(), *joined))
        count = max(1, min(units, wanted or max(PARTS_PER_SLOT * slots, -(-size // PART_BYTES))))
        if count > MOST_PARTS:
            raise ValueError(f"a job may have {MOST_PARTS} parts, not {count}")
        if not units:
            bounds = [0, 0]
        elif wanted is None and stored and not any(bound % grain for bound in stored.bounds):
            bounds = sorted(set(stored.bounds))
        else:
            # A driver finds no good work-group for an odd size.
            step = next(step for step in (1024, 64, 1) if step == 1 or units // count >= 16 * step)
            bounds = [units * index // count // step * step * grain for index in range(count)] + [self.rows]
        halo = max((one.halo for one in self.inputs.values()), default=0)
        return [
            Part(index, start, stop, min(halo, start), min(halo, self.rows - stop))
            for index, (start, stop) in enumerate(itertools.pairwise(bounds))
        ]

    def _default_size(self, part: Part) -> int:
        joined = next((one for one in self.results.values() if not one.reduce), None)
        return part.rows if joined is None else self.result_shape(joined, part)[0]


def _bytes(shape: Any, dtype: Any) -> int:
    return int(math.prod(shape) * dtype.itemsize)


def _identity(reduce: object, dtype: np.dtype[Any]) -> Any:
    lowers, raises = reduce in (np.minimum, np.fmin), reduce in (np.maximum, np.fmax)
    if (lowers or raises) and dtype.kind in "iu":
        return np.iinfo(dtype).max if lowers else np.iinfo(dtype).min
    if lowers or raises:
        return lowers if dtype.kind == "b" else np.inf if lowers else -np.inf
    identity = getattr(reduce, "identity", None)
    return np.zeros((), dtype) if identity is None else np.array(identity).astype(dtype)
