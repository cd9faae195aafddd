#include "memferry/base/park.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

namespace memferry {
namespace {

// About what a sleep and a wake-up cost together.
constexpr auto kSpinTime = std::chrono::microseconds(4);

std::atomic<Parker*> process_parker{nullptr};
thread_local Parker* thread_parker = nullptr;

}  // namespace

void park(const ParkWord& word, std::uint32_t expected, Deadline deadline) {
  if (thread_parker != nullptr) return thread_parker->park(word, expected, deadline);
  const auto nanoseconds = std::chrono::nanoseconds(deadline.time_since_epoch()).count();
  const timespec until{.tv_sec = nanoseconds / 1'000'000'000, .tv_nsec = nanoseconds % 1'000'000'000};
  // The bitset form takes an absolute time on the monotonic clock.
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET_PRIVATE, expected, deadline == kNever ? nullptr : &until,
          nullptr, FUTEX_BITSET_MATCH_ANY);
}

void wake(const ParkWord& word, int count) noexcept {
  if (Parker* parker = process_parker.load(std::memory_order_acquire)) parker->wake(word, count);
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, count);
}

void set_thread_parker(Parker* parker) noexcept {
  if (parker != nullptr) process_parker.store(parker, std::memory_order_release);
  thread_parker = parker;
}

bool has_thread_parker() noexcept { return thread_parker != nullptr; }

void Event::set() noexcept {
  if (word_.exchange(kSet, std::memory_order_acq_rel) == kAwaited) wake(word_);
}

bool Event::wait(Deadline deadline) const {
  if (is_set()) return true;
  const Deadline spin_until = Clock::now() + kSpinTime;
  while (!is_set()) {
    const Deadline now = Clock::now();
    if (now >= deadline) return false;
    if (now < spin_until) {
      relax();
      continue;
    }
    std::uint32_t unset = kUnset;
    word_.compare_exchange_strong(unset, kAwaited, std::memory_order_relaxed);
    park(word_, kAwaited, deadline);
  }
  return true;
}

}  // namespace memferry
