"""`memferry worker` and `memferry probe --cluster`."""

import dataclasses
import json
import sys

from memferry._core import format_size
from memferry.cli import display
from memferry.cluster import devices, servers
from memferry.cluster.connection import client_of
from memferry.cluster.members import survey

TlsFiles = tuple[str | None, str | None, str | None]


def work(
    address: str,
    host: str | None,
    threads: int | None,
    memory_limit: str | None,
    tls: TlsFiles,
    timeout: float,
) -> None:
    def started(worker: str) -> None:
        offered = ", ".join([devices.HOST, *devices.resources()])
        print(f"Working for {address} at {worker}, with {offered}", file=sys.stderr, flush=True)

    limit = None if memory_limit is None else int(memory_limit)
    servers.serve_worker(
        address,
        host=host,
        threads=threads,
        memory_limit=limit,
        security=servers.tls(*tls),
        timeout=timeout,
        started=started,
    )
    print(f"No longer working for {address}", file=sys.stderr)


def list_devices(address: str, tls: TlsFiles, timeout: float, *, as_json: bool) -> None:
    with client_of(address, servers.tls(*tls), timeout) as client:
        found = survey(client, timeout).all_devices()
    if as_json:
        print(json.dumps(list(map(dataclasses.asdict, found)), indent=2))
    elif not found:
        print(f"The scheduler has no workers; start one with `memferry worker {address}`")
    else:
        display.print_table(
            ["worker", "place", "kind", "model", "capacity", "at once", "state"],
            (
                [
                    one.worker,
                    one.place,
                    one.kind,
                    one.model,
                    format_size(one.capacity),
                    one.width,
                    one.why_unavailable or "ready",
                ]
                for one in found
            ),
            right=(4, 5),
        )
