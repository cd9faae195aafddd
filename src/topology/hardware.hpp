// What hwloc reports, as plain values. Nothing else in the library calls hwloc.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "memferry/topology/machine.hpp"

namespace memferry::topology {

/// The kernel's CPU numbers, ascending.
using Cpus = std::vector<unsigned>;

[[nodiscard]] inline bool contains(const Cpus& cpus, unsigned cpu) {
  return std::ranges::binary_search(cpus, cpu);
}

struct Node {
  unsigned number = 0;
  std::uint64_t size = 0;
  bool allowed = false;  ///< By the process's cpuset.

  /// Its own CPUs or, if it has none, those that reach it best. Usable or not.
  Cpus near;
  bool has_cpus = false;

  /// hwloc's name for the memory, such as "MCDRAM", "NVM" or "GPUMemory", or empty.
  std::string label;
  bool behind_cxl = false;

  /// Bytes a second and nanoseconds from the CPUs that reach it best.
  std::optional<std::uint64_t> bandwidth, latency_ns;

  /// Bytes a second by CPU. Linux gives them only for the near ones.
  std::map<unsigned, std::uint64_t> bandwidth_from;

  [[nodiscard]] bool on_gpu() const { return label == "GPUMemory"; }
};

/// The whole machine. What lies outside the cpuset stays in, as the measure for what lies inside.
struct Hardware {
  std::vector<Node> nodes;  ///< By ascending number.
  std::map<std::pair<unsigned, unsigned>, std::uint64_t> distances;
  Cpus cpus, usable_cpus;
  std::string cpu_model;
  std::optional<std::uint64_t> cache_size;

  /// The node that `cpu` belongs to, or null.
  [[nodiscard]] const Node* home_of(unsigned cpu) const;

  [[nodiscard]] std::optional<std::uint64_t> distance(unsigned from_node, unsigned to_node) const;
};

/// The result has at least one usable CPU.
[[nodiscard]] Hardware discover(const MachineDescription& description);

}  // namespace memferry::topology
