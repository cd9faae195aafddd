"""Picks the codec, or none, for each batch: by trials on the data and by what is known of the link.

    chooser = Chooser(link)
    batch = batches.pack(*chooser.next_batch(plain))
    chooser.packed(batch, seconds)
    ...  # Send it, and hear back from the peer.
    link.delivered(len(batch.stored), sent, arrived)
    chooser.unpacked(batch, seconds)
"""

import functools
import time
from typing import NamedTuple

import numpy as np

from memferry import _core
from memferry.cluster.transfer import batches
from memferry.cluster.transfer.batches import NONE, Batch, Method
from memferry.cluster.transfer.link import Link, Recent
from memferry.codec.frames import compress
from memferry.memory import Array

# The codecs in the order of trial, each with about how many times as long it packs as the one before.
_LADDER = {"lz4": 1.0, "842": 0.7, "zstd": 1.0, "zstd:7": 5.0}
# No codec keeps up with a faster link, in bytes a second.
_TOP_RATE = 4e9

_SMALLEST = 16 << 10  # Less is not worth a trial.
_PIECE = 8 << 10
_TRIAL_SHARE = 0.02  # Of the time, for looking again at data that seems unchanged.

# A second of packing or unpacking costs this much even when the link hides it, as kernels want the cores too.
_CPU_WEIGHT = 0.2
_LEAST_GAIN = 0.05

# A batch costs about a millisecond of messages and wake-ups, whatever its size.
_BATCH_SECONDS = 0.016
_TELLING_SECONDS = 0.002  # Less work than this is lost in that.
_BATCH_UNIT = 128 << 10
_LARGEST_BATCH = 8 << 20


class Trial(NamedTuple):
    ratio: float  # Stored bytes for each plain byte.
    pack: float  # One core's seconds for each plain byte.
    unpack: float


def check_codec(codec: str) -> str:
    """Return `codec` if it is "auto", "none" or a name that frames take. Raises ValueError if not."""
    if codec not in ("auto", NONE):
        try:
            compress(b"", codec)
        except ValueError as error:
            raise ValueError(f'{error}; a transfer also takes "none"') from None
    return codec


