"""842 for version 3 of Zarr's format, which does not look among numcodecs' entry points."""

import asyncio
import dataclasses
from typing import Any, Self

from zarr.abc.codec import BytesBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer
from zarr.registry import register_codec

from memferry.codec import numcodecs

__all__ = ["Codec842"]


@dataclasses.dataclass(frozen=True)
class Codec842(BytesBytesCodec):
    """Stores what the numcodecs codec does. An entry point registers it as "memferry.842"."""

    is_fixed_size = False
    shuffle: int = 0

    def __post_init__(self) -> None:
        numcodecs.Codec842(self.shuffle)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data.get("configuration", {}))

    def to_dict(self) -> dict[str, Any]:
        return {"name": "memferry.842", "configuration": {"shuffle": self.shuffle}}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError("the size of a frame depends on its bytes")

    async def _encode_single(self, chunk: Buffer, spec: ArraySpec) -> Buffer:
        stored = await asyncio.to_thread(numcodecs.Codec842(self.shuffle).encode, chunk.as_numpy_array())
        return spec.prototype.buffer.from_bytes(stored)

    async def _decode_single(self, chunk: Buffer, spec: ArraySpec) -> Buffer:
        plain = await asyncio.to_thread(numcodecs.Codec842().decode, chunk.as_numpy_array())
        return spec.prototype.buffer.from_bytes(plain)


register_codec("memferry.842", Codec842)
