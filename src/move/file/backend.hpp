// The two ways to run a CallQueue's system calls.
#pragma once

#include <memory>

#include "move/file/call_queue.hpp"

namespace memferry::file_engine {

/// Destroy it only when the queue is empty.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Says that the queue has new calls.
  virtual void notify() noexcept = 0;
};

/// Why io_uring cannot be used here, or nothing if it can.
[[nodiscard]] std::optional<std::string> why_no_io_uring();

/// One thread with a deep io_uring. Throws if it cannot start.
[[nodiscard]] std::unique_ptr<Backend> start_ring(CallQueue& queue);

/// Threads that block in pread and pwrite.
[[nodiscard]] std::unique_ptr<Backend> start_blocking_threads(CallQueue& queue);

}  // namespace memferry::file_engine
