#include "base/fork_gate.hpp"

#include <pthread.h>

#include "memferry/base/park.hpp"

namespace memferry {
namespace {

// The low bits count delays, and the high bits waiting forks.
constexpr std::uint32_t kOneFork = 1U << 16;
ParkWord gate{0};

void close_gate() {
  const KeepThread while_forking;
  gate += kOneFork;
  for (std::uint32_t seen = gate; seen % kOneFork != 0; seen = gate) park(gate, seen);
}

void open_gate() {
  gate -= kOneFork;
  wake(gate);
}

[[maybe_unused]] const int kGateAroundFork = pthread_atfork(close_gate, open_gate, [] { gate = 0; });

}  // namespace

ForkDelay::ForkDelay() {
  for (std::uint32_t seen = gate;; seen = gate) {
    if (seen >= kOneFork) {
      park(gate, seen);
    } else if (gate.compare_exchange_weak(seen, seen + 1)) {
      return;
    }
  }
}

ForkDelay::~ForkDelay() {
  if (--gate >= kOneFork) wake(gate);
}

bool ForkDelay::fork_waits() noexcept { return gate >= kOneFork; }

int lock_across_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  // The last to register runs first. One fork may close the gate several times.
  const int code = pthread_atfork(before, in_parent, in_child);
  return code != 0 ? code : pthread_atfork(close_gate, open_gate, nullptr);
}

}  // namespace memferry
