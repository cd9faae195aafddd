// Tasks that chase pointers: lookups in a B+ tree, of which each node of the machine can have a copy.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <memferry/tasks/scheduler.hpp>
#include <memory_resource>
#include <span>
#include <vector>

namespace example {

/// An index from keys to row numbers. It takes a std::pmr allocator, so a Replicated can place its copies.
class BPlusTree {
 public:
  using allocator_type = std::pmr::polymorphic_allocator<>;
  static constexpr std::uint64_t kAbsent = UINT64_MAX;

  /// Row i has the key `keys[i]`. Keys differ, and are below kAbsent.
  explicit BPlusTree(std::span<const std::uint64_t> keys, const allocator_type& allocator = {})
      : nodes_(allocator) {
    std::vector<std::pair<std::uint64_t, std::uint64_t>> level(keys.size());
    for (std::size_t row = 0; row < keys.size(); ++row) level[row] = {keys[row], row};
    std::ranges::sort(level);
    nodes_.reserve(keys.size() / (kFanOut - 1) + kFanOut);
    for (; level.size() > 1 || (height_ == 0 && !level.empty()); ++height_) {
      const auto below = std::exchange(level, {});
      for (std::size_t i = 0; i < below.size(); ++i) {
        if (i % kFanOut == 0) {
          level.emplace_back(below[i].first, nodes_.size());
          nodes_.emplace_back().keys.fill(kAbsent);
        }
        std::tie(nodes_.back().keys[i % kFanOut], nodes_.back().targets[i % kFanOut]) = below[i];
      }
    }
  }

  BPlusTree(const BPlusTree& other, const allocator_type& allocator = {})
      : nodes_(other.nodes_, allocator), height_(other.height_) {}

  /// The row of `key`, or kAbsent.
  [[nodiscard]] std::uint64_t find(std::uint64_t key) const {
    std::uint64_t target = nodes_.size() - 1, nearest = kAbsent;
    for (unsigned level = 0; level < height_; ++level) {
      const Node& node = nodes_[target];
      const auto passed = std::ranges::count_if(node.keys, [&](std::uint64_t least) { return least <= key; });
      if (passed == 0 || key == kAbsent) return kAbsent;
      nearest = node.keys[passed - 1];
      target = node.targets[passed - 1];
    }
    return nearest == key ? target : kAbsent;
  }

  [[nodiscard]] std::span<const std::byte> bytes() const { return std::as_bytes(std::span(nodes_)); }

 private:
  static constexpr std::size_t kFanOut = 16;

  // The least key under each target, which is a node or, in a leaf, a row.
  struct alignas(64) Node {
    std::array<std::uint64_t, kFanOut> keys, targets;
  };

  std::pmr::vector<Node> nodes_;  // The root is last.
  unsigned height_ = 0;
};

/// The sum of the rows of those `keys` that are in `tree`.
inline std::uint64_t sum_rows(const BPlusTree& tree, std::span<const std::uint64_t> keys) {
  std::uint64_t sum = 0;
  for (const std::uint64_t key : keys) {
    if (const std::uint64_t row = tree.find(key); row != BPlusTree::kAbsent) sum += row;
  }
  return sum;
}

inline constexpr std::size_t kKeysInABatch = 4096;

/// The same on all nodes. Each batch calls `index()` for a pointer to the tree that it should read.
template <class Index>
std::uint64_t sum_rows_in_parallel(const Index& index, std::span<const std::uint64_t> keys) {
  std::atomic<std::uint64_t> sum = 0;
  const auto batch = [&](std::size_t from, std::size_t to) {
    sum += sum_rows(*index(), keys.subspan(from, to - from));
  };
  memferry::Scheduler::shared().parallel_for(0, keys.size(), batch, {.grain = kKeysInABatch});
  return sum;
}

}  // namespace example
