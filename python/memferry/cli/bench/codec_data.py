"""Kinds of data that compress in different ways, for any bench that needs them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _text(size: int, random: np.random.Generator) -> Array:
    from pydoc_data.topics import topics

    return np.frombuffer("".join(dict.fromkeys(topics.values())).encode(), np.uint8)


def _keys(size: int, random: np.random.Generator) -> Array:
    return np.repeat(np.arange(1, size // 8 + 1), random.integers(1, 8, size // 8))


def _sparse_matrix(size: int, random: np.random.Generator) -> Array:
    return np.where(random.random(size // 8) < 1 / 3, random.random(size // 8), 0)


def _dense_matrix(size: int, random: np.random.Generator) -> Array:
    return np.asarray(288 + random.normal(0, 0.01, size // 4).cumsum(), np.float32)


def _image(size: int, random: np.random.Generator) -> Array:
    from matplotlib import cbook, image

    return image.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))).ravel()


_MAKERS: dict[str, Callable[[int, np.random.Generator], Array]] = {
    "zeros": lambda size, random: np.zeros(size, np.uint8),
    "periodic": lambda size, random: np.arange(256, dtype=np.uint8),
    "random": lambda size, random: random.integers(0, 256, size, np.uint8),
    "text": _text,  # Python's language reference.
    "keys": _keys,  # Rising int64, in runs of 1 to 7.
    "decimals": lambda size, random: random.integers(0, 10_000, size // 8),
    "dates": lambda size, random: random.integers(8036, 8036 + 2526, size // 4, np.int32),
    "sparse matrix": _sparse_matrix,  # float64, two thirds of it zeros.
    "dense matrix": _dense_matrix,  # float32 that drifts, as a field of temperatures does.
    "image": _image,  # A photograph in 8-bit RGB.
}
KINDS = tuple(_MAKERS)
COLUMNS = ("keys", "decimals", "dates")


def sample(kind: str, size: int) -> Array:
    """Return `size` bytes, a multiple of 8, of one of KINDS as a flat array. They are the same every time.

    Text and the image come round again after some hundreds of kilobytes, so pack them in smaller chunks.
    """
    items = _MAKERS[kind](size, np.random.default_rng(842))
    return np.resize(items, size // items.itemsize)
