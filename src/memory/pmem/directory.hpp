// The stored list of named buffers. docs/pmem.md specifies the format.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "memferry/memory/region.hpp"

namespace memferry::pmem {

inline constexpr std::size_t kLongestName = 200, kLongestNote = 3000;

struct Record {
  std::string name, note;
  Extent extent;
};

struct Directory {
  static constexpr std::uint32_t kVersion = 1;

  /// Where the bytes that memferry may have written end. Every record lies before that.
  std::uint64_t claimed = 0;
  std::vector<Record> records;

  [[nodiscard]] std::vector<std::byte> encode() const;

  /// Whether `bytes` begin as a directory of any version does.
  [[nodiscard]] static bool is_marked(std::span<const std::byte> bytes);

  /// Nothing if `bytes` do not begin with a whole directory. Throws for a later version, naming `holder`.
  [[nodiscard]] static std::optional<Directory> decode(std::span<const std::byte> bytes,
                                                       const std::string& holder);
};

}  // namespace memferry::pmem
