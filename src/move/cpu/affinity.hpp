#pragma once

#include <sched.h>

#include <algorithm>
#include <optional>

#include "memferry/topology/machine.hpp"

namespace memferry {

/// A few cores saturate a memory node; more would only take them from the caller.
inline constexpr unsigned kMostThreads = 8;

/// Keeps the calling thread on the CPUs near `node`. With no node or no such CPUs, it may run on any.
inline void run_near(std::optional<unsigned> node) {
  const Machine& machine = Machine::current();
  const auto place = std::ranges::find(machine.places(), node, &Place::node);
  const bool has_cpus = place != machine.places().end() && !place->cpus.empty();
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (const unsigned cpu : has_cpus ? std::span(place->cpus) : machine.cpus()) CPU_SET(cpu, &allowed);
  sched_setaffinity(0, sizeof(allowed), &allowed);
}

}  // namespace memferry
