#pragma once

namespace memferry::detail {

/// Makes `next` the calling thread's innermost guard, and returns the one that was. Null is no guard.
/// A scheduler calls it at each switch, so that a guard follows its task.
void* exchange_guard(void* next) noexcept;

}  // namespace memferry::detail
