"""The three kinds of kernel, as a worker builds and runs them. Each is built once for each device."""

import dataclasses
import functools
import inspect
import operator
import pickle
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from memferry.cluster.job import Job, Key, Part, WorkItems, is_loopy
from memferry.codec.arrays import bytes_of
from memferry.device.array import DeviceArray, opencl_context
from memferry.memory import Array

_PART_FIELDS = {f"part_{field}": field for field in ("index", "start", "rows", "before", "after")}
_CL_TYPES = {
    **{"char": "i1", "short": "i2", "int": "i4", "long": "i8", "half": "f2", "float": "f4", "double": "f8"},
    **{"uchar": "u1", "ushort": "u2", "uint": "u4", "ulong": "u8"},
}
_MOST_BUILT = 256


@dataclasses.dataclass(frozen=True)
class InPlace:
    """An aligned, C-ordered array in host memory, which a CPU device uses with no copy."""

    array: Array
    written: bool


class Kernel(Protocol):
    def run(
        self, arguments: dict[Key, Any], part: Part, place: str, size: tuple[int, ...]
    ) -> tuple[Any, float]:
        """Return the kernel's value, and the seconds that it took once it was built."""


def kernel_of(job: Job) -> Kernel:
    if isinstance(job.kernel, str):
        local_size = None if job.local_size is None else work_items(job.local_size, "local_size")
        return OpenCL(job.kernel, job.entry, job.build_options, local_size)
    if is_loopy(job.kernel):
        return Loopy(pickle.dumps(job.kernel))
    assert callable(job.kernel)
    return Function(job.kernel)


def work_items(size: WorkItems, name: str) -> tuple[int, ...]:
    counts = tuple(map(operator.index, size if isinstance(size, Sequence) else [size]))
    if not 1 <= len(counts) <= 3 or min(counts) < 0:
        raise ValueError(f"{name} must be one to three counts of work-items, not {size}")
    return counts


@dataclasses.dataclass
class Function:
    function: Callable[..., Any]

    def run(
        self, arguments: dict[Key, Any], part: Part, place: str, size: tuple[int, ...]
    ) -> tuple[Any, float]:
        listed = [arguments[key] for key in sorted(key for key in arguments if isinstance(key, int))]
        named = {key: value for key, value in arguments.items() if isinstance(key, str)}
        if "part" in self._parameters()[len(listed) :]:
            named.setdefault("part", part)
        started = time.perf_counter()
        return self.function(*listed, **named), time.perf_counter() - started

    def _parameters(self) -> list[str]:
        try:
            found = inspect.signature(self.function).parameters.values()
        except ValueError:  # Some built-in functions have no signature.
            return []
        return [one.name for one in found]


@dataclasses.dataclass(frozen=True)
class OpenCL:
    source: str
    entry: str | None
    options: str
    local_size: tuple[int, ...] | None

    def run(
        self, arguments: dict[Key, Any], part: Part, place: str, size: tuple[int, ...]
    ) -> tuple[Any, float]:
        import pyopencl as cl

        kernel, types = _built(self.source, self.entry, self.options, place)
        local_size, queue = self.local_size, _queue(place)
        if local_size and (
            len(local_size) != len(size) or not all(local_size) or any(map(operator.mod, size, local_size))
        ):
            raise ValueError(
                f"the global size {size} is no multiple of local_size {local_size}; round it up with size="
            )
        bound = _bound(list(types), arguments, part)
        buffers = _Buffers(queue)
        values = [_for_parameter(name, types[name], bound[name], buffers) for name in types]
        if 0 in size:
            return None, 0.0
        try:
            kernel.set_args(*values)
            event = cl.enqueue_nd_range_kernel(queue, kernel, size, local_size)
            event.wait()  # It raises if the kernel failed.
            buffers.finish()
        except cl.Error as error:
            kind = MemoryError if isinstance(error, cl.MemoryError) else ValueError
            raise kind(f"the kernel {kernel.function_name} cannot run on {place}: {error}") from None
        return None, (event.profile.end - event.profile.start) / 1e9


@dataclasses.dataclass(frozen=True)
class Loopy:
    pickled: bytes

    def run(
        self, arguments: dict[Key, Any], part: Part, place: str, size: tuple[int, ...]
    ) -> tuple[Any, float]:
        import pyopencl.array

        executor, parameters = _translated(self.pickled, place)
        queue = _queue(place)
        buffers = _Buffers(queue)
        values = {name: getattr(part, field) for name, field in _PART_FIELDS.items() if name in parameters}
        for name, value in arguments.items():
            if name not in parameters:
                raise ValueError(f"the kernel has no parameter {name!r}; it has {', '.join(parameters)}")
            values[str(name)] = value
            if (array := _array_of(value)) is not None:
                data = buffers.of(value)
                values[str(name)] = pyopencl.array.Array(queue, array.shape, array.dtype, data=data)
        for name, value in values.items():
            if parameters[name].dtype is None and isinstance(value, int | float):
                values[name] = np.array(value)[()]  # loopy takes the parameter's type from it.
        if not part.rows:
            return None, 0.0
        event, _ = executor(queue, **values)
        buffers.finish()
        return None, (event.profile.end - event.profile.start) / 1e9


@functools.cache
def _queue(place: str) -> Any:
    import pyopencl as cl

    return cl.CommandQueue(opencl_context(place), properties=cl.command_queue_properties.PROFILING_ENABLE)


