/// A mutex and a condition variable that tasks and threads can share. A task that waits frees its worker.
#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <mutex>

#include "memferry/base/park.hpp"

namespace memferry {

/// As std::mutex, but a task may hold it across a wait. It is neither recursive nor fair.
class Mutex {
 public:
  void lock() {
    if (!try_lock()) lock_contended();
  }

  [[nodiscard]] bool try_lock() noexcept {
    std::uint32_t free = kFree;
    return word_.compare_exchange_strong(free, kHeld, std::memory_order_acquire, std::memory_order_relaxed);
  }

  void unlock() noexcept {
    if (word_.exchange(kFree, std::memory_order_release) == kAwaited) wake(word_, 1);
  }

 private:
  void lock_contended();

  enum : std::uint32_t { kFree, kHeld, kAwaited };
  ParkWord word_{kFree};
};

/// As std::condition_variable, for a Mutex. It may be destroyed once all its waiters have been notified.
class ConditionVariable {
 public:
  ~ConditionVariable();

  /// Unlocks, waits for a notification or `deadline`, and locks again. May return early.
  void wait(std::unique_lock<Mutex>& lock, Deadline deadline = kNever);

  /// Waits until `ready()` holds. Returns false if `deadline` came first.
  template <std::predicate Predicate>
  bool wait(std::unique_lock<Mutex>& lock, Predicate ready, Deadline deadline = kNever) {
    while (!ready()) {
      if (deadline != kNever && Clock::now() >= deadline) return false;
      wait(lock, deadline);
    }
    return true;
  }

  void notify_one() noexcept { notify(1); }
  void notify_all() noexcept { notify(INT32_MAX); }

 private:
  void notify(int count) noexcept {
    if (waiters_.load(std::memory_order_relaxed) == 0) return;
    changes_.fetch_add(1, std::memory_order_relaxed);
    wake(changes_, count);
  }

  ParkWord changes_{0};
  std::atomic<std::uint32_t> waiters_{0};
};

}  // namespace memferry
