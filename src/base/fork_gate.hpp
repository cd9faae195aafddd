// A fork during a direct read into private memory can lose the bytes read (open(2)). So fork waits for
// the system calls under way, and new ones wait for the fork.
#pragma once

namespace memferry {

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

/// pthread_atfork for a `before` that takes a lock. The fork waits for every ForkDelay first, since the
/// holder of one may need that lock. Returns 0 or an errno value.
int lock_across_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

}  // namespace memferry
