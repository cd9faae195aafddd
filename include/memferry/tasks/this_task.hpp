/// What a task can ask and do about itself. Each also works in a plain thread.
///
/// To wait for something of your own, use park() and wake(). A task that another task wakes runs next on
/// the waker's worker, where its data is warm, unless the waker goes on for long and another worker is idle.
#pragma once

#include <optional>

#include "memferry/base/park.hpp"

namespace memferry::this_task {

/// The number of the worker that runs the caller, or nothing in a plain thread. A wait may change it.
[[nodiscard]] std::optional<unsigned> worker() noexcept;

/// Whether the caller's worker has other tasks to run, or is no longer active. If so, a task should yield
/// or park where it would have spun. It costs a few loads, and is false in a plain thread.
[[nodiscard]] bool others_wait() noexcept;

/// Lets another waiting task run, of any priority, if there is one. A plain thread yields its CPU.
void yield();

void sleep_until(Deadline deadline);
void sleep_for(Clock::duration time);

}  // namespace memferry::this_task
