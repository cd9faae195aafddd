#pragma once

#include "memferry/base/park.hpp"

namespace memferry {

/// Wakes threads that wait for a change of state which a lock guards, like a condition variable.
class Condition {
 public:
  /// Unlocks, parks until `ready()` holds, and locks again.
  template <class Lock, class Predicate>
  void wait(Lock& lock, Predicate ready) {
    while (!ready()) {
      const std::uint32_t seen = changes_.load(std::memory_order_relaxed);
      waiters_.fetch_add(1, std::memory_order_relaxed);
      lock.unlock();
      park(changes_, seen);
      lock.lock();
      waiters_.fetch_sub(1, std::memory_order_relaxed);
    }
  }

  /// Call it after changing the state under the lock.
  void notify(int count = INT32_MAX) noexcept {
    if (waiters_.load(std::memory_order_relaxed) == 0) return;
    changes_.fetch_add(1, std::memory_order_relaxed);
    wake(changes_, count);
  }

 private:
  ParkWord changes_{0};
  std::atomic<int> waiters_{0};
};

}  // namespace memferry
