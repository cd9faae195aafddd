/// A heap at a place, for objects of any size.
///
///     Arena arena("hbm", {.capacity = 4 * GiB});
///     std::pmr::unordered_map<int, std::pmr::string> names(&arena);
///
/// An arena's place is a memory node. Several, as in "dram:0,dram:1", take its pages in turn.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <memory_resource>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "memferry/memory/detail/heaps.hpp"
#include "memferry/topology/place.hpp"

namespace memferry {

enum class WhenFull {
  /// Refuses the block. To know in time, the arena takes pages as it grows and not at their first use.
  fail,

  /// Past the capacity, blocks go to ArenaOptions::spill_to. On a full node, pages go to the next nearest.
  spill,
};

struct ArenaOptions {
  /// The most bytes in live blocks. Up to an eighth of it may be on loan to other threads.
  std::uint64_t capacity = std::numeric_limits<std::uint64_t>::max();
  WhenFull when_full = WhenFull::fail;
  std::string spill_to = "local";
};

struct ArenaStats {
  std::uint64_t used = 0;     ///< Bytes in live blocks. Exact while no thread allocates or frees.
  std::uint64_t peak = 0;     ///< The most that `used` has been, with what was on loan to threads.
  std::uint64_t spilled = 0;  ///< Bytes ever sent elsewhere for want of capacity. `used` leaves them out.
  std::uint64_t refused = 0;  ///< Allocations that failed.
};

/// Any thread may call any member, and free what another allocated. A process has at most 64 arenas.
/// Blocks stay valid after their arena is destroyed, and it counts as one of the 64 until they are freed.
class Arena final : public std::pmr::memory_resource {
 public:
  /// Throws ErrorKind::unavailable for a missing place, and lists those that exist.
  explicit Arena(std::string_view place, const ArenaOptions& options = {});
  explicit Arena(const Place& place, const ArenaOptions& options = {}) : Arena(place.name, options) {}

  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() override;

  /// The arena that the whole process shares at `place`. It has no capacity and is never destroyed.
  [[nodiscard]] static Arena& at(std::string_view place, WhenFull when_full = WhenFull::fail);
  [[nodiscard]] static Arena& at(const Place& place, WhenFull when_full = WhenFull::fail);

  /// Throws a std::bad_alloc that says what is full. `alignment` is a power of two up to 16 MiB.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the same, without the virtual call.
  [[nodiscard]] void* allocate(std::size_t size, std::size_t alignment = alignof(std::max_align_t)) {
    size = std::max(size, detail::kPlainAlignment);
    void* block = alignment <= detail::kPlainAlignment ? detail::take_block(heap_, size) : nullptr;
    return block != nullptr ? block : allocate_slowly(size, alignment);
  }

  /// Takes a block from allocate() of any arena, with the size that was asked for.
  static void deallocate(void* block, std::size_t size, std::size_t /*alignment*/ = 0) noexcept {
    detail::give_block(block, std::max(size, detail::kPlainAlignment));
  }

  /// Where new pages go.
  [[nodiscard]] std::vector<const Place*> places() const;

  [[nodiscard]] ArenaStats stats() const;

  /// Ranges that hold all its blocks and nothing of any other arena.
  [[nodiscard]] std::vector<std::span<std::byte>> ranges() const;

  /// Sends new pages to `place`; migrate() also moves the old ones. Throws for a shared arena.
  void rebind(const Place& place);

  /// Gives the system the free pages that no other running thread holds for its next blocks.
  void trim() noexcept;

  [[nodiscard]] detail::HeapNumber heap() const noexcept { return heap_; }

 private:
  [[nodiscard]] void* allocate_slowly(std::size_t size, std::size_t alignment);

  void* do_allocate(std::size_t size, std::size_t alignment) override;
  void do_deallocate(void* block, std::size_t size, std::size_t alignment) override;
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  detail::HeapNumber heap_;
};

/// How many bytes of the arena's pages lie at each place, with the free room in them.
[[nodiscard]] std::map<std::string, std::uint64_t> where(const Arena& arena);

/// For standard containers, without the virtual call of std::pmr. A container keeps its arena when it is
/// assigned to or copied, and exchanges it in a swap. The arena must outlive its last allocation.
///
///     std::vector<int, ArenaAllocator<int>> numbers(arena);
template <class T>
class ArenaAllocator {
 public:
  using value_type = T;
  using propagate_on_container_swap = std::true_type;

  ArenaAllocator(Arena& arena) noexcept : arena_(&arena) {}

  template <class U>
  ArenaAllocator(const ArenaAllocator<U>& other) noexcept : arena_(&other.arena()) {}

  [[nodiscard]] T* allocate(std::size_t count) {
    if (count > std::numeric_limits<std::size_t>::max() / sizeof(Item)) throw std::bad_array_new_length();
    return static_cast<T*>(arena_->allocate(count * sizeof(Item), alignof(T)));
  }

  void deallocate(T* block, std::size_t count) noexcept { Arena::deallocate(block, count * sizeof(Item)); }

  [[nodiscard]] Arena& arena() const noexcept { return *arena_; }

  template <class U>
  bool operator==(const ArenaAllocator<U>& other) const noexcept {
    return arena_ == &other.arena();
  }

 private:
  struct Item {
    T value;
  };
  Arena* arena_;
};

}  // namespace memferry
