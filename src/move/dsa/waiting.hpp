// Waiting for a device that gives a program no interrupt: watch a record if the answer is due within
// microseconds, and otherwise sleep until it should be.
#pragma once

#include <algorithm>

#include "memferry/base/park.hpp"
#include "memferry/base/size.hpp"
#include "move/dsa/descriptors.hpp"
#include "move/dsa/instructions.hpp"

namespace memferry::dsa {

/// Bytes a second through one device, which its link to the fabric limits.
inline constexpr double kDeviceBandwidth = 30.0 * GiB;

struct Pause {
  bool watch = false;  ///< Else sleep.
  Clock::duration length{};
};

/// How to wait for `bytes`, when the device has been `silent` for so long already.
constexpr Pause pause_for(std::uint64_t bytes, Clock::duration silent) noexcept {
  using namespace std::chrono_literals;
  constexpr Clock::duration kLongestWatch = 10us, kLongestSleep = 5ms;
  const auto expected = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(static_cast<double>(bytes) / kDeviceBandwidth));
  if (expected < kLongestWatch && silent < kLongestWatch) return {true, kLongestWatch - silent};
  // Once the answer is overdue, each sleep adds a quarter to the wait.
  return {false, std::clamp(std::max(expected - silent, silent / 4), kLongestWatch, kLongestSleep)};
}

// Not a function's static, whose guard a fork could leave locked.
inline const bool has_umwait = cpu_has(Feature::waitpkg);

/// Pauses, but no longer than `word` holds `seen` or, when watching, than `record` is blank.
inline void wait_out(Pause pause, const Record* record, const ParkWord& word, std::uint32_t seen) {
  const Deadline until = Clock::now() + pause.length;
  if (!pause.watch || record == nullptr) return park(word, seen, until);
  while (record->code() == DSA_COMP_NONE && word.load(std::memory_order_relaxed) == seen &&
         Clock::now() < until) {
    has_umwait ? run_umwait(record->status) : relax();
  }
}

}  // namespace memferry::dsa
