// Which place a name without a node number means to each CPU.
#pragma once

#include <array>
#include <vector>

#include "memferry/topology/place.hpp"
#include "topology/hardware.hpp"
#include "topology/kinds.hpp"

namespace memferry::topology {

struct Candidate {
  const Place* place;
  const Node* node;
  Kind kind;
  bool overridden;  ///< Whether the user set its kind.
};

struct Choices {
  const Place* local = nullptr;
  const Place* fast = nullptr;
  const Place* big = nullptr;
  std::array<const Place*, kKindNames.size()> nearest{};  ///< By Kind; null for a kind that is absent.
};

/// Requires: at least one candidate.
[[nodiscard]] Choices choose_for(unsigned cpu, std::vector<Candidate> candidates, const Hardware& hardware);

}  // namespace memferry::topology
