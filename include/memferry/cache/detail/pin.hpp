// The part of the cache's insides that Entry uses inline, since a call into the library costs as much as
// the rest of a hit.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <utility>

#include "memferry/base/detail/fork.hpp"

namespace memferry::detail {

class Block;

/// A count of references to a block.
struct Count {
  using Word = std::atomic<std::uint64_t>;
  static constexpr std::uint64_t kReferences = (1ULL << 40) - 1, kFindable = 1ULL << 40;
  static constexpr std::uint64_t kHit = 1ULL << 48, kHitsFull = 1ULL << 63;

  /// A block has a count, its *stripe*, for each of this many groups of CPUs, so many words apart.
  static constexpr std::size_t kStripes = 8, kStride = 64;
};

/// What a hit reads of its block.
struct BlockHead {
  explicit BlockHead(Count::Word* first_stripe) noexcept : stripes(first_stripe) {}

  /// Whether these addresses are a hit with nothing more to check. Without a reference, it is a guess.
  [[nodiscard]] bool holds(std::uintptr_t begin, std::uint64_t size, bool has_owner) const noexcept {
    const std::uint64_t offset = begin - address.load(std::memory_order_relaxed);
    const std::uint64_t count = addresses[has_owner ? 1 : 0].load(std::memory_order_relaxed);
    return offset < count && size <= count - offset;
  }

  std::atomic<std::uintptr_t> address{0};
  std::array<std::atomic<std::uint64_t>, 2> addresses{};  ///< For an asker without an owner, and with one.
  Count::Word* const stripes;

  /// The copy, while it is ready and the CPU can see it.
  std::atomic<const std::byte*> ready_bytes{nullptr};

  /// In a forked child, a block of the parent's would never end, and nothing would invalidate it.
  std::uint32_t forks = 0;
};

/// One reference to a block, or none.
class Pin {
 public:
  Pin() noexcept = default;
  Pin(BlockHead* block, Count::Word* count) noexcept : block_(block), count_(count) {}
  Pin(const Pin& other) noexcept : Pin(other.block_, other.count_) {
    if (count_ != nullptr) count_->fetch_add(1, std::memory_order_relaxed);
  }
  Pin(Pin&& other) noexcept
      : Pin(std::exchange(other.block_, nullptr), std::exchange(other.count_, nullptr)) {}
  Pin& operator=(Pin other) noexcept {
    std::swap(block_, other.block_);
    std::swap(count_, other.count_);
    return *this;
  }
  ~Pin() {
    if (count_ == nullptr) return;
    const std::uint64_t before = count_->fetch_sub(1, std::memory_order_acq_rel);
    if ((before & (Count::kReferences | Count::kFindable)) == 1) emptied(*block_, *count_);
  }

  /// Takes a reference and counts a hit, unless the block is not findable or the count of hits is full.
  [[nodiscard]] static Pin try_hit(BlockHead& block, unsigned cpu) noexcept {
    Count::Word& count = block.stripes[cpu % Count::kStripes * Count::kStride];
    std::uint64_t word = count.load(std::memory_order_relaxed);
    do {
      if ((word & (Count::kFindable | Count::kHitsFull)) != Count::kFindable) return {};
    } while (!count.compare_exchange_weak(word, word + 1 + Count::kHit, std::memory_order_acquire,
                                          std::memory_order_relaxed));
    return {&block, &count};
  }

  [[nodiscard]] std::uintptr_t address() const noexcept {
    return block_->address.load(std::memory_order_relaxed);
  }

  explicit operator bool() const noexcept { return block_ != nullptr; }

  [[nodiscard]] const std::byte* ready_bytes() const noexcept {
    if (block_ == nullptr || block_->forks != fork_count()) return nullptr;
    return block_->ready_bytes.load(std::memory_order_acquire);
  }

  // Defined with Block.
  inline Block* operator->() const noexcept;
  inline Block& operator*() const noexcept;

 private:
  static void emptied(BlockHead& head, const Count::Word& count) noexcept;

  BlockHead* block_ = nullptr;
  Count::Word* count_ = nullptr;
};

}  // namespace memferry::detail
