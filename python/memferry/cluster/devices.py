"""What a worker has to compute on, and which software it runs."""

import asyncio
import dataclasses
import importlib.util
import sys
from typing import Any

import distributed
import numpy as np

import memferry
from memferry import _core

HOST = "host"


@dataclasses.dataclass(frozen=True)
class Device:
    """One device of one worker. Python functions run on "host", and kernels on OpenCL devices."""

    worker: str
    """The worker's address."""
    place: str
    """"host", or a place of that worker, such as "cl:0"."""
    kind: str
    """"cpu" or "gpu". An accelerator counts as a GPU."""
    model: str
    capacity: int
    largest_array: int
    width: int = 1
    """How many parts it runs at once."""
    why_unavailable: str | None = None
    """Why no job can use it."""


def versions() -> dict[str, str]:
    """Return the versions that must be the same at both ends, to the digit at which they must."""
    return {
        "memferry": memferry.__version__,
        "distributed": distributed.__version__,
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "NumPy": np.__version__.partition(".")[0],
    }


def mismatch(theirs: dict[str, str]) -> str | None:
    """Say how `theirs` differ from the versions here, or return None."""
    differences = [
        f"{name} {theirs[name]} there and {version} here"
        for name, version in versions().items()
        if theirs.get(name, version) != version
    ]
    return f"mismatched versions: {', '.join(differences)}; install the same" if differences else None


def cannot_run(error: Exception) -> str:
    return f"it cannot run memferry ({error!r}); install memferry[cluster] there"


def resources() -> dict[str, int]:
    """Return this machine's OpenCL devices as Dask resources. A part takes its device's whole."""
    return {str(found.place): 1 for found in memferry.devices("cl")}


class Advertiser(distributed.WorkerPlugin):  # type: ignore[misc]
    """Gives each worker its resources whenever it starts, as one of `dask worker` has none."""

    name = "memferry-devices"
    idempotent = True

    async def setup(self, worker: Any) -> None:
        await worker.set_resources(**resources())


async def describe(dask_worker: Any) -> dict[str, Any]:
    """Run on a worker, however it was started. Plain data comes back, which any version can read."""
    devices = await asyncio.to_thread(_devices, dask_worker)
    # The Advertiser may not have ended yet, and Dask does not look again at a task that lacked a resource.
    await dask_worker.set_resources(**resources())
    return {"versions": versions(), "devices": [dataclasses.asdict(device) for device in devices]}


def _devices(worker: Any) -> list[Device]:
    memory, threads = worker.memory_manager.memory_limit or _core.machine().memory, worker.state.nthreads
    found = [Device(worker.address, HOST, "cpu", "Python", memory, memory, threads)]
    for one in memferry.devices():
        kind = "cpu" if one.is_cpu else "gpu"
        device = Device(worker.address, str(one.place), kind, one.model, one.capacity, 0)
        try:
            found.append(_opened(device))
        except (OSError, ValueError, MemoryError) as error:
            found.append(dataclasses.replace(device, why_unavailable=str(error)))
    return found


def _opened(device: Device) -> Device:
    if not device.place.startswith("cl:"):
        return dataclasses.replace(device, why_unavailable="this is CUDA; kernels reach it through OpenCL")
    if importlib.util.find_spec("pyopencl") is None:
        return dataclasses.replace(
            device, why_unavailable="its worker lacks pyopencl; install memferry[cluster]"
        )
    largest = memferry.opencl_context(device.place).devices[0].max_mem_alloc_size
    return dataclasses.replace(device, largest_array=largest)
