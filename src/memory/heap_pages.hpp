#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "memferry/base/park.hpp"
#include "memferry/topology/place.hpp"
#include "memory/migrated_blocks.hpp"

namespace memferry {

using Places = std::vector<const Place*>;

/// The address range of one heap: which nodes its pages come from, and whether those have room.
class HeapPages {
 public:
  /// Addresses only, aligned to a granule. They are never given back, since mimalloc cannot forget them.
  HeapPages();

  [[nodiscard]] std::span<std::byte> range() const noexcept { return range_; }

  /// The parts that the allocator has ever used.
  [[nodiscard]] std::vector<std::span<std::byte>> used_ranges() const;

  /// Sends new pages to `places`, in turn. Throws where the system forbids that.
  void bind(const Places& places) const;

  /// Moves the pages that it has to `places`, as far as those have room.
  void gather(const Places& places) const;

  /// Takes the pages of `block` now, at `places`. False if those, or the whole machine, have no room.
  /// `unchecked` is how many bytes of other blocks may follow before the next call.
  [[nodiscard]] bool secure(std::span<std::byte> block, std::uint64_t unchecked, const Places& places);

  /// Makes `bytes`, which were migrated, lie at `places` again.
  void bring_home(std::span<const std::byte> bytes, const Places& places) const;

  /// gather() and secure() leave these where they are.
  MigratedBlocks migrated;

 private:
  [[nodiscard]] bool machine_has_room(std::uint64_t growth);

  std::span<std::byte> range_;
  std::atomic<std::uint64_t> growth_since_asking_{0};
};

/// Gives the system the whole pages within `block`, which then read as zeros. Returns them.
std::span<std::byte> drop_pages_within(std::span<std::byte> block) noexcept;

}  // namespace memferry
