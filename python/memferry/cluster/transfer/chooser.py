"""Picks the codec, or none, for each batch: by trials on the data and by what is known of the link.

chooser = Chooser(link, Trials())
batch = batches.pack(*chooser.next_batch(plain))
chooser.packed(batch, seconds)
...  # Send it, and hear back from the peer.
link.delivered(len(batch.stored), sent, arrived)
chooser.unpacked(batch, seconds)
"""

import functools

from memferry import _core
from memferry.cluster.transfer.batches import RAW, Batch, Method
from memferry.cluster.transfer.link import Link, Slowdown
from memferry.cluster.transfer.trials import Trial, Trials
from memferry.codec.frames import compress
from memferry.memory import Array

# The codecs in the order of trial, each with about how many times as long it packs as the one before.
_LADDER = {"lz4": 1.0, "842": 0.7, "zstd": 1.0, "zstd:7": 5.0}
# No codec keeps up with a faster link, in bytes a second.
_TOP_RATE = 4e9

_SMALLEST = 16 << 10  # Less is not worth a trial.

# A second of packing or unpacking costs this much even when the link hides it, as kernels want the cores too.
_CPU_WEIGHT = 0.2
_LEAST_GAIN = 0.05
_FRAME_SECONDS = 0.0003  # What a compressed batch costs beyond a plain one, whatever its size.

# A batch costs about a millisecond of messages and wake-ups, whatever its size.
_BATCH_SECONDS = 0.016
_BATCH_UNIT = 128 << 10
_LARGEST_BATCH = 8 << 20


def check_codec(codec: str) -> str:
    """Return `codec` if frames take that name. Raises ValueError if not."""
    compress(b"", codec)
    return codec


class Chooser:
    """The choices for one run of bytes over `link`. It is for one thread at a time.

    codec: "auto", or the only one to use. The shuffle is still chosen by trial.
    to_device: the peer puts the bytes on a device, and decodes 842 there.
    overlapped: packing, sending and unpacking go on at once. If not, their times add up.
    """

    def __init__(
        self,
        link: Link,
        trials: Trials,
        codec: str = "auto",
        *,
        to_device: bool = False,
        overlapped: bool = True,
    ) -> None:
        self._link, self._codec, self._to_device, self._overlapped = link, codec, to_device, overlapped
        self._trials = trials
        self._latest: dict[str, Trial] = {}  # By codec, for `unpacked`.
        self._chosen: tuple[Method, Trial] | None = None  # The latest choice, if it rests on a trial.
        self._seconds_per_byte = 1.0
        self._batch_size, self._batch_seconds = 0, _BATCH_SECONDS / 8

    def next_batch(self, plain: Array) -> tuple[Array, Method]:
        """Return how much of a flat array of bytes to send next, in whole items, and by which method."""
        method = self.choose(plain[: max(self._batch_size, _BATCH_UNIT)], len(plain))
        # The link waits while the first batch is packed, so they start short.
        self._batch_seconds = min(2 * self._batch_seconds, _BATCH_SECONDS)
        seconds = _BATCH_SECONDS if method.codec == RAW else self._batch_seconds
        size = seconds / self._seconds_per_byte if self._link.tried else 0
        size = min(max(int(size / _BATCH_UNIT), 1) * _BATCH_UNIT, _LARGEST_BATCH)
        item = self._trials.item_size
        self._batch_size = size = max(size - size % item, item)
        return plain if len(plain) < 1.25 * size else plain[:size], method

    def seconds_to_pack(self, size: int) -> float:
        """Return one core's time for so many bytes by the latest choice, or 0 if that needed no trial."""
        return self._chosen[1].pack * size if self._chosen else 0.0

    def packed(self, batch: Batch, seconds: float) -> None:
        """Note how long it took to pack the latest batch, without waits for the link."""
        if not self._chosen:
            return
        method, trial = self._chosen
        self._latest[batch.codec] = trial
        self._trials.saw(method, len(batch.stored) / batch.size)
        self._link.pack_factor.note(_less_fixed(seconds), trial.pack * batch.size)

    def unpacked(self, batch: Batch, seconds: float) -> None:
        """Note how long the peer took to unpack `batch`."""
        if trial := self._latest.get(batch.codec):
            self._unpack_factor(batch.codec).note(_less_fixed(seconds), trial.unpack * batch.size)

    def choose(self, plain: Array, size: int | None = None) -> Method:
        """Return the method that should bring these bytes across soonest, or `size` bytes that start so."""
        best, least = Method(RAW), 1 / self._link.rate
        self._chosen, self._seconds_per_byte = None, least
        automatic = self._codec == "auto"
        if self._codec == RAW or (automatic and self._overlapped and not self._link.measured):
            return best
        if len(plain) < _SMALLEST:
            return best if automatic else Method(self._codec)
        self._trials.refresh()
        if not automatic:
            best = Method(self._codec, self._trials.shuffle(self._codec, plain))
            self._chosen = best, self._trials.of(best, plain)
            self._seconds_per_byte = self._cost(best.codec, self._chosen[1])
            return best
        least *= 1 - _LEAST_GAIN
        if self._overlapped:  # Dask's hook is first shown a small sample of a message of any size.
            least -= _FRAME_SECONDS / min(size or len(plain), _LARGEST_BATCH)
        if least < 1 / _TOP_RATE:
            return best
        shuffle, pack = self._trials.shuffle("lz4", plain), 0.0
        for codec, slowdown in _LADDER.items():
            if pack * slowdown * (1 + _CPU_WEIGHT) > least:
                break
            trial = self._trials.of(method := Method(codec, shuffle), plain)
            if (cost := self._cost(codec, trial)) < least:
                best, self._chosen = method, (method, trial)
                least = self._seconds_per_byte = cost
            if codec == "zstd" and trial.ratio > 1 - _LEAST_GAIN:
                break
            pack = trial.pack * self._link.pack_factor.median(_spread())
        return best

    def _cost(self, codec: str, trial: Trial) -> float:
        """Return the seconds for each plain byte."""
        wire, pack = trial.ratio / self._link.rate, trial.pack * self._link.pack_factor.median(_spread())
        # A device is taken to decode much faster than a core, until it is seen not to.
        unpack = trial.unpack * self._unpack_factor(codec).median(
            0.1 if self._on_device(codec) else _spread()
        )
        if not self._overlapped:
            return wire + pack + unpack
        return max(wire, pack, unpack) + _CPU_WEIGHT * (pack + unpack)

    def _on_device(self, codec: str) -> bool:
        return self._to_device and codec == "842"

    def _unpack_factor(self, codec: str) -> Slowdown:
        return self._link.unpack_factors["device" if self._on_device(codec) else "host"]


def _less_fixed(seconds: float) -> float:
    """Return one end's time for a batch, without its half of what any batch costs."""
    return max(seconds - _FRAME_SECONDS / 2, seconds / 2)


@functools.cache
def _spread() -> float:
    """Return a guess at a batch's time on all the cores, as a share of its time on one."""
    return float(_core.machine().threads ** -0.5)
