// What a Cache must know of the bytes that it is asked for.
#pragma once

#include <optional>
#include <vector>

#include "memferry/memory/file.hpp"

namespace memferry::detail {

/// A range of one *space*: the process's addresses, one file, or one handle at a device.
struct Key {
  using Space = std::pair<std::uint64_t, std::uint64_t>;
  static constexpr Space kAddresses{0, 0};

  Space space;
  std::uint64_t begin = 0, end = 0;

  [[nodiscard]] static Key of(const Region& region) noexcept;

  [[nodiscard]] std::uint64_t size() const noexcept { return end - begin; }
  [[nodiscard]] bool contains(const Key& other) const noexcept {
    return space == other.space && begin <= other.begin && other.end <= end;
  }
  [[nodiscard]] bool overlaps(const Key& other) const noexcept {
    return space == other.space && begin < other.end && other.begin < end;
  }
};

struct Source {
  /// Finds what lies behind `asked`, which is not empty. That takes a few system calls.
  /// Throws if it is a file that is too short, or if no descriptor is left to find that out with.
  explicit Source(const Region& asked);

  /// As it was asked for, with an owner if one could be found.
  Region region;

  /// The same bytes as a range of a file, if one holds them.
  std::optional<Region> in_file;

  /// Where the CPU sees them, or null.
  const std::byte* visible = nullptr;

  /// Whether they are pages of a private mapping, which a store would part from the file.
  bool may_leave_file = false;

  /// A file's bytes are known by the file, since a mapping can go and another take its addresses.
  [[nodiscard]] Key key() const noexcept { return Key::of(in_file ? *in_file : region); }

  /// How a copy of them lies in its memory, so that it is aligned as they are.
  struct Layout {
    Region read;            ///< They, and from a file the rest of their sectors.
    std::uint64_t read_at;  ///< Where `read` begins in the memory.
    std::uint64_t lead;     ///< Where they begin.
  };
  [[nodiscard]] Layout lay_out(const Place& to) const;

  /// Where they lie now: in a file, unless that is in the page cache. It asks the kernel.
  [[nodiscard]] const Place& place() const;

  [[nodiscard]] File* file() const noexcept { return in_file ? File::of(*in_file) : nullptr; }
};

/// Every key under which a block may hold bytes of `range`; or none, if that cannot be found out.
[[nodiscard]] std::vector<Key> keys_overlapping(const Region& range);

/// The version of `file`, after a few milliseconds if it has only just changed.
/// Nothing if it goes on changing, or its clock is too coarse to tell.
[[nodiscard]] std::optional<File::Version> settled_version(const File& file);

}  // namespace memferry::detail
