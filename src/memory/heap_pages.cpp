#include "memory/heap_pages.hpp"

#include <numaif.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>

#include "memferry/base/error.hpp"
#include "memferry/memory/detail/heaps.hpp"
#include "memferry/memory/where.hpp"
#include "memferry/topology/machine.hpp"
#include "memory/areas.hpp"
#include "memory/pages.hpp"

namespace memferry {
namespace {

constexpr std::uint64_t kHeapGranule = 1UL << detail::kHeapGranuleBits;

// Growth between two looks at the machine's free memory, and what each look must find beyond that.
constexpr std::uint64_t kGrowthPerLook = 16 * MiB;
constexpr std::uint64_t kKeptFree = 48 * MiB;

std::span<std::byte> reserve_heap_addresses() {
  // Each thread claims 32 MiB of addresses, and holes take more.
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  const std::uint64_t wanted =
      std::min<std::uint64_t>(2 * Machine::current().memory() + 64 * GiB, limit.rlim_cur / 4);
  const std::uint64_t size = std::max(round_down(wanted, kHeapGranule), kHeapGranule);
  const std::span range = map_aligned(size, PROT_NONE, MAP_NORESERVE, kHeapGranule);
  if (range.empty()) {
    throw Error::system(errno,
                        "cannot reserve " + format_size(size) + " of addresses for an arena (see ulimit -v)");
  }
  madvise(range.data(), size, MADV_HUGEPAGE);
  return range;
}

// False if a page that lies elsewhere finds no room at any of `places`. Unlike a Relocation it never
// parks, which would let a task change threads inside malloc.
bool bring_strays(std::span<std::byte> range, const Places& places, const MigratedBlocks& migrated) {
  std::vector<void*> pages;
  for (std::size_t at = 0; at < range.size(); at += page_size()) pages.push_back(&range[at]);
  std::vector<int> nodes(pages.size());
  for (auto place = places.begin();; ++place) {
    // Where it is forbidden to ask, the policy has to do.
    if (move_pages(0, pages.size(), pages.data(), nullptr, nodes.data(), 0) < 0) return true;
    std::vector<void*> strays;
    for (std::size_t i = 0; i < pages.size(); ++i) {
      const auto is_there = [&](const Place* one) { return static_cast<int>(*one->node) == nodes[i]; };
      if (nodes[i] < 0 || std::ranges::any_of(places, is_there)) continue;
      if (!migrated.overlap({static_cast<std::byte*>(pages[i]), page_size()})) strays.push_back(pages[i]);
    }
    if (strays.empty() || place == places.end()) return strays.empty();
    pages = std::move(strays);
    // Unlike a page fault, this reclaims the node's page cache.
    const std::vector<int> target(pages.size(), static_cast<int>(*(*place)->node));
    move_pages(0, pages.size(), pages.data(), target.data(), nodes.data(), MPOL_MF_MOVE);
  }
}

// The same for any size, in pieces that keep the lists of pages small.
bool bring_all_strays(std::span<std::byte> range, const Places& places, const MigratedBlocks& migrated) {
  for (std::size_t at = 0; at < range.size(); at += kGrowthPerLook) {
    const auto piece = range.subspan(at, std::min<std::size_t>(kGrowthPerLook, range.size() - at));
    if (!bring_strays(piece, places, migrated)) return false;
  }
  return true;
}

}  // namespace

HeapPages::HeapPages() : range_(reserve_heap_addresses()) {}

std::vector<std::span<std::byte>> HeapPages::used_ranges() const {
  std::vector<std::span<std::byte>> used;
  const auto first = reinterpret_cast<std::uintptr_t>(range_.data());
  for (const Area& area : areas_of(range_, Detail::brief)) {
    const std::uintptr_t begin = std::max(area.begin, first), end = std::min(area.end, first + range_.size());
    if (area.readable) used.push_back(range_.subspan(begin - first, end - begin));
  }
  return used;
}

void HeapPages::bind(const Places& places) const {
  if (prefer_places(range_, places) != 0 && !first_touch_serves(places)) {
    throw Error(ErrorKind::unavailable, "cannot put an arena at " + places.front()->name + ": " +
                                            why_no_placement().value_or("mbind failed"));
  }
}

void HeapPages::gather(const Places& places) const {
  for (const std::span range : used_ranges()) {
    if (!bring_all_strays(range, places, migrated)) return;
  }
}

void HeapPages::bring_home(std::span<const std::byte> bytes, const Places& places) const {
  const std::span pages = pages_around(bytes);
  (void)prefer_places(pages, places);
  bring_all_strays(pages, places, migrated);
}

bool HeapPages::secure(std::span<std::byte> block, std::uint64_t unchecked, const Places& places) {
  if (block.size() > kGrowthPerLook && Machine::current().available_memory() < block.size()) return false;
  std::size_t size = 0;
  for (std::span rest = pages_around(block); !rest.empty(); rest = rest.subspan(size)) {
    size = std::min<std::size_t>(rest.size(), kGrowthPerLook);
    if (!machine_has_room(size + std::exchange(unchecked, 0))) return false;
    const int code = populate_for_writing(rest.first(size));
    if (code != 0 && code != EINVAL) return false;
    // With the neighbours, which were not checked and may have come on a huge page from elsewhere.
    const std::size_t at = rest.data() - range_.data(), from = round_down(at, kHugePage);
    const auto around = range_.subspan(from, round_up(at + size, kHugePage) - from);
    if (only_node() == nullptr && !bring_strays(around, places, migrated)) return false;
  }
  return true;
}

bool HeapPages::machine_has_room(std::uint64_t growth) {
  if (growth_since_asking_.fetch_add(growth, std::memory_order_relaxed) + growth < kGrowthPerLook)
    return true;
  if (Machine::current().available_memory() < kGrowthPerLook + kKeptFree) return false;
  growth_since_asking_.store(0, std::memory_order_relaxed);
  return true;
}

std::span<std::byte> drop_pages_within(std::span<std::byte> block) noexcept {
  const std::size_t head =
      std::min(block.size(), -reinterpret_cast<std::uintptr_t>(block.data()) % page_size());
  const auto pages = block.subspan(head, round_down(block.size() - head, page_size()));
  // Locked pages refuse.
  return madvise(pages.data(), pages.size(), MADV_DONTNEED) == 0 ? pages : pages.first(0);
}

}  // namespace memferry
