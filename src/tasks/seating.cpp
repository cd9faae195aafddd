#include "tasks/seating.hpp"

#include <algorithm>
#include <cstdint>

namespace memferry::tasks {
namespace {

bool is_near(const Place& place, unsigned cpu) { return std::ranges::binary_search(place.cpus, cpu); }

std::uint64_t how_far(const Machine& machine, const Place& from, const Place& to) {
  return &from == &to ? 0 : machine.distance(from, to).value_or(UINT32_MAX);
}

}  // namespace

Seating::Seating(const Machine& planned_for, unsigned workers) : machine(planned_for) {
  for (const unsigned cpu : machine.cpus()) {
    const Place* node = &machine.find("local", cpu);
    const auto fits = [&](const Group& group) {
      return group.node == node && std::ranges::all_of(machine.places(), [&](const Place& place) {
               return is_near(place, cpu) == is_near(place, group.cpus.front());
             });
    };
    auto group = std::ranges::find_if(groups, fits);
    if (group == groups.end()) group = groups.insert(group, {node});
    group->cpus.push_back(cpu);
  }
  const auto emptier = [](const Group& one, const Group& other) {
    return one.workers.size() * other.cpus.size() < other.workers.size() * one.cpus.size();
  };
  for (unsigned worker = 0; worker < std::max<std::size_t>(workers, groups.size()); ++worker) {
    const auto group = std::ranges::min_element(groups, emptier);
    group->workers.push_back(worker);
    group_of.push_back(static_cast<unsigned>(group - groups.begin()));
  }
  for (const Place& place : machine.places()) {
    if (std::ranges::count(groups, &place, &Group::node) != 0) nodes.push_back(&place);
  }
}

std::vector<unsigned> Seating::workers_at(const Place& place) const {
  const auto distance = [&](unsigned worker) {
    const Group& group = groups[group_of[worker]];
    return is_near(place, group.cpus.front()) ? 0 : 1 + how_far(machine, *group.node, place);
  };
  std::vector<unsigned> nearest;
  for (unsigned worker = 0; worker < group_of.size(); ++worker) {
    if (!nearest.empty() && distance(worker) < distance(nearest.front())) nearest.clear();
    if (nearest.empty() || distance(worker) == distance(nearest.front())) nearest.push_back(worker);
  }
  return nearest;
}

std::vector<unsigned> Seating::victims_of(unsigned thief) const {
  std::vector<std::uint64_t> distances;
  for (const Group& group : groups) {
    const Group& own = groups[group_of[thief]];
    distances.push_back(&group == &own ? 0 : 1 + how_far(machine, *own.node, *group.node));
  }
  std::vector<unsigned> victims;
  for (unsigned step = 1; step < group_of.size(); ++step) victims.push_back((thief + step) % group_of.size());
  std::ranges::stable_sort(victims, {}, [&](unsigned victim) { return distances[group_of[victim]]; });
  return victims;
}

}  // namespace memferry::tasks
