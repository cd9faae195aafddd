// What two cores of this machine really take, for checking the model against.
#pragma once

#include <cstdint>
#include <string_view>

namespace bench::vlink {

inline constexpr std::size_t kMeasuredCapacity = 1024;

enum class Pattern { round_trip, stream };

/// Times are in seconds.
struct Sample {
  double cycle;       ///< A dependent addition.
  double pause;       ///< memferry::relax.
  double atomic;      ///< A compare-and-swap on a line that the core owns.
  double transfer;    ///< A load of a line that the other core wrote last.
  double overlapped;  ///< One of many such loads that do not depend on each other.
  bool migrates;      ///< That load takes the line from the writer.
  double queue;       ///< A round trip or a message.
};

/// Times `count` round trips or messages on "lock-free", "locked" or "channel". A virtual machine's cores
/// move, so it tries again if the transfer's time has changed meanwhile.
[[nodiscard]] Sample measure(std::string_view queue, Pattern pattern, std::uint64_t count);

}  // namespace bench::vlink
