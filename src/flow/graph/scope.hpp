// The parts of a graph that can come to rest while others run, and the bells on which their workers sleep.
#pragma once

#include <span>
#include <vector>

#include "flow/graph/lane.hpp"

namespace memferry::flow {

/// Nodes that nothing outside them feeds, as Plan::scopes() has them.
/// It counts its workers, except those asleep on a bell that only another of them can ring. With none left,
/// it is *at rest*: it stays as it is, and the supervisor alone may touch it.
struct Scope {
  std::vector<std::size_t> nodes;  // In the plan's order.
  std::vector<Lane*> lanes;        // Into those.
  bool has_ended = false;          // The supervisor's.

  alignas(kApart) Atomic<std::size_t> awake{0};
};

/// Where one worker sleeps. A ring that comes first is kept for the next sleep.
struct Bell {
  enum : std::uint32_t { kAwake, kRung, kAsleep, kUnborn };

  Bell(std::uint32_t state, std::span<Scope* const> of, Atomic<std::size_t>* in = nullptr) noexcept
      : word(state), scopes(of), crew(in) {}

  Atomic<std::uint32_t> word;
  const std::span<Scope* const> scopes;  // Those that hold the sleeper and whoever rings.
  Atomic<std::size_t>* const crew;       // Piece::crew, if the sleeper leaves it.
};

}  // namespace memferry::flow
