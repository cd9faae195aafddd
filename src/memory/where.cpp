#include "memferry/memory/where.hpp"

#include <numaif.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "memferry/base/error.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/topology/machine.hpp"
#include "memory/address_book.hpp"
#include "memory/areas.hpp"
#include "memory/pages.hpp"
#include "memory/relocation.hpp"

namespace memferry {
namespace {

const Place* place_of_node(int node) {
  const auto places = Machine::current().places();
  const auto place = std::ranges::find(places, static_cast<unsigned>(node), &Place::node);
  return node < 0 || place == places.end() ? nullptr : &*place;
}

// The place of the first, middle and last page, or null.
const Place* place_by_sample(std::span<const std::byte> bytes) {
  if (only_node() != nullptr || bytes.empty()) return only_node();
  const auto page = [&](std::size_t at) -> void* { return pages_around(bytes.subspan(at, 1)).data(); };
  std::array pages{page(0), page(bytes.size() / 2), page(bytes.size() - 1)};
  std::array nodes{kAbsent, kAbsent, kAbsent};
  move_pages(0, pages.size(), pages.data(), nullptr, nodes.data(), 0);
  return nodes[0] == nodes[1] && nodes[1] == nodes[2] ? place_of_node(nodes[0]) : nullptr;
}

}  // namespace

std::map<std::string, std::uint64_t> where(std::span<const std::byte> bytes) {
  constexpr std::size_t kBytesPerCall = 16 * MiB;
  if (bytes.empty()) return {};
  const auto buffer = Buffer::region_of(bytes);
  if (buffer && beside_the_nodes(*buffer->place)) return {{buffer->place->name, bytes.size()}};
  // Only NUMA balancing hides pages of plain memory. To map a file's could mean reading them.
  std::optional<bool> may_map = only_node() != nullptr ? std::optional(false) : std::nullopt;
  std::map<int, std::uint64_t> by_node;
  const std::byte* const end = bytes.data() + bytes.size();
  for (std::span rest = pages_around(bytes); !rest.empty();) {
    const PageRun run{rest.first(std::min(kBytesPerCall, rest.size()))};
    rest = rest.subspan(run.bytes.size());
    std::vector<int> nodes = nodes_of_pages(run, may_map.value_or(false));
    if (!may_map && std::ranges::count(nodes, kAbsent) != 0) {
      may_map = std::ranges::all_of(areas_of(bytes, Detail::brief), &Area::anonymous);
      if (*may_map) nodes = nodes_of_pages(run, true);
    }
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      const std::byte* page = run.page(i);
      if (nodes[i] >= 0) by_node[nodes[i]] += std::min(page + run.stride, end) - std::max(page, bytes.data());
    }
  }
  std::map<std::string, std::uint64_t> by_name;
  for (const auto& [node, count] : by_node) {
    const Place* place = place_of_node(node);
    by_name[place == nullptr ? "node:" + std::to_string(node) : place->name] = count;
  }
  return by_name;
}

std::map<std::string, std::uint64_t> where(const Region& region) {
  if (region.size == 0) return {};
  if (region.place->addressable) return where(std::span<const std::byte>(region.address(), region.size));
  return {{region.place->name, region.size}};
}

const Place& place_of(std::span<const std::byte> bytes) {
  const auto buffer = Buffer::region_of(bytes);
  if (buffer && beside_the_nodes(*buffer->place)) return *buffer->place;
  if (const Place* sampled = place_by_sample(bytes)) return *sampled;
  return buffer && buffer->place->addressable ? *buffer->place : host_place();
}

const Place& place_of(const Region& region) {
  const bool out_of_date = region.place->node && AddressBook::shared().any_migrated();
  if (region.place != &host_place() && !out_of_date) return *region.place;
  const std::span bytes(region.address(), region.size);
  return out_of_date && !Buffer::region_of(bytes) ? *region.place : place_of(bytes);
}

std::optional<std::string> why_no_placement() {
  // An empty range passes every check but the permission.
  if (mbind(nullptr, 0, MPOL_DEFAULT, nullptr, 0, 0) == 0) return std::nullopt;
  return Error::system(errno, "mbind is refused (a container needs CAP_SYS_NICE)").what();
}

}  // namespace memferry
