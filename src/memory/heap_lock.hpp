// What makes the heaps' slow paths safe to run from inside malloc.
#pragma once

#include <mutex>
#include <utility>

#include "memferry/memory/detail/heaps.hpp"

namespace memferry {

/// A guard with no heap. A call that reaches it turns it into kUnplaced, which shows whose malloc that was.
inline constexpr detail::HeapNumber kProbeHeap = detail::kHeaps + 1;

/// While it lives, malloc on this thread stays out of the heaps. Do not park under it.
class Unplaced {
 public:
  Unplaced() noexcept : outer_(std::exchange(detail::thread_guard, detail::kUnplaced)) {}
  Unplaced(const Unplaced&) = delete;
  ~Unplaced() { detail::thread_guard = outer_; }

 private:
  detail::HeapNumber outer_;
};

/// The one lock of all heaps, which a fork takes too. Free no block of a heap under it.
class HeapLock {
 public:
  HeapLock() = default;

  static inline std::mutex mutex;

 private:
  Unplaced unplaced_;
  std::lock_guard<std::mutex> held_{mutex};
};

}  // namespace memferry
