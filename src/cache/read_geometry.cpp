#include "cache/read_geometry.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace memferry {
namespace {

// A shorter gap saves no disk page.
constexpr std::uint64_t kLargestGap = 4 * KiB;

}  // namespace

std::uint64_t direct_alignment(const File& file) noexcept {
  return file.direct() ? std::max(file.direct()->memory_alignment, file.direct()->offset_alignment) : 1;
}

Extent widened(const File& file, Extent extent) noexcept {
  const std::uint64_t alignment = direct_alignment(file);
  const std::uint64_t begin = round_down(extent.offset, alignment);
  const std::uint64_t end = std::min<std::uint64_t>(round_up(extent.end(), alignment), file.mapped().size());
  return {begin, std::max(end, extent.end()) - begin};
}

ReadGeometry::ReadGeometry(const ArrayView& array, std::uint64_t alignment) : strides(array.strides) {
  const bool gathers = !array.rows.empty();
  const auto step = [&](std::size_t axis) {
    return static_cast<std::uint64_t>(std::abs(array.strides[axis]));
  };
  std::vector<std::size_t> axes(array.shape.size() - (gathers ? 1 : 0));
  std::iota(axes.begin(), axes.end(), gathers ? 1 : 0);
  std::erase_if(axes, [&](std::size_t axis) { return array.shape[axis] == 1; });
  std::ranges::stable_sort(axes, {}, step);

  runs.run = array.item_size;
  auto axis = axes.begin();
  for (; axis != axes.end() && step(*axis) <= runs.run + kLargestGap; ++axis) {
    const std::uint64_t reach = (array.shape[*axis] - 1) * step(*axis);
    runs.run += reach;
    if (array.strides[*axis] < 0) lead += reach;
  }
  axes.erase(axes.begin(), axis);
  if (gathers) axes.push_back(0);
  rows_share_runs = step(0) < page_size() && std::ranges::find(axes, 0) == axes.end();

  // Gathered rows stay packed, as NumPy would give them.
  skewed = runs.run >= kPadFrom;
  padded = skewed && !gathers;
  buffer_size = runs.run + (padded ? 2 * alignment : 0);
  for (const std::size_t outer : axes) {
    // With a pitch that equals the stride modulo the alignment, every run is aligned as it is in the file.
    if (padded) buffer_size += (static_cast<std::uint64_t>(array.strides[outer]) - buffer_size) % alignment;
    strides[outer] = static_cast<std::int64_t>(buffer_size);
    runs.axes.insert(runs.axes.begin(), {array.shape[outer], strides[outer], array.strides[outer]});
    buffer_size *= array.shape[outer];
  }
  runs.src_rows = array.rows;
  if (skewed) buffer_size += alignment;
}

}  // namespace memferry
