"""The processes of the cluster bench: `python -m` this module, a role and its addresses."""

import asyncio
import dataclasses
import importlib
import json
import logging
import sys

from distributed import Scheduler, Worker

from memferry.cli.bench.cluster.rivals import NotMeasured, Rivals, Trial

_NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


async def scheduler(host: str) -> None:
    async with Scheduler(host=host, port=0, protocol="tcp", **_NO_DASHBOARD) as server:
        print(server.address, flush=True)
        await server.finished()


async def worker(host: str, address: str) -> None:
    async with Worker(address, host=host, protocol="tcp", nthreads=2, **_NO_DASHBOARD) as server:
        await server.finished()


def client(address: str) -> None:
    """Answer each line of standard input, which asks for a case, with its rows."""
    rivals = None
    for line in sys.stdin:
        request = json.loads(line)
        # What was learnt of one link must not carry over to the next.
        if rivals is None or (rivals.rate, len(rivals.workers)) != (request["link"], request["workers"]):
            if rivals:
                rivals.close()
            rivals = Rivals(address, request["workers"], request["link"])
        module, _, name = request["measure"].partition(".")
        measure = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        try:
            rows = measure(Trial(rivals, request["case"], request["rounds"]), **request["arguments"])
            print(json.dumps({"rows": [dataclasses.asdict(row) for row in rows]}), flush=True)
        except NotMeasured as reason:
            print(json.dumps({"skipped": reason.args}), flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    role, *addresses = sys.argv[1:]
    if role == "client":
        client(*addresses)
    else:
        asyncio.run(scheduler(*addresses) if role == "scheduler" else worker(*addresses))
