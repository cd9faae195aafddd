"""What a program would use on each kind of device without memferry, and the kernel that each one runs."""

import ctypes
import dataclasses
import functools
import importlib.util
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

import memferry
from memferry import _core
from memferry.memory import Array

TILE_WORDS = 4 << 20  # 16 MiB, for the peers; memferry chooses its own.


class Link(NamedTuple):
    """One way to copy `host` to a buffer on the device, and back. Both calls wait."""

    host: Array
    up: Callable[[], object]
    down: Callable[[], object]


class Kernels(Protocol):
    """A library that computes on the device. Its arrays hold 32-bit words."""

    sender: str  # What it calls a copy to the device.

    def send(self, words: Array) -> Any: ...
    def share(self, array: memferry.DeviceArray) -> Any: ...
    def each_tensor(self, path: Path) -> Iterator[Any]: ...
    def load_file(self, path: Path) -> list[Any]: ...
    def finish(self) -> None: ...

    def add(self, words: Any, effort: int) -> None:
        """Queue a kernel that adds `words` to a total. It takes longer in step with `effort`."""

    def take_total(self) -> int:
        """Wait for the total, and start it again."""


@dataclasses.dataclass
class Device:
    place: str
    label: str
    is_cpu: bool
    links: Callable[[Array], dict[str, Link]]  # The peers for a pageable array, and "limit".
    kernels: Callable[[], Kernels] | None


def find_device(kind: str) -> Device | str:
    """Return the first device of `kind`, or why there is none."""
    models, why_none = _core.list_devices(kind)
    if not models:
        return why_none
    place, model, _, _, is_cpu = models[0]
    if kind == "gpu":
        kernels = functools.partial(_PyTorch, "cuda:0") if _pytorch_has_cuda() else None
        return Device(place, f"{model}, CUDA", is_cpu, _cuda_links, kernels)
    if is_cpu:
        platform = memferry.opencl_context(place).devices[0].platform.name
        model = f"{'PoCL' if platform == 'Portable Computing Language' else platform} on the CPU"
    kernels_there = functools.cache(functools.partial(_PyOpenCL, place))
    return Device(place, f"{model}, OpenCL", is_cpu, functools.partial(_opencl_links, place), kernels_there)


def _pytorch_has_cuda() -> bool:
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())


def _cuda(name: str, *arguments: object) -> None:
    if status := getattr(_libcuda(), name)(*arguments):
        raise OSError(f"{name} failed with CUDA's error {status}")


@functools.cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _cuda_links(pageable: Array) -> dict[str, Link]:
    """cudaMemcpy is these calls of the driver's, which need no toolkit."""
    _cuda("cuCtxPushCurrent_v2", ctypes.c_void_p(_core.native_context(_core.find_place("gpu:0"))))
    size, memory = ctypes.c_size_t(pageable.size), ctypes.c_void_p()
    there = memferry.empty(pageable.size, np.uint8, place="gpu:0")
    _cuda("cuMemHostAlloc", ctypes.byref(memory), size, 0)
    block = (ctypes.c_uint8 * pageable.size).from_address(memory.value or 0)
    weakref.finalize(block, _cuda, "cuMemFreeHost", memory)

    def link(host: Array) -> Link:
        address = ctypes.c_void_p(host.ctypes.data)
        pointer = ctypes.c_uint64(sum(_core.native_memory(there._region)))

        def up(kept: object = there) -> None:
            _cuda("cuMemcpyHtoD_v2", pointer, address, size)
            # From pageable memory, it returns once the bytes are staged.
            _cuda("cuStreamSynchronize", None)

        return Link(host, up, lambda: _cuda("cuMemcpyDtoH_v2", address, pointer, size))

    peers = {"cuMemcpy": link(pageable)}
    if _pytorch_has_cuda():
        peers["PyTorch"] = _PyTorch("cuda:0").link(pageable)
    return peers | {"limit": link(np.frombuffer(memoryview(block), np.uint8))}


