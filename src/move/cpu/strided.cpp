#include <algorithm>
#include <cstring>

#include "move/cpu/kernels.hpp"

namespace memferry {
namespace {

// Copies `count` whole runs that differ only in the last axis. A `kRun` other than 0 fixes their length,
// which turns each memcpy into a load and a store.
template <std::size_t kRun>
void copy_runs(const Layout& layout, std::byte* dst, const std::byte* src, std::uint64_t first,
               std::uint64_t count) {
  const std::size_t run = kRun != 0 ? kRun : layout.run;
  if (layout.axes.size() == 1 && !(layout.dst_rows.empty() && layout.src_rows.empty())) {
    const Layout::Axis axis = layout.axes.front();
    const std::uint64_t* dst_rows = layout.dst_rows.empty() ? nullptr : layout.dst_rows.data();
    const std::uint64_t* src_rows = layout.src_rows.empty() ? nullptr : layout.src_rows.data();
    for (std::uint64_t i = first; i < first + count; ++i) {
      std::memcpy(dst + static_cast<std::int64_t>(dst_rows != nullptr ? dst_rows[i] : i) * axis.dst_stride,
                  src + static_cast<std::int64_t>(src_rows != nullptr ? src_rows[i] : i) * axis.src_stride,
                  run);
    }
    return;
  }
  const Layout::Axis axis = layout.axes.back();
  Layout::Offsets at = layout.offsets_of(first);
  for (; count != 0; --count, at.dst += axis.dst_stride, at.src += axis.src_stride) {
    std::memcpy(dst + at.dst, src + at.src, run);
  }
}

auto loop_for(std::uint64_t run) {
  switch (run) {
    case 1:
      return copy_runs<1>;
    case 2:
      return copy_runs<2>;
    case 4:
      return copy_runs<4>;
    case 8:
      return copy_runs<8>;
    case 16:
      return copy_runs<16>;
    default:
      return copy_runs<0>;
  }
}

}  // namespace

void copy_strided(const Layout& layout, std::byte* dst, const std::byte* src, Extent part) noexcept {
  const auto loop = loop_for(layout.run);
  for (std::uint64_t at = part.offset; at < part.end();) {
    const std::uint64_t run_number = at / layout.run, within = at % layout.run, left = part.end() - at;
    if (within != 0 || left < layout.run || layout.axes.empty()) {
      const Layout::Offsets offsets = layout.offsets_of(run_number);
      const std::uint64_t size = std::min(layout.run - within, left);
      std::memcpy(dst + offsets.dst + within, src + offsets.src + within, size);
      at += size;
    } else {
      const std::uint64_t along = layout.axes.back().count;
      const std::uint64_t count = std::min(along - run_number % along, left / layout.run);
      loop(layout, dst, src, run_number, count);
      at += count * layout.run;
    }
  }
}

}  // namespace memferry
