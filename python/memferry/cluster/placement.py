"""The second tier of scheduling: which device takes a part, by preference, speed and its data's way."""

import dataclasses
import math
import statistics
import time
from collections.abc import Sequence

from memferry.cluster.devices import HOST, Device
from memferry.cluster.job import Preference

OVERHEAD = 0.02  # Seconds that any part takes through Dask. Differences far below it decide nothing.
_UNMEASURED = 1.0  # Seconds for a part, before any has run.
_UNPREFERRED = 8  # How much slower the other kind of device is taken to be, until it is measured.
_FRESH = 60  # Seconds for which a speed counts. A device that was slow once is then tried again.


def suits(device: Device, is_python: bool, preference: Preference) -> bool:
    if device.why_unavailable or (device.place == HOST) != is_python:
        return False
    return preference not in ("cpu", "gpu") or device.kind == preference


def is_preferred(device: Device, preference: Preference) -> bool:
    return preference == "any" or preference.endswith(device.kind)


def parts_ahead(seconds: float) -> int:
    """Return how many parts of that length a device should hold in reserve, to hide the way through Dask."""
    return 1 if seconds > 4 * OVERHEAD else 3


class Speeds:
    """The seconds that each kernel has lately taken for a unit of work on each device."""

    def __init__(self) -> None:
        self._known: dict[bytes, dict[Device, tuple[float, float]]] = {}

    def record(self, kernel: bytes, device: Device, work: int, seconds: float) -> None:
        now, pace = time.monotonic(), seconds / work
        last = self.paces(kernel).get(device, pace)
        # Warming up and neighbours only ever add time, so a faster run is believed at once.
        self._known.setdefault(kernel, {})[device] = min(pace, (pace + last) / 2), now

    def paces(self, kernel: bytes) -> dict[Device, float]:
        oldest = time.monotonic() - _FRESH
        return {device: pace for device, (pace, when) in self._known.get(kernel, {}).items() if when > oldest}

    def forget_stale(self) -> None:
        self._known = {kernel: known for kernel, known in self._known.items() if self.paces(kernel)}

    def seconds(
        self, kernel: bytes, devices: Sequence[Device], work: int, preference: Preference
    ) -> list[float]:
        """Return how long `work` should take on each device. An unmeasured one counts as average."""
        paces = self.paces(kernel)
        usual = statistics.fmean(paces.values()) * work if paces else _UNMEASURED
        guesses = {True: usual, False: usual * _UNPREFERRED}
        return [
            paces[one] * work if one in paces else guesses[is_preferred(one, preference)] for one in devices
        ]


@dataclasses.dataclass(frozen=True)
class Bid:
    """What one part would take on one device, in seconds."""

    device: Device
    free: bool
    """Whether it has room for a part now."""
    backlog: float
    moving: float
    computing: float

    @property
    def finish(self) -> float:
        # The part's data travels while the device works off its backlog.
        return max(self.backlog, self.moving) + self.computing + OVERHEAD

    def parts_by(self, deadline: float) -> int:
        """Return how many such parts the device would have finished before `deadline`."""
        each = max(self.moving, (self.computing + OVERHEAD) / self.device.width)
        return max(0, math.ceil((deadline - self.finish) / each))


def choose(bids: Sequence[Bid], waiting: int, preference: Preference) -> Bid | None:
    """Return the free device that would finish the part first, with the preferred kind before the other.

    Return None if busy ones would finish all `waiting` parts sooner, so that no job ends on a slow one.
    """
    for preferred in (True, False):
        free = [bid for bid in bids if bid.free and is_preferred(bid.device, preference) == preferred]
        if best := min(free, key=lambda bid: bid.finish, default=None):
            rivals = [
                bid
                for bid in bids
                if not bid.free and (not preferred or is_preferred(bid.device, preference))
            ]
            if sum(bid.parts_by(best.finish) for bid in rivals) < waiting:
                return best
    return None
