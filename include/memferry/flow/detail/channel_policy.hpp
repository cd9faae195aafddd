/// All that a Channel asks of the machine. A model checker or a timing model runs the same algorithms by
/// passing another struct with these members.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <thread>

#include "memferry/base/park.hpp"
#include "memferry/topology/place.hpp"

namespace memferry::detail {

struct ChannelPolicy {
  /// Every word that threads share. Channels use load, store, exchange, fetch_add, fetch_or and
  /// compare_exchange_strong.
  template <class Word>
  using Atomic = std::atomic<Word>;

  /// Reads a word that only the caller writes.
  template <class Word>
  static Word load_own(const Atomic<Word>& word) noexcept {
    return word.load(std::memory_order_relaxed);
  }

  /// A light fence in one thread and a heavy fence in another order as two full fences do.
  /// The heavy one is called only if has_heavy_fence().
  static void light_fence() noexcept { std::atomic_signal_fence(std::memory_order_seq_cst); }
  static void heavy_fence() noexcept;
  [[nodiscard]] static bool has_heavy_fence() noexcept;

  /// How many full fences cost about as much as a heavy one.
  static constexpr std::uint32_t kFencesAfterSleep = 256;

  /// As memferry::park and memferry::wake.
  static void park(const ParkWord& word, std::uint32_t expected, Deadline deadline) {
    memferry::park(word, expected, deadline);
  }
  static void wake(const ParkWord& word, int count) noexcept { memferry::wake(word, count); }

  /// Returns once no thread is counted in `calls`. They never wait, and cannot wake anyone as they leave.
  static void outlast(const std::atomic<std::uint32_t>& calls) noexcept {
    while (calls.load() != 0) std::this_thread::yield();
  }

  [[nodiscard]] static Deadline now() noexcept { return Clock::now(); }

  /// Leaves the other side alone for about the time of `messages`, and at most a few microseconds.
  /// Each look at what the other side writes takes that cache line from it.
  static void stand_back(std::uint64_t messages) noexcept;

  /// How many pauses that is.
  [[nodiscard]] static unsigned pauses_for(std::uint64_t messages) noexcept;

  /// The streak of a wait for a turn, which another core is about to give back. Even a task spins for that.
  static constexpr std::uint64_t kContended = UINT64_MAX;

  /// Passes the time between the looks of one wait, before it sleeps.
  class Spinner {
   public:
    /// `streak` counts the messages since the last wait. The first pause stands back for as many.
    explicit Spinner(std::uint64_t streak) noexcept : streak_(streak) {}

    /// Pauses and returns true, or returns false if it is time to sleep.
    [[nodiscard]] bool pause(Deadline deadline) noexcept;

   private:
    std::uint64_t streak_;
    unsigned pauses_ = 0;
    Deadline until_{};
  };

  /// How far each side prefetches.
  static constexpr std::size_t kLinesAhead = 16;

  static void prefetch_to_read(const void* line) noexcept { __builtin_prefetch(line); }
  static void prefetch_to_write(const void* line) noexcept {
#if defined(__x86_64__)
    // The builtin needs -mprfchw for this. A CPU that lacks the instruction ignores it.
    asm volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
  }

  /// Told of the bytes of messages as they are handed over and given back.
  static void wrote(const void* /*messages*/, std::size_t /*bytes*/) noexcept {}
  static void read(const void* /*messages*/, std::size_t /*bytes*/) noexcept {}

  /// The memory nearest to the calling thread.
  [[nodiscard]] static const Place& local_place() noexcept;
};

}  // namespace memferry::detail
