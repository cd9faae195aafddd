// When to push speculatively. The arithmetic is that of ../rtl/vlink_learn.sv and vlink_predict.sv.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "settings.hpp"

namespace memferry::vlink::twin {

/// What one registration remembers of its pushes. Times are cycles modulo 2^32.
class History {
 public:
  void learn(const RouterSettings& settings, std::uint32_t now, bool accepted) {
    const unsigned interval = since_fill(now);
    unsigned delay = delay_;
    switch (settings.predictor) {
      case Predictor::zero_delay:
        break;
      case Predictor::adaptive:
        delay = accepted ? delay / 2 : std::max(delay * 2, 1U);
        break;
      case Predictor::tuned:
        if (accepted) {
          delay = left_of(interval, settings.tau);
          deadline_ = std::min(interval + settings.zeta, settings.max_delay);
        } else {
          delay = delay < deadline_ ? delay + settings.delta : delay << settings.alpha;
        }
        break;
      case Predictor::paced:
        if (accepted) delay = next_pace(settings, interval);
        break;
    }
    delay_ = std::min(delay, settings.max_delay);
    if (accepted) retried_ = failed_;
    failed_ = !accepted;
    if (!accepted) return;
    fills_ = std::min(fills_ + 1, kMaxFills);
    last_fill_ = now;
  }

  /// How many cycles a line that is ready now should wait.
  [[nodiscard]] unsigned wait(const RouterSettings& settings, std::uint32_t now) const {
    return std::min(unbounded_wait(settings, now), settings.max_delay);
  }

 private:
  static constexpr unsigned kMaxFills = 15;
  static constexpr std::uint32_t kMaxCycles = 0xffff;

  static unsigned left_of(unsigned whole, unsigned part) { return whole - std::min(whole, part); }

  [[nodiscard]] unsigned since_fill(std::uint32_t now) const {
    return std::min(now - last_fill_, kMaxCycles);
  }

  [[nodiscard]] unsigned next_pace(const RouterSettings& settings, unsigned interval) const {
    // One retried line may be a pause between bursts. It takes two in a row to start a pace.
    if (failed_ && delay_ == 0 && !retried_) return 0;
    if (failed_) return std::min(interval, 2 * delay_ + settings.step);
    // After a gap with nothing to push, the consumer has had time to empty its ring.
    if (interval > 2 * delay_ + settings.retry) return 0;
    return left_of(delay_, (delay_ >> settings.haste) + 1);
  }

  [[nodiscard]] unsigned unbounded_wait(const RouterSettings& settings, std::uint32_t now) const {
    const unsigned elapsed = since_fill(now);
    switch (settings.predictor) {
      case Predictor::zero_delay:
        return 0;
      case Predictor::adaptive:
        return delay_;
      case Predictor::paced:
        return failed_ ? std::max(settings.retry, elapsed >> settings.patience) : left_of(delay_, elapsed);
      case Predictor::tuned:
        break;
    }
    if (fills_ < settings.beta) return failed_ ? settings.delta : 0;
    const unsigned halved = delay_ >> (std::popcount((delay_ ^ now) & kMaxCycles) & 1);
    if (elapsed < halved) return halved - elapsed;
    if (elapsed < delay_) return delay_ - elapsed;
    if (!failed_) return 0;
    return elapsed < deadline_ ? settings.delta : delay_;
  }

  std::uint32_t last_fill_ = 0;
  unsigned delay_ = 0;
  unsigned deadline_ = 0;
  unsigned fills_ = 0;
  bool retried_ = false;  // The last accepted line had been rejected first.
  bool failed_ = false;
};

}  // namespace memferry::vlink::twin
