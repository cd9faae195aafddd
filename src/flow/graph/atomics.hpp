// All that the workers of a graph use to agree with each other. The model checker in tests/flow/model/
// compiles the same sources with its own copy of this file.
#pragma once

#include <atomic>
#include <mutex>

#include "base/spin.hpp"
#include "memferry/flow/executor.hpp"

namespace memferry::flow {

template <class Word>
using Atomic = std::atomic<Word>;
using Mutex = std::mutex;

inline void fence() noexcept { full_fence(); }

/// On x86, an atomic exchange is a full fence already.
inline void fence_after_exchange() noexcept {
#if defined(__x86_64__)
  std::atomic_signal_fence(std::memory_order_seq_cst);
#else
  full_fence();
#endif
}

inline void park_on(Executor& executor, const ParkWord& word, std::uint32_t expected) {
  executor.park(word, expected);
}
inline void wake_on(Executor& executor, const ParkWord& word) noexcept { executor.wake(word); }

}  // namespace memferry::flow
