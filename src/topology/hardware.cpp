#include "topology/hardware.hpp"

#include <hwloc.h>

#include <cerrno>
#include <memory>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "topology/text.hpp"

namespace memferry::topology {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

constexpr std::uint64_t kDistanceToItself = 10;  // Fixed by ACPI.

Topology load(const MachineDescription& description) {
  const std::string& synthetic = description.synthetic;
  const std::string& xml = description.xml;
  if (!synthetic.empty() && !xml.empty()) {
    throw Error::invalid("a machine is described by `synthetic` or by `xml`; give only one");
  }
  // This opens hwloc's plugins, which only the environment can prevent. They stay idle, because
  // hwloc looks for no I/O device unless asked.
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) != 0) throw Error::system(errno, "cannot start hwloc");
  Topology topology(raw, hwloc_topology_destroy);
  // Left to itself, hwloc would run the calling thread on every CPU in turn.
  hwloc_topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING | HWLOC_TOPOLOGY_FLAG_NO_CPUKINDS |
                                    HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  if (!synthetic.empty() && hwloc_topology_set_synthetic(raw, synthetic.c_str()) != 0) {
    throw Error::invalid("'" + synthetic +
                         "' is not an hwloc synthetic description like 'numa:2 core:4 pu:1'");
  }
  if (!xml.empty()) {
    if (hwloc_topology_set_xmlbuffer(raw, xml.c_str(), static_cast<int>(xml.size() + 1)) != 0 ||
        hwloc_topology_load(raw) != 0) {
      throw Error::invalid("hwloc cannot read this XML; give the output of `lstopo --of xml`");
    }
  } else if (hwloc_topology_load(raw) != 0) {
    throw Error::system(errno, "hwloc cannot read the machine's topology from /sys and /proc");
  }
  return topology;
}

Cpus to_cpus(hwloc_const_cpuset_t set) {
  Cpus cpus;
  if (set == nullptr) return cpus;
  for (int cpu = 0, last = hwloc_bitmap_last(set); cpu <= last; ++cpu) {
    if (hwloc_bitmap_isset(set, cpu) != 0) cpus.push_back(cpu);
  }
  return cpus;
}

// The mask of the whole process, since the thread that happens to load the Machine may be pinned.
Cpus usable_cpus(hwloc_topology_t topology) {
  const hwloc_const_cpuset_t allowed = hwloc_topology_get_allowed_cpuset(topology);
  const Bitmap bound(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (!bound || hwloc_get_cpubind(topology, bound.get(), HWLOC_CPUBIND_PROCESS) != 0 ||
      hwloc_bitmap_intersects(bound.get(), allowed) == 0) {
    return to_cpus(allowed);
  }
  hwloc_bitmap_and(bound.get(), bound.get(), allowed);
  return to_cpus(bound.get());
}

std::string info(hwloc_obj_t object, const char* name) {
  const char* value = object == nullptr ? nullptr : hwloc_obj_get_info_by_name(object, name);
  return value == nullptr ? "" : value;
}

std::optional<std::uint64_t> best_value(hwloc_topology_t topology, hwloc_memattr_id_t attribute,
                                        hwloc_obj_t node) {
  hwloc_location from{};
  hwloc_uint64_t value = 0;
  const bool known = hwloc_memattr_get_best_initiator(topology, attribute, node, 0, &from, &value) == 0;
  return known && value > 0 ? std::optional(value) : std::nullopt;
}

std::map<unsigned, std::uint64_t> bandwidth_by_cpu(hwloc_topology_t topology, hwloc_obj_t node) {
  constexpr auto kBandwidth = HWLOC_MEMATTR_ID_BANDWIDTH;
  unsigned count = 0;
  if (hwloc_memattr_get_initiators(topology, kBandwidth, node, 0, &count, nullptr, nullptr) != 0) return {};
  std::vector<hwloc_location> initiators(count);
  std::vector<hwloc_uint64_t> values(count);
  hwloc_memattr_get_initiators(topology, kBandwidth, node, 0, &count, initiators.data(), values.data());
  std::map<unsigned, std::uint64_t> by_cpu;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] == 0) continue;
    const auto& [type, from] = initiators[i];
    for (const unsigned cpu :
         to_cpus(type == HWLOC_LOCATION_TYPE_CPUSET ? from.cpuset : from.object->cpuset)) {
      by_cpu[cpu] = values[i] * MiB;
    }
  }
  return by_cpu;
}

