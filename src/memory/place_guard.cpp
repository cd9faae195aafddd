#include "memferry/memory/place_guard.hpp"

#include <cstdlib>
#include <utility>

#include "memferry/base/error.hpp"
#include "memory/heap_lock.hpp"

namespace memferry {
namespace {

std::atomic<bool> malloc_loaded{false};

// An allocator or sanitizer that loads earlier keeps malloc, or only new, for itself.
bool guards_take_effect() {
  // The compiler may drop a call of its own builtin, or move it past the guard.
  void* (*volatile c_allocate)(std::size_t) = std::malloc;
  void* (*volatile cpp_allocate)(std::size_t, const std::nothrow_t&) = ::operator new;
  const detail::HeapNumber outer = detail::exchange_guard(kProbeHeap);
  std::free(c_allocate(1));
  const detail::HeapNumber after_c = detail::exchange_guard(kProbeHeap);
  ::operator delete(cpp_allocate(1, std::nothrow));
  const detail::HeapNumber after_cpp = detail::exchange_guard(outer);
  return after_c == detail::kUnplaced && after_cpp == after_c;
}

}  // namespace

__thread detail::HeapNumber detail::thread_guard = 0;

[[gnu::noinline]] detail::HeapNumber detail::exchange_guard(HeapNumber next) noexcept {
  return std::exchange(thread_guard, next);
}

void detail::announce_malloc() noexcept { malloc_loaded = true; }

bool PlaceGuard::available() {
  static std::atomic<bool> proven{false};
  if (!proven.load(std::memory_order_relaxed) && malloc_loaded && guards_take_effect()) proven = true;
  return proven.load(std::memory_order_relaxed);
}

PlaceGuard::PlaceGuard(Arena& arena) {
  if (!available()) {
    throw Error(ErrorKind::unavailable,
                malloc_loaded ? "a PlaceGuard needs memferry's malloc, but another allocator or a sanitizer "
                                "loaded before it; put libmemferry_malloc.so first, or drop the other"
                              : "a PlaceGuard needs memferry's malloc: link memferry::malloc "
                                "(-lmemferry_malloc), or start the program with `memferry run`");
  }
  outer_ = detail::exchange_guard(arena.heap());
}

PlaceGuard::~PlaceGuard() { detail::exchange_guard(outer_); }

}  // namespace memferry
