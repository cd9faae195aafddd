#pragma once

#include "memferry/base/park.hpp"

namespace memferry::detail {

/// As std::shared_mutex, in one word, for short sections. A task that waits frees its worker.
/// A waiting writer keeps new readers out. It must outlive every call of unlock.
class SharedLock {
 public:
  void lock() {
    std::uint32_t free = 0;
    if (!word_.compare_exchange_strong(free, kWriter, std::memory_order_acquire)) lock_contended();
  }

  void lock_shared() {
    if ((word_.fetch_add(kReader, std::memory_order_acquire) & kWriter) != 0) lock_shared_contended();
  }

  void unlock() noexcept { leave(kWriter); }
  void unlock_shared() noexcept { leave(kReader); }

 private:
  enum : std::uint32_t { kWriter = 1, kParked = 2, kReader = 4 };

  void leave(std::uint32_t share) noexcept {
    if ((word_.fetch_sub(share, std::memory_order_release) & kParked) != 0) wake_all();
  }

  void lock_contended();
  void lock_shared_contended();
  void await_none_of(std::uint32_t bits);
  void wake_all() noexcept;

  ParkWord word_{0};
};

}  // namespace memferry::detail
