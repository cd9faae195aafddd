/// Says where ordinary allocations go, without a change to the code that makes them.
///
///     { PlaceGuard on("hbm"); index = build_index(); }
///
/// It needs the library that takes over malloc: link memferry::malloc (pkg-config memferry-malloc), or start
/// the program with `memferry run`.
#pragma once

#include <string_view>

#include "memferry/memory/arena.hpp"

namespace memferry {

/// While it lives, malloc and new on this thread, or in this task, take their blocks from an arena.
/// Guards nest. Blocks outlive the guard, and any thread frees them as usual. A new thread or task starts
/// with no guard. realloc counts as a new allocation.
class PlaceGuard {
 public:
  /// Throws ErrorKind::unavailable unless available(). The arena must outlive the guard.
  explicit PlaceGuard(Arena& arena);

  /// With Arena::at(place).
  explicit PlaceGuard(std::string_view place) : PlaceGuard(Arena::at(place)) {}
  explicit PlaceGuard(const Place& place) : PlaceGuard(Arena::at(place)) {}

  PlaceGuard(const PlaceGuard&) = delete;
  PlaceGuard& operator=(const PlaceGuard&) = delete;
  ~PlaceGuard();

  /// Whether this process's malloc and new are memferry's.
  [[nodiscard]] static bool available();

 private:
  detail::HeapNumber outer_;
};

namespace detail {

/// Makes `next` the calling thread's innermost guard, and returns the one that was. 0 is no guard.
/// A scheduler calls it at each switch, so that a guard follows its task.
HeapNumber exchange_guard(HeapNumber next) noexcept;

/// Makes the kernel prefer `places`, in turn, for all new pages of this thread that have no place of their
/// own. Threads and programs that it starts inherit that.
void prefer_for_thread(const std::vector<const Place*>& places);

/// The malloc library calls this when it loads.
void announce_malloc() noexcept;

}  // namespace detail
}  // namespace memferry
