// Which worker runs on which CPUs.
#pragma once

#include <vector>

#include "memferry/topology/machine.hpp"

namespace memferry::tasks {

struct Seating {
  /// CPUs that are near the same places: those of one node, on all but odd machines.
  struct Group {
    const Place* node;
    std::vector<unsigned> cpus;
    std::vector<unsigned> workers;
  };

  /// Shares `workers` out by the groups' sizes, and adds more if a group would have none.
  Seating(const Machine& planned_for, unsigned workers);

  /// The workers on the CPUs of `place`, or else on the nearest ones. Ascending, and never empty.
  [[nodiscard]] std::vector<unsigned> workers_at(const Place& place) const;

  /// The other workers, nearest first. Equally near ones start after `thief`, so thieves spread out.
  [[nodiscard]] std::vector<unsigned> victims_of(unsigned thief) const;

  const Machine& machine;
  std::vector<Group> groups;
  std::vector<unsigned> group_of;  ///< By worker.
  std::vector<const Place*> nodes;
};

}  // namespace memferry::tasks
