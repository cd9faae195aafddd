"""A submitted job, with the jobs that it takes as arguments, run stage by stage."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from memferry.cluster import shared
from memferry.cluster.dispatcher import Dispatcher
from memferry.cluster.job import Files, Input, Job, JobResult
from memferry.cluster.plan import Plan, Shared, Stored
from memferry.cluster.results import Results, off_the_loop
from memferry.cluster.run import RemoteArray, Run
from memferry.cluster.stage import Stage
from memferry.codec.frames import Frame
from memferry.memory import as_array, require_plain


class Chain:
    """`fetch` runs a job on the same cluster, for the RemoteArrays that this one makes."""

    def __init__(self, dispatcher: Dispatcher, run: Run, fetch: Callable[[Job], Any]) -> None:
        self._dispatcher, self._run, self._fetch = dispatcher, run, fetch
        self._outcomes: dict[Job, Any] = {}

    async def outcome(self, last: Job, *, keep: bool) -> Any:
        jobs = _in_order(last)
        uses = collections.Counter(earlier for job in jobs for earlier in _earlier(job))
        await self._dispatcher.members.settle(self._dispatcher.patience)
        try:
            for number, job in enumerate(jobs):
                self._outcomes[job] = await self._stage(job, number, len(jobs), keep=keep or job is not last)
                for earlier in _earlier(job):
                    uses[earlier] -= 1
                    if not uses[earlier]:
                        self._drop(earlier)
            return self._outcomes.pop(last)
        finally:
            for job in list(self._outcomes):
                self._drop(job)

    def _drop(self, job: Job) -> None:
        outcome = self._outcomes.pop(job)
        for result in outcome if type(outcome) is tuple else (outcome,):
            if isinstance(result, RemoteArray) and not job.combine:
                result._pieces.release()

    async def _stage(self, job: Job, number: int, stages: int, *, keep: bool) -> Any:
        keep = keep and not job.combine
        plan = await self._plan(job)
        pieces = plan.pieces() if keep else None

        def advanced(left: int) -> None:
            self._run.progress = (number + 1 - left / len(plan.parts)) / stages

        try:
            with contextlib.ExitStack() as files:
                results = Results(plan, files, keep=keep)
                stage = Stage(self._dispatcher.link, self._run, plan, range(len(plan.parts)), results, pieces)
                stage.advanced = advanced
                await self._dispatcher.execute(stage)
            outcome = await off_the_loop(results.outcome)
        except BaseException:
            plan.pieces().release()
            raise
        if keep and type(outcome) is tuple:
            return tuple(map(self._held, outcome))
        return self._held(outcome)

    def _held(self, result: object) -> object:
        return RemoteArray(result, self._fetch) if isinstance(result, Stored) else result

    async def _plan(self, job: Job) -> Plan:
        inputs, listed = {}, {}
        for key, value in job._arguments.items():
            if isinstance(value, Files):
                listed[key] = await self._ask_a_worker(shared.sizes_of, value.sources)
            elif isinstance(value, Input):
                inputs[key] = dataclasses.replace(value, source=await self._open(value))
        slots = sum(device.width for device in self._dispatcher.suitable(job._is_python, job.device))
        # With no workers yet, several may be about to come.
        return await off_the_loop(Plan, job, inputs, listed, slots or 8)

    async def _open(self, argument: Input) -> Any:
        source = argument.source
        if argument.shared:
            path = os.fspath(source)
            return Shared(path, *await self._ask_a_worker(shared.layout_of, path))
        if isinstance(source, Job | JobResult):
            source = self._result_of(source)
        elif isinstance(source, str | os.PathLike):
            source = shared.open_array(source)
        if isinstance(source, RemoteArray):
            if source._run != self._fetch:
                raise ValueError("the array is on the workers of another Cluster; copy it with to_numpy()")
            return source._stored
        if not isinstance(source, Frame):
            source = (
                np.asarray(source)
                if isinstance(source, np.generic | list | tuple | int | float)
                else as_array(source)
            )
            require_plain(source)
        return source

    def _result_of(self, source: Job | JobResult) -> Any:
        job, item = (source, None) if isinstance(source, Job) else (source.job, source.item)
        outcome = self._outcomes[job]
        results = outcome if type(outcome) is tuple else (outcome,)
        if item is None and len(results) > 1:
            raise ValueError(f"a job with {len(results)} results is an argument; name one, as in job[0]")
        if (item or 0) >= len(results):
            raise ValueError(f"an argument names result {item} of a job that has {len(results)}")
        return results[item or 0]

    async def _ask_a_worker(self, question: Callable[[Any], Any], argument: object) -> Any:
        return await self._dispatcher.members.ask_one(question, argument, self._dispatcher.patience)


def _earlier(job: Job) -> list[Job]:
    sources = (value.source for value in job._arguments.values() if isinstance(value, Input))
    return [one if isinstance(one, Job) else one.job for one in sources if isinstance(one, Job | JobResult)]


def _in_order(last: Job) -> list[Job]:
    """Return each job once, after all that it takes."""
    ordered: dict[Job, None] = {}
    path = [last]
    while path:
        if waiting := [job for job in _earlier(path[-1]) if job not in ordered]:
            path.append(waiting[0])
        else:
            ordered[path.pop()] = None
    return list(ordered)
