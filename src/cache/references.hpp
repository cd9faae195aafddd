#pragma once

#include <array>
#include <atomic>
#include <utility>

#include "memferry/cache/detail/pin.hpp"

namespace memferry::detail {

/// The references to a block, and its hits. A single count would move between the caches of the cores that
/// hit, at ten times the cost of the hit. So hits go to a *stripe* that is chosen by the CPU.
///
/// A stripe holds one reference of the *trunk* while it is findable or has references of its own. The block
/// lives while the trunk has any. All but the trunk's count require the shard's lock.
class References {
 public:
  /// The stripes of several blocks. A CPU's own lie together, so they take few lines of its cache.
  struct alignas(64) Table {
    std::array<Count::Word, Count::kStripes * Count::kStride> words{};
  };

  explicit References(Count::Word* first_stripe) noexcept : stripes_(first_stripe) {}

  /// Begins with the cache's reference and the caller's, both on the trunk.
  void open() noexcept {
    trunk_.store(2 + kStripes, std::memory_order_relaxed);
    findable_ = true;
    for (std::size_t i = 0; i < kStripes; ++i) stripe(i).store(Count::kFindable, std::memory_order_release);
  }

  [[nodiscard]] Count::Word& trunk() noexcept { return trunk_; }
  [[nodiscard]] bool findable() const noexcept { return findable_; }

  /// Whether any but the cache's own are held.
  [[nodiscard]] bool in_use() const noexcept {
    for (std::size_t i = 0; i < kStripes; ++i) {
      if ((stripe(i).load(std::memory_order_relaxed) & Count::kReferences) != 0) return true;
    }
    return trunk_.load(std::memory_order_relaxed) > 1 + (findable_ ? kStripes : 0);
  }

  void hide() noexcept {
    if (!std::exchange(findable_, false)) return;
    for (std::size_t i = 0; i < kStripes; ++i) {
      const std::uint64_t word = stripe(i).fetch_and(~Count::kFindable, std::memory_order_acq_rel);
      if ((word & Count::kReferences) == 0) trunk_.fetch_sub(1, std::memory_order_acq_rel);
    }
  }

  [[nodiscard]] bool hide_if_unused() noexcept {
    if (!findable_ || in_use()) return false;
    for (std::size_t i = 0; i < kStripes; ++i) {
      std::uint64_t unused = stripe(i).load(std::memory_order_relaxed) & ~Count::kReferences;
      if (stripe(i).compare_exchange_strong(unused, unused & ~Count::kFindable, std::memory_order_acq_rel))
        continue;
      // A hit came between. Nobody can touch the stripes that are hidden so far.
      while (i > 0) stripe(--i).fetch_or(Count::kFindable);
      return false;
    }
    findable_ = false;
    trunk_.fetch_sub(kStripes, std::memory_order_acq_rel);
    return true;
  }

  [[nodiscard]] std::uint64_t hits() const noexcept {
    std::uint64_t hits = counted_hits_;
    for (std::size_t i = 0; i < kStripes; ++i) hits += stripe(i).load(std::memory_order_relaxed) / kHit;
    return hits;
  }

  /// Counts a hit that took the lock, and makes room in the stripes that are full.
  void count_hit() noexcept {
    ++counted_hits_;
    for (std::size_t i = 0; i < kStripes; ++i) {
      if ((stripe(i).load(std::memory_order_relaxed) & Count::kHitsFull) == 0) continue;
      counted_hits_ += stripe(i).fetch_and(kHit - 1, std::memory_order_relaxed) / kHit;
    }
  }

  /// Requires that the block has no references.
  [[nodiscard]] std::uint64_t take_hits() noexcept {
    const std::uint64_t all = hits();
    counted_hits_ = 0;
    for (std::size_t i = 0; i < kStripes; ++i) stripe(i).store(0, std::memory_order_relaxed);
    return all;
  }

 private:
  static constexpr std::uint64_t kStripes = Count::kStripes, kHit = Count::kHit;

  [[nodiscard]] Count::Word& stripe(std::size_t number) const noexcept {
    return stripes_[number * Count::kStride];
  }

  Count::Word* const stripes_;
  Count::Word trunk_{0};
  std::uint64_t counted_hits_ = 0;
  bool findable_ = false;
};

}  // namespace memferry::detail
