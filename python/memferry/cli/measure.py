"""The timings behind `memferry probe --measure`."""

import statistics

import memferry
from memferry import _core
from memferry.cli import display

_MIB = 1 << 20


def measure_profile() -> dict[str, float]:
    """Return the fewest threads that copy at full speed, and the size from which to bypass the cache."""
    machine = memferry.machine()
    largest = min(max(4 * machine.cache_size, 256 * _MIB), machine.available_memory() // 4)
    dst, src = (memferry.empty(largest, "u1", prefault=True) for _ in range(2))

    def rate(size: int, threads: int, *, non_temporal: bool) -> float:
        repeats = max(1, 128 * _MIB // size)
        times = (
            _core.time_cpu_copy(dst[:size], src[:size], threads, non_temporal, repeats) for _ in range(5)
        )
        return size / statistics.median(times)

    with display.progress(animated=False) as bar:
        counts = sorted({min(2**power, machine.threads) for power in range(7)})
        rates = {
            count: rate(largest, count, non_temporal=True)
            for count in bar.track(counts, description="threads")
        }
        threads = min(count for count, speed in rates.items() if speed >= 0.95 * max(rates.values()))
        non_temporal_from = 2 * largest
        sizes = [largest >> shift for shift in range(20) if largest >> shift >= 2 * _MIB]
        for size in bar.track(sizes, description="sizes"):
            # A cached copy leaves its bytes at hand for their reader, so bypassing must clearly win.
            if rate(size, threads, non_temporal=True) < 1.1 * rate(size, threads, non_temporal=False):
                break
            non_temporal_from = size
    return {
        "cpu.threads": threads,
        "cpu.non_temporal_from": non_temporal_from,
        "cpu.bandwidth": rates[threads],
    }
