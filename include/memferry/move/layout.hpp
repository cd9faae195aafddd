#pragma once

#include <cstdint>
#include <vector>

#include "memferry/memory/region.hpp"

namespace memferry {

/// An array in addressable memory, described as NumPy does.
struct ArrayView {
  std::byte* data = nullptr;  ///< The element whose indexes are all zero.
  std::uint64_t item_size = 1;
  std::vector<std::uint64_t> shape;
  std::vector<std::int64_t> strides;  ///< In bytes; may be zero or negative.
  bool writable = false;
  std::shared_ptr<const void> owner;

  /// If not empty, index i of axis 0 is row rows[i] of the array at `data`, and shape[0] is their count.
  /// That makes a copy a gather or a scatter.
  std::vector<std::uint64_t> rows;

  /// The strides of a C-ordered array with no gaps.
  [[nodiscard]] static std::vector<std::int64_t> packed_strides(const std::vector<std::uint64_t>& shape,
                                                                std::uint64_t item_size);

  /// The bytes of the elements, without gaps.
  [[nodiscard]] std::uint64_t size_bytes() const noexcept;

  /// From the lowest byte of any element to the highest.
  [[nodiscard]] std::span<std::byte> hull() const noexcept;
};

/// How the bytes of a strided copy, counted without gaps, map to addresses: runs of `run` bytes, one for
/// each combination of the axes' indexes, the last axis changing fastest.
struct Layout {
  struct Axis {
    std::uint64_t count;
    std::int64_t dst_stride, src_stride;
  };

  struct Offsets {
    std::int64_t dst, src;
  };

  std::uint64_t run = 0;
  std::vector<Axis> axes;

  /// If not empty, these replace the indexes of the first axis on that side.
  std::vector<std::uint64_t> dst_rows, src_rows;

  /// The layout with the longest runs that copies `src` to `dst`. Requires equal shapes and item sizes.
  [[nodiscard]] static Layout between(const ArrayView& dst, const ArrayView& src);

  [[nodiscard]] std::uint64_t run_count() const noexcept;

  /// Where a run starts, from each array's first element.
  [[nodiscard]] Offsets offsets_of(std::uint64_t run_number) const noexcept;
};

}  // namespace memferry
