/// How the ends of a Channel sleep, wake and take turns.
#pragma once

#include <algorithm>

#include "memferry/flow/detail/channel_policy.hpp"

namespace memferry::detail {

/// CPUs fetch cache lines in pairs, so what different threads write lies this far apart.
inline constexpr std::size_t kApart = 128;

/// The deadline of a call that does not wait.
inline constexpr Deadline kAtOnce{};

/// Those who wait for one condition.
///
/// A waker makes the condition true and then looks for sleepers; a sleeper announces itself and then looks
/// at the condition. Both need a fence in between. While nobody sleeps, the sleeper pays for both with a
/// heavy fence. Once somebody has, wakers fence for themselves for a while, which makes further sleeps cheap.
///
/// A waker wakes one sleeper, who either announces itself again or wakes the next as it leaves.
template <class Policy>
class Sleepers {
 public:
  /// Call it after each change that may make the condition true.
  [[gnu::always_inline]] void notify() noexcept {
    Policy::light_fence();
    if ((state_.load(std::memory_order_relaxed) & (kAsleep | kWakersFence)) != 0) [[unlikely]] {
      fence_and_wake(false);
    }
  }

  /// Calls `ready` until it is true. Returns false if `deadline` came first.
  template <class Ready>
  bool wait(Ready ready, Deadline deadline, std::uint64_t streak) {
    if (deadline == kAtOnce) return false;
    for (typename Policy::Spinner spinner(streak); spinner.pause(deadline);) {
      if (ready()) return true;
    }
    if (has_passed(deadline)) return ready();
    const Stay stay(*this);
    while (true) {
      const std::uint32_t announced = announce();
      if (ready()) return true;
      if (has_passed(deadline)) return false;
      Policy::park(state_, announced, deadline);
    }
  }

  [[nodiscard]] static bool has_passed(Deadline deadline) noexcept {
    return deadline != kNever && Policy::now() >= deadline;
  }

 private:
  // The bits above these two count the wakers' fences, so no value of the state comes back soon.
  static constexpr std::uint32_t kAsleep = 1, kWakersFence = 2, kOneFence = 4;

  struct Stay {
    explicit Stay(Sleepers& among) noexcept : sleepers(among) { sleepers.count_.fetch_add(1); }
    Stay(const Stay&) = delete;
    ~Stay() {
      if (sleepers.count_.fetch_add(-1) > 1) sleepers.fence_and_wake(true);
    }
    Sleepers& sleepers;
  };

  std::uint32_t announce() noexcept {
    const std::uint32_t announced = state_.fetch_or(kAsleep) | kAsleep;
    if ((announced & kWakersFence) != 0) return announced;
    Policy::heavy_fence();
    // Only if the state is unchanged has every waker since that fence seen a bit set.
    std::uint32_t expected = announced;
    const bool unchanged = state_.compare_exchange_strong(expected, announced | kWakersFence);
    return unchanged ? announced | kWakersFence : announced;
  }

  [[gnu::noinline]] void fence_and_wake(bool regardless) noexcept {
    std::uint32_t before = state_.load(std::memory_order_relaxed), after = 0;
    do {
      after = (before + kOneFence) & ~kAsleep;
      const bool calm = (before & kAsleep) == 0 && after / kOneFence % Policy::kFencesAfterSleep == 0;
      if (calm && Policy::has_heavy_fence()) after &= ~kWakersFence;
    } while (!state_.compare_exchange_strong(before, after));
    if (regardless || (before & kAsleep) != 0) Policy::wake(state_, 1);
  }

  typename Policy::template Atomic<std::uint32_t> state_{Policy::has_heavy_fence() ? 0 : kWakersFence};
  typename Policy::template Atomic<std::int32_t> count_{0};
};

/// The right to act as the consumer of a ring that has no other.
struct OnlyConsumer {
  static bool try_take() noexcept { return true; }
  static bool take(Deadline /*deadline*/, auto /*is_pointless*/) noexcept { return true; }
  static void lend() noexcept {}
  static void end_loan() noexcept {}
  static void give_back() noexcept {}
};

/// The same for a producer, who shows when it is in a call. Only a heavy fence makes is_taken() current.
template <class Policy>
class alignas(kApart) OnlyProducer {
 public:
  bool try_take() noexcept {
    fences_ ? taken_.store(1) : taken_.store(1, std::memory_order_relaxed);
    Policy::light_fence();
    return true;
  }
  bool take(Deadline /*deadline*/, auto /*is_pointless*/) noexcept { return try_take(); }
  static void lend() noexcept {}
  static void end_loan() noexcept {}
  static void interrupt() noexcept {}
  void give_back() noexcept { taken_.store(0, std::memory_order_release); }
  [[nodiscard]] bool is_taken() const noexcept { return taken_.load() != 0; }

 private:
  typename Policy::template Atomic<std::uint32_t> taken_{0};
  const bool fences_ = !Policy::has_heavy_fence();
};

/// That right, where several threads take turns.
template <class Policy>
class alignas(kApart) Turn {
 public:
  bool try_take() noexcept { return taken_.exchange(1) == 0; }

  /// Gives up at `deadline` only while the turn is lent, so a call never fails just for meeting another.
  /// Also gives up if `is_pointless()`, which it asks again after interrupt().
  bool take(Deadline deadline, auto is_pointless) {
    if (try_take()) return true;
    bool got_it = false;
    const auto settled = [&] {
      got_it = taken_.load(std::memory_order_relaxed) == 0 && try_take();
      return got_it || is_pointless();
    };
    while (lent_.load(std::memory_order_relaxed) == 0 || !Sleepers<Policy>::has_passed(deadline)) {
      const Deadline look_again = std::max(deadline, Policy::now() + std::chrono::milliseconds(1));
      if (waiting_.wait(settled, look_again, Policy::kContended)) return got_it;
    }
    return false;
  }

  void interrupt() noexcept { waiting_.notify(); }

  /// Says that the program holds the turn, for as long as it likes.
  void lend() noexcept { lent_.store(1, std::memory_order_relaxed); }
  void end_loan() noexcept { lent_.store(0, std::memory_order_relaxed); }

  [[gnu::always_inline]] void give_back() noexcept {
    taken_.store(0, std::memory_order_release);
    waiting_.notify();
  }

  [[nodiscard]] bool is_taken() const noexcept { return taken_.load() != 0; }

 private:
  typename Policy::template Atomic<std::uint32_t> taken_{0}, lent_{0};
  Sleepers<Policy> waiting_;
};

}  // namespace memferry::detail
