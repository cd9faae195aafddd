// Machines that the tests do not run on. Each keeps the real one's nodes but has only a few CPUs.
#pragma once

#include <hwloc.h>

#include <string>
#include <vector>

#include "memferry/topology/machine.hpp"

namespace memferry::testing {

/// A synthetic topology, to which a test adds what firmware and the kernel would say.
class Topology {
 public:
  explicit Topology(const char* synthetic);
  Topology(const Topology&) = delete;
  Topology(Topology&& other) noexcept;
  ~Topology();

  Topology&& label(unsigned node, const char* subtype);
  Topology&& info(unsigned node, const char* name, const char* value);
  Topology&& cpu_model(const char* model);
  Topology&& without_memory(unsigned node);

  /// Figures from the node's near CPUs, as Linux gives them, or from a list of `cpus` such as "0-1".
  Topology&& speed(unsigned node, std::uint64_t gib_per_second, std::uint64_t latency_ns,
                   const char* cpus = nullptr);

  /// A row for each node.
  Topology&& distances(std::vector<hwloc_uint64_t> matrix);

  Topology&& cpuset(const char* cpus, const char* nodes);

  [[nodiscard]] std::string xml() const;
  [[nodiscard]] Machine machine(const std::string& node_kinds = "") const;

 private:
  [[nodiscard]] hwloc_obj_t find_node(unsigned number) const;

  hwloc_topology_t topology_ = nullptr;
};

/// CPUs 0-1 have DDR node 0 and HBM node 2; CPUs 2-3 have nodes 1 and 3. Firmware says nothing more.
Topology bare_xeon_max();

/// The same in flat mode, with figures and distances but still no labels.
Topology xeon_max();

/// Two clusters of the chip, each with DDR and labelled MCDRAM.
Topology knights_landing();

/// Two sockets, and node 2 on an expander that hangs on the second.
Topology cxl_expander();

/// LPDDR, and the GPU's larger HBM as node 1.
Topology grace_hopper();

Topology laptop();

}  // namespace memferry::testing
