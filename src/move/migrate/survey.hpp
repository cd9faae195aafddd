// Finds out what kind of memory lies behind the ranges given to migrate().
#pragma once

#include <vector>

#include "memferry/memory/region.hpp"
#include "memory/areas.hpp"
#include "memory/relocation.hpp"

namespace memferry::detail {

using Range = std::span<const std::byte>;

[[nodiscard]] inline const std::byte* end_of(Range range) noexcept { return range.data() + range.size(); }

/// The part of a range that lies in one area.
struct Stretch {
  Range bytes;
  std::shared_ptr<const Area> area;

  /// The whole pages that hold it.
  [[nodiscard]] PageRun pages() const;
};

/// The bytes of `regions`, ascending, with none twice and no range empty. Throws for any not at a node.
[[nodiscard]] std::vector<Range> merged_ranges(std::span<const Region> regions);

/// Cuts such ranges where their areas end. Throws for one that is unmapped or a device's.
[[nodiscard]] std::vector<Stretch> survey(std::span<const Range> ranges, Detail detail);

}  // namespace memferry::detail
