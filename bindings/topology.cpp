#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "memferry/base/size.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry::bindings {
namespace {

using PlaceOrName = std::variant<const Place*, std::string>;

const Place& place_of(const Machine& machine, const PlaceOrName& place) {
  return place.index() == 0 ? *std::get<0>(place) : machine.find(std::get<1>(place));
}

}  // namespace

void bind_topology(nb::module_& module) {
  nb::class_<Place>(module, "Place", "Somewhere that bytes can lie. It equals its name.")
      .def_ro("name", &Place::name)
      .def_ro("kind", &Place::kind)
      .def_ro("capacity", &Place::capacity, "Bytes that this process may use there.")
      .def_ro("node", &Place::node)
      .def_ro("cpus", &Place::cpus)
      .def_ro("bandwidth", &Place::bandwidth, "Bytes a second, where firmware says.")
      .def_ro("latency_ns", &Place::latency_ns)
      .def("__str__", [](const Place& place) { return place.name; })
      .def(
          "__eq__",
          [](const Place& place, nb::handle other) {
            const bool comparable = nb::isinstance<Place>(other) || nb::isinstance<nb::str>(other);
            return comparable && nb::str(other).equal(nb::cast(place.name));
          },
          "other"_a.none())
      .def("__hash__", [](const Place& place) { return nb::hash(nb::cast(place.name)); })
      .def("__repr__", [](const Place& place) {
        return "<Place " + place.name + ", " + format_size(place.capacity) + ">";
      });

  nb::class_<Machine>(module, "Machine", "What this process may use of the machine.")
      .def_prop_ro(
          "places",
          [](const Machine& machine) {
            std::vector<const Place*> places;
            for (const Place& place : machine.places()) places.push_back(&place);
            return places;
          },
          nb::rv_policy::reference)
      .def_prop_ro("threads", &Machine::threads)
      .def_prop_ro("memory", &Machine::memory)
      .def_prop_ro("cache_size", &Machine::cache_size)
      .def("available_memory", &Machine::available_memory)
      .def(
          "distance",
          [](const Machine& machine, const PlaceOrName& source, const PlaceOrName& target) {
            return machine.distance(place_of(machine, source), place_of(machine, target));
          },
          "source"_a, "target"_a);

  module.def("machine", Machine::current, nb::rv_policy::reference, "This machine's places and limits.");
}

}  // namespace memferry::bindings
