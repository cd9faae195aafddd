// The small tools of code that waits without the kernel.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "memferry/base/park.hpp"

namespace memferry {

/// Orders the stores before it with the loads after it.
inline void full_fence() noexcept {
#if defined(__SANITIZE_THREAD__)
  __sync_synchronize();  // GCC refuses the standard fence here. No data is published through this one.
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

[[nodiscard]] inline std::size_t hash_address(const void* address, unsigned bits) noexcept {
  return (reinterpret_cast<std::uintptr_t>(address) * 0x9e3779b97f4a7c15U) >> (64 - bits);
}

/// For a few instructions that never wait.
class SpinLock {
 public:
  void lock() noexcept {
    for (unsigned turns = 0; held_.exchange(true, std::memory_order_acquire);) {
      while (held_.load(std::memory_order_relaxed)) {
        // By then, the holder has probably lost its CPU.
        ++turns < 200 ? relax() : static_cast<void>(sched_yield());
      }
    }
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace memferry
