#include "move/file/fork_gate.hpp"

#include <pthread.h>

#include "memferry/base/park.hpp"

namespace memferry::file_engine {
namespace {

// The low bits count delays, and the high bits waiting forks.
constexpr std::uint32_t kOneFork = 1U << 16;
ParkWord gate{0};

void before_fork() {
  const KeepThread while_forking;
  gate += kOneFork;
  for (std::uint32_t seen = gate; seen % kOneFork != 0; seen = gate) park(gate, seen);
}

void in_parent() {
  gate -= kOneFork;
  wake(gate);
}

[[maybe_unused]] const int kRegistered = pthread_atfork(before_fork, in_parent, [] { gate = 0; });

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

}  // namespace memferry::file_engine
