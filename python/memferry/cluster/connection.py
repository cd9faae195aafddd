"""A connection to a Dask cluster."""

import contextlib
from typing import Any, Self

from distributed import Client, Security

from memferry.base import at_least
from memferry.cluster import servers
from memferry.cluster.transfer import Transfers, compress_dask


def connect(*, workers: int = 2, **local_options: Any) -> "Cluster":
    """Start local workers on loopback."""
    compress_dask()
    with contextlib.ExitStack() as owned:
        local = servers.LocalServers({"n_workers": at_least(0, workers, "workers"), **local_options})
        owned.callback(local.close)
        client = owned.enter_context(Client(local.address, security=Security()))
        return Cluster(client, owned.pop_all())


class Cluster:
    def __init__(self, client: Client, owned: contextlib.ExitStack) -> None:
        self.client = client
        self.transfers = Transfers(client)
        self._owned = owned

    def close(self) -> None:
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
