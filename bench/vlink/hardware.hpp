// What two cores of this machine really take, for checking the model against.
#pragma once

#include <cstdint>
#include <string_view>

namespace bench::vlink {

inline constexpr std::size_t kMeasuredCapacity = 1024;

/// In seconds.
struct Latencies {
  double cycle;     ///< Of a dependent addition.
  double pause;     ///< memferry::relax.
  double atomic;    ///< A compare-and-swap on a line that the core owns.
  double transfer;  ///< A load of a line that the other core wrote last.
};

enum class Pattern { round_trip, stream };

[[nodiscard]] Latencies measure_latencies();

/// The seconds for each of `count` round trips or messages. `queue` is "lock-free", "locked" or "channel".
[[nodiscard]] double measure_queue(std::string_view queue, Pattern pattern, std::uint64_t count);

}  // namespace bench::vlink
