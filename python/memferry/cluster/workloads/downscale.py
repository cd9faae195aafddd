"""Shrinks an RGBA image by averaging squares of pixels. Each part takes a band of whole squares."""

from typing import Any

import numpy as np

from memferry.cluster.job import Job, out
from memferry.memory import Array

FACTOR = 8

SOURCE = """
kernel void shrink(global const uchar4 *image, global uchar4 *small, long width, int factor) {
  const long x = get_global_id(0), y = get_global_id(1);
  uint4 sum = 0;
  for (int down = 0; down < factor; ++down)
    for (int across = 0; across < factor; ++across)
      sum += convert_uint4(image[(y * factor + down) * width + x * factor + across]);
  small[y * get_global_size(0) + x] = convert_uchar4(sum / (uint)(factor * factor));
}
"""


def job(image: Array, **options: Any) -> Job:
    """Pixels at the bottom and the right that fill no square are left out."""
    if image.ndim != 3 or image.shape[2] != 4:
        raise ValueError(f"an RGBA image has the shape (height, width, 4), not {image.shape}")
    height, width = len(image) // FACTOR, image.shape[1] // FACTOR
    return Job(
        SOURCE,
        image[: height * FACTOR],
        out((height, width, 4)),
        image.shape[1],
        FACTOR,
        size=lambda part: (width, part.rows // FACTOR),
        **options,
    )


def make(size: int, seed: int = 0) -> tuple[Array]:
    """A made-up night sky: clouds of gas, stars, and a sensor's noise wherever it is not black."""
    random, width = np.random.default_rng(seed), 2048
    height = max(1, size // (4 * width * FACTOR)) * FACTOR
    y, x = np.ogrid[:height, :width]
    image = np.full((height, width, 4), 255, np.uint8)
    stars = random.random((height, width), np.float32) < 0.001
    clouds = (np.sin(x / 170) + np.sin(y / 110) + np.sin(x / 47) * np.cos(y / 61) / 2).astype(np.float32)
    for channel, brightness in enumerate((70, 45, 90)):
        light = brightness * clouds + (clouds > 0) * random.standard_normal((height, width), np.float32) * 1.5
        image[..., channel] = np.where(stars, 255, light.clip(0, 255))
    return (image,)


def check(result: Array, image: Array) -> None:
    height, width = len(image) // FACTOR, image.shape[1] // FACTOR
    squares = image[: height * FACTOR, : width * FACTOR].reshape(height, FACTOR, width, FACTOR, 4)
    np.testing.assert_array_equal(result, squares.sum(axis=1, dtype=np.uint32).sum(axis=2) // FACTOR**2)
