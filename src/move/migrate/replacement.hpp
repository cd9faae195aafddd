// Migration by copying: fresh pages are filled, and then take over the addresses of the old ones.
#pragma once

#include <span>

#include "memferry/topology/place.hpp"
#include "memory/areas.hpp"

namespace memferry::detail {

/// Whether a new mapping can be given all that sets `area` apart. Requires Detail::full.
[[nodiscard]] bool replaceable(const Area& area);

/// Whether io_uring or a device, such as for RDMA, holds some of the process's pages. It would go on using
/// those that are replaced, and the kernel does not say which they are.
[[nodiscard]] bool any_pages_registered();

/// Whether all of `huge_pages` take memory already, and seem to lie elsewhere than on `node`.
[[nodiscard]] bool worth_replacing(std::span<std::byte> huge_pages, int node);

/// Untouched addresses that prefer one node, and that will stand in for as many in an area.
class Replacement {
 public:
  Replacement() = default;

  /// It is empty if the addresses cannot be had. `size` is a multiple of kHugePage.
  Replacement(const Area& like, const Place& place, std::size_t size);

  Replacement(Replacement&& other) noexcept;
  Replacement& operator=(Replacement other) noexcept;
  ~Replacement();

  [[nodiscard]] bool empty() const noexcept { return pages_.empty(); }

  /// Parts with its first `size` bytes. The kernel joins parts of one Replacement into one area again.
  [[nodiscard]] Replacement cut(std::size_t size) noexcept;

  /// Copies `old`, which has its size and no writer, and takes its addresses. Returns false, with `old` as it
  /// was, if the copy did not all land on `node` or the kernel refuses.
  [[nodiscard]] bool replace(std::span<std::byte> old, int node) &&;

 private:
  std::span<std::byte> pages_;
  const Area* like_ = nullptr;
};

}  // namespace memferry::detail
