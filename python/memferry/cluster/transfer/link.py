"""What has been measured of the way to one peer."""

import collections
import statistics
import time

# Until it is measured, a link is taken for gigabit Ethernet.
ASSUMED_RATE = 125e6

# A sample of the rate covers this long, or else this many bytes.
_SAMPLE_SECONDS = 0.004
_SAMPLE_BYTES = 4 << 20


class Recent:
    """The last few values of something that changes, each good for `lifetime` seconds. Any thread may use it."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._values: collections.deque[tuple[float, float]] = collections.deque(maxlen=5)

    def add(self, value: float) -> None:
        self._values.append((time.monotonic() + self._lifetime, value))

    def values(self) -> list[float]:
        now = time.monotonic()
        return [value for expiry, value in self._values.copy() if expiry > now]

    def median(self, guess: float) -> float:
        """Return the median with `guess` as one more value, so that a single outlier counts for nothing."""
        return statistics.median_low([guess, *self.values()])


class Link:
    """One direction between two processes. Report each batch to `delivered`, in order and from one thread."""

    def __init__(self) -> None:
        self.rate = ASSUMED_RATE  # In stored bytes a second.
        # How many times as long as on a trial the real work takes: more on a busy machine, less with many cores.
        self.pack_factor = Recent(5)
        self.unpack_factors: dict[str, Recent] = collections.defaultdict(lambda: Recent(5))
        self._rates = Recent(30)
        self._last_arrival = 0.0
        self._bytes, self._seconds, self._kept_busy = 0, 0.0, True

    @property
    def measured(self) -> bool:
        """Whether `rate` is fresh. If not, send uncompressed batches, so that only the link holds them back."""
        return len(self._rates.values()) >= 3

    def delivered(self, size: int, sent: float, arrived: float) -> None:
        """Note that `size` stored bytes left and arrived at these times, both by the sender's clock."""
        queued = sent < self._last_arrival
        seconds = arrived - max(sent, self._last_arrival)
        self._last_arrival = max(arrived, self._last_arrival)
        if not queued and size < 64 << 10:
            return  # Its time is latency.
        self._bytes += size
        self._seconds += max(seconds, 0)
        self._kept_busy &= queued
        if self._seconds < _SAMPLE_SECONDS and self._bytes < _SAMPLE_BYTES:
            return
        rate = self._bytes / max(self._seconds, 1e-6)
        # A link that stood idle in between may be faster than it showed.
        if self._bytes >= 32 << 10 and (self._kept_busy or rate > self.rate or not self.measured):
            self._rates.add(rate)
            self.rate = statistics.median_high(self._rates.values())
        self._bytes, self._seconds, self._kept_busy = 0, 0.0, True
