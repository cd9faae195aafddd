"""A dense product of matrices that are partly zero. `a` is split, and `b` goes once to each worker."""

from typing import Any

import numpy as np

from memferry.cluster.job import Job, out, whole
from memferry.memory import Array

SOURCE = """
kernel void multiply(global const float *a, global const float *b, global float *c, long inner) {
  const long column = get_global_id(0), row = get_global_id(1), columns = get_global_size(0);
  float sum = 0;
  for (long k = 0; k < inner; ++k) sum += a[row * inner + k] * b[k * columns + column];
  c[row * columns + column] = sum;
}
"""


def job(a: Array, b: Array, **options: Any) -> Job:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b):
        raise ValueError(f"cannot multiply arrays of the shapes {a.shape} and {b.shape}")
    inner, columns = b.shape
    return Job(
        SOURCE, a, whole(b), out((len(a), columns)), inner, size=lambda part: (columns, part.rows), **options
    )


def make(size: int, seed: int = 0, sparsity: float = 0.67) -> tuple[Array, Array]:
    """Each cell is zero with the chance `sparsity`, and random otherwise."""
    random, inner = np.random.default_rng(seed), 2000

    def matrix(*shape: int) -> Array:
        return random.random(shape, np.float32) * (random.random(shape, np.float32) >= sparsity)

    return matrix(max(1, size // (4 * inner)), inner), matrix(inner, 25)


def check(result: Array, a: Array, b: Array) -> None:
    np.testing.assert_allclose(result, a @ b, rtol=1e-4)
