#include "memferry/move/layout.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace memferry {

std::vector<std::int64_t> ArrayView::packed_strides(const std::vector<std::uint64_t>& shape,
                                                    std::uint64_t item_size) {
  std::vector<std::int64_t> strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), item_size, std::multiplies{});
  return strides;
}

std::uint64_t ArrayView::size_bytes() const noexcept {
  return std::accumulate(shape.begin(), shape.end(), item_size, std::multiplies{});
}

std::span<std::byte> ArrayView::hull() const noexcept {
  if (size_bytes() == 0) return {};
  std::int64_t low = 0, high = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::ranges::minmax_result<std::uint64_t> index{0, shape[axis] - 1};
    if (axis == 0 && !rows.empty()) index = std::ranges::minmax(rows);
    const std::int64_t first = static_cast<std::int64_t>(index.min) * strides[axis];
    const std::int64_t last = static_cast<std::int64_t>(index.max) * strides[axis];
    low += std::min(first, last);
    high += std::max(first, last);
  }
  return {data + low, data + high + item_size};
}

Layout Layout::between(const ArrayView& dst, const ArrayView& src) {
  Layout layout{.run = dst.item_size, .dst_rows = dst.rows, .src_rows = src.rows};
  // An axis with row numbers stays first and whole.
  const std::size_t fixed = dst.rows.empty() && src.rows.empty() ? 0 : 1;
  std::vector<Axis> axes;
  for (std::size_t axis = 0; axis < dst.shape.size(); ++axis) {
    const Axis one{dst.shape[axis], dst.strides[axis], src.strides[axis]};
    if (axis < fixed) {
      layout.axes.push_back(one);
    } else if (one.count != 1) {
      axes.push_back(one);
    }
  }
  std::ranges::stable_sort(axes, std::greater{}, [](const Axis& axis) { return std::abs(axis.dst_stride); });
  for (const Axis& axis : axes) {
    const auto count = static_cast<std::int64_t>(axis.count);
    Axis* outer = layout.axes.size() > fixed ? &layout.axes.back() : nullptr;
    if (outer != nullptr && outer->dst_stride == count * axis.dst_stride &&
        outer->src_stride == count * axis.src_stride) {
      *outer = {outer->count * axis.count, axis.dst_stride, axis.src_stride};
    } else {
      layout.axes.push_back(axis);
    }
  }
  const auto item = static_cast<std::int64_t>(layout.run);
  if (layout.axes.size() > fixed && layout.axes.back().dst_stride == item &&
      layout.axes.back().src_stride == item) {
    layout.run *= layout.axes.back().count;
    layout.axes.pop_back();
  }
  return layout;
}

std::uint64_t Layout::run_count() const noexcept {
  std::uint64_t count = 1;
  for (const Axis& axis : axes) count *= axis.count;
  return count;
}

Layout::Offsets Layout::offsets_of(std::uint64_t run_number) const noexcept {
  Offsets offsets{};
  for (std::size_t axis = axes.size(); axis-- > 0;) {
    const std::uint64_t index = axis == 0 ? run_number : run_number % axes[axis].count;
    const auto on_side = [&](const std::vector<std::uint64_t>& rows) {
      return static_cast<std::int64_t>(axis == 0 && !rows.empty() ? rows[index] : index);
    };
    offsets.dst += on_side(dst_rows) * axes[axis].dst_stride;
    offsets.src += on_side(src_rows) * axes[axis].src_stride;
    if (axis != 0) run_number /= axes[axis].count;
  }
  return offsets;
}

}  // namespace memferry
