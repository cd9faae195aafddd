#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "memferry/base/park.hpp"

namespace memferry::detail {

/// Measures the bandwidth of batches that may overlap: the bytes that ended, over the time in which any
/// was under way. It has no lock.
class Meter {
 public:
  struct Sample {
    double bandwidth;
    Clock::duration busy;
  };

  void began(Deadline now) noexcept {
    if (batches_++ == 0) counted_until_ = now;
  }

  /// Gives a sample, and starts the next, once at least `enough` bytes have ended.
  [[nodiscard]] std::optional<Sample> ended(std::uint64_t bytes, Deadline now,
                                            std::uint64_t enough) noexcept {
    --batches_;
    now = std::max(now, counted_until_);
    busy_ += now - std::exchange(counted_until_, now);
    bytes_ += bytes;
    if (bytes_ < enough || busy_ == Clock::duration{}) return std::nullopt;
    const Sample sample{static_cast<double>(bytes_) / std::chrono::duration<double>(busy_).count(), busy_};
    discard();
    return sample;
  }

  /// Forgets the sample that is being taken.
  void discard() noexcept {
    busy_ = {};
    bytes_ = 0;
  }

 private:
  std::size_t batches_ = 0;
  Deadline counted_until_{};
  Clock::duration busy_{};
  std::uint64_t bytes_ = 0;
};

}  // namespace memferry::detail
