"""Putting the parts' results together on the client."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import numpy as np

from memferry.base import naming, replacing
from memferry.cluster.job import Out, Part
from memferry.cluster.launch import Report
from memferry.cluster.plan import Plan, Stored
from memferry.memory import Array
from memferry.npy import map_npy

# Fetches an item of a part's value, into an array if one is given. With no item, it fetches the value.
Fetch = Callable[[int | None, Array | None], Awaitable[Any]]

_Result = TypeVar("_Result")


class Results:
    """Takes each part's results once, in any order. The outcome does not depend on that order.

    With `keep`, joined results stay on the workers, and stand in the outcome as Stored.
    """

    def __init__(self, plan: Plan, files: contextlib.ExitStack, *, keep: bool) -> None:
        self._plan, self._keep = plan, keep
        self._sinks = [_sink(plan, result, files, keep) for result in plan.results.values()]
        self._reports: dict[int, Report] = {}
        self._returned: dict[int, Any] = {}

    async def take(self, part: Part, report: Report, fetch: Fetch) -> None:
        """If a fetch fails, the part may be taken again."""
        values: list[Any] = []
        if self._sinks:
            for item, sink in enumerate(self._sinks):
                values.append(sink and await fetch(item, sink.room(part)))
            await _to_the_end(
                lambda: [
                    sink.take(part, value) for sink, value in zip(self._sinks, values, strict=True) if sink
                ]
            )
        elif report.layouts is None:
            if self._keep:
                raise ValueError(
                    "only arrays with rows can stay on the workers, and the function returned something else"
                )
            self._returned[part.index] = await fetch(None, None)
        elif not self._keep:
            values = [await fetch(item, None) for item in range(len(report.layouts))]
            self._returned[part.index] = tuple(values) if report.is_tuple else values[0]
        self._reports[part.index] = dataclasses.replace(report, enclosed=None)

    def outcome(self) -> Any:
        """Requires that every part has been taken, and that the files are closed."""
        reports = [self._reports[part.index] for part in self._plan.parts]
        if self._sinks:
            results = [
                sink.outcome() if sink else self._stored(item, reports)
                for item, sink in enumerate(self._sinks)
            ]
            return tuple(results) if len(results) > 1 else results[0]
        returned = [self._returned.pop(index) for index in sorted(self._returned)]
        if self._plan.combine:
            return self._plan.combine(returned)
        if any(report.layouts is None for report in reports):
            return returned
        if len({(report.is_tuple, len(report.layouts or ())) for report in reports}) > 1:
            raise ValueError("the parts returned different numbers of arrays; give combine=")
        items = range(len(reports[0].layouts or ()))
        if self._keep:
            results = [self._stored(item, reports) for item in items]
        else:
            columns = zip(*returned, strict=True) if reports[0].is_tuple else [returned]
            results = [np.concatenate(column) for column in columns]
        return tuple(results) if reports[0].is_tuple else results[0]

    def _stored(self, item: int, reports: list[Report]) -> Stored:
        layouts = [report.layouts[item] for report in reports if report.layouts]
        kinds = {(shape[1:], dtype) for shape, dtype in layouts}
        if len(kinds) > 1:
            found = " and ".join(sorted(f"{dtype} {shape}" for shape, dtype in kinds)[:2])
            raise ValueError(
                f"rows that stay on the workers must be alike, but the parts returned rows of {found}"
            )
        ((row, dtype),) = kinds
        bounds = [0, *itertools.accumulate(shape[0] for shape, _ in layouts)]
        return Stored(self._plan, item, (bounds[-1], *row), dtype, bounds)


async def off_the_loop(work: Callable[..., _Result], *arguments: object) -> _Result:
    """Run `work`, which may call the user's functions, on a thread."""

    def guarded() -> _Result:
        try:
            return work(*arguments)
        except (StopIteration, SystemExit, KeyboardInterrupt) as error:  # asyncio would hang, or stop.
            raise RuntimeError(f"the function raised {error!r}") from error

    return await asyncio.to_thread(guarded)


async def _to_the_end(work: Callable[[], object]) -> None:
    """Run `work` on a thread. Cancelling waits for it, so that no file is closed under it."""
    running = asyncio.ensure_future(off_the_loop(work))
    try:
        await asyncio.shield(running)
    finally:
        await asyncio.wait([running])
        running.exception()  # After a cancel nobody else looks, and asyncio would log it.


class _Joined:
    def __init__(self, plan: Plan, result: Out) -> None:
        self._plan, self._result = plan, result
        self._array = np.empty(result.shape or (), result.dtype)

    def room(self, part: Part) -> Array | None:
        return self._array[self._plan.result_rows(self._result, part)]

    def take(self, part: Part, array: Array) -> None:
        pass

    def outcome(self) -> Array:
        return self._array


class _Written:
    """Through a descriptor and not a mapping, so that memory stays flat and a full disk is an error."""

    def __init__(self, plan: Plan, result: Out, files: contextlib.ExitStack) -> None:
        assert result.output is not None
        self._plan, self._result, self._path = (
            plan,
            result,
            os.path.abspath(os.path.expanduser(result.output)),
        )
        temporary = files.enter_context(replacing(self._path))
        with naming(self._path):
            self._start = np.lib.format.open_memmap(temporary, "w+", result.dtype, result.shape).offset
        self._temporary = temporary

    def room(self, part: Part) -> None:
        return None

    def take(self, part: Part, array: Array) -> None:
        if array.size:
            with naming(self._path), self._temporary.open("r+b") as file:
                file.seek(self._start + self._plan.result_rows(self._result, part).start * array[:1].nbytes)
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def outcome(self) -> Array:
        return map_npy(self._path, write=False)


class _Reduced:
    """Folds in the order of the parts, since floating-point sums depend on it."""

    def __init__(self, reduce: Callable[[Array, Array], Array]) -> None:
        self._reduce = reduce
        self._early: dict[int, Array] = {}
        self._next = 0
        self._total: Any = None
        self._lock = threading.Lock()

    def room(self, part: Part) -> None:
        return None

    def take(self, part: Part, array: Array) -> None:
        with self._lock:
            if part.index >= self._next:
                self._early[part.index] = array
            while self._next in self._early:
                array = self._early.pop(self._next)
                self._total = self._reduce(self._total, array) if self._next else array
                self._next += 1

    def outcome(self) -> Any:
        return (
            self._total[()] if isinstance(self._total, np.ndarray) and not self._total.ndim else self._total
        )


def _sink(
    plan: Plan, result: Out, files: contextlib.ExitStack, keep: bool
) -> _Joined | _Written | _Reduced | None:
    if result.reduce:
        return _Reduced(result.reduce)
    if result.output is not None:
        return _Written(plan, result, files)
    return None if keep else _Joined(plan, result)