Node read_node(hwloc_topology_t topology, hwloc_obj_t object) {
  Node node{
      .number = object->os_index,
      .size = object->attr->numanode.local_memory,
      .allowed = hwloc_bitmap_isset(hwloc_topology_get_allowed_nodeset(topology), object->os_index) != 0,
      .near = to_cpus(object->cpuset),
      .label = object->subtype != nullptr ? object->subtype : info(object, "DAXType"),
      // ACPI0017 is the root of the CXL devices.
      .behind_cxl = !info(object, "CXLDevice").empty() ||
                    info(object, "DAXParent").find("ACPI0017") != std::string::npos,
      .latency_ns = best_value(topology, HWLOC_MEMATTR_ID_LATENCY, object),
      .bandwidth_from = bandwidth_by_cpu(topology, object),
  };
  for (const auto& [cpu, bandwidth] : node.bandwidth_from) {
    node.bandwidth = std::max(node.bandwidth.value_or(0), bandwidth);
  }
  return node;
}

// hwloc lends a node without CPUs those of its neighbours, so ask the kernel which have their own.
// Failing that, a CPU belongs to the node that it shares with the fewest others, and then to the
// first, because Linux numbers the nodes that have CPUs before the rest.
void mark_nodes_with_cpus(Hardware& hardware, const std::filesystem::path& root) {
  std::vector<Node*> narrowest_first;
  for (Node& node : hardware.nodes) narrowest_first.push_back(&node);
  std::ranges::stable_sort(narrowest_first, {}, [](const Node* node) { return node->near.size(); });
  for (Node* node : narrowest_first) {
    const auto file = root / "sys/devices/system/node" / ("node" + std::to_string(node->number)) / "cpulist";
    const std::string own = root.empty() ? "" : read_text(file);
    const auto homeless = [&](unsigned cpu) { return hardware.home_of(cpu) == nullptr; };
    node->has_cpus = own.empty() ? std::ranges::any_of(node->near, homeless) : own != "\n";
  }
}

void read_distances(hwloc_topology_t topology, Hardware& hardware) {
  unsigned count = 1;
  hwloc_distances_s* matrix = nullptr;
  hwloc_distances_get_by_type(topology, HWLOC_OBJ_NUMANODE, &count, &matrix,
                              HWLOC_DISTANCES_KIND_MEANS_LATENCY, 0);
  if (matrix == nullptr) return;
  for (unsigned from = 0; from < matrix->nbobjs; ++from) {
    for (unsigned to = 0; to < matrix->nbobjs; ++to) {
      hardware.distances[{matrix->objs[from]->os_index, matrix->objs[to]->os_index}] =
          matrix->values[from * matrix->nbobjs + to];
    }
  }
  hwloc_distances_release(topology, matrix);
}

std::optional<std::uint64_t> last_level_cache(hwloc_topology_t topology, unsigned cpu) {
  std::optional<std::uint64_t> size;
  for (auto* object = hwloc_get_pu_obj_by_os_index(topology, cpu); object != nullptr;
       object = object->parent) {
    if (hwloc_obj_type_is_dcache(object->type) != 0 && object->attr->cache.size > 0) {
      size = object->attr->cache.size;
    }
  }
  return size;
}

}  // namespace

const Node* Hardware::home_of(unsigned cpu) const {
  const auto home = std::ranges::find_if(
      nodes, [&](const Node& node) { return node.has_cpus && contains(node.near, cpu); });
  return home == nodes.end() ? nullptr : &*home;
}

std::optional<std::uint64_t> Hardware::distance(unsigned from_node, unsigned to_node) const {
  if (const auto found = distances.find({from_node, to_node}); found != distances.end()) return found->second;
  return from_node == to_node ? std::optional(kDistanceToItself) : std::nullopt;
}

Hardware discover(const MachineDescription& description) {
  const Topology owner = load(description);
  hwloc_topology_t topology = owner.get();
  Hardware hardware{
      .cpus = to_cpus(hwloc_topology_get_topology_cpuset(topology)),
      .usable_cpus = usable_cpus(topology),
      .cpu_model = info(hwloc_get_obj_by_type(topology, HWLOC_OBJ_PACKAGE, 0), "CPUModel"),
  };
  if (hardware.usable_cpus.empty()) {
    throw Error(ErrorKind::unavailable, "this process may use no CPU; check cpuset.cpus of its cgroup");
  }
  hardware.cache_size = last_level_cache(topology, hardware.usable_cpus.front());
  read_distances(topology, hardware);

  hwloc_obj_t object = nullptr;
  while ((object = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, object)) != nullptr) {
    hardware.nodes.push_back(read_node(topology, object));
  }
  std::ranges::sort(hardware.nodes, {}, &Node::number);
  // $HWLOC_XMLFILE can put another machine in this one's stead, and then /sys is not about it.
  const bool replaced = description.root == "/" && hwloc_topology_is_thissystem(topology) == 0;
  mark_nodes_with_cpus(hardware, replaced ? "" : description.root);
  for (Node& node : hardware.nodes) {
    // hwloc ties a node to no CPU when it is equally far from all.
    if (node.near.empty()) node.near = hardware.cpus;
  }
  return hardware;
}

}  // namespace memferry::topology
