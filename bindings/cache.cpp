#include "memferry/cache/cache.hpp"
#include "memferry/move/card.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/move/device.hpp"
#include "memferry/move/packed.hpp"

namespace memferry::bindings {
namespace {

// A policy may keep what it is given, so that holds its owner.
Memory memory_of(const Region& region, bool writable) {
  if (region.place->addressable) return {{region.address(), region.size}, writable, region.owner};
  const File* file = File::of(region);
  if (file == nullptr || writable || region.offset + region.size > file->mapped().size()) {
    throw Error::invalid("a policy in Python cannot be given bytes at " + region.place->name);
  }
  return {file->mapped().subspan(region.offset, region.size), false, file->mapping_owner()};
}

// Python makes an array of either.
nb::object bytes_for_policy(const Region& region, bool writable) {
  return detail::is_device_or_card(*region.place) ? nb::cast(region) : nb::cast(memory_of(region, writable));
}

// Policies run on the thread that called the cache, which has let go of the GIL.
void set_policies(CacheOptions& options, nb::handle placement, nb::handle copier, nb::handle allocator) {
  if (!placement.is_none()) {
    options.placement = [placement, kept = hold(placement)](const Region& source) -> const Place* {
      const nb::gil_scoped_acquire gil;
      const nb::object name = placement(memory_of(source, false));
      return name.is_none() ? nullptr : &find_place(nb::cast<std::string_view>(name));
    };
  }
  if (!copier.is_none()) {
    options.copier = [copier, kept = hold(copier)](const Region& dst, const Region& src) {
      const nb::gil_scoped_acquire gil;
      const nb::object ticket = copier(bytes_for_policy(dst, true), memory_of(src, false));
      return ticket.is_none() ? Ticket() : nb::cast<const Ticket&>(ticket).share();
    };
  }
  if (!allocator.is_none()) {
    options.allocator = [allocator, kept = hold(allocator)](const Place& place, std::uint64_t size) {
      const nb::gil_scoped_acquire gil;
      const nb::object array = allocator(nb::cast(place, nb::rv_policy::reference), size);
      if (array.is_none()) throw Error(ErrorKind::out_of_memory, "the cache's allocator has no memory");
      Region region = region_of(array);
      std::byte* data = region.address();
      if (place.addressable) region.place = &place;
      return Buffer(std::move(region), data);
    };
  }
}

// Runs `call` on the bytes of `array` without the GIL, since it may wait for a thread that needs it.
template <class Call>
auto on_region(nb::handle array, Call call) {
  const ReleaseAfter release_after;
  const Region region = nb::isinstance<Region>(array) ? nb::cast<Region>(array) : region_of(array);
  const WithoutGil unlocked;
  return call(region);
}

template <void (Cache::*kMember)()>
void without_gil(Cache& cache) {
  const ReleaseAfter release_after;
  const WithoutGil unlocked;
  (cache.*kMember)();
}

void bind_entry(nb::module_& module) {
  nb::class_<Entry>(module, "Entry")
      .def(
          "wait",
          [](const Entry& entry, std::optional<double> timeout) {
            const auto prepare = [&](Deadline deadline) { return entry.prepare(deadline); };
            return entry.done() || wait_interruptibly(prepare, deadline_of(timeout));
          },
          "timeout"_a.none())
      .def("done", &Entry::done)
      .def("now",
           [](const Entry& entry) {
             // Each array has its own plain bytes, so that keeping an entry keeps only packed ones.
             if (const auto copy = is_packed(entry.place()) ? entry.copy() : std::nullopt) {
               const Buffer plain("local", copy->size);
               const Ticket ticket = memferry::copy(plain.region(), *copy);
               wait_interruptibly([&](Deadline deadline) { return ticket.wait(deadline); });
               return Memory{plain.span(), false, plain.region().owner};
             }
             return Memory{entry.now(), false, std::make_shared<Entry>(entry)};
           })
      .def("copy", &Entry::copy)
      .def("wait_for_copy", &Entry::wait_for_copy, nb::call_guard<WithoutGil>())
      .def_prop_ro("place", &Entry::place, nb::rv_policy::reference)
      .def("why_not_copied", [](const Entry& entry) {
        const auto error = entry.why_not_copied();
        return error ? nb::steal(PyUnicode_DecodeFSDefault(error->what())) : nb::none();
      });
}

}  // namespace

void bind_cache(nb::module_& module) {
  bind_stats<CacheStats>(module, "CacheStats", "What a cache has done so far, and holds now.",
                         {{"hits", &CacheStats::hits},
                          {"misses", &CacheStats::misses},
                          {"stood_back", &CacheStats::stood_back},
                          {"no_room", &CacheStats::no_room},
                          {"late", &CacheStats::late},
                          {"failed", &CacheStats::failed},
                          {"evictions", &CacheStats::evictions},
                          {"blocks", &CacheStats::blocks},
                          {"bytes_held", &CacheStats::bytes_held},
                          {"bytes_copied", &CacheStats::bytes_copied}});

  bind_entry(module);

  nb::class_<Cache>(module, "Cache")
      .def(
          "__init__",
          [](Cache* self, std::string_view place, std::uint64_t capacity, bool copy, nb::handle placement,
             nb::handle copier, nb::handle allocator) {
            CacheOptions options{.copy = copy};
            set_policies(options, placement, copier, allocator);
            new (self) Cache(place, capacity, std::move(options));
          },
          "place"_a, "capacity"_a, "copy"_a, "placement"_a.none(), "copier"_a.none(), "allocator"_a.none())
      .def("access",
           [](Cache& cache, nb::handle source) {
             return on_region(source, [&](const Region& region) { return cache.access(region); });
           })
      .def("peek",
           [](Cache& cache, nb::handle source) {
             return on_region(source, [&](const Region& region) { return cache.peek(region); });
           })
      .def("invalidate",
           [](Cache& cache, nb::handle source) {
             on_region(source, [&](const Region& region) { cache.invalidate(region); });
           })
      .def("explain",
           [](Cache& cache, nb::handle source) {
             return on_region(source, [&](const Region& region) { return cache.explain(region); });
           })
      .def("flush", without_gil<&Cache::flush>)
      .def("clear", without_gil<&Cache::clear>)
      .def("stats", &Cache::stats)
      .def_prop_ro("place", &Cache::place, nb::rv_policy::reference)
      .def_prop_ro("capacity", &Cache::capacity);
}

}  // namespace memferry::bindings