class _PyTorch:
    sender = ".to()"

    def __init__(self, device: str) -> None:
        import torch

        self._torch, self._device = torch, device
        self._total = torch.zeros((), dtype=torch.int64, device=device)

    def link(self, pageable: Array) -> Link:
        """As .to(), which would also pay for fresh pages on the way back."""
        here = self._torch.from_numpy(pageable)
        there = here.to(self._device, copy=True)
        return Link(pageable, lambda: there.copy_(here), lambda: here.copy_(there))

    def send(self, words: Array) -> Any:
        return self._torch.from_numpy(words).to(self._device)

    def share(self, array: memferry.DeviceArray) -> Any:
        return self._as_words(self._torch.from_dlpack(array))

    def each_tensor(self, path: Path) -> Iterator[Any]:
        from safetensors import safe_open

        with safe_open(path, "pt", self._device) as file:
            yield from (self._as_words(file.get_tensor(name)) for name in file.offset_keys())

    def load_file(self, path: Path) -> list[Any]:
        from safetensors.torch import load_file

        return list(map(self._as_words, load_file(path, self._device).values()))

    def finish(self) -> None:
        self._torch.cuda.current_stream().synchronize()

    def add(self, words: Any, effort: int) -> None:
        self._total += words.sum()
        if effort:
            # One kernel that spins for so many cycles. Many short ones would time Python.
            self._torch.cuda._sleep(effort * len(words) // 64)

    def take_total(self) -> int:
        total = int(self._total.item())
        self._total.zero_()
        return total

    def _as_words(self, tensor: Any) -> Any:
        return tensor.reshape(-1).view(self._torch.int32)


def _opencl_links(place: str, pageable: Array) -> dict[str, Link]:
    import pyopencl as cl

    context = memferry.opencl_context(place)
    queue, flags = cl.CommandQueue(context), cl.mem_flags
    there = cl.Buffer(context, flags.READ_WRITE, pageable.size)
    # The mapping of such a buffer is how OpenCL offers pinned memory.
    staging = cl.Buffer(context, flags.READ_WRITE | flags.ALLOC_HOST_PTR, pageable.size)
    access = cl.map_flags.READ | cl.map_flags.WRITE
    pinned, _ = cl.enqueue_map_buffer(queue, staging, access, 0, pageable.shape, pageable.dtype)

    def link(host: Array) -> Link:
        def up() -> None:
            # A blocking write may return once the bytes are staged.
            cl.enqueue_copy(queue, there, host, is_blocking=False).wait()

        return Link(host, up, lambda: cl.enqueue_copy(queue, host, there))

    return {"pyopencl": link(pageable), "limit": link(pinned)}


_ADD = """
__kernel void add(__global uint *totals, __global const uint *words, uint first, uint count, uint effort) {
  const uint at = get_global_id(0);
  if (at >= count) return;
  uint word = words[first + at];
  for (uint step = 0; step < effort; ++step) word = (word ^ (word >> 15)) * 2246822519u;
  totals[at] += word;
}
"""


class _PyOpenCL:
    sender = "enqueue_copy"
    _GROUP = 256

    def __init__(self, place: str) -> None:
        import pyopencl as cl
        import pyopencl.array

        self._cl = cl
        self._queue = cl.CommandQueue(memferry.opencl_context(place))
        self._kernel = cl.Program(self._queue.context, _ADD).build().add
        self._totals = pyopencl.array.to_device(self._queue, np.zeros(TILE_WORDS, np.uint32))
        self._sent = pyopencl.array.empty(self._queue, TILE_WORDS, np.int32)
        self._read = np.zeros(TILE_WORDS, np.uint32)
        self._longest = 0

    def send(self, words: Array) -> Any:
        self._cl.enqueue_copy(self._queue, self._sent.data, words)
        return self._sent[: len(words)]

    def share(self, array: memferry.DeviceArray) -> Any:
        return array.to_pyopencl(self._queue).reshape(-1).view(np.int32)

    def each_tensor(self, path: Path) -> Iterator[Any]:
        return map(self.send, self._host_tensors(path))

    def load_file(self, path: Path) -> list[Any]:
        return [self._cl.array.to_device(self._queue, words) for words in self._host_tensors(path)]

    def finish(self) -> None:
        self._queue.finish()

    def add(self, words: Any, effort: int) -> None:
        for start in range(0, len(words), TILE_WORDS):
            count = min(TILE_WORDS, len(words) - start)
            numbers = map(np.uint32, (words.offset // 4 + start, count, effort))
            grid = (count + -count % self._GROUP,), (self._GROUP,)
            self._kernel(self._queue, *grid, self._totals.data, words.base_data, *numbers)
            self._longest = max(self._longest, count)
        self._queue.flush()

    def take_total(self) -> int:
        read, self._longest = self._read[: max(1, self._longest)], 0
        self._cl.enqueue_copy(self._queue, read, self._totals.data)
        self._cl.enqueue_fill_buffer(self._queue, self._totals.data, np.uint32(0), 0, read.nbytes).wait()
        return int(read.sum(dtype=np.uint32))

    @staticmethod
    def _host_tensors(path: Path) -> Iterator[Array]:
        from safetensors import safe_open

        with safe_open(path, "np") as file:
            yield from (file.get_tensor(name).reshape(-1).view(np.int32) for name in file.offset_keys())
