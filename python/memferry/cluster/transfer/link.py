"""What has been measured of the way to one peer."""

import collections
import socket
import statistics
import struct
import time

# Until it is measured, a link is taken for gigabit Ethernet.
ASSUMED_RATE = 125e6

# A sample of the rate covers this long, or else this many bytes.
_SAMPLE_SECONDS = 0.008
_SAMPLE_BYTES = 16 << 20
_LEAST_BYTES = 32 << 10

# Linux's struct tcp_info, as far as tcpi_delivery_rate.
_TCP_INFO = struct.Struct("=160xQ")


class Recent:
    """The last few values of a measure, each good for `lifetime` seconds. Any thread may use it."""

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
        # The real work's time over a trial's: more on a busy machine, less with many cores.
        self.pack_factor = Recent(5)
        self.unpack_factors: dict[str, Recent] = collections.defaultdict(lambda: Recent(5))
        self._rates = Recent(30)
        self._kernel_rates = Recent(30)
        self._last_arrival = 0.0
        self._bytes, self._seconds, self._kept_busy = 0, 0.0, True

    @property
    def measured(self) -> bool:
        """Whether `rate` is fresh. If not, send uncompressed batches, which only the link holds back."""
        return len(self._rates.values()) >= 3

    @property
    def tried(self) -> bool:
        """Whether `rate` rests on anything."""
        return self._last_arrival > 0

    def delivered(self, size: int, sent: float, arrived: float, over: socket.socket | None = None) -> None:
        """Note that `size` stored bytes left and arrived at these times, both by the sender's clock.

        over: their TCP socket. A peer that is short of CPU reads late, and so looks like a slow link to us,
            but not to the kernel.
        """
        self._time(size, sent, arrived)
        if over and size >= 2 * _LEAST_BYTES:
            info = over.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            self._kernel_rates.add(_TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))[0])
        # The kernel's figure is of a short while, so it only mends a gross error.
        self.rate = max(self.rate, self._kernel_rates.median(0) / 2)

    def _time(self, size: int, sent: float, arrived: float) -> None:
        queued = sent < self._last_arrival
        seconds = max(arrived - max(sent, self._last_arrival), 1e-6)
        self._last_arrival = max(arrived, self._last_arrival)
        if not queued and size < _LEAST_BYTES:
            return  # Its time is latency.
        if not self._rates.values():
            self.rate = size / max(arrived - sent, 1e-6)
        self._bytes += size
        self._seconds += seconds
        self._kept_busy &= queued or seconds >= _SAMPLE_SECONDS
        if self._seconds < _SAMPLE_SECONDS and self._bytes < _SAMPLE_BYTES:
            return
        rate = self._bytes / self._seconds
        # A link that stood idle in between may be faster than it showed.
        if self._bytes >= _LEAST_BYTES and (self._kept_busy or rate > self.rate or not self.measured):
            self._rates.add(rate)
            # A busy machine makes many samples too low, and a late answer makes the next one too high.
            rates = sorted(self._rates.values())
            self.rate = rates[-2 if len(rates) > 3 else -1]
        self._bytes, self._seconds, self._kept_busy = 0, 0.0, True
