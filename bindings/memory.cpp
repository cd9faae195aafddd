#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <array>

#include "bindings.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/memory/where.hpp"

namespace memferry::bindings {
namespace {

int export_memory(PyObject* self, Py_buffer* buffer, int flags) {
  const Memory& memory = *nb::inst_ptr<Memory>(self);
  // Consumers take a null address for a failure, even with no bytes.
  static std::byte nothing{};
  void* data = memory.bytes.empty() ? &nothing : const_cast<std::byte*>(memory.bytes.data());
  return PyBuffer_FillInfo(buffer, self, data, std::ssize(memory.bytes), memory.writable ? 0 : 1, flags);
}

}  // namespace

void bind_memory(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(export_memory)}, {}}};
  nb::class_<Memory>(module, "Memory", nb::type_slots(slots.data())).def("__len__", [](const Memory& memory) {
    return memory.bytes.size();
  });

  module.def("find_place", find_place, "name"_a, nb::rv_policy::reference);
  module.def("why_no_placement", why_no_placement);
  module.def(
      "allocate",
      [](std::string_view place, std::uint64_t size, bool prefault) {
        const Buffer buffer(place, size, {prefault});
        return Memory{buffer.span(), true, buffer.region().owner};
      },
      "place"_a, "size"_a, "prefault"_a, nb::call_guard<WithoutGil>());
  module.def(
      "where",
      [](nb::handle array) {
        const ArrayView view = view_of(array);
        const WithoutGil unlocked;
        return where(view.hull());
      },
      "array"_a);

  nb::class_<File>(module, "File")
      .def_static(
          "open", [](const std::filesystem::path& path) { return File::open(path); }, "path"_a)
      .def_prop_ro("descriptor", &File::descriptor)
      .def_prop_ro("has_direct_io", [](const File& file) { return file.direct().has_value(); })
      .def("size", &File::size)
      .def(
          "region",
          [](File& file, std::uint64_t offset, std::uint64_t size) {
            return file.region({offset, size});
          },
          "offset"_a, "size"_a)
      .def("require_size", &File::require_size, "end"_a)
      .def("version",
           [](const File& file) -> nb::object {
             const auto now = file.version();
             if (!now) return nb::none();
             return nb::make_tuple(now->device, now->inode, now->size, now->modified_ns, now->changed_ns);
           })
      .def("mapped",
           [](File& file) {
             return Memory{file.mapped(), false, file.mapping_owner()};
           })
      .def(
          "resident",
          [](const File& file, std::uint64_t offset, std::uint64_t size) {
            return file.resident({offset, size});
          },
          "offset"_a, "size"_a)
      .def(
          "warm",
          [](const File& file, std::uint64_t offset, std::uint64_t size) {
            file.warm({offset, size});
          },
          "offset"_a, "size"_a);
}

}  // namespace memferry::bindings
