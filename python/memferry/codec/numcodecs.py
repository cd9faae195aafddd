"""842 for numcodecs, and so for Zarr. An entry point registers it under the id "memferry.842"."""

from typing import Any

from numcodecs.abc import Codec
from numcodecs.registry import register_codec

from memferry.codec import arrays
from memferry.codec.frames import Frame, compress

__all__ = ["Codec842"]


class Codec842(Codec):  # type: ignore[misc]
    """Stores each buffer as a frame. `shuffle` is the width of the numbers whose bytes are regrouped."""

    codec_id = "memferry.842"

    def __init__(self, shuffle: int = 0) -> None:
        if isinstance(shuffle, bool) or not 0 <= shuffle <= 255:
            raise ValueError(f"shuffle is the width of the numbers, from 0 to 255 bytes, not {shuffle}")
        self.shuffle = int(shuffle)

    # Zarr has threads of its own.
    def encode(self, buf: object) -> bytes:
        plain = arrays.bytes_of(arrays.plain_array(arrays.contiguous(buf)))
        return compress(plain.data, "842", shuffle=self.shuffle, threads=1)

    def decode(self, buf: object, out: Any = None) -> Any:
        frame = Frame(buf, threads=1)
        if out is None:
            return frame.read()
        if (room := len(arrays.writable_bytes(out))) != frame.plain_size:
            raise ValueError(f"out has {room} bytes, but the frame holds {frame.plain_size}")
        frame.readinto(out)
        return out


# For where entry points are not seen, as in a build tree or a frozen program.
register_codec(Codec842)
