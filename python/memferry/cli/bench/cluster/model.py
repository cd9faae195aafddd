"""What a job should take on a shaped link, from its bytes on the link and its time without shaping.

docs/cluster-transfers.md carries the same model to more workers and faster links.
"""

import dataclasses
import re
from collections.abc import Mapping

from memferry.cli.bench.race import Row

PARTS_PER_WORKER = 4

# What TCP carries of an Ethernet frame with the usual MTU.
_GOODPUT = 1448 / 1514


def seconds(link: float, work: float, parts: int) -> float:
    """Return the time of a job whose parts pass through two stages, which alone take `link` and `work`.

    >>> seconds(8, 4, parts=4)
    9.0
    """
    return max(link, work) + min(link, work) / parts


def rows(measured: list[Row], rates: Mapping[str, float | None]) -> list[Row]:
    """Return a prediction for each job that also ran unshaped. `rates` has the bits a second of each link."""
    values = {(row.case, row.who, row.unit): row.value for row in measured}
    predicted = []
    for row in measured:
        found = re.fullmatch(r"(\w+ on (\d+) workers?), (.*)", row.case)
        if not found or row.unit != "MB on the link" or not (rate := rates[found[3]]):
            continue
        unshaped = f"{found[1]}, unshaped"
        if work := values.get((unshaped, row.who, "s")):
            # A slow link is given a smaller job.
            work *= values[row.case, "uncompressed", row.unit] / values[unshaped, "uncompressed", row.unit]
            time = seconds(row.value * 8e6 / rate / _GOODPUT, work, PARTS_PER_WORKER * int(found[2]))
            predicted.append(
                dataclasses.replace(row, value=time, unit="s by the model", spread=0, origin="model")
            )
    return predicted
