#pragma once

#include "move/router.hpp"

namespace memferry::detail {

/// Does work that no engine does in one hop, through a few staging buffers that fill and drain at the
/// same time. Calls `done` once, unless it throws.
void relay(Router& router, Batch work, EngineSet allowed, const Done& done);

/// Where a region starts, in numbers that can be compared if the two are in one address space.
[[nodiscard]] std::uint64_t position_of(const Region& region) noexcept;

}  // namespace memferry::detail
