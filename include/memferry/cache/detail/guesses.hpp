// How a hit finds its block with no lock and no call.
#pragma once

#include <sched.h>
#if __has_include(<sys/rseq.h>)
#include <sys/rseq.h>
#endif

#include "memferry/cache/detail/pin.hpp"

namespace memferry::detail {

/// As sched_getcpu(), which reads the same word, but whose call takes a fifth of a hit.
inline unsigned current_cpu() noexcept {
#ifdef RSEQ_SIG
  const char* area = static_cast<const char*>(__builtin_thread_pointer()) + __rseq_offset;
  if (const auto cpu = static_cast<int>(reinterpret_cast<const volatile rseq*>(area)->cpu_id); cpu >= 0)
      [[likely]]
    return cpu;
#endif
  return sched_getcpu();
}

/// A hash table of which block holds the range that begins at an address. A guess may be stale or wrong.
/// Blocks are never freed, only reused, so one can still be pinned and then checked.
class Guesses {
 public:
  /// The block that holds these addresses, if it is easily found. It counts a hit.
  [[nodiscard, gnu::always_inline]] Pin find(std::uintptr_t begin, std::uint64_t size, bool has_owner,
                                             unsigned cpu) const noexcept {
    for (const Slot& slot : bucket_of(begin).slots) {
      if (slot.address.load(std::memory_order_relaxed) != begin) continue;
      BlockHead* block = slot.block.load(std::memory_order_acquire);
      // Checked before too, or a block that is only mistaken for another would look popular.
      if (block == nullptr || !block->holds(begin, size, has_owner)) break;
      Pin pin = Pin::try_hit(*block, cpu);
      if (pin && block->holds(begin, size, has_owner) && block->forks == fork_count()) [[likely]]
        return pin;
      break;
    }
    return {};
  }

 protected:
  struct Slot {
    std::atomic<std::uintptr_t> address{0};
    std::atomic<BlockHead*> block{nullptr};
  };
  struct alignas(64) Bucket {
    std::array<Slot, 4> slots;
  };

  [[nodiscard]] Bucket& bucket_of(std::uintptr_t address) const noexcept {
    constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    const std::uintptr_t table = table_.load(std::memory_order_acquire);
    // Folding first spreads addresses that differ only by multiples of a large power of two.
    const std::uint64_t hash = (address ^ address >> 12) * kGoldenRatio;
    return reinterpret_cast<Bucket*>(table - table % 64)[hash >> table % 64];
  }

  /// The address of the buckets, plus 64 less the logarithm of their count.
  std::atomic<std::uintptr_t> table_{0};
};

}  // namespace memferry::detail
