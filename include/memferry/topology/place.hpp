#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace memferry {

/// Somewhere that bytes can lie. Places are immutable and are compared by address.
/// Those of Machine::current() and find_place() live as long as the process.
struct Place {
  std::string name;  ///< "dram:0", "hbm:2", "file:/scratch".
  std::string kind;  ///< The name up to its colon.

  /// Whether its bytes have addresses that the CPU can load from and store to.
  bool addressable = false;

  /// Bytes that this process may use there, cgroup limits included.
  std::uint64_t capacity = 0;

  /// The kernel's NUMA node number, for a place that is one.
  std::optional<unsigned> node;

  /// The CPUs near it that this process may use, ascending.
  std::vector<unsigned> cpus;

  /// Bytes a second and nanoseconds from the nearest CPUs, where firmware gives them.
  std::optional<std::uint64_t> bandwidth;
  std::optional<std::uint64_t> latency_ns;
};

}  // namespace memferry
