// How heaps call mimalloc.
#pragma once

#include <mimalloc.h>

#include "memferry/memory/detail/heaps.hpp"

namespace memferry {

// Tells ThreadSanitizer, which cannot see into mimalloc, that one call happens before the next.
struct InAllocator {
#ifdef __SANITIZE_THREAD__
  InAllocator() { order(); }
  ~InAllocator() { order(); }

  static void order() {
    static std::atomic<int> calls;
    ++calls;
  }
#endif
};

template <auto call, class... Arguments>
auto allocator_call(Arguments... arguments) noexcept {
  [[maybe_unused]] const InAllocator inside;
  return call(arguments...);
}

inline void* allocate_from(void* pages, std::size_t size) noexcept {
  return allocator_call<mi_heap_malloc>(static_cast<mi_heap_t*>(pages), size);
}

// mimalloc 2.0.9 trusts that a size which is a multiple of the alignment gives it, and some do not.
inline void* allocate_aligned(void* pages, detail::BlockRequest request) noexcept {
  auto* heap = static_cast<mi_heap_t*>(pages);
  void* block = allocator_call<mi_heap_malloc_aligned>(heap, request.size, request.alignment);
  // The header promises the alignment, so the compiler must not see where the address came from.
  const volatile auto address = reinterpret_cast<std::uintptr_t>(block);
  if (address % request.alignment == 0) return block;
  allocator_call<mi_free>(block);
  return allocator_call<mi_heap_malloc_aligned>(heap, request.size + 1, request.alignment);
}

}  // namespace memferry
