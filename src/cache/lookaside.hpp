#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "memferry/cache/detail/guesses.hpp"

namespace memferry::detail {

/// The writing side of Guesses, for one thread at a time.
class Lookaside : public Guesses {
 public:
  Lookaside() { grow(kLeastBuckets); }

  /// `blocks` is how many the cache has.
  void remember(std::uintptr_t address, BlockHead& block, std::size_t blocks) {
    // With most buckets empty, a guess is nearly always in the first slot, which the CPU predicts. Ranges
    // inside blocks can outnumber the blocks, so losing live guesses is a reason to grow too.
    const std::size_t buckets = tables_.back().size();
    if (4 * blocks > buckets || (displaced_ > buckets && buckets < kMostBucketsForRanges)) grow(2 * buckets);
    auto& slots = bucket_of(address).slots;
    auto slot = std::ranges::find_if(slots, [&](const Slot& one) { return one.address == address; });
    if (slot == slots.end()) slot = std::ranges::find_if(slots, is_stale);
    if (slot == slots.end()) slot = slots.begin() + ++displaced_ % slots.size();
    slot->block.store(&block, std::memory_order_release);
    slot->address.store(address, std::memory_order_relaxed);
  }

 private:
  static constexpr std::size_t kLeastBuckets = 64, kMostBucketsForRanges = 16384;

  static bool is_stale(const Slot& slot) noexcept {
    const BlockHead* block = slot.block;
    return block == nullptr || !block->holds(slot.address, 1, false) ||
           (*block->stripes & Count::kFindable) == 0;
  }

  // A new table starts empty and fills as ranges are asked for. Readers may still be in the old ones.
  void grow(std::size_t buckets) {
    const auto address = reinterpret_cast<std::uintptr_t>(tables_.emplace_back(buckets).data());
    table_.store(address + 64 - std::countr_zero(buckets), std::memory_order_release);
    displaced_ = 0;
  }

  alignas(64) std::vector<std::vector<Bucket>> tables_;
  std::size_t displaced_ = 0;
};

}  // namespace memferry::detail
