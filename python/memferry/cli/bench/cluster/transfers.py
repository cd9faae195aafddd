"""One array over one link. It runs in the bench's client."""

import functools
from typing import Any

import numpy as np
import xxhash
from distributed import Client, Future

from memferry.cli.bench import codec_data
from memferry.cli.bench.cluster.rivals import HOOK, Contender, NotMeasured, Trial
from memferry.cli.bench.race import Row
from memferry.cluster.transfer import Transfers, on_device, on_host
from memferry.device.places import devices
from memferry.memory import Array

_FOR_THE_HOOK = ("random", "text", "decimals")


def measure(trial: Trial, kind: str, way: str, size: int) -> list[Row]:
    data, rivals = codec_data.sample(kind, size), trial.rivals
    place = "cl:0" if way == "to a device" else None
    if place and not devices("cl"):
        raise NotMeasured("to a device", "there is no OpenCL device")
    first, last = rivals.workers[0], rivals.workers[-1]
    transfers: Transfers = rivals.cluster.transfers
    expected = _digest(data)

    def contender(client: Client, ours: bool) -> Contender:
        def is_right(answer: Future[Any] | Array) -> bool:
            if isinstance(answer, Future):
                return bool(client.submit(_digest, answer, workers=[last]).result() == expected)
            return _digest(answer) == expected

        def scatter() -> Any:
            return client.scatter(data, workers=[first], direct=True, hash=False)

        def finished(future: Any) -> Any:
            future.exception()  # It waits, and fetches nothing.
            return future

        if way == "to a worker":
            return Contender(functools.partial(transfers.put, data, first) if ours else scatter, is_right)
        if place and ours:
            return Contender(lambda: transfers.put(data, first, to=place), is_right)
        if place:
            return Contender(lambda: finished(client.submit(on_device, scatter(), place)), is_right)
        held = finished(client.submit(codec_data.sample, kind, size, workers=[first]))
        if way == "from a worker":
            return Contender(lambda: transfers.get(held) if ours else client.gather(held), is_right)
        if ours:
            return Contender(lambda: transfers.put(held, last), is_right)

        anew: list[Future[Any]] = []

        def rename() -> None:
            # Dask keeps what it has fetched, so each run needs a new key.
            anew[:] = [finished(client.submit(np.asarray, held, workers=[first], pure=False))]

        def replicate() -> Future[Any]:
            client.replicate(anew)
            return anew[0]

        return Contender(replicate, is_right, rename)

    contenders = {"memferry": contender(rivals.cluster.client, ours=True)}
    contenders |= {
        who: contender(client, ours=False)
        for who, client in rivals.dasks.items()
        if who != HOOK or kind in _FOR_THE_HOOK
    }
    runs = trial.race(contenders, warm_up=not rivals.rate)
    ratios = [run.wire_bytes / size for run in runs["memferry"]]
    rows = [trial.row(who, "MB/s", [size / 1e6 / run.seconds for run in own]) for who, own in runs.items()]
    if rivals.rate:
        rows.append(trial.row("limit", "MB/s", [rivals.rate / 8e6 / ratio for ratio in ratios]))
    return [*rows, trial.row("memferry", "% on the link", [100 * ratio for ratio in ratios])]


def _digest(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(on_host(value).data)
