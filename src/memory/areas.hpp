// The process's mappings, as /proc/self lists them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "memferry/base/size.hpp"

namespace memferry {

/// Addresses that the kernel treats alike: a line of /proc/self/maps.
struct Area {
  std::uintptr_t begin = 0, end = 0;
  std::uint64_t offset = 0, inode = 0;
  unsigned major = 0, minor = 0;
  bool writable = false, shared = false;
  std::string path;
  bool readable = false;

  // These are known only with Detail::full.
  std::vector<std::string> flags;  ///< VmFlags in proc(5), such as "lo" for locked.
  std::uint64_t page_size = memferry::page_size();
  std::uint64_t shared_bytes = 0;  ///< In pages that another process maps too.
  std::uint64_t protection_key = 0;

  [[nodiscard]] bool has_flag(std::string_view flag) const;

  /// Whether it is this process's own memory, with no file or device behind it.
  [[nodiscard]] bool anonymous() const;

  [[nodiscard]] bool same_file(const Area& other) const {
    return inode == other.inode && major == other.major && minor == other.minor;
  }

  /// madvise and mbind split one mapping into several areas.
  [[nodiscard]] bool continued_by(const Area& next) const {
    return next.begin == end && same_file(next) && next.offset == offset + (end - begin) &&
           next.shared == shared && next.writable == writable;
  }
};

[[nodiscard]] std::optional<Area> parse_area(const std::string& line);

/// For `full`, the kernel walks the page tables of every area up to the last one asked for.
enum class Detail { brief, full };

/// The areas that hold any of `bytes`, ascending. Throws if the list cannot be read.
[[nodiscard]] std::vector<Area> areas_of(std::span<const std::byte> bytes, Detail detail);

/// How many more areas the process can have and still keep a quarter of vm.max_map_count free.
[[nodiscard]] std::size_t spare_areas();

}  // namespace memferry
