// Fetch, and quick checks that an Arrow column points only at its own bytes, since the engines trust it to.
// A false answer of theirs is no verdict: pyarrow then looks closely, and names the fault.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "bindings.hpp"
#include "memferry/cache/detail/fetch.hpp"

namespace memferry::bindings {
namespace {

using detail::Fetch;

template <class T>
T load(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class Offset>
bool ascend_to(std::span<const std::byte> bytes, std::int64_t limit) {
  const std::size_t count = bytes.size() / sizeof(Offset);
  if (count == 0) return true;
  const auto offset = [&](std::size_t i) { return load<Offset>(bytes.data() + i * sizeof(Offset)); };
  // With no negative offset, a step down is a difference with its sign bit set.
  using Bits = std::make_unsigned_t<Offset>;
  auto signs = static_cast<Bits>(offset(0));
  for (std::size_t i = 1; i < count; ++i) {
    signs |= static_cast<Bits>(offset(i)) | (static_cast<Bits>(offset(i)) - static_cast<Bits>(offset(i - 1)));
  }
  return static_cast<Offset>(signs) >= 0 && offset(count - 1) <= limit;
}

bool offsets_in_bounds(nb::handle offsets, int width, std::int64_t limit) {
  const ArrayView view = view_of(offsets);
  const WithoutGil unlocked;
  return width == 4 ? ascend_to<std::int32_t>(view.hull(), limit)
                    : ascend_to<std::int64_t>(view.hull(), limit);
}

// A view is a length, then either up to 12 bytes of text, or a prefix, a buffer's index and an offset in it.
bool views_in_bounds(nb::handle views, std::vector<std::uint64_t> buffer_sizes) {
  constexpr std::uint32_t kLongestInline = 12;
  const ArrayView view = view_of(views);
  const auto bytes = view.hull();
  const WithoutGil unlocked;
  const std::uint64_t buffer_count = buffer_sizes.size();
  buffer_sizes.push_back(0);  // Stands for every index that is too large.
  bool outside = false;
  if (buffer_count == 0) {
    for (std::size_t at = 0; at + 16 <= bytes.size(); at += 16)
      outside |= load<std::uint32_t>(&bytes[at]) > kLongestInline;
    return !outside;
  }
  for (std::size_t at = 0; at + 16 <= bytes.size(); at += 16) {
    const std::uint64_t length = load<std::uint32_t>(&bytes[at]), index = load<std::uint32_t>(&bytes[at + 8]);
    const std::uint64_t end = load<std::uint32_t>(&bytes[at + 12]) + length;
    const std::uint64_t limit =
        std::min<std::uint64_t>(buffer_sizes[std::min(index, buffer_count)], INT32_MAX);
    outside |= (length > kLongestInline) & (end > limit);  // No branch: short and long ones mix at random.
  }
  return !outside;
}

using Range = std::pair<std::uint64_t, std::uint64_t>;
using Blocks = std::vector<std::pair<Range, bool>>;

void make_fetch(Fetch* self, File& file, const std::vector<Range>& ranges, Fetch::Route cold, Cache* cache,
                const Blocks& around) {
  const WithoutGil unlocked;
  std::vector<Extent> extents;
  extents.reserve(ranges.size());
  for (const auto& [offset, size] : ranges) extents.push_back({offset, size});
  if (cache == nullptr) {
    new (self) Fetch(file, std::move(extents), cold);
    return;
  }
  std::vector<Fetch::Block> blocks;
  blocks.reserve(around.size());
  for (const auto& [range, may_add] : around) blocks.push_back({{range.first, range.second}, may_add});
  new (self) Fetch(file, std::move(extents), cold, *cache, blocks);
}

// Whether the cache holds a range and, if not, what it would do with it.
std::optional<std::string> why_not_cached(Cache& cache, File& file, std::uint64_t offset,
                                          std::uint64_t size) {
  const WithoutGil unlocked;
  const Region region = file.region({offset, size});
  if (cache.peek(region)) return std::nullopt;
  return cache.explain(region);
}

void bind_fetch(nb::module_& module) {
  nb::enum_<Fetch::Route>(module, "Route")
      .value("direct", Fetch::Route::direct)
      .value("page_cache", Fetch::Route::page_cache)
      .value("resident", Fetch::Route::resident)
      .value("cache", Fetch::Route::cache);

  nb::class_<Fetch>(module, "Fetch")
      .def("__init__", make_fetch, "file"_a, "extents"_a, "cold"_a, "cache"_a.none() = nb::none(),
           "blocks"_a = Blocks())
      .def_prop_ro("routes",
                   [](const Fetch& fetch) {
                     std::vector<Fetch::Route> routes;
                     for (const Fetch::Part& part : fetch.parts()) routes.push_back(part.route);
                     return routes;
                   })
      .def("done", &Fetch::done)
      .def("cancel", &Fetch::cancel)
      .def("wait", [](Fetch& fetch) {
        wait_interruptibly([&](Deadline deadline) { return fetch.wait(deadline); });
        std::vector<Memory> parts;
        for (const Fetch::Part& part : fetch.parts()) parts.push_back({part.bytes, false, part.owner});
        return parts;
      });

  module.def(
      "require_visible", [](const Cache& cache) { detail::require_visible(cache.place()); }, "cache"_a);
  module.def("why_not_cached", why_not_cached, "cache"_a, "file"_a, "offset"_a, "size"_a);
}

}  // namespace

void bind_query(nb::module_& module) {
  bind_fetch(module);
  module.def("offsets_in_bounds", offsets_in_bounds, "offsets"_a, "width"_a, "limit"_a);
  module.def("views_in_bounds", views_in_bounds, "views"_a, "buffer_sizes"_a);
}

}  // namespace memferry::bindings
