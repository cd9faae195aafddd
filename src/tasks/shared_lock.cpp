#include "memferry/tasks/detail/shared_lock.hpp"

#include <hwy/cache_control.h>

namespace memferry::detail {

void SharedLock::lock_contended() {
  while ((word_.fetch_or(kWriter, std::memory_order_acquire) & kWriter) != 0) await_none_of(kWriter);
  await_none_of(~(kWriter | kParked));
}

void SharedLock::lock_shared_contended() {
  do {
    unlock_shared();
    await_none_of(kWriter);
  } while ((word_.fetch_add(kReader, std::memory_order_acquire) & kWriter) != 0);
}

void SharedLock::await_none_of(std::uint32_t bits) {
  constexpr int kSpins = 200;
  for (int turn = 0; (word_.load(std::memory_order_acquire) & bits) != 0; turn = std::min(turn + 1, kSpins)) {
    if (turn < kSpins) {
      hwy::Pause();
    } else if (const std::uint32_t seen = word_.fetch_or(kParked) | kParked; (seen & bits) != 0) {
      park(word_, seen);
    }
  }
}

void SharedLock::wake_all() noexcept {
  word_.fetch_and(~kParked);
  wake(word_);
}

}  // namespace memferry::detail
