// The time by the kernel's ticks.
#pragma once

#include <chrono>
#include <ctime>

namespace memferry::detail {

/// Cheaper to read than Clock, and it moves in step with the times that files are stamped with.
inline std::chrono::nanoseconds coarse_now() noexcept {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace memferry::detail
