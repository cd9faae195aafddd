#include "memferry/base/park.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <ctime>
#include <utility>

#include "base/spin.hpp"

namespace memferry {
namespace {

// About what a sleep and a wake-up cost together.
constexpr auto kSpinTime = std::chrono::microseconds(4);

std::atomic<detail::Parker*> process_parker{nullptr};

// Its users are never inlined: a task that goes on in another thread must not keep its address.
thread_local detail::Parker* own_parker = nullptr;

// How many threads sleep on the words with each hash. A count that a fork leaves too high costs only speed.
constexpr unsigned kSleeperBits = 10;
std::array<std::atomic<std::uint32_t>, 1U << kSleeperBits> sleeping_threads;

std::atomic<std::uint32_t>& sleepers_on(const ParkWord& word) noexcept {
  return sleeping_threads[hash_address(&word, kSleeperBits)];
}

}  // namespace

[[gnu::noinline]] void park(const ParkWord& word, std::uint32_t expected, Deadline deadline) {
  if (detail::Parker* parker = own_parker) return parker->park(word, expected, deadline);
  const auto nanoseconds = std::chrono::nanoseconds(deadline.time_since_epoch()).count();
  const timespec until{.tv_sec = nanoseconds / 1'000'000'000, .tv_nsec = nanoseconds % 1'000'000'000};
  const int error = errno;
  ++sleepers_on(word);
  // The bitset form takes an absolute time on the monotonic clock.
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET_PRIVATE, expected, deadline == kNever ? nullptr : &until,
          nullptr, FUTEX_BITSET_MATCH_ANY);
  --sleepers_on(word);
  errno = error;
}

void wake(const ParkWord& word, int count) noexcept {
  // A sleeper is counted and then reads the word; a waker writes the word and then reads the count.
  full_fence();
  if (detail::Parker* parker = process_parker.load(std::memory_order_acquire)) parker->wake(word, count);
  if (sleepers_on(word).load(std::memory_order_relaxed) != 0) {
    syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, count);
  }
}

[[gnu::noinline]] detail::Parker* detail::set_thread_parker(detail::Parker* parker) noexcept {
  if (parker != nullptr && process_parker.load(std::memory_order_relaxed) != parker) process_parker = parker;
  return std::exchange(own_parker, parker);
}

[[gnu::noinline]] bool detail::has_thread_parker() noexcept { return own_parker != nullptr; }

void Event::set() noexcept {
  if (word_.exchange(kSet, std::memory_order_acq_rel) == kAwaited) wake(word_);
}

bool Event::wait(Deadline deadline) const {
  if (is_set()) return true;
  // A task parks for less than a spin would cost its worker.
  const Deadline spin_until = detail::has_thread_parker() ? Deadline::min() : Clock::now() + kSpinTime;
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
