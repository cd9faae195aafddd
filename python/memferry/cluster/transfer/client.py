"""The client's side of transfers."""

import collections
import concurrent.futures
import dataclasses
from typing import Any

import numpy as np
from distributed import Client, Future

import memferry as mf


class WorkerLost(ConnectionError):  # noqa: N818
    """A worker at one end of a transfer is gone, or so is the data that it held."""


@dataclasses.dataclass(frozen=True)
class Rows:
    source: Any
    start: int | None = None
    stop: int | None = None
    item: int | str | None = None


@dataclasses.dataclass
class Stats:
    plain_bytes: int = 0
    wire_bytes: int = 0
    codecs: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


def on_host(value: Any) -> Any:
    return value.to_numpy() if isinstance(value, mf.DeviceArray) else np.asarray(value)


def on_device(value: Any, place: str) -> Any:
    there = mf.empty(value.shape, value.dtype, place=place)
    mf.copy(there, value).wait()
    return there


def compress_dask() -> None:
    pass


class Transfers:
    def __init__(self, client: Client, codec: str = "auto") -> None:
        self._client, self.stats = client, Stats()
        self._pool = concurrent.futures.ThreadPoolExecutor(8)

    def get(self, source: Any, out: Any = None, codec: str | None = None) -> Any:
        rows = source if isinstance(source, Rows) else Rows(source)
        try:
            value = rows.source.result() if isinstance(rows.source, Future) else rows.source
        except concurrent.futures.CancelledError as error:
            raise WorkerLost(str(error)) from error
        value = value if rows.item is None else value[rows.item]
        value = on_host(value if rows.start is rows.stop is None else value[rows.start : rows.stop])
        if out is None:
            return value
        out[...] = value
        return out

    def put(self, source: Any, worker: str, to: str | None = None, codec: str | None = None) -> Any:
        array = np.concatenate([*map(self.get, source)]) if isinstance(source, list) else self.get(source)
        try:
            return self._client.scatter(array, workers=[worker], direct=True, hash=False, timeout=2)
        except (OSError, KeyError) as error:
            raise WorkerLost(f"the worker {worker} is gone") from error

    def start_put(self, *args: Any, **options: Any) -> concurrent.futures.Future[Any]:
        return self._pool.submit(self.put, *args, **options)

    def start_get(self, *args: Any, **options: Any) -> concurrent.futures.Future[Any]:
        return self._pool.submit(self.get, *args, **options)

    def seconds(self, nbytes: int, worker: str) -> float:
        return nbytes / 100e6
