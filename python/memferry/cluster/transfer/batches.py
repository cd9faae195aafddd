"""A batch is a run of bytes as it crosses a link: a frame, or the bytes themselves and their checksum."""

import collections
import dataclasses
import errno
from typing import NamedTuple

import xxhash

from memferry._core import FrameError
from memferry.codec.frames import Frame, compress
from memferry.device.array import DeviceArray
from memferry.memory import Array, empty
from memferry.move import copy

RAW = "raw"


class Method(NamedTuple):
    codec: str  # RAW, or as `codec.compress` takes it.
    shuffle: int = 0


class Batch(NamedTuple):
    codec: str
    size: int  # Of the plain bytes.
    stored: memoryview
    checksum: int = 0  # Only with RAW, since a frame has its own.

    def lies_in(self, room: object) -> bool:
        return self.stored.obj is room


@dataclasses.dataclass
class Stats:
    """What has crossed links. `codecs` counts the plain bytes that went by each."""

    plain_bytes: int = 0
    wire_bytes: int = 0
    codecs: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


def count(stats: Stats, more: Batch | Stats) -> None:
    if isinstance(more, Batch):
        more = Stats(more.size, len(more.stored), collections.Counter({more.codec: more.size}))
    stats.plain_bytes += more.plain_bytes
    stats.wire_bytes += more.wire_bytes
    stats.codecs += more.codecs


def pack(plain: Array, method: Method, threads: int | None = None) -> Batch:
    """Return the batch for a flat array of bytes. With RAW it shares their memory."""
    if method.codec == RAW:
        return Batch(RAW, len(plain), plain.data, xxhash.xxh3_64_intdigest(plain.data))
    frame = compress(plain.data, method.codec, shuffle=method.shuffle, threads=threads)
    return Batch(method.codec, len(plain), memoryview(frame))


def pack_on_device(plain: DeviceArray) -> Batch:
    """Return the batch for a flat array of bytes, which its device encodes as 842."""
    plain._copies.wait()
    packed = empty(len(plain), plain.dtype, place="packed")
    copy(packed, plain, compress=True).wait()
    return Batch("842", len(plain), memoryview(packed.to_frame()))


def unpack(
    batch: Batch, into: Array | DeviceArray, *, threads: int | None = None, on_device: bool = False
) -> None:
    """Check `batch` and fill `into`, a flat array of its size, unless it lies there. Raises FrameError.

    A device decodes 842 itself where that is measured to be faster, and with `on_device` always.
    """
    if batch.codec == RAW:
        if xxhash.xxh3_64_intdigest(batch.stored) != batch.checksum:
            raise FrameError(errno.EBADMSG, "an uncompressed chunk fails its checksum")
        if not batch.lies_in(into):
            copy(into, batch.stored).wait()
        return
    frame = Frame(batch.stored, threads=threads)
    if frame.plain_size != len(into):
        raise FrameError(errno.EBADMSG, f"a frame holds {frame.plain_size} bytes in place of {len(into)}")
    if isinstance(into, DeviceArray):
        copy(into, frame, compress=on_device or None).wait()
    else:
        frame.readinto(into)
