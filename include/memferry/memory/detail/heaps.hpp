/// The quick paths of Arena, which compile into the caller.
///
/// Behind each arena is a numbered heap with an address range of its own. A thread pays for blocks from
/// credit that it has drawn on the heap's capacity, so most calls write nothing that threads share.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace memferry::detail {

/// From 1 to kHeaps.
using HeapNumber = std::uint8_t;
inline constexpr HeapNumber kHeaps = 64;

/// What malloc gives to every block of this size or more.
inline constexpr std::size_t kPlainAlignment = 16;
inline constexpr std::size_t kLargestAlignment = 16 << 20;

/// One thread's part of one heap. Other threads only read it, unless the heap is unused.
struct Share {
  std::atomic<std::size_t> credit{0};
  std::atomic<std::size_t> most_credit{0};
  void* pages = nullptr;  ///< The allocator's own state.
};

extern __thread Share* thread_shares asm("memferry_thread_shares");
extern __thread HeapNumber thread_guard;  ///< 0 under no guard.

/// A task can change threads, so the compiler must not keep the address of `thread_shares`.
#if defined(__x86_64__)
[[nodiscard]] inline Share* current_shares() noexcept {
  Share* shares = nullptr;
  asm volatile("movq memferry_thread_shares@gottpoff(%%rip), %0\n movq %%fs:(%0), %0"
               : "=r"(shares)
               :
               : "memory");
  return shares;
}
#else
[[nodiscard, gnu::noinline]] inline Share* current_shares() noexcept {
  asm volatile("" : : : "memory");
  return thread_shares;
}
#endif

/// A guard that sends blocks to the C library, whatever the process's default is.
inline constexpr HeapNumber kUnplaced = 255;

inline constexpr unsigned kHeapGranuleBits = 30;
extern std::array<std::atomic<HeapNumber>, (1UL << (48 - kHeapGranuleBits))> heap_by_granule;

/// 0 if `block` belongs to no heap.
[[nodiscard]] inline HeapNumber heap_of(const void* block) noexcept {
  const auto granule = reinterpret_cast<std::uintptr_t>(block) >> kHeapGranuleBits;
  return heap_by_granule[granule % heap_by_granule.size()].load(std::memory_order_relaxed);
}

struct AllocatorCalls {
  void* (*allocate)(void* pages, std::size_t size) noexcept;
  void (*free)(void* block) noexcept;
  std::size_t (*size_of)(const void* block) noexcept;
};
extern const AllocatorCalls allocator_calls;

struct BlockRequest {
  std::size_t size;
  std::size_t alignment = kPlainAlignment;
  bool zeroed = false;

  /// Whether `size` is given again to free it. If not, the block counts as its usable size.
  bool sized = false;
};

/// Null if there is no room.
[[nodiscard]] void* take_block_slowly(HeapNumber heap, BlockRequest request) noexcept;
void give_block_slowly(void* block, std::size_t size) noexcept;

/// Null if the slow way is needed.
[[nodiscard]] inline void* take_block(HeapNumber heap, std::size_t size) noexcept {
  Share& share = current_shares()[heap];
  const std::size_t credit = share.credit.load(std::memory_order_relaxed);
  if (size >= credit) [[unlikely]] {
    return nullptr;
  }
  void* block = allocator_calls.allocate(share.pages, size);
  if (block != nullptr) [[likely]] {
    share.credit.store(credit - size, std::memory_order_relaxed);
  }
  return block;
}

inline void give_block(void* block, std::size_t size) noexcept {
  Share& share = current_shares()[heap_of(block)];
  const std::size_t credit = share.credit.load(std::memory_order_relaxed) + size;
  if (credit >= share.most_credit.load(std::memory_order_relaxed)) [[unlikely]] {
    return give_block_slowly(block, size);
  }
  share.credit.store(credit, std::memory_order_release);
  allocator_calls.free(block);
}

/// As malloc, free and realloc, for blocks of heaps. `size` is not 0 for the last.
[[nodiscard]] inline void* heap_malloc(HeapNumber heap, std::size_t size) noexcept {
  Share& share = current_shares()[heap];
  const std::size_t credit = share.credit.load(std::memory_order_relaxed);
  // Rounding a size up never doubles it.
  if (size < credit / 2 && credit > 2 * kPlainAlignment) [[likely]] {
    if (void* block =
            allocator_calls.allocate(share.pages, size < kPlainAlignment ? kPlainAlignment : size)) {
      share.credit.store(credit - allocator_calls.size_of(block), std::memory_order_relaxed);
      return block;
    }
  }
  return take_block_slowly(heap, {size});
}

inline void heap_free(void* block) noexcept { give_block(block, allocator_calls.size_of(block)); }

[[nodiscard]] void* heap_realloc(HeapNumber heap, void* block, std::size_t size) noexcept;

}  // namespace memferry::detail
