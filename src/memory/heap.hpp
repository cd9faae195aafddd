// What stands behind an Arena: one of mimalloc's exclusive arenas, with the accounts that it lacks.
#pragma once

#include <optional>

#include "memferry/memory/arena.hpp"
#include "memory/heap_lock.hpp"
#include "memory/heap_pages.hpp"

namespace memferry {

/// Heaps are never destroyed. One that is closed and empty serves the next Arena.
class Heap {
 public:
  struct Terms {
    std::uint64_t capacity;
    bool spills;
    Heap* overflow;  ///< Takes the blocks past the capacity, if it is not null.
  };

  [[nodiscard]] static Heap& open(const Places& places, Terms terms);
  [[nodiscard]] static Heap& numbered(detail::HeapNumber number) noexcept;
  void close() noexcept;

  [[nodiscard]] void* allocate(detail::BlockRequest request) noexcept;
  void free(void* block, std::size_t size) noexcept;
  void take_back(std::size_t credit) noexcept { drawn_.fetch_sub(credit, std::memory_order_release); }
  void trim() noexcept;

  /// Whether `block` lies here, or where this heap spills.
  [[nodiscard]] bool may_keep(const void* block) const noexcept;

  /// Whether asking for `wanted` bytes in place of `needed` would cause no refusal or spill of its own.
  [[nodiscard]] bool can_spare(std::size_t needed, std::size_t wanted) const noexcept;

  /// Lets `bytes` lie at `place` until their block is freed.
  void note_migration(std::span<const std::byte> bytes, const Place& place);

  void rebind(const Places& places);
  [[nodiscard]] Places places() const;
  [[nodiscard]] ArenaStats stats() const;
  [[nodiscard]] std::uint64_t capacity() const noexcept { return terms_.capacity; }
  [[nodiscard]] detail::HeapNumber number() const noexcept { return number_; }
  [[nodiscard]] const HeapPages& pages() const noexcept { return pages_; }

 private:
  enum class Refusal { none, capacity, memory };

  explicit Heap(detail::HeapNumber number);
  [[nodiscard]] static Heap& claim();
  [[nodiscard]] std::uint64_t used(const HeapLock& lock) const noexcept;
  [[nodiscard]] Refusal try_allocate(detail::Share& share, detail::BlockRequest request,
                                     void*& block) noexcept;

  /// The calling thread's share, or null if it or its pages cannot be had.
  [[nodiscard]] detail::Share* share_with_pages() noexcept;

  /// The total drawn afterwards, 0 if the share's credit was enough, or nothing past the capacity.
  [[nodiscard]] std::optional<std::uint64_t> pay(detail::Share& share, std::size_t size) noexcept;
  void refund(std::size_t size) noexcept;
  [[nodiscard]] bool passes_recent_peak(std::uint64_t drawn) noexcept;
  [[nodiscard]] bool secure(std::span<std::byte> block) noexcept;

  /// Undoes the migrations of the freed blocks that lay in `bytes`.
  void reclaim(std::span<std::byte> bytes) noexcept;

  [[nodiscard]] void* take_spare(detail::BlockRequest request) noexcept;
  void keep_spare(void* block) noexcept;
  void drop_spares(std::uint64_t keep, const HeapLock&) noexcept;

  const detail::HeapNumber number_;
  HeapPages pages_;
  int allocator_arena_ = 0;

  // Fixed while it is open.
  Terms terms_{};
  std::size_t loan_ = 0;
  std::size_t most_credit_ = 0;

  // Under HeapLock.
  bool open_ = false;
  Places places_;
  std::uint64_t most_spare_ = 0;
  std::vector<std::span<std::byte>> spares_;  // Freed blocks that mimalloc would unmap; oldest first.

  alignas(64) std::atomic<std::uint64_t> drawn_{0};  // Live blocks and all threads' credit.
  std::atomic<std::uint64_t> peak_{0}, spilled_{0}, refused_{0};
  std::atomic<std::uint64_t> recent_peak_{0};
  std::atomic<Deadline> recent_until_{};
};

}  // namespace memferry
