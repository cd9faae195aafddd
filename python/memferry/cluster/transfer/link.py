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
_SLOWER = 4  # If both the clock and the kernel find a batch so much slower, the measuring starts anew.
_TELLING_SECONDS = 0.002  # Less work than this is lost among the wake-ups of one batch.

# Of Linux's struct tcp_info: the byte with tcpi_delivery_rate_app_limited, and tcpi_delivery_rate.
_TCP_INFO = struct.Struct("=7xB152xQ")
_PAST_ANY_BURST = 512 << 10  # A shaper lets shorter runs through at any rate.


class Recent:
    """The last few values of a measure, each good for `lifetime` seconds. Any thread may use it."""

    def __init__(self, lifetime: float, most: int = 5) -> None:
        self._lifetime = lifetime
        self._values: collections.deque[tuple[float, float]] = collections.deque(maxlen=most)

    def add(self, value: float) -> None:
        self._values.append((time.monotonic() + self._lifetime, value))

    def clear(self) -> None:
        self._values.clear()

    def values(self) -> list[float]:
        now = time.monotonic()
        return [value for expiry, value in self._values.copy() if expiry > now]

    def median(self, guess: float) -> float:
        """Return the median with `guess` as one more value, so that a single outlier counts for nothing."""
        return statistics.median_low([guess, *self.values()])


class Slowdown(Recent):
    """Real work's time over a trial's: more on a busy machine or in short batches, less with many cores."""

    def __init__(self) -> None:
        super().__init__(5)
        self._real = self._expected = 0.0

    def note(self, real: float, expected: float) -> None:
        self._real += real
        self._expected += expected
        if self._expected > _TELLING_SECONDS:
            self.add(self._real / self._expected)
            self._real = self._expected = 0.0


class Link:
    """One direction between two processes. Report each batch to `delivered`, in order and from one thread."""

    def __init__(self) -> None:
        self.rate = ASSUMED_RATE  # In stored bytes a second.
        self.pack_factor = Slowdown()
        self.unpack_factors: dict[str, Slowdown] = collections.defaultdict(Slowdown)
        self._rates = Recent(30)
        self._kernel_rates = Recent(30, most=24)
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
        seconds = max(arrived - max(sent, self._last_arrival), 1e-6)
        if over and size >= 2 * _LEAST_BYTES:
            info = over.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            flags, rate = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
            if size >= _PAST_ANY_BURST or not flags & 1:
                if seconds > _SLOWER * _SAMPLE_SECONDS and _SLOWER * max(rate, size / seconds) < self.rate:
                    # The link has changed, and long batches would take seconds to outvote the old samples.
                    self._rates.clear()
                    self._kernel_rates.clear()
                self._kernel_rates.add(rate)
        self._time(size, sent, arrived, seconds)
        # Its figures are of short whiles, and a busy machine lowers many. So a floor lies near their top.
        if len(rates := self._kernel_rates.values()) >= 3:
            self.rate = max(self.rate, 0.8 * sorted(rates)[len(rates) * 3 // 4 - 1])

    def _time(self, size: int, sent: float, arrived: float, seconds: float) -> None:
        queued = sent < self._last_arrival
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
