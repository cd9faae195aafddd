// How many cores a process should use, given how long the kernel keeps its threads waiting for one.
// Processes that each do this share a machine with no daemon between them.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>

#include "memferry/base/park.hpp"

namespace memferry::flow {

/// Any thread may call any member.
class CoreShare {
 public:
  /// Of `cores`, those to use now.
  [[nodiscard]] unsigned allowed(unsigned cores) const noexcept {
    return cores - std::min(given_up_.load(std::memory_order_relaxed), cores - 1);
  }

  /// Learns that a busy thread has lately spent the share `waited` of its time waiting for a core.
  void observe(Deadline now, double waited, unsigned cores) {
    const std::lock_guard lock(mutex_);
    const unsigned in_use = allowed(cores);
    if (now - std::exchange(observed_, now) > kLeastPatience) crowded_ = 0;
    crowded_ = waited > kCrowded ? crowded_ + 1 : 0;
    if (crowded_ > 2 * in_use && in_use > 1) {
      // Cores that were only just taken back are left alone for longer next time.
      patience_ =
          now - changed_ < 3 * kLeastPatience ? std::min(patience_ * 2, kMostPatience) : kLeastPatience;
      change(now, cores - std::clamp(static_cast<unsigned>(in_use * (1 - waited)), 1U, in_use - 1));
      next_try_ = now + patience_;
    } else if (crowded_ == 0 && in_use < cores && now >= next_try_) {
      change(now, cores - std::min(cores, in_use + std::max(1U, in_use / 2)));
      next_try_ = now + kLeastPatience;
    }
  }

 private:
  static constexpr double kCrowded = 0.25;
  static constexpr std::chrono::milliseconds kLeastPatience{40}, kMostPatience{320};

  void change(Deadline now, unsigned given_up) noexcept {
    given_up_.store(given_up, std::memory_order_relaxed);
    changed_ = now;
    crowded_ = 0;
  }

  std::atomic<unsigned> given_up_{0};
  std::mutex mutex_;
  unsigned crowded_ = 0;  // Observations in a row.
  Deadline observed_, changed_, next_try_;
  std::chrono::milliseconds patience_ = kLeastPatience;
};

}  // namespace memferry::flow
