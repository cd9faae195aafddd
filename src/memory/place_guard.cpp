#include "memferry/memory/place_guard.hpp"

#include <cstdlib>
#include <utility>

#include "memferry/base/error.hpp"
#include "memory/pages.hpp"

namespace memferry {
namespace {

std::atomic<bool> malloc_loaded{false};

void* guard_for(const Arena& arena) { return reinterpret_cast<void*>(std::uintptr_t{arena.heap()}); }

// An allocator or sanitizer that loads earlier keeps malloc, or only new, for itself.
bool guards_take_effect() {
  void* const outer = detail::exchange_guard(guard_for(Arena::at("local", WhenFull::spill)));
  // The compiler may drop a call of its own builtin, or move it past the guard.
  void* (*volatile c_allocate)(std::size_t) = std::malloc;
  void* (*volatile cpp_allocate)(std::size_t, const std::nothrow_t&) = ::operator new;
  void* const from_c = c_allocate(1);
  void* const from_cpp = cpp_allocate(1, std::nothrow);
  detail::exchange_guard(outer);
  const bool placed = detail::heap_of(from_c) != 0 && detail::heap_of(from_cpp) != 0;
  std::free(from_c);
  ::operator delete(from_cpp);
  return placed;
}

}  // namespace

__thread detail::HeapNumber detail::thread_guard = 0;

[[gnu::noinline]] void* detail::exchange_guard(void* next) noexcept {
  const auto heap = static_cast<HeapNumber>(reinterpret_cast<std::uintptr_t>(next));
  return reinterpret_cast<void*>(std::uintptr_t{std::exchange(thread_guard, heap)});
}

void detail::prefer_places(const std::vector<const Place*>& places) { prefer_for_thread(places); }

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
  outer_ = detail::exchange_guard(guard_for(arena));
}

PlaceGuard::~PlaceGuard() { detail::exchange_guard(outer_); }

}  // namespace memferry
