// A fork during a direct read into private memory can lose the bytes read (open(2)). So fork waits for
// the system calls under way, and new ones wait for the fork.
#pragma once

namespace memferry::file_engine {

/// While one exists, no thread forks. Its constructor waits for a fork that has begun.
class ForkDelay {
 public:
  ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay();

  /// Whether a fork is waiting, so that the holder should start no more.
  [[nodiscard]] static bool fork_waits() noexcept;
};

}  // namespace memferry::file_engine
