#include "memferry/memory/persistent.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings.hpp"
#include "memferry/move/card.hpp"

namespace memferry::bindings {
namespace {

// Names and notes cross as bytes, since C++ may have stored some that are not UTF-8.
std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes bytes_of_text(const std::string& text) { return nb::bytes(text.data(), text.size()); }

std::variant<Memory, Region> memory_of_buffer(const Buffer& buffer) {
  if (!buffer.place().addressable) return buffer.region();
  return Memory{buffer.span(), true, buffer.region().owner};
}

template <class Call>
auto without_gil(const Call& call) {
  const WithoutGil unlocked;
  return call();
}

std::variant<Memory, Region> create_named(const PersistentStore& store, const nb::bytes& name,
                                          std::uint64_t size, const nb::bytes& note, nb::handle init) {
  CreateOptions options{.note = text_of(note)};
  if (!init.is_none()) {
    options.init = [init](const Buffer& buffer) {
      const nb::gil_scoped_acquire locked;
      init(memory_of_buffer(buffer));
    };
  }
  return without_gil(
      [&, text = text_of(name)] { return memory_of_buffer(store.create(text, size, options)); });
}

}  // namespace

void bind_persistent(nb::module_& module) {
  nb::class_<PersistentStore>(module, "PersistentStore")
      .def(nb::init<std::string_view>(), "place"_a, nb::call_guard<WithoutGil>())
      .def_prop_ro("place", &PersistentStore::place, nb::rv_policy::reference)
      .def_prop_ro("granularity",
                   [](const PersistentStore& store) {
                     return std::array{"byte", "cache_line", "page"}[static_cast<int>(store.granularity())];
                   })
      .def("create", create_named, "name"_a, "size"_a, "note"_a, "init"_a.none())
      .def(
          "open",
          [](const PersistentStore& store, const nb::bytes& name) {
            const NamedBuffer buffer = without_gil([&, text = text_of(name)] { return store.open(text); });
            return nb::make_tuple(memory_of_buffer(buffer), bytes_of_text(buffer.note()));
          },
          "name"_a)
      .def("list",
           [](const PersistentStore& store) {
             nb::dict sizes;
             for (const auto& [name, size] : without_gil([&] { return store.list(); })) {
               sizes[bytes_of_text(name)] = size;
             }
             return sizes;
           })
      .def(
          "remove",
          [](const PersistentStore& store, const nb::bytes& name) {
            without_gil([&, text = text_of(name)] { store.remove(text); });
          },
          "name"_a);

  module.def(
      "persist",
      [](nb::handle array) {
        const ArrayView view = view_of(array);
        without_gil([&] { persist(view.hull()); });
      },
      "array"_a);
  module.def("persistent_places", persistent_places);
  module.def("card_places", card_places);
  module.def(
      "share_on_card",
      [](const Place& card, const nb::bytes& name, unsigned mode) {
        without_gil([&, text = text_of(name)] { share_on_card(card, text, mode); });
      },
      "card"_a, "name"_a, "mode"_a);
}

}  // namespace memferry::bindings
