#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <span>

#include "memory/heap_lock.hpp"

namespace memferry {

/// The bytes of a heap that migrate() has taken to another node. Any thread may call any member, but not
/// under HeapLock.
class MigratedBlocks {
 public:
  using Range = std::span<const std::byte>;

  /// Ranges that overlap are parts of one block, and are joined.
  void add(Range range) {
    while (const auto other = take(range)) {
      range = {std::min(range.data(), other->data()), std::max(end_of(range), end_of(*other))};
    }
    const HeapLock lock;
    starts_by_end_.emplace(end_of(range), range.data());
    any_ = true;
  }

  /// Forgets one of the ranges that overlap `bytes`, and returns it.
  std::optional<Range> take(Range bytes) noexcept {
    if (!any_) return std::nullopt;
    const HeapLock lock;
    const auto found = first_overlapping(bytes);
    if (found == starts_by_end_.end()) return std::nullopt;
    const Range range(found->second, found->first);
    starts_by_end_.erase(found);
    any_ = !starts_by_end_.empty();
    return range;
  }

  [[nodiscard]] bool overlap(Range bytes) const noexcept {
    if (!any_) return false;
    const HeapLock lock;
    return first_overlapping(bytes) != starts_by_end_.end();
  }

 private:
  using Ranges = std::map<const std::byte*, const std::byte*>;

  static const std::byte* end_of(Range range) noexcept { return range.data() + range.size(); }

  [[nodiscard]] Ranges::const_iterator first_overlapping(Range bytes) const noexcept {
    const auto next = starts_by_end_.upper_bound(bytes.data());
    return next != starts_by_end_.end() && next->second < end_of(bytes) ? next : starts_by_end_.end();
  }

  std::atomic<bool> any_{false};
  Ranges starts_by_end_;  // Under HeapLock.
};

}  // namespace memferry
