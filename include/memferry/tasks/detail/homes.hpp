/// What HashTable and Replicated share: the nodes that they spread over, and building values there.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "memferry/memory/place_guard.hpp"

namespace memferry::detail {

/// A node, and the arena that the process shares there.
struct Home {
  const Place* place;
  Arena* arena;

  /// Whether a guard is available, and would make a difference.
  bool guarded;

  /// Calls `work` so that what it allocates lies here, if the process's malloc allows.
  template <class Work>
  decltype(auto) within(Work&& work) const {
    if (!guarded) return work();
    const PlaceGuard on(*arena);
    return work();
  }

  /// For uses-allocator construction.
  [[nodiscard]] std::pmr::polymorphic_allocator<> allocator() const noexcept { return arena; }
};

/// One for each name; with none, one for each node that is "local" to some CPU of this process.
[[nodiscard]] std::vector<Home> find_homes(const std::vector<std::string>& places, WhenFull when_full);

}  // namespace memferry::detail
