#include "topology/topologies.hpp"

#include <gtest/gtest.h>

#include <cstring>
#include <memory>
#include <utility>

namespace memferry::testing {
namespace {

auto to_bitmap(const char* list) {
  std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)> set(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  EXPECT_EQ(hwloc_bitmap_list_sscanf(set.get(), list), 0);
  return set;
}

}  // namespace

Topology::Topology(const char* synthetic) {
  hwloc_topology_init(&topology_);
  hwloc_topology_set_flags(topology_, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  EXPECT_EQ(hwloc_topology_set_synthetic(topology_, synthetic), 0) << synthetic;
  EXPECT_EQ(hwloc_topology_load(topology_), 0);
}

Topology::Topology(Topology&& other) noexcept : topology_(std::exchange(other.topology_, nullptr)) {}

Topology::~Topology() {
  if (topology_ != nullptr) hwloc_topology_destroy(topology_);
}

Topology&& Topology::label(unsigned node, const char* subtype) {
  find_node(node)->subtype = strdup(subtype);
  return std::move(*this);
}

Topology&& Topology::info(unsigned node, const char* name, const char* value) {
  hwloc_obj_add_info(find_node(node), name, value);
  return std::move(*this);
}

Topology&& Topology::cpu_model(const char* model) {
  hwloc_obj_add_info(hwloc_get_obj_by_type(topology_, HWLOC_OBJ_PACKAGE, 0), "CPUModel", model);
  return std::move(*this);
}

Topology&& Topology::without_memory(unsigned node) {
  find_node(node)->attr->numanode.local_memory = 0;
  return std::move(*this);
}

Topology&& Topology::speed(unsigned node, std::uint64_t gib_per_second, std::uint64_t latency_ns,
                           const char* cpus) {
  hwloc_obj_t target = find_node(node);
  const auto listed = to_bitmap(cpus == nullptr ? "" : cpus);
  hwloc_location from{HWLOC_LOCATION_TYPE_CPUSET, {cpus == nullptr ? target->cpuset : listed.get()}};
  EXPECT_EQ(
      hwloc_memattr_set_value(topology_, HWLOC_MEMATTR_ID_BANDWIDTH, target, &from, 0, gib_per_second * 1024),
      0);
  EXPECT_EQ(hwloc_memattr_set_value(topology_, HWLOC_MEMATTR_ID_LATENCY, target, &from, 0, latency_ns), 0);
  return std::move(*this);
}

Topology&& Topology::distances(std::vector<hwloc_uint64_t> matrix) {
  std::vector<hwloc_obj_t> nodes;
  while (nodes.size() * nodes.size() < matrix.size()) nodes.push_back(find_node(nodes.size()));
  auto* handle = hwloc_distances_add_create(
      topology_, "NUMALatency", HWLOC_DISTANCES_KIND_FROM_OS | HWLOC_DISTANCES_KIND_MEANS_LATENCY, 0);
  hwloc_distances_add_values(topology_, handle, nodes.size(), nodes.data(), matrix.data(), 0);
  EXPECT_EQ(hwloc_distances_add_commit(topology_, handle, 0), 0);
  return std::move(*this);
}

Topology&& Topology::cpuset(const char* cpus, const char* nodes) {
  EXPECT_EQ(
      hwloc_topology_allow(topology_, to_bitmap(cpus).get(), to_bitmap(nodes).get(), HWLOC_ALLOW_FLAG_CUSTOM),
      0);
  return std::move(*this);
}

std::string Topology::xml() const {
  char* buffer = nullptr;
  int size = 0;
  EXPECT_EQ(hwloc_topology_export_xmlbuffer(topology_, &buffer, &size, 0), 0);
  std::string text = buffer;
  hwloc_free_xmlbuffer(topology_, buffer);
  return text;
}

Machine Topology::machine(const std::string& node_kinds) const {
  return Machine({.xml = xml(), .node_kinds = node_kinds});
}

hwloc_obj_t Topology::find_node(unsigned number) const {
  return hwloc_get_numanode_obj_by_os_index(topology_, number);
}

Topology bare_xeon_max() {
  return Topology(
      "pack:2 [numa(memory=256GiB indexes=0,2,1,3)] [numa(memory=64GiB)] l3:1(size=112MiB) core:2 pu:1");
}

Topology xeon_max() {
  return bare_xeon_max()
      .speed(0, 256, 130)
      .speed(1, 256, 130)
      .speed(2, 700, 150)
      .speed(3, 700, 150)
      .distances({10, 21, 13, 23, 21, 10, 23, 13, 13, 23, 10, 23, 23, 13, 23, 10});
}

Topology knights_landing() {
  return Topology(
             "pack:1 group:2 [numa(memory=48GiB indexes=0,2,1,3)] [numa(memory=8GiB)] l2:1(size=1MiB) core:2 "
             "pu:1")
      .label(2, "MCDRAM")
      .label(3, "MCDRAM")
      .distances({10, 21, 31, 41, 21, 10, 41, 31, 31, 41, 10, 41, 41, 31, 41, 10});
}

Topology cxl_expander() {
  return Topology("pack:2 [numa(memory=128GiB indexes=0,3,1,2)] [numa(memory=512GiB)] core:2 pu:1")
      .without_memory(3)  // A synthetic topology is symmetric.
      .info(2, "DAXType", "SPM")
      .info(2, "DAXParent", "ACPI0017:00/root0/decoder0.0/region0/dax_region0");
}

Topology grace_hopper() {
  return Topology("pack:1 [numa(memory=120GiB)] [numa(memory=144GiB)] l3:1(size=114MiB) core:4 pu:1")
      .label(1, "GPUMemory")
      .distances({10, 80, 80, 10});
}

Topology laptop() {
  return Topology("pack:1 [numa(memory=16GiB)] l3:1(size=12MiB) l2:2(size=2MiB) core:1 pu:2");
}

}  // namespace memferry::testing
