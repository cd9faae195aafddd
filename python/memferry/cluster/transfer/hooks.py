"""What plain Dask gains: our codecs for its own messages, and DeviceArrays that it can move and spill."""

import asyncio
import contextlib
import os
import threading
import time
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from distributed.core import ConnectionPool, send_recv
from distributed.protocol import dask_deserialize, dask_serialize, deserialize, serialize
from distributed.protocol.compression import Compression, compressions

from memferry.cluster.transfer.batches import RAW, pack
from memferry.cluster.transfer.chooser import Chooser
from memferry.cluster.transfer.link import Link
from memferry.cluster.transfer.trials import Trials
from memferry.codec.frames import Frame
from memferry.device.array import DeviceArray

# Dask does not tell a codec where a message goes, so one link stands for all the other hosts.
# Until it is measured it is taken to be fast, on which little is compressed.
network = Link()
network.rate = 1.25e9

_SMALL = 64 << 10
_thread = threading.local()


def compress_dask() -> None:
    """Compress Dask's own messages to other hosts whose process has called this too.

    It holds for connections that open afterwards, while `distributed.comm.compression` has its default.
    """
    # Child processes inherit Dask's settings, and one without memferry would fail on a name that it lacks.
    # So the setting stays as it is, and its default comes to mean ours.
    compressions["memferry"] = compressions[False] = Compression("memferry", _compress, _decompress)


async def measure(pool: ConnectionPool, address: str) -> None:
    """Take the network's rate from a few echoes of the Dask server at `address`, if that is another host."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(2):
            comm = await pool.connect(address)
            try:
                size, rates = 128 << 10, list[float]()
                while not comm.same_host and len(rates) < 2:
                    data, start = os.urandom(size), time.perf_counter()
                    await send_recv(comm, op="echo", data=data)
                    if (seconds := time.perf_counter() - start) < 0.01 and size < 2 << 20:
                        size *= 4
                    else:
                        rates.append(2 * size / seconds)
                network.rate = max(rates, default=network.rate)
            finally:
                pool.reuse(address, comm)


def _compress(data: Any) -> Any:
    """Return a frame; or `data`, which Dask then sends as it is, since it has not shrunk."""
    plain = np.frombuffer(data, np.uint8)
    # Trials would cost small messages more than they gain, so those share them while they go on shrinking.
    trials = (getattr(_thread, "trials", None) if len(plain) <= _SMALL else None) or Trials()
    method = Chooser(network, trials, overlapped=False).choose(plain)
    _thread.trials = None if method.codec == RAW else trials
    return data if method.codec == RAW else pack(plain, method).stored.obj


def _decompress(stored: Any) -> memoryview:
    frame = Frame(stored)
    plain = np.empty(frame.plain_size, np.uint8)
    frame.readinto(plain)
    return plain.data


def _serialize_device_array(array: DeviceArray) -> Any:
    header, frames = serialize(array.to_numpy())
    return {"host": header}, frames


dask_serialize.register(DeviceArray)(_serialize_device_array)
dask_deserialize.register(DeviceArray)(lambda header, frames: deserialize(header["host"], frames))
sizeof.register(DeviceArray)(lambda array: array.nbytes)