@functools.lru_cache(_MOST_BUILT)
def _built(source: str, entry: str | None, options: str, place: str) -> tuple[Any, dict[str, str]]:
    """Return the kernel and its parameters' types. A part holds its device, so it has the kernel alone."""
    import pyopencl as cl

    context = _queue(place).context
    try:
        # A binary from pyopencl's cache would not name its parameters.
        program = cl.Program(context, source).build(f"-cl-kernel-arg-info {options}", cache_dir=False)
    except cl.Error as error:
        log = re.sub(r"(?s)\A.*?Build on <.*?>:\s*|\s*\(options: .*", "", str(error))
        raise ValueError(f"the kernel does not compile for {context.devices[0].name}:\n{log}") from None
    kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}
    if entry is None and len(kernels) == 1:
        (entry,) = kernels
    if entry not in kernels:
        raise ValueError(
            f"entry= must name one of the source's kernels: {', '.join(kernels) or 'it has none'}"
        )
    kernel, info, types = kernels[entry], cl.kernel_arg_info, {}
    for index in range(kernel.num_args):
        name = kernel.get_arg_info(index, info.NAME)
        if kernel.get_arg_info(index, info.ADDRESS_QUALIFIER) == cl.kernel_arg_address_qualifier.LOCAL:
            raise ValueError(f"the parameter {name} is local memory; declare that inside the kernel")
        types[name] = kernel.get_arg_info(index, info.TYPE_NAME).replace("unsigned ", "u")
    return kernel, types


@functools.lru_cache(_MOST_BUILT)
def _translated(pickled: bytes, place: str) -> tuple[Any, dict[str, Any]]:
    program = pickle.loads(pickled)
    return program.executor(_queue(place).context), program.default_entrypoint.arg_dict


def _bound(names: list[str], arguments: dict[Key, Any], part: Part) -> dict[str, Any]:
    """Match arguments to parameters as Python would. Positions skip the parameters that the part fills."""
    bound = {name: getattr(part, _PART_FIELDS[name]) for name in names if name in _PART_FIELDS}
    rest = [name for name in names if name not in bound]
    takes = f"the kernel takes {', '.join(rest)}"
    for key, value in arguments.items():
        name = rest[key] if isinstance(key, int) and key < len(rest) else key
        if name not in rest:
            raise ValueError(f"{takes}, so argument {key!r} is one too many")
        if name in bound:
            raise ValueError(f"{takes}, and {name} is given twice")
        bound[str(name)] = value
    if missing := [name for name in rest if name not in bound]:
        raise ValueError(f"{takes}, but nothing is given for {', '.join(missing)}")
    return bound


def _for_parameter(name: str, type_name: str, value: Any, buffers: "_Buffers") -> Any:
    """Return `value` as OpenCL takes it. Raises ValueError if the kernel would misread its bytes."""
    parameter = f"the parameter `{type_name} {name}`"
    if type_name.endswith("*"):
        if (array := _array_of(value)) is None:
            raise ValueError(f"{parameter} needs an array, or a path in rows() or whole(), not {value!r:.50}")
        given, item = array.dtype, _CL_TYPES.get(re.sub(r"[\d *]+$", "", type_name))
        unlike = (
            item
            and given.kind in "biuf"
            and ((given.kind == "f") != (item[0] == "f") or given.itemsize != int(item[1]))
        )
        if unlike or not given.isnative:
            raise ValueError(f"{parameter} cannot take an array of {given}; convert it, or change the kernel")
        return buffers.of(value)
    if type_name not in _CL_TYPES:
        if not isinstance(value, np.generic | np.ndarray):
            raise ValueError(f"{parameter} needs a NumPy scalar of its type, not {value!r:.50}")
        return value
    dtype = np.dtype(_CL_TYPES[type_name])
    try:
        if isinstance(value, str | bytes | None):
            raise TypeError
        return dtype.type(float(value) if dtype.kind == "f" else operator.index(value))
    except (TypeError, OverflowError):
        raise ValueError(f"{parameter} cannot take {value!r:.50}") from None


def _array_of(value: object) -> Array | DeviceArray | None:
    return value.array if isinstance(value, InPlace) else value if isinstance(value, DeviceArray) else None


class _Buffers:
    """OpenCL's buffers for one launch."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._written_in_place: list[Any] = []

    def of(self, value: DeviceArray | InPlace) -> Any:
        """Return a buffer that starts where the array does, which may lie inside a larger one."""
        import pyopencl as cl

        if isinstance(value, DeviceArray):
            if not value.nbytes:
                return None
            view = value.to_pyopencl(self._queue)
            return view.base_data.get_sub_region(view.offset, view.nbytes) if view.offset else view.base_data
        if not value.array.nbytes:
            return None
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=bytes_of(value.array))
        if value.written:
            self._written_in_place.append(buffer)
        return buffer

    def finish(self) -> None:
        """Wait for the kernel. Only a mapping obliges a driver to put what it wrote in the host's array."""
        import pyopencl as cl

        for buffer in self._written_in_place:
            mapped, _ = cl.enqueue_map_buffer(
                self._queue, buffer, cl.map_flags.READ, 0, buffer.size, np.uint8, is_blocking=False
            )
            mapped.base.release(self._queue)
        self._queue.finish()
