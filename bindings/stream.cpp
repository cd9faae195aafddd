#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "memferry/cache/array_stream.hpp"
#include "memferry/cache/detail/lookahead.hpp"

namespace memferry::bindings {
namespace {

// `order` is None, or a C-ordered uint64 array: of row numbers, or of (start, stop) pairs.
Order order_from(nb::handle order) {
  if (order.is_none()) return {};
  const ArrayView view = view_of(order);
  const auto* numbers = reinterpret_cast<const std::uint64_t*>(view.data);
  if (view.shape.size() == 1) return std::vector(numbers, numbers + view.shape[0]);
  std::vector<Rows> runs(view.shape[0]);
  for (std::size_t i = 0; i < runs.size(); ++i) runs[i] = {numbers[2 * i], numbers[2 * i + 1]};
  return runs;
}

void make_stream(ArrayStream* self, const std::vector<std::pair<nb::handle, bool>>& arrays,
                 std::uint64_t budget, std::uint64_t tile, std::uint64_t halo, bool copy, std::string to,
                 nb::handle order, unsigned copy_threads, std::optional<bool> decode_on_device) {
  StreamOptions options{
      budget, tile, halo, false, copy, std::move(to), order_from(order), copy_threads, decode_on_device};
  std::vector<StreamedArray> views;
  for (const auto& [array, write_back] : arrays) {
    if (nb::isinstance<Frame>(array)) {
      views.emplace_back(PackedArray(nb::cast<Frame>(array)));
      continue;
    }
    if (nb::isinstance<nb::tuple>(array)) {
      auto bytes = nb::cast<Region>(array[0]);
      bytes.writable = bytes.writable && write_back;
      options.write_back = options.write_back || write_back;
      views.emplace_back(PackedArray(std::move(bytes), nb::cast<ArrayInfo>(array[1])));
      continue;
    }
    ArrayView view = view_of(array);
    view.writable = view.writable && write_back;
    views.emplace_back(std::move(view));
    options.write_back = options.write_back || write_back;
  }
  const WithoutGil unlocked;
  new (self) ArrayStream(ArrayStream::of(std::move(views), std::move(options)));
}

// A tile as np.ndarray takes it: memory, offset, rows and strides. On a device the memory is a Region.
using TileParts =
    std::tuple<std::variant<Memory, Region>, std::int64_t, std::uint64_t, std::vector<std::int64_t>>;

std::optional<std::tuple<std::uint64_t, std::uint64_t, std::vector<TileParts>>> next_step(
    ArrayStream& stream) {
  wait_interruptibly([&](Deadline deadline) { return stream.prepare(deadline); });
  std::optional<Step> step = stream.next();
  if (!step) return std::nullopt;
  std::vector<TileParts> tiles;
  for (ArrayView& tile : step->tiles) {
    if (!step->on_device.empty()) {
      tiles.emplace_back(std::move(step->on_device[tiles.size()]), 0, tile.shape[0], std::move(tile.strides));
      continue;
    }
    const auto hull = tile.hull();
    tiles.emplace_back(Memory{hull, tile.writable, std::move(tile.owner)},
                       hull.empty() ? 0 : tile.data - hull.data(), tile.shape[0], std::move(tile.strides));
  }
  return {{step->rows.start, step->rows.stop, std::move(tiles)}};
}

}  // namespace

void bind_stream(nb::module_& module) {
  bind_stats<StreamStats>(module, "StreamStats", "What a stream has done so far.",
                          {{"tile_rows", &StreamStats::tile_rows},
                           {"depth", &StreamStats::depth},
                           {"stalls", &StreamStats::stalls},
                           {"bytes_in_place", &StreamStats::bytes_in_place},
                           {"bytes_copied", &StreamStats::bytes_copied},
                           {"bytes_read", &StreamStats::bytes_read},
                           {"bytes_decoded", &StreamStats::bytes_decoded}});

  nb::class_<ArrayStream>(module, "ArrayStream")
      .def("__init__", make_stream, "arrays"_a, "budget"_a, "tile"_a, "halo"_a, "copy"_a, "to"_a,
           "order"_a.none(), "copy_threads"_a, "decode_on_device"_a.none())
      .def("next", next_step)
      .def("close",
           [](ArrayStream& stream) {
             wait_interruptibly([&](Deadline deadline) { return stream.close(deadline); });
           })
      .def("size", &ArrayStream::size)
      .def("compute_threads", &ArrayStream::compute_threads)
      .def("explain", &ArrayStream::explain)
      .def("stats", &ArrayStream::stats);

  nb::class_<detail::Lookahead>(module, "Lookahead")
      .def(nb::init<std::uint64_t, std::size_t>(), "load_bytes"_a, "most"_a)
      .def_prop_ro("depth", &detail::Lookahead::depth)
      .def("observe", &detail::Lookahead::observe, "oldest_ready"_a, "newest_ready"_a);
}

}  // namespace memferry::bindings
