#include "memferry/tasks/detail/homes.hpp"

#include "memferry/memory/buffer.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry::detail {

std::vector<Home> find_homes(const std::vector<std::string>& places, WhenFull when_full) {
  const Machine& machine = Machine::current();
  const bool guarded = machine.places().size() > 1 && PlaceGuard::available();
  std::vector<Home> homes;
  const auto add = [&](const Place& place) {
    homes.push_back({&place, &Arena::at(place, when_full), guarded});
  };
  for (const std::string& name : places) add(find_place(name));
  if (!places.empty()) return homes;
  for (const Place& place : machine.places()) {
    const auto is_local = [&](unsigned cpu) { return &machine.find("local", cpu) == &place; };
    if (std::ranges::any_of(machine.cpus(), is_local)) add(place);
  }
  return homes;
}

}  // namespace memferry::detail
