// What the quick paths of detail/heaps.hpp call.
#include <cstdlib>
#include <cstring>

#include "memferry/base/size.hpp"
#include "memory/heap.hpp"
#include "memory/mimalloc_calls.hpp"

namespace memferry {

constinit std::array<std::atomic<detail::HeapNumber>, (1UL << (48 - detail::kHeapGranuleBits))>
    detail::heap_by_granule{};

#ifdef __SANITIZE_THREAD__
const detail::AllocatorCalls detail::allocator_calls{allocate_from, allocator_call<mi_free, void*>,
                                                     mi_usable_size};
#else
// The same call as allocate_from, without a jump through it.
const detail::AllocatorCalls detail::allocator_calls{
    reinterpret_cast<decltype(&allocate_from)>(&mi_heap_malloc), mi_free, mi_usable_size};
#endif

void* detail::take_block_slowly(HeapNumber heap, BlockRequest request) noexcept {
  if (heap != kProbeHeap) return Heap::numbered(heap).allocate(request);
  thread_guard = kUnplaced;
  void* (*volatile unplaced_calloc)(std::size_t, std::size_t) = std::calloc;  // Not the compiler's builtin.
  return unplaced_calloc(1, request.size);
}

void detail::give_block_slowly(void* block, std::size_t size) noexcept {
  Heap::numbered(heap_of(block)).free(block, size);
}

void* detail::heap_realloc(HeapNumber heap, void* block, std::size_t size) noexcept {
  const std::size_t had = mi_usable_size(block);
  const Heap& into = Heap::numbered(heap);
  const bool fits = size <= had && into.may_keep(block);
  if (fits && size >= had / 2) return block;
  // Room to spare keeps a run of small growths from copying a large block each time.
  const std::size_t ample = had + had / 4;
  const bool creeps = size > had && size < ample && had >= MiB;
  void* moved = creeps && into.can_spare(size, ample) ? heap_malloc(heap, ample) : nullptr;
  if (moved == nullptr) moved = heap_malloc(heap, size);
  if (moved == nullptr) return fits ? block : nullptr;
  std::memcpy(moved, block, std::min(had, size));
  heap_free(block);
  return moved;
}

}  // namespace memferry
