// Regions: how Python names bytes that have no address, in a file or on a device.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "memferry/codec/frame.hpp"
#include "memferry/move/mover.hpp"
#include "memferry/move/packed.hpp"

namespace memferry::bindings {
namespace {

Memory visible_memory(const Region& region) {
  if (!region.place->addressable) throw Error::invalid("the CPU cannot see memory at " + region.place->name);
  return {{region.address(), region.size}, region.writable, region.owner};
}

Ticket copy_regions(const std::vector<std::pair<Region, Region>>& pairs, std::string_view engine,
                    const Ticket* after, std::optional<bool> compress) {
  const CopyOptions options{engine, after, {.compress = compress}};
  // Only a single copy may overlap itself, and is recognised as part of a mapped file.
  if (pairs.size() == 1) return copy(pairs[0].first, pairs[0].second, options);
  std::vector<Transfer> transfers;
  transfers.reserve(pairs.size());
  for (const auto& [dst, src] : pairs) transfers.push_back({dst, src});
  return Mover::shared().copy(std::move(transfers), options);
}

}  // namespace

void bind_region(nb::module_& module) {
  nb::class_<Region>(module, "Region")
      .def_static("of", region_of, "array"_a)
      .def_static(
          "allocate", [](const Place& place, std::uint64_t size) { return Buffer(place, size).region(); },
          "place"_a, "size"_a, nb::call_guard<WithoutGil>())
      .def_ro("place", &Region::place, nb::rv_policy::reference)
      .def_ro("size", &Region::size)
      .def_rw("writable", &Region::writable)
      .def("slice", &Region::slice, "start"_a, "size"_a)
      .def("memory", visible_memory);

  module.def("copy_regions", copy_regions, "pairs"_a, "engine"_a = "", "after"_a = nb::none(),
             "compress"_a = nb::none(), nb::call_guard<WithoutGil>());
  module.def(
      "plan_copy",
      [](const Region& dst, const Region& src, std::optional<bool> compress) {
        const Plan plan = Mover::shared().plan(*dst.place, src, {.compress = compress});
        return std::tuple(plan.engines, plan.compressed, plan.why);
      },
      "dst"_a, "src"_a, "compress"_a.none());
  module.def("unpacked", unpacked, "frame"_a, nb::call_guard<WithoutGil>());
  module.def("frame_of", [](const Region& region, const ArrayInfo& array) {
    std::vector<std::byte> frame;
    {
      const WithoutGil unlocked;
      frame = frame_of(region, &array);
    }
    return nb::bytes(frame.data(), frame.size());
  });
  module.def("stored_size", stored_size, "region"_a, nb::call_guard<WithoutGil>());
  module.def(
      "when_all",
      [](const nb::list& given) {
        std::vector<const Ticket*> tickets;
        for (const nb::handle ticket : given) tickets.push_back(&nb::cast<const Ticket&>(ticket));
        return detail::when_all(tickets);
      },
      "tickets"_a);
  module.def(
      "prefault", [](const Region& dst) { return Mover::shared().prefault(dst); }, "dst"_a);
  module.def(
      "fill_region",
      [](const Region& dst, std::uint8_t value, std::string_view engine, const Ticket* after) {
        return fill(dst, std::byte{value}, {engine, after});
      },
      "dst"_a, "value"_a, "engine"_a, "after"_a.none(), nb::call_guard<WithoutGil>());
}

}  // namespace memferry::bindings
