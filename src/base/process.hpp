// State and threads that stay sound across fork and exit.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#include "memferry/base/detail/fork.hpp"

namespace memferry {

/// A thread that takes no signals, so the program's handlers run on its own threads.
[[nodiscard]] std::thread start_thread(const char* name, std::function<void()> work);

/// One T a process, made on first use. A forked child makes its own, since the parent's may be locked
/// by a thread that is gone. None is ever destroyed, so threads may use it while the process exits.
/// Threads that race may each construct a T; one is kept.
template <class T>
class PerProcess {
 public:
  T& get() {
    Slot* slot = slot_.load(std::memory_order_acquire);
    if (slot != nullptr && slot->forks == detail::fork_count()) return slot->value;
    auto fresh = std::make_unique<Slot>();
    fresh->parent = slot;
    if (slot_.compare_exchange_strong(slot, fresh.get(), std::memory_order_acq_rel)) slot = fresh.release();
    return slot->value;
  }

  /// For an owner that fails to be built, before any other thread or process has seen it.
  void abandon() noexcept { delete slot_.exchange(nullptr); }

 private:
  struct Slot {
    std::uint32_t forks = detail::fork_count();
    Slot* parent = nullptr;  // Keeps the parent's value reachable for leak checkers.
    T value;
  };
  std::atomic<Slot*> slot_{nullptr};
};

}  // namespace memferry
