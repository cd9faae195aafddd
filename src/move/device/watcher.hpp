// Turns markers into callbacks. The drivers' own may not call the driver, and do not come after a failure.
#pragma once

#include <utility>

#include "move/device/backend.hpp"

namespace memferry::device {

/// Names a queue, whose markers are reached in order: its context, and its handle there.
using QueueKey = std::pair<const void*, const void*>;

/// Calls `done` once `marker`, which may be null, is reached. Each queue with markers pending has a thread
/// that sleeps on the oldest, so a slow queue holds up no other.
void watch(QueueKey queue, std::unique_ptr<Marker> marker, Done done) noexcept;

/// Runs `enqueue`, and calls `done` once whatever it put on `queue` has ended, even if it threw halfway.
/// If `eager`, the caller spins for some microseconds, to call `done` itself and save two wake-ups.
void run_on(Queue& queue, const std::function<void()>& enqueue, Done done, bool eager = false) noexcept;

}  // namespace memferry::device
