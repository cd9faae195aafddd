"""Which devices there are, and how much of their memory memferry holds."""

import dataclasses

from memferry import _core
from memferry._core import Place


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    place: str  # Such as "gpu:0".
    model: str
    capacity: int
    near_node: int | None  # The NUMA node of its PCI slot, where the system says.
    is_cpu: bool  # An OpenCL device that is the host's own processor, as with PoCL.


@dataclasses.dataclass(frozen=True)
class DeviceMemory:
    used: int  # Device bytes in live arrays, or held back for queued work.
    idle: int  # Device bytes kept for the next array.
    pinned: int  # Host bytes in staging buffers and pinned arrays.


def devices(kind: str | None = None) -> list[DeviceInfo]:
    """Return the devices of `kind`, "gpu" or "cl", or of both. `memferry probe` says why there are none.

    It does not start CUDA. It does load OpenCL's drivers, which a forked child then cannot use.
    """
    kinds = ("gpu", "cl") if kind is None else (kind,)
    return [DeviceInfo(*found) for one in kinds for found in _core.list_devices(one)[0]]


def device_memory(place: str | Place) -> DeviceMemory:
    """Return the bytes that memferry holds on a device, and pinned for it."""
    return DeviceMemory(*_core.device_memory(_core.find_place(str(place))))


def trim_device(place: str | Place) -> None:
    """Give the driver back the idle device memory and staging buffers, for other libraries to use."""
    _core.trim_device(_core.find_place(str(place)))
