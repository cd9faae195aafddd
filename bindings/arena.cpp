#include "memferry/memory/arena.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "memferry/memory/place_guard.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/ndarrayobject.h>

namespace memferry::bindings {
namespace {

// Each array keeps its handler, and so the arena, which a resize needs.
struct NumpyHandler : PyDataMem_Handler {
  nb::object arena;
};

memferry::detail::HeapNumber heap_in(void* arena) { return static_cast<Arena*>(arena)->heap(); }

void* numpy_malloc(void* arena, std::size_t size) {
  return memferry::detail::heap_malloc(heap_in(arena), size);
}

void* numpy_calloc(void* arena, std::size_t count, std::size_t size) {
  std::size_t total = 0;
  if (__builtin_mul_overflow(count, size, &total)) return nullptr;
  return memferry::detail::take_block_slowly(heap_in(arena), {.size = total, .zeroed = true});
}

void* numpy_realloc(void* arena, void* block, std::size_t size) {
  if (block == nullptr) return numpy_malloc(arena, size);
  return memferry::detail::heap_realloc(heap_in(arena), block, std::max<std::size_t>(size, 1));
}

void numpy_free(void*, void* block, std::size_t) {
  if (block != nullptr) memferry::detail::heap_free(block);
}

nb::capsule numpy_handler(nb::handle arena) {
  const PyDataMemAllocator calls{&nb::cast<Arena&>(arena), numpy_malloc, numpy_calloc, numpy_realloc,
                                 numpy_free};
  PyDataMem_Handler* handler = new NumpyHandler{{"memferry", 1, calls}, nb::borrow(arena)};
  return {handler, "mem_handler", [](void* done) noexcept {
            delete static_cast<NumpyHandler*>(static_cast<PyDataMem_Handler*>(done));
          }};
}

nb::object exchange_numpy_handler(nb::handle handler) {
  PyObject* outer = PyArray_ImportNumPyAPI() == 0 ? PyDataMem_SetHandler(handler.ptr()) : nullptr;
  if (outer == nullptr) throw nb::python_error();
  return nb::steal(outer);
}

WhenFull when_full(bool spill) { return spill ? WhenFull::spill : WhenFull::fail; }

}  // namespace

void bind_arena(nb::module_& module) {
  nb::class_<Arena>(module, "Arena")
      .def(
          "__init__",
          [](Arena* self, std::string_view place, std::optional<std::uint64_t> capacity, bool spill,
             const std::string& spill_to) {
            new (self) Arena(place, {capacity.value_or(ArenaOptions{}.capacity), when_full(spill), spill_to});
          },
          "place"_a, "capacity"_a.none(), "spill"_a, "spill_to"_a)
      .def_static(
          "at", [](std::string_view place, bool spill) { return &Arena::at(place, when_full(spill)); },
          "place"_a, "spill"_a, nb::rv_policy::reference)
      .def("places", &Arena::places, nb::rv_policy::reference)
      .def("stats",
           [](const Arena& arena) {
             const ArenaStats now = arena.stats();
             return nb::make_tuple(now.used, now.peak, now.spilled, now.refused);
           })
      .def(
          "where", [](const Arena& arena) { return where(arena); }, nb::call_guard<WithoutGil>())
      .def("trim", &Arena::trim, nb::call_guard<WithoutGil>())
      .def("numpy_handler", numpy_handler);
  module.def("exchange_numpy_handler", exchange_numpy_handler, "handler"_a);
  module.def("prefer_for_thread", memferry::detail::prefer_for_thread, "places"_a);
}

}  // namespace memferry::bindings
