// Finds out by trying whether a chain of small kernels is faster on one core or spread over several.
// Their own times cannot tell, since what it costs to share data between cores is not in them.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "memferry/base/park.hpp"

namespace memferry::flow {

/// A *try* times the other way between two timings of the kept one, so a drift in the work cancels out.
class Trial {
 public:
  /// It wants a report about this often.
  static constexpr std::chrono::microseconds kBetweenReports{100};

  /// Messages that come further apart than `longest_period` are always worth spreading.
  explicit Trial(std::chrono::nanoseconds longest_period) noexcept
      : least_rate_(1 / static_cast<double>(longest_period.count())) {}

  /// Learns that `done` messages have got under way by `now`, and whether any of the latest came out of a
  /// queue. Returns whether one_core() has changed.
  bool observe(Deadline now, std::uint64_t done, bool queues_move) noexcept;

  [[nodiscard]] bool one_core() const noexcept { return one_core_; }

 private:
  enum class Phase { opening, settling, timing };
  enum class Step { keeping, trying, checking };

  bool judge(Deadline now, double rate) noexcept;
  bool conclude(Deadline now, double rate) noexcept;
  bool change() noexcept;

  const double least_rate_;     // All rates are messages a nanosecond.
  double kept_rate_ = 0;        // Lately. 0 if unknown.
  double tried_rate_ = 0;       // In the latest try.
  double alarming_rate_ = 0;    // Below this, the next try does not wait.
  std::optional<double> lead_;  // Of spreading: the logarithm of a ratio of rates, smoothed over the tries.
  Phase phase_ = Phase::opening;
  Step step_ = Step::keeping;
  Deadline began_, next_try_;
  std::uint64_t done_before_ = 0;
  std::chrono::nanoseconds patience_{};
  bool one_core_ = false;
};

}  // namespace memferry::flow
