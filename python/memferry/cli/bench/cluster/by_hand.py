"""The four workloads as one would write them on Dask and pyopencl alone, with the same kernels.

Each part is submitted as soon as it is scattered, so that the next one crosses the link while it runs.
"""

import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from distributed import Client

from memferry.cli.bench.cluster.model import PARTS_PER_WORKER
from memferry.cluster.workloads import downscale as shrinking
from memferry.cluster.workloads import matmul as multiplying
from memferry.cluster.workloads import query as querying
from memferry.cluster.workloads import search as searching
from memferry.memory import Array

_one_at_a_time = threading.Lock()


def matmul(client: Client, workers: list[str], a: Array, b: Array) -> Array:
    shared = client.scatter(b, broadcast=True, hash=False)
    parts = (([a[start:stop]], shared) for start, stop in _bounds(len(a), workers))
    return np.concatenate(_run(client, workers, _multiply, parts))


def query(client: Client, workers: list[str], *columns: Array) -> Array:
    parts = (
        ([one[start:stop] for one in columns], None) for start, stop in _bounds(len(columns[0]), workers)
    )
    return np.sum(_run(client, workers, _summarize, parts), axis=0)  # type: ignore[no-any-return]


def search(client: Client, workers: list[str], text: Array, pattern: Array) -> Array:
    parts = (
        ([text[start : stop + len(pattern) - 1]], pattern) for start, stop in _bounds(len(text), workers)
    )
    return np.sum(_run(client, workers, _count, parts), axis=0)  # type: ignore[no-any-return]


def downscale(client: Client, workers: list[str], image: Array) -> Array:
    side = shrinking.FACTOR
    parts = (
        ([image[start * side : stop * side]], None) for start, stop in _bounds(len(image) // side, workers)
    )
    return np.concatenate(_run(client, workers, _shrink, parts))


def _bounds(rows: int, workers: list[str]) -> Iterator[tuple[int, int]]:
    count = min(PARTS_PER_WORKER * len(workers), rows)
    return itertools.pairwise(rows * index // count for index in range(count + 1))


def _run(
    client: Client, workers: list[str], task: Any, parts: Iterable[tuple[list[Array], Any]]
) -> list[Array]:
    futures = [
        client.submit(task, common, *client.scatter(arrays, workers=[worker], hash=False), workers=[worker])
        for (arrays, common), worker in zip(parts, itertools.cycle(workers))
    ]
    return list(client.gather(futures))


def _multiply(b: Array, a: Array) -> Array:
    c = np.empty((len(a), b.shape[1]), np.float32)
    return _launch(multiplying.SOURCE, c.shape[::-1], c, a, b, c, np.int64(len(b)))


def _summarize(_: None, *columns: Array) -> Array:
    sums = np.empty((querying.WORK_ITEMS, querying.GROUPS, querying.SUMS), np.int64)
    constants = np.int32(querying.LAST_DAY), np.int64(len(columns[0]))
    return _launch(querying.SOURCE, sums.shape[:1], sums, *columns, sums, *constants)


def _count(pattern: Array, text: Array) -> Array:
    counts = np.empty(searching.WORK_ITEMS, np.int64)
    length, before, rows, after = np.array([len(pattern), 0, len(text), 0], np.int64)
    return _launch(searching.SOURCE, counts.shape, counts, text, pattern, length, counts, before, rows, after)


def _shrink(_: None, image: Array) -> Array:
    side = shrinking.FACTOR
    small = np.empty((len(image) // side, image.shape[1] // side, 4), np.uint8)
    constants = np.int64(image.shape[1]), np.int32(side)
    return _launch(shrinking.SOURCE, small.shape[1::-1], small, image, small, *constants)


def _launch(source: str, size: tuple[int, ...], result: Array, *arguments: Any) -> Array:
    import pyopencl as cl

    with _one_at_a_time:
        queue, kernel = _built(source)
        output = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, result.nbytes)

        def passed(value: Any) -> Any:
            if value is result or not isinstance(value, np.ndarray):
                return output if value is result else value
            return cl.Buffer(
                queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=value
            )

        buffers = [*map(passed, arguments)]
        kernel(queue, size, None, *buffers)
        cl.enqueue_copy(queue, result, output)
    return result


@functools.cache
def _built(source: str) -> tuple[Any, Any]:
    import pyopencl as cl

    context = cl.create_some_context(interactive=False)
    return cl.CommandQueue(context), cl.Program(context, source).build().all_kernels()[0]
