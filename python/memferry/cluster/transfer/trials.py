"""How some data packs, from trials on samples of it."""

import functools
import time
from typing import NamedTuple

import numpy as np

from memferry.cluster.transfer import batches
from memferry.cluster.transfer.batches import Method
from memferry.memory import Array

_PIECE = 8 << 10
_SHARE = 0.01  # Of the time, for looking again at data that seems unchanged.


class Trial(NamedTuple):
    ratio: float  # Stored bytes for each plain byte.
    pack: float  # One core's seconds for each plain byte.
    unpack: float


class Trials:
    """For one kind of data, such as a column, over any number of transfers and links. Any thread may use it.

    item_size: the width of the numbers in the data, or 0 if that is not known.
    """

    def __init__(self, item_size: int = 0) -> None:
        self.item_size = max(item_size, 1)
        self._shuffles = (0, 4, 8) if not item_size else (0, item_size) if 1 < item_size <= 16 else (0,)
        self._trials: dict[Method, Trial] = {}
        self._ratios: dict[Method, float] = {}  # Of the first batch after the trials.
        self._end = 0.0

    def refresh(self) -> None:
        """Forget the trials if they are old."""
        if time.perf_counter() > self._end:
            self._trials, self._ratios, self._end = {}, {}, time.perf_counter()

    def of(self, method: Method, plain: Array) -> Trial:
        """Return the method's trial, which is made on `plain` if there is none."""
        if (trial := self._trials.get(method)) is None:
            sample = _sample(plain, max(method.shuffle, 1))
            stored, *seconds = _timed(sample, method)
            pack, unpack = (
                max(one - fixed, one / 4) for one, fixed in zip(seconds, _overheads(), strict=True)
            )
            trial = self._trials[method] = Trial(*(part / len(sample) for part in (stored, pack, unpack)))
            self._end += sum(seconds) / _SHARE
        return trial

    def shuffle(self, codec: str, plain: Array) -> int:
        """Return the shuffle with which `codec` packs tightest."""
        ratios = {width: self.of(Method(codec, width), plain).ratio for width in self._shuffles}
        # Where lz4 finds no repeats at all, a shuffle still lets zstd code the exponents of floats apart.
        return min(ratios, key=ratios.__getitem__) if min(ratios.values()) < 1 else max(ratios)

    def saw(self, method: Method, ratio: float) -> None:
        """Note how a whole batch packed. If that shows other data, the trials are old."""
        first = self._ratios.setdefault(method, ratio)
        if abs(ratio - first) > 0.2 * first + 0.02:
            self._end = 0.0


def _timed(plain: Array, method: Method) -> tuple[int, float, float]:
    """Return the stored size, and the seconds to pack and to unpack, without those in which others ran."""
    room = np.empty_like(plain)
    start = time.thread_time()
    batch = batches.pack(plain, method, threads=1)
    packed = time.thread_time()
    batches.unpack(batch, room, threads=1)
    return len(batch.stored), max(packed - start, 1e-6), max(time.thread_time() - packed, 1e-6)


@functools.cache
def _overheads() -> tuple[float, float]:
    """Return what the two calls cost with next to no bytes, which a sample feels and a batch does not."""
    _, packs, unpacks = zip(*(_timed(np.zeros(64, np.uint8), Method("lz4")) for _ in range(3)), strict=True)
    return min(packs), min(unpacks)


def _sample(plain: Array, width: int) -> Array:
    """Return four pieces from all over `plain`, each of whole items."""
    piece, step = _PIECE - _PIECE % width, len(plain) // (4 * width) * width
    if step <= piece:
        return plain
    return np.concatenate([plain[start : start + piece] for start in range(0, 4 * step, step)])
