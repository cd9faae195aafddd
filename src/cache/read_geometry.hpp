// Which bytes of a file hold part of an array, and where they go in a buffer.
#pragma once

#include "memferry/base/size.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/move/layout.hpp"

namespace memferry {

/// From this length, a read gets room on both sides, so that the disk can write straight into its buffer.
inline constexpr std::uint64_t kPadFrom = 64 * KiB;

/// What both ends of a direct read must be a multiple of; 1 if the file has no direct reads.
[[nodiscard]] std::uint64_t direct_alignment(const File& file) noexcept;

/// `extent` grown to that alignment, but not past the end of the file.
[[nodiscard]] Extent widened(const File& file, Extent extent) noexcept;

/// An array as *runs*: ranges that are read whole, small gaps between elements included. The tile is then
/// a strided view of the runs, so nothing is copied twice.
struct ReadGeometry {
  /// `array` must not be empty. `alignment` is direct_alignment() of its file.
  ReadGeometry(const ArrayView& array, std::uint64_t alignment);

  /// From the array (src) to the buffer (dst).
  Layout runs;

  /// How far into its run the element with all indexes zero lies.
  std::uint64_t lead = 0;

  /// The strides of the array in the buffer.
  std::vector<std::int64_t> strides;

  /// Whether each run has room to be widened.
  bool padded = false;

  /// The bytes that the buffer needs, including room to shift it by less than `alignment` if `skewed`.
  std::uint64_t buffer_size = 0;
  bool skewed = false;

  /// Whether a run holds parts of several rows.
  bool rows_share_runs = false;
};

}  // namespace memferry
