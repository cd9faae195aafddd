"""The four workloads, and the client's time and memory. It runs in the bench's client."""

import functools
import importlib.util
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

from memferry.cli.bench import codec_data
from memferry.cli.bench.cluster import by_hand
from memferry.cli.bench.cluster.rivals import Contender, NotMeasured, Trial
from memferry.cli.bench.race import Row, evict
from memferry.cluster.job import Job, out
from memferry.device.places import devices
from memferry.memory import Array


def measure(trial: Trial, name: str, size: int) -> list[Row]:
    if not (devices("cl") and importlib.util.find_spec("pyopencl")):
        raise NotMeasured("the workloads", "they need pyopencl and an OpenCL device")
    workload, rivals = importlib.import_module(f"memferry.cluster.workloads.{name}"), trial.rivals
    inputs = _inputs(workload, size)

    def is_right(result: Array) -> bool:
        workload.check(result, *inputs)
        return True

    def job(codec: str) -> Contender:
        return Contender(lambda: rivals.cluster.run(workload.job(*inputs, codec=codec)), is_right)

    def on_dask() -> Array:
        result: Array = getattr(by_hand, name)(rivals.dasks["Dask"], rivals.workers, *inputs)
        return result

    contenders = {"memferry": job("auto"), "uncompressed": job("raw"), "Dask": Contender(on_dask, is_right)}
    # The first run on a worker builds the kernels, for each size of part.
    runs = trial.race(contenders, warm_up=True)
    rows = [trial.row(who, "s", [run.seconds for run in own]) for who, own in runs.items()]
    for who in ("memferry", "uncompressed"):
        rows.append(trial.row(who, "MB on the link", [run.wire_bytes / 1e6 for run in runs[who]]))
    return rows


@functools.cache
def _inputs(workload: Any, size: int) -> Any:
    return workload.make(size)


def client_time(trial: Trial, parts: int) -> list[Row]:
    """Return the client's CPU time for each part of a job that has next to no bytes and no work."""
    x, samples = np.arange(parts), []
    for _ in range(trial.rounds):
        start = time.process_time()
        y = trial.rivals.cluster.run(Job(np.negative, x, parts=parts))
        samples.append((time.process_time() - start) * 1e3 / parts)
        if not np.array_equal(y, -x):
            raise ValueError(f"cluster, {trial.case}: the answer is wrong")
    return [trial.row("memferry", "cpu ms", samples)]


def client_memory(trial: Trial, size: int, folder: str) -> list[Row]:
    """Return the client's peak of resident memory, mapped files included, while a job sums a cold file."""
    piece, path = codec_data.sample("decimals", 64 << 10), Path(folder, "cluster-input.npy")
    shape = (size // piece.nbytes, len(piece))
    try:
        np.lib.format.open_memmap(path, "w+", piece.dtype, shape)[:] = piece
        evict([path])
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
        job = Job(_add_rows, np.load(path, mmap_mode="r"), out(len(piece), "i8", reduce=np.add))
        if not np.array_equal(trial.rivals.cluster.run(job), piece * shape[0]):
            raise ValueError(f"cluster, {trial.case}: the sum is wrong")
    finally:
        path.unlink(missing_ok=True)
    peak: Any = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return [trial.row("memferry", "MB", [int(peak[1]) * 1024 / 1e6])]


def _add_rows(rows: Array, sums: Array) -> None:
    rows.sum(axis=0, out=sums)
