// Memory in a known state, for the tests of migration.
#pragma once

#include <sys/mman.h>

#include "memferry/move/migrate.hpp"
#include "memory/areas.hpp"
#include "memory/pages.hpp"
#include "support/support.hpp"

namespace memferry::testing {

/// Fresh pages at a place, which start on a huge page and belong to no Buffer.
class FreshPages {
 public:
  FreshPages(std::string_view place, std::size_t size, bool huge = true)
      : bytes_(map_pages(find_place(place), size)) {
    if (!huge) madvise(bytes_.data(), size, MADV_NOHUGEPAGE);
  }

  /// Pages that hold `contents`.
  FreshPages(std::string_view place, const Bytes& contents, bool huge = true)
      : FreshPages(place, contents.size(), huge) {
    std::memcpy(bytes_.data(), contents.data(), contents.size());
  }

  FreshPages(const FreshPages&) = delete;
  ~FreshPages() { unmap_pages(bytes_); }

  [[nodiscard]] std::span<std::byte> bytes(std::size_t start = 0,
                                           std::size_t size = std::dynamic_extent) const {
    return bytes_.subspan(start, size);
  }

 private:
  std::span<std::byte> bytes_;
};

/// The kernel's flags for each area of `bytes`, but for those on huge pages and on writes seen.
inline std::vector<std::vector<std::string>> flags_of(std::span<const std::byte> bytes) {
  std::vector<std::vector<std::string>> flags;
  for (Area& area : areas_of(bytes, Detail::full)) {
    std::erase_if(area.flags,
                  [](const std::string& flag) { return flag == "hg" || flag == "sd" || flag == "ac"; });
    flags.push_back(std::move(area.flags));
  }
  return flags;
}

inline std::uint64_t bytes_left(const MigrationReport& report, MigrationReport::Cause cause) {
  std::uint64_t size = 0;
  for (const auto& left : report.left) size += left.cause == cause ? left.bytes.size() : 0;
  return size;
}

}  // namespace memferry::testing
