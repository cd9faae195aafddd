/// Waiting. Every wait in memferry parks on a 32-bit word and is woken through it, so the
/// Scheduler frees its worker whenever a task waits.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace memferry {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
inline constexpr Deadline kNever = Deadline::max();

/// The time `seconds` from now: kNever for infinity or for decades, and the present for less than 0.
/// Throws for NaN.
[[nodiscard]] Deadline deadline_after(double seconds);

using ParkWord = std::atomic<std::uint32_t>;

/// Sleeps while `word` holds `expected`, at most until `deadline`. May return early, so call it in a loop.
void park(const ParkWord& word, std::uint32_t expected, Deadline deadline = kNever);

/// Wakes `count` of those parked on `word`, or all if they are fewer, and perhaps more. Change the word
/// first. It uses only the word's address, and makes no system call unless a thread sleeps.
void wake(const ParkWord& word, int count = INT32_MAX) noexcept;

namespace detail {

/// Another way to sleep than blocking the thread.
class Parker {
 public:
  virtual ~Parker() = default;

  /// As memferry::park.
  virtual void park(const ParkWord& word, std::uint32_t expected, Deadline deadline) = 0;

  /// Hears every memferry::wake of the process, on the waker's thread.
  virtual void wake(const ParkWord& word, int count) noexcept = 0;
};

/// Makes the calling thread park through `parker`, or block again if it is null. Returns the last one.
/// A process has at most one Parker, which must never be destroyed.
Parker* set_thread_parker(Parker* parker) noexcept;

/// Whether the calling thread parks through a Parker. If so, parking is cheap and spinning holds up others.
[[nodiscard]] bool has_thread_parker() noexcept;

}  // namespace detail

/// In its scope a task's waits block its worker, so the task stays in one thread and no other runs there.
/// It is for code that waits while it holds something of the thread's: a std::mutex, or Python's state.
/// What it waits for must not need this worker. In a plain thread it does nothing.
class KeepThread {
 public:
  KeepThread() = default;
  KeepThread(const KeepThread&) = delete;
  KeepThread& operator=(const KeepThread&) = delete;
  ~KeepThread() { detail::set_thread_parker(parker_); }

 private:
  detail::Parker* parker_ = detail::set_thread_parker(nullptr);
};

/// One short pause in a loop that spins.
inline void relax() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

/// Something that happens once. Any thread may set it or wait for it.
/// The setter must keep the Event alive until set() returns.
class Event {
 public:
  void set() noexcept;

  [[nodiscard]] bool is_set() const noexcept { return word_.load(std::memory_order_acquire) == kSet; }

  /// Parks, in a plain thread after spinning for a few microseconds. Returns false if `deadline` came first.
  bool wait(Deadline deadline = kNever) const;

 private:
  enum : std::uint32_t { kUnset, kAwaited, kSet };
  mutable ParkWord word_{kUnset};
};

}  // namespace memferry
