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
    if (guard_ != nullptr) detail::exchange_guard(guard_);
  }

 private:
  void* guard_ = detail::exchange_guard(nullptr);
};

}  // namespace memferry::tasks
