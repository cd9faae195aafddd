// Asks the kernel on which nodes pages lie, and has it move them.
#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "memferry/base/size.hpp"
#include "memferry/memory/region.hpp"

namespace memferry {

/// Whole pages of one mapping.
struct PageRun {
  std::span<std::byte> bytes;
  std::size_t stride = page_size();  ///< More for hugetlb, but not for transparent huge pages.
  bool readable = true;

  [[nodiscard]] std::size_t count() const noexcept { return bytes.size() / stride; }
  [[nodiscard]] std::byte* page(std::size_t index) const noexcept { return &bytes[index * stride]; }
};

/// In the place of a node: a page that takes no memory, and one in memory whose node the kernel withholds.
inline constexpr int kAbsent = -1, kWithheld = -2;

/// Whether the CPU sees `place` though it is no node. Such a place is known only by its buffers.
[[nodiscard]] inline bool beside_the_nodes(const Place& place) {
  return place.addressable && !place.node && &place != &host_place();
}

/// Why move_pages cannot be used here, on a machine where that matters.
[[nodiscard]] std::optional<std::string> why_no_page_moves();

/// The node of each page. With `map_resident`, pages that are in memory but not mapped get mapped first:
/// those of the page cache, and those that NUMA balancing has marked, which Linux 6.1 passes over.
/// Throws ErrorKind::unavailable on a machine of several nodes that forbids move_pages.
[[nodiscard]] std::vector<int> nodes_of_pages(const PageRun& run, bool map_resident);

/// A huge page moves whole. This splits those that reach beyond `run` and are not at `place`.
void split_huge_pages_at_ends(const PageRun& run, const Place& place);

enum class Fate : std::uint8_t { moved, already_there, absent, no_room, busy, shared, refused, cancelled };

/// Moves pages to one node while others may use them. Any thread may call any member.
class Relocation {
 public:
  /// Requires a place that is a node.
  explicit Relocation(const Place& place) : place_(place), node_(static_cast<int>(place.node.value_or(0))) {}

  /// What became of each page of `run`. `nodes` is what nodes_of_pages() said of them.
  [[nodiscard]] std::vector<Fate> move(const PageRun& run, std::vector<int> nodes);

  [[nodiscard]] int node() const noexcept { return node_; }

  /// Whether the node has had no room for a page. No more are tried after that.
  [[nodiscard]] bool full() const noexcept { return full_; }

 private:
  void ask_kernel(const PageRun& run, std::span<const std::size_t> indexes, std::vector<Fate>& fates);

  const Place& place_;
  int node_;
  std::atomic<bool> full_{false};
};

}  // namespace memferry