class Chooser:
    """The choices for one run of bytes over `link`. It is for one thread at a time.

    codec: "auto", or the only one to use. The shuffle is still chosen by trial.
    item_size: the width of the numbers in the data, or 0 if that is not known.
    to_device: the peer puts the bytes on a device, and decodes 842 there.
    overlapped: packing, sending and unpacking go on at once. If not, their times add up.
    """

    def __init__(
        self,
        link: Link,
        codec: str = "auto",
        *,
        item_size: int = 0,
        to_device: bool = False,
        overlapped: bool = True,
    ) -> None:
        self._link, self._codec, self._to_device, self._overlapped = link, codec, to_device, overlapped
        self._item_size = max(item_size, 1)
        self._shuffles = (0, 4, 8) if not item_size else (0, item_size) if 1 < item_size <= 16 else (0,)
        self._trials: dict[Method, Trial] = {}
        self._trials_end = 0.0
        self._ratios: dict[Method, float] = {}  # Of the first batch after the trials.
        self._latest: dict[str, Trial] = {}  # By codec, for `unpacked`.
        self._chosen: Method | None = None  # The latest choice, if it rests on a trial.
        self._seconds_per_byte = 1.0
        self._batch_size, self._batch_seconds = 0, _BATCH_SECONDS / 8

    def next_batch(self, plain: Array) -> tuple[Array, Method]:
        """Return how much of a flat array of bytes to send next, in whole items, and by which method."""
        method = self.choose(plain[: max(self._batch_size, _BATCH_UNIT)])
        # The link waits while the first batch is packed, so they start short.
        self._batch_seconds = min(2 * self._batch_seconds, _BATCH_SECONDS)
        seconds = _BATCH_SECONDS if method.codec == NONE else self._batch_seconds
        size = seconds / self._seconds_per_byte if self._link.tried else 0
        size = min(max(int(size / _BATCH_UNIT), 1) * _BATCH_UNIT, _LARGEST_BATCH)
        self._batch_size = size = max(size - size % self._item_size, self._item_size)
        return plain if len(plain) < 1.25 * size else plain[:size], method

    def packed(self, batch: Batch, seconds: float) -> None:
        """Note how long it took to pack the latest batch and to hand it over, without any wait for the link."""
        if batch.codec == NONE or not self._chosen or batch.size < _BATCH_UNIT:
            return
        trial = self._latest[batch.codec] = self._trials[self._chosen]
        if (expected := trial.pack * batch.size) > _TELLING_SECONDS:
            self._link.pack_factor.add(seconds / expected)
        ratio = len(batch.stored) / batch.size
        first = self._ratios.setdefault(self._chosen, ratio)
        if abs(ratio - first) > 0.2 * first + 0.02:
            self._trials_end = 0.0  # The data has changed.

    def unpacked(self, batch: Batch, seconds: float) -> None:
        """Note how long the peer took to unpack `batch`."""
        if (trial := self._latest.get(batch.codec)) and trial.unpack * batch.size > _TELLING_SECONDS:
            self._unpack_factor(batch.codec).add(seconds / (trial.unpack * batch.size))

    def choose(self, plain: Array) -> Method:
        """Return the method that should bring these bytes across soonest."""
        best, least = Method(NONE), 1 / self._link.rate
        self._chosen, self._seconds_per_byte = None, least
        automatic = self._codec == "auto"
        if self._codec == NONE or (automatic and self._overlapped and not self._link.measured):
            return best
        if len(plain) < _SMALLEST:
            return best if automatic else Method(self._codec)
        if time.perf_counter() > self._trials_end:
            self._trials, self._ratios, self._trials_end = {}, {}, time.perf_counter()
        if not automatic:
            self._chosen = Method(self._codec, self._shuffle(self._codec, plain))
            self._seconds_per_byte = self._cost(self._chosen, plain)
            return self._chosen
        if self._link.rate > _TOP_RATE:
            return best
        least *= 1 - _LEAST_GAIN
        shuffle, pack = self._shuffle("lz4", plain), 0.0
        for codec, slowdown in _LADDER.items():
            if pack * slowdown * (1 + _CPU_WEIGHT) > least:
                break
            method = Method(codec, shuffle)
            if (cost := self._cost(method, plain)) < least:
                best = self._chosen = method
                least = self._seconds_per_byte = cost
            if codec == "zstd" and self._trials[method].ratio > 1 - _LEAST_GAIN:
                break
            pack = self._trials[method].pack * self._link.pack_factor.median(_spread())
        return best

    def _shuffle(self, codec: str, plain: Array) -> int:
        ratios = {width: self._trial(Method(codec, width), plain).ratio for width in self._shuffles}
        # Where lz4 finds no repeats at all, a shuffle still lets zstd code the exponents of floats apart.
        return min(ratios, key=ratios.__getitem__) if min(ratios.values()) < 1 else max(ratios)

    def _cost(self, method: Method, plain: Array) -> float:
        """Return the seconds for each plain byte."""
        codec, trial = method.codec, self._trial(method, plain)
        wire, pack = trial.ratio / self._link.rate, trial.pack * self._link.pack_factor.median(_spread())
        # A device is taken to decode much faster than a core, until it is seen not to.
        unpack = trial.unpack * self._unpack_factor(codec).median(0.1 if self._on_device(codec) else _spread())
        if not self._overlapped:
            return wire + pack + unpack
        return max(wire, pack, unpack) + _CPU_WEIGHT * (pack + unpack)

    def _on_device(self, codec: str) -> bool:
        return self._to_device and codec == "842"

    def _unpack_factor(self, codec: str) -> Recent:
        return self._link.unpack_factors["device" if self._on_device(codec) else "host"]

    def _trial(self, method: Method, plain: Array) -> Trial:
        if method not in self._trials:
            sample = _sample(plain, max(method.shuffle, 1))
            stored, *seconds = _timed(sample, method)
            pack, unpack = (max(one - fixed, one / 4) for one, fixed in zip(seconds, _overheads(), strict=True))
            self._trials[method] = Trial(stored / len(sample), pack / len(sample), unpack / len(sample))
            self._trials_end += sum(seconds) / _TRIAL_SHARE
        return self._trials[method]


@functools.cache
def _spread() -> float:
    """Return a guess at a batch's time on all the cores, as a share of its time on one."""
    return float(_core.machine().threads**-0.5)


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
