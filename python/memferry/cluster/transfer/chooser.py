"""Picks the codec, or none, for each batch: by trials on the data and by what is known of the link.

    chooser = Chooser(link)
    batch = chooser.pack(plain[: chooser.batch_size()])
    ...  # Send it, and hear back from the peer.
    link.delivered(len(batch.stored), sent, arrived)
    chooser.unpacked(batch, seconds)
"""

import time
from typing import NamedTuple

import numpy as np

from memferry.cluster.transfer import batches
from memferry.cluster.transfer.batches import NONE, Batch, Method
from memferry.cluster.transfer.link import Link, Recent
from memferry.codec.frames import compress
from memferry.memory import Array

# The codecs to try, with a rate that one core seldom beats. None is tried where that rate would not help.
_LADDER = {"lz4": 3e9, "842": 1.5e9, "zstd": 6e8, "zstd:3": 1.5e8, "zstd:7": 4e7}

_SMALLEST = 16 << 10  # Less is not worth a trial.
_PIECE = 8 << 10
_TRIAL_SHARE = 0.02  # Of the time, for looking again at data that seems unchanged.

# A second of packing or unpacking costs this much even when the link hides it, as kernels want the cores too.
_CPU_WEIGHT = 0.2
_LEAST_GAIN = 0.05

_BATCH_SECONDS = 0.004
_BATCH_UNIT = 128 << 10
_LARGEST_BATCH = 4 << 20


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
    """The choices for one run of bytes over `link`. One thread at a time may call `pack`.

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
        self._seconds_per_byte = 1 / link.rate if link.measured else 1.0

    def batch_size(self) -> int:
        """Return the plain bytes for the next batch: enough to hide what a message costs, in whole items."""
        units = int(_BATCH_SECONDS / self._seconds_per_byte / _BATCH_UNIT)
        size = min(max(units, 1) * _BATCH_UNIT, _LARGEST_BATCH)
        return max(size - size % self._item_size, self._item_size)

    def pack(self, plain: Array) -> Batch:
        """Return the batch for a flat array of bytes."""
        method = self.choose(plain)
        start = time.perf_counter()
        batch = batches.pack(plain, method)
        if trial := self._trials.get(method):
            self._latest[method.codec] = trial
            if len(plain) >= _BATCH_UNIT:
                self._link.pack_factor.add((time.perf_counter() - start) / (trial.pack * len(plain)))
            ratio = len(batch.stored) / len(plain)
            first = self._ratios.setdefault(method, ratio)
            if abs(ratio - first) > 0.2 * first + 0.02:
                self._trials_end = 0.0
        return batch

    def unpacked(self, batch: Batch, seconds: float) -> None:
        """Note how long the peer took to unpack `batch`."""
        if (trial := self._latest.get(batch.codec)) and batch.size >= _BATCH_UNIT:
            self._unpack_factor(batch.codec).add(seconds / (trial.unpack * batch.size))

    def choose(self, plain: Array) -> Method:
        """Return the method that should bring these bytes across soonest."""
        best, least = Method(NONE), 1 / self._link.rate
        self._seconds_per_byte = least
        automatic = self._codec == "auto"
        if self._codec == NONE or (automatic and self._overlapped and not self._link.measured):
            return best
        if len(plain) < _SMALLEST:
            return best if automatic else Method(self._codec)
        if time.perf_counter() > self._trials_end:
            self._trials, self._ratios, self._trials_end = {}, {}, time.perf_counter()
        least = least * (1 - _LEAST_GAIN) if automatic else np.inf
        packing = self._link.pack_factor.median(1.0)
        for codec, top_rate in _LADDER.items() if automatic else [(self._codec, np.inf)]:
            if least <= packing / top_rate:
                break
            # A higher level packs much as the lowest does, only tighter.
            for shuffle in (best.shuffle,) if automatic and ":" in codec else self._shuffles:
                method = Method(codec, shuffle)
                if (cost := self._cost(codec, self._trial(method, plain), packing)) < least:
                    best, least, self._seconds_per_byte = method, cost, cost
            if codec == "zstd" and min(trial.ratio for trial in self._trials.values()) > 1 - _LEAST_GAIN:
                break
        return best

    def _cost(self, codec: str, trial: Trial, packing: float) -> float:
        """Return the seconds for each plain byte."""
        wire, pack = trial.ratio / self._link.rate, trial.pack * packing
        # A device is taken to decode much faster than a core, until it is seen not to.
        unpack = trial.unpack * self._unpack_factor(codec).median(0.1 if self._on_device(codec) else 1.0)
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
            room = np.empty_like(sample)
            # The thread's own clock leaves out the time in which others had the core.
            start = time.thread_time()
            batch = batches.pack(sample, method, threads=1)
            packed = time.thread_time()
            batches.unpack(batch, room, threads=1)
            end = time.thread_time()
            parts = (len(batch.stored), max(packed - start, 1e-6), max(end - packed, 1e-6))
            self._trials[method] = Trial(*(part / len(sample) for part in parts))
            self._trials_end += (end - start) / _TRIAL_SHARE
        return self._trials[method]


def _sample(plain: Array, width: int) -> Array:
    """Return four pieces from all over `plain`, each of whole items."""
    piece, step = _PIECE - _PIECE % width, len(plain) // (4 * width) * width
    if step <= piece:
        return plain
    return np.concatenate([plain[start : start + piece] for start in range(0, 4 * step, step)])
