"""An array on a device as one end of a copy, whichever library made it."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from memferry import _core
from memferry._core import Region, Ticket
from memferry.device import dlpack
from memferry.device.array import LEGACY_STREAM, DeviceArray, wait_quietly
from memferry.device.dlpack import Dtype, Kind


def _nothing(*_: object) -> None:
    pass


@dataclasses.dataclass
class End:
    """An array's bytes, and how a copy takes its turn among the other work on them."""

    shape: tuple[int, ...]
    dtype: Dtype
    region: Region  # With the gaps of a strided array.
    contiguous: bool
    earlier_work: Callable[[], Ticket | None] = _nothing
    hold_later_work: Callable[[Ticket], None] = _nothing

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def device_end(data: Any) -> End | None:
    """Return `data` as an end if it lies on a device, and otherwise None."""
    if isinstance(data, np.ndarray | bytes | bytearray | memoryview):
        return None
    if isinstance(data, DeviceArray):
        return _own(data)
    if isinstance(data, getattr(sys.modules.get("pyopencl.array"), "Array", ())):
        return _of_pyopencl(data)
    kind = dlpack.kind_of(data)
    if kind in (Kind.CUDA, Kind.CUDA_MANAGED):
        return _by_dlpack(data)
    if kind in (Kind.CPU, Kind.CUDA_HOST):
        return None
    if (interface := getattr(data, "__cuda_array_interface__", None)) is not None:
        return _by_cuda_interface(data, interface)
    if kind is not None:
        raise ValueError(
            f"the {type(data).__name__} is on a device of DLPack's type {kind}; memferry takes arrays in "
            "host memory, on a CUDA device, and of pyopencl"
        )
    return None


def _end(
    shape: Sequence[int], dtype: Dtype, strides: Sequence[int] | None, find: Callable[[int, int], Region]
) -> End:
    """`find` gives a region from its distance to the first item and its size."""
    strides = strides or dlpack.packed_strides(shape, dtype.itemsize)
    before, size = dlpack.hull(shape, strides, dtype.itemsize)
    region = find(-before, size) if size else Region.of(bytearray())
    return End(tuple(shape), dtype, region, dlpack.is_contiguous(shape, strides, dtype.itemsize))


def _own(array: DeviceArray) -> End:
    region = array._region
    return End(
        array.shape,
        array.dtype,
        region,
        array._contiguous(),
        lambda: _core.queued_work(region),
        array._copies.add,
    )


def _on_its_gpu(array: Any) -> contextlib.AbstractContextManager[object]:
    """PyTorch and CuPy read a stream's number as one of their current device, which may be another."""
    if isinstance(array, getattr(torch := sys.modules.get("torch"), "Tensor", ())):
        return torch.cuda.device(array.device)  # type: ignore[union-attr, no-any-return]
    is_cupys = isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return array.device if is_cupys else contextlib.nullcontext()


def _by_dlpack(array: object) -> End:
    with _on_its_gpu(array):
        # The producer makes that stream wait for its own. All accept it, and it is never destroyed.
        lent = dlpack.borrow(array, LEGACY_STREAM)
    first = lent.data + lent.offset
    end = _end(
        lent.shape,
        lent.dtype,
        lent.strides,
        lambda at, size: _core.cuda_region(first + at, size, lent.capsule),
    )
    end.region.writable = lent.writable is not False
    end.earlier_work = functools.partial(_core.queued_work, end.region, LEGACY_STREAM)
    return end


def _by_cuda_interface(array: object, interface: dict[str, Any]) -> End:
    if interface.get("mask") is not None:
        raise ValueError("a masked array would lose its mask; pass its data and its mask")
    # Before version 3, an array did not say where its work is queued.
    stream = interface.get("stream") if interface.get("version", 0) >= 3 else _core.ALL_STREAMS
    if stream == 0:
        raise ValueError("the array's __cuda_array_interface__ names stream 0, which the protocol forbids")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and any(field[0] for field in interface.get("descr", ())):
        dtype = np.dtype(interface["descr"])
    first, read_only = interface["data"]
    end = _end(
        interface["shape"],
        dtype,
        interface.get("strides"),
        lambda at, size: _core.cuda_region(first + at, size, array),
    )
    end.region.writable = not read_only
    if stream is not None:
        end.earlier_work = functools.partial(_core.queued_work, end.region, stream)
        # The protocol forbids that stream to run ahead of the consumer.
        end.hold_later_work = wait_quietly
    return end


def _of_pyopencl(array: Any) -> End:
    import pyopencl as cl

    memory = array.base_data
    if array.nbytes and not isinstance(memory, cl.MemoryObjectHolder):
        raise ValueError("the pyopencl array lies in shared virtual memory; use an allocator of buffers")
    end = _end(
        array.shape,
        array.dtype,
        array.strides,
        lambda at, size: _core.opencl_region(memory.int_ptr, array.offset + at, size, memory),
    )
    # The copy takes its turn on the array's queue, since Array.set and plain kernels ignore its events.
    queue: Any = array.queue or (cl.CommandQueue(memory.context) if array.nbytes else None)
    region = end.region  # A closure over `end` would be a cycle, which would keep the device's memory.

    def earlier_work() -> Ticket:
        for event in array.events:
            if event.command_queue is not None:
                event.command_queue.flush()
        cl.enqueue_barrier(queue, wait_for=array.events)
        return _core.queued_work(region, queue.int_ptr)

    def hold_later_work(ticket: Ticket) -> None:
        _core.queue_after(region, queue.int_ptr, ticket)
        array.add_event(cl.enqueue_marker(queue))
        queue.flush()

    end.earlier_work, end.hold_later_work = earlier_work, hold_later_work
    return end


def in_turn(ends: Sequence[End], after: Ticket | None, start: Callable[[Ticket], Ticket]) -> Ticket:
    """Call `start` with a ticket for all that must precede a copy between `ends`, and return the copy's."""
    ends = [end for end in ends if end.region.size]
    earlier = [after, *(end.earlier_work() for end in ends)]
    ticket = start(_core.when_all([one for one in earlier if one is not None]))
    for end in ends:
        end.hold_later_work(ticket)
    return ticket
