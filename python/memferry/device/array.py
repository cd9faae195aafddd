"""An array on a device, and how other libraries take it without a copy."""

import contextlib
import functools
import math
import operator
import threading
from typing import Any, NoReturn, TypeGuard

import numpy as np

from memferry import _core
from memferry._core import Place, Region, Ticket
from memferry.device import dlpack
from memferry.device.dlpack import Dtype, Kind, Version

LEGACY_STREAM = 1  # CUDA's default stream, as both protocols number it.


def wait_quietly(ticket: Ticket) -> None:
    """Wait for a copy, whose error is for whoever holds its ticket."""
    with contextlib.suppress(OSError, ValueError, MemoryError):
        ticket.wait()


def require_ascending(shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    """PyTorch, for one, has no negative strides."""
    if dlpack.hull(shape, strides, 0)[0]:
        raise ValueError("an array with negative strides cannot lie on a device; make it contiguous first")


class Copies:
    """The copies under way to or from one allocation, which all its views share."""

    def __init__(self) -> None:
        self._tickets: list[Ticket] = []
        self._lock = threading.Lock()

    def add(self, ticket: Ticket) -> None:
        with self._lock:
            self._tickets = [*(one for one in self._tickets if not one.done()), ticket]

    def under_way(self) -> list[Ticket]:
        return [ticket for ticket in self._tickets if not ticket.done()]

    def wait(self) -> None:
        for ticket in self.under_way():
            wait_quietly(ticket)


class DeviceArray:
    """An array on a device, from `empty`, `stream`, a `Cache` or `load_tensors`. It does not compute.

    `torch.from_dlpack`, `cupy.from_dlpack` and `to_pyopencl` give arrays that share its bytes and keep them
    alive. Their work starts after the copies that are under way, and ends before the memory is reused.
    """

    __slots__ = ("__weakref__", "_copies", "_dtype", "_region", "_shape", "_strides")

    def __init__(
        self,
        region: Region,
        shape: tuple[int, ...],
        dtype: Dtype,
        strides: tuple[int, ...] | None = None,
        copies: Copies | None = None,
    ) -> None:
        self._shape, self._dtype = shape, dtype
        self._strides = dlpack.packed_strides(shape, dtype.itemsize) if strides is None else strides
        if strides is not None:
            require_ascending(shape, strides)
        self._region = region.slice(0, dlpack.hull(shape, self._strides, dtype.itemsize)[1])
        self._copies = copies or Copies()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> Dtype:
        return self._dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._strides

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    @property
    def place(self) -> Place:
        return self._region.place

    @property
    def writable(self) -> bool:
        """False for a cache's copy, and for a tile unless it is yet to be written back."""
        return self._region.writable

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-dimensional array has no length")
        return self._shape[0]

    def __getitem__(self, rows: int | slice) -> "DeviceArray":
        """Return a view of one row or of a run of rows."""
        if isinstance(rows, slice) and rows.step in (None, 1):
            chosen = range(len(self))[rows]
            first, shape, strides = chosen.start, (len(chosen), *self._shape[1:]), self._strides
        elif isinstance(rows, int | np.integer) and not isinstance(rows, bool):
            if not -len(self) <= rows < len(self):
                raise IndexError(f"there is no row {rows} in an array of {len(self)}")
            first, shape, strides = int(rows) % len(self), self._shape[1:], self._strides[1:]
        else:
            raise TypeError("a DeviceArray takes a row or a slice with no step; for more, convert it first")
        start = 0 if 0 in shape else first * self._strides[0]
        region = self._region.slice(start, self._region.size - start)
        return DeviceArray(region, shape, self._dtype, strides, self._copies)

    def to_numpy(self) -> np.ndarray[Any, Any]:
        """Return a copy in host memory, made after the copies and the queued work that are under way."""
        host = self._copied_to(_core.find_place("local"))
        strides = self._strides if self.size else None
        return dlpack.exportable(np.ndarray(self._shape, self._dtype, host.memory(), 0, strides))

    def to_pyopencl(self, queue: Any = None) -> Any:
        """Return a pyopencl array over the same bytes, for use on `queue`. It does not wait.

        The queue must be of `opencl_context(self.place)`. By default it is one that the place's arrays share.
        """
        if self.place.kind != "cl":
            raise ValueError(f"pyopencl cannot use memory at {self.place}; use from_dlpack, or a cl place")
        import pyopencl as cl
        import pyopencl.array

        if queue is None:
            queue = _shared_queue(self.place)
        elif queue.context != opencl_context(self.place):
            raise ValueError(f'the queue is of another context; make it in mf.opencl_context("{self.place}")')
        if not self.nbytes:
            return pyopencl.array.Array(queue, self._shape, self._dtype)
        _core.used_on(self._region, queue.int_ptr)
        for ticket in self._copies.under_way():
            _core.queue_after(self._region, queue.int_ptr, ticket)
        memory, offset = _core.native_memory(self._region)
        data = cl.Buffer.from_int_ptr(memory)
        # Retaining the cl_mem alone would not keep the pool from giving it out again.
        data.memferry_owner = self
        return pyopencl.array.Array(
            queue, self._shape, self._dtype, data=data, offset=offset, strides=self._strides
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.place.kind == "card":
            raise BufferError(f"no other library can use memory at {self.place}; copy it with to_numpy()")
        kind, number = self.place.name.split(":")
        return int(Kind.CUDA if kind == "gpu" else Kind.OPENCL), int(number)

    def __dlpack__(
        self,
        /,
        *,
        stream: int | None = None,
        max_version: Version = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != device:
            if tuple(dl_device) != (Kind.CPU, 0) or copy is False:
                raise BufferError(
                    f"the array is at {self.place}, and can leave only as a copy in host memory"
                )
            return dlpack.host_capsule(self.to_numpy(), max_version, copied=True)
        stream = None if stream is None else operator.index(stream)
        if stream not in (None, -1) and (device[0] == Kind.OPENCL or stream <= 0):
            raise ValueError(f"DLPack allows no stream {stream} at {self.place}")
        region = self._copied_to(self.place) if copy else self._region
        if stream != -1:
            self._copies.wait()
        memory, offset = _core.native_memory(region)
        if device[0] == Kind.CUDA:
            # Only the default stream is sure to outlive the array, and to be the same on every thread.
            _note_use(region, LEGACY_STREAM if stream in (None, LEGACY_STREAM) else _core.ALL_STREAMS)
            # Some consumers ignore the offset.
            memory, offset = memory + offset, 0
        return dlpack.make_capsule(self, region, (memory, offset), device, max_version, bool(copy))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.place.kind != "gpu":
            raise AttributeError(f"an array at {self.place} has no __cuda_array_interface__")
        self._copies.wait()
        # This protocol never names the consumer's stream.
        _note_use(self._region, _core.ALL_STREAMS)
        memory, offset = _core.native_memory(self._region)
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": self._dtype.str,
            "descr": self._dtype.descr,
            "data": (memory + offset if self.size else 0, not self.writable),
            "strides": None if self._contiguous() else self._strides,
            "stream": None,
        }

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(f"the array is at {self.place}, which the CPU cannot see; copy it with to_numpy()")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"an array at {self.place} cannot leave this process; copy it with to_numpy()")

    def __repr__(self) -> str:
        return f"<DeviceArray {self._shape} {self._dtype} at {self.place}>"

    def _contiguous(self) -> bool:
        return dlpack.is_contiguous(self._shape, self._strides, self._dtype.itemsize)

    def _outline(self) -> np.ndarray[Any, Any]:
        """Return an array of its shape and dtype that takes no memory."""
        return np.broadcast_to(np.empty((), self._dtype), self._shape)

    def _settled(self) -> Region:
        """Return its bytes, in C order, once the copies that are under way have ended."""
        if not self._contiguous():
            raise ValueError(f"the array at {self.place} is not C-contiguous; copy it with to_numpy()")
        self._copies.wait()
        return self._region

    def _seal(self) -> None:
        """End the time in which it may be changed."""
        self._copies.wait()
        self._region.writable = False

    def _copied_to(self, place: Place) -> Region:
        self._copies.wait()
        copied = Region.allocate(place, self._region.size)
        if copied.size:
            _core.copy_regions([(copied, self._region)], after=_core.queued_work(self._region)).wait()
        return copied


def on_card(data: object) -> TypeGuard[DeviceArray]:
    return isinstance(data, DeviceArray) and data.place.kind == "card"


def _note_use(region: Region, stream: int) -> None:
    if region.size:
        _core.used_on(region, stream)


def opencl_context(place: str | Place = "cl") -> Any:
    """Return the pyopencl context of the arrays at an OpenCL place, in which to build kernels and queues."""
    found = _core.find_place(str(place))
    if found.kind != "cl":
        raise ValueError(f'{found} is not an OpenCL device; name one such as "cl:0"')
    import pyopencl as cl

    return cl.Context.from_int_ptr(_core.native_context(found))


@functools.cache
def _shared_queue(place: Place) -> Any:
    import pyopencl as cl

    return cl.CommandQueue(opencl_context(place))
