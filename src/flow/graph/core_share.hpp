// How many cores a process should use, given how long the kernel keeps its threads waiting for one.
// Processes that each do this share a machine with no daemon between them.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "memferry/base/park.hpp"

namespace memferry::flow {

/// Any thread may call any member.
class CoreShare {
 public:
  /// Of `cores`, those to use now.
  [[nodiscard]] unsigned allowed(unsigned cores) const noexcept {
    return cores - std::min(given_up_.load(std::memory_order_relaxed), cores - 1);
  }

  /// Learns that a busy thread has lately spent the share `waited` of its time waiting for a core, and how
  /// many threads of the whole machine could run just now.
  void observe(Deadline now, double waited, unsigned runnable, unsigned cores) {
    const std::lock_guard lock(mutex_);
    const unsigned in_use = allowed(cores);
    if (now - std::exchange(observed_, now) > kLeastPatience) tally_ = {};
    if (waited <= kCrowded && in_use < cores && (now >= next_try_ || runnable <= in_use)) {
      change(now, cores - std::min(cores, in_use + std::max(1U, in_use / 2)));
      next_try_ = now + kLeastPatience;
      return;
    }
    tally_.waited += waited;
    tally_.crowded += waited > kCrowded ? 1 : 0;
    if (++tally_.all < kObservationsEach * in_use) return;
    // Linux may leave some threads a core each while the others share theirs.
    const Tally tally = std::exchange(tally_, {});
    if (tally.crowded * 2 < tally.all || in_use == 1) return;
    // Cores that were only just taken back are left alone for longer next time.
    patience_ = now - changed_ < 3 * kLeastPatience ? std::min(patience_ * 2, kMostPatience) : kLeastPatience;
    const auto had = static_cast<unsigned>(in_use * (1 - tally.waited / tally.all));
    change(now, cores - std::clamp(had, 1U, in_use - 1));
    next_try_ = now + patience_;
  }

 private:
  struct Tally {
    unsigned all, crowded;
    double waited;
  };

  static constexpr double kCrowded = 0.25;
  static constexpr unsigned kObservationsEach = 3;
  static constexpr std::chrono::milliseconds kLeastPatience{40}, kMostPatience{320};

  void change(Deadline now, unsigned given_up) noexcept {
    given_up_.store(given_up, std::memory_order_relaxed);
    changed_ = now;
    tally_ = {};
  }

  std::atomic<unsigned> given_up_{0};
  std::mutex mutex_;
  Tally tally_{};
  Deadline observed_, changed_, next_try_;
  std::chrono::milliseconds patience_ = kLeastPatience;
};

}  // namespace memferry::flow
