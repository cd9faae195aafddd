#pragma once

#include "memferry/memory/place_guard.hpp"

namespace memferry::tasks {

/// Sets the caller's PlaceGuard aside, for memory that may outlive its arena and for other tasks' code.
class Unguarded {
 public:
  Unguarded() = default;
  Unguarded(const Unguarded&) = delete;
  Unguarded& operator=(const Unguarded&) = delete;
  ~Unguarded() {
    if (guard_ != 0) detail::exchange_guard(guard_);
  }

 private:
  detail::HeapNumber guard_ = detail::exchange_guard(0);
};

}  // namespace memferry::tasks
