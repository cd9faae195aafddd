// libmemferry_malloc: the C allocation functions, which send a block to the guard's heap, or else to the
// heap that $MEMFERRY_PLACE names, or else on to the allocator that would have had it.
// libstdc++ builds new and delete on these.
#include <dlfcn.h>
#include <malloc.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "memferry/memory/place_guard.hpp"

namespace {

using namespace memferry;
using namespace memferry::detail;

std::atomic<HeapNumber> default_heap{0};

// 0 for the next allocator.
HeapNumber current_heap() noexcept {
  const HeapNumber guard = thread_guard;
  if (guard == 0) return default_heap.load(std::memory_order_acquire);
  return guard == kUnplaced ? 0 : guard;
}

template <auto own>
std::atomic<void*> next_of{nullptr};

// All at once, at the process's first call: a later dlsym would clear the program's dlerror, and free it.
// glibc's dlsym allocates only when it fails.
[[gnu::noinline]] void find_next_allocator() noexcept {
  next_of<free> = dlsym(RTLD_NEXT, "free");
  next_of<malloc> = dlsym(RTLD_NEXT, "malloc");
  next_of<calloc> = dlsym(RTLD_NEXT, "calloc");
  next_of<realloc> = dlsym(RTLD_NEXT, "realloc");
  next_of<memalign> = dlsym(RTLD_NEXT, "memalign");
  next_of<malloc_usable_size> = dlsym(RTLD_NEXT, "malloc_usable_size");
}

// The function that `own` hides.
template <auto own>
decltype(own) hidden() noexcept {
  if (next_of<own>.load(std::memory_order_relaxed) == nullptr) find_next_allocator();
  return reinterpret_cast<decltype(own)>(next_of<own>.load(std::memory_order_relaxed));
}

[[gnu::constructor]] void start() {
  announce_malloc();
  const char* place = secure_getenv("MEMFERRY_PLACE");
  if (place == nullptr) return;
  try {
    ArenaOptions options;
    if (const char* capacity = secure_getenv("MEMFERRY_CAPACITY")) options.capacity = parse_size(capacity);
    if (const char* spill_to = secure_getenv("MEMFERRY_SPILL_TO")) {
      options.when_full = WhenFull::spill;
      options.spill_to = spill_to;
    }
    static const Arena* const arena = new Arena(place, options);
    default_heap.store(arena->heap(), std::memory_order_release);
  } catch (const Error& error) {
    std::fprintf(stderr, "memferry: cannot put the heap at %s: %s\n", place, error.what());
    _exit(1);
  }
}

}  // namespace

extern "C" {

void* malloc(std::size_t size) noexcept {
  const HeapNumber heap = current_heap();
  return heap != 0 ? heap_malloc(heap, size) : hidden<malloc>()(size);
}

void free(void* block) noexcept {
  if (heap_of(block) != 0) return heap_free(block);
  hidden<free>()(block);
}

std::size_t malloc_usable_size(void* block) noexcept {
  if (heap_of(block) != 0) return allocator_calls.size_of(block);
  return hidden<malloc_usable_size>()(block);
}

void* calloc(std::size_t count, std::size_t size) noexcept {
  const HeapNumber heap = current_heap();
  std::size_t total = 0;
  if (heap == 0 || __builtin_mul_overflow(count, size, &total)) return hidden<calloc>()(count, size);
  return take_block_slowly(heap, {.size = total, .zeroed = true});
}

void* realloc(void* block, std::size_t size) noexcept {
  const HeapNumber heap = current_heap();
  const bool ours = heap_of(block) != 0;
  if (!ours && heap == 0) return hidden<realloc>()(block, size);
  if (block == nullptr) return malloc(size);
  if (size != 0 && ours && heap != 0) return heap_realloc(heap, block, size);
  // It changes allocators, or is freed as glibc would.
  void* moved = size != 0 ? malloc(size) : nullptr;
  if (moved != nullptr) std::memcpy(moved, block, std::min(size, malloc_usable_size(block)));
  if (moved != nullptr || size == 0) free(block);
  return moved;
}

void* memalign(std::size_t alignment, std::size_t size) noexcept {
  const HeapNumber heap = current_heap();
  if (heap == 0 || alignment > kLargestAlignment) return hidden<memalign>()(alignment, size);
  return take_block_slowly(heap, {.size = size, .alignment = std::bit_ceil(alignment)});
}

void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept { return memalign(alignment, size); }

int posix_memalign(void** block, std::size_t alignment, std::size_t size) noexcept {
  if (!std::has_single_bit(alignment) || alignment < sizeof(void*)) return EINVAL;
  void* taken = memalign(alignment, size);
  if (taken == nullptr) return ENOMEM;
  *block = taken;
  return 0;
}

void* valloc(std::size_t size) noexcept { return memalign(page_size(), size); }

void* pvalloc(std::size_t size) noexcept { return valloc(std::max(size, round_up(size, page_size()))); }

}  // extern "C"
