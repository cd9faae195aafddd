#include "topology/kinds.hpp"

#include <string>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "topology/text.hpp"

namespace memferry::topology {
namespace {

// HBM has twice the bandwidth of DDR or more. A CXL expander has half or less, and twice the latency.
// A factor of 1.5 lies between those and the differences among DDR nodes.
bool well_above(std::uint64_t value, std::uint64_t other) { return 2 * value >= 3 * other; }

// "SPM", specific-purpose memory, is missing here because firmware says it of both HBM and CXL.
std::optional<Kind> kind_by_label(const Node& node) {
  if (node.label.ends_with("NVM")) return Kind::pmem;
  if (node.behind_cxl || node.label.starts_with("CXL")) return Kind::cxl;
  if (node.label == "HBM" || node.label == "MCDRAM" || node.on_gpu()) return Kind::hbm;
  if (node.label == "DRAM") return Kind::dram;
  return std::nullopt;
}

std::optional<Kind> kind_by_speed(const Node& node, const Node& home) {
  if (!node.bandwidth || !home.bandwidth) return std::nullopt;
  if (well_above(*node.bandwidth, *home.bandwidth)) return Kind::hbm;
  if (well_above(*home.bandwidth, *node.bandwidth)) return Kind::cxl;
  const bool late = node.latency_ns && home.latency_ns && well_above(*node.latency_ns, *home.latency_ns);
  return late ? Kind::cxl : Kind::dram;
}

}  // namespace

std::optional<Kind> kind_named(std::string_view name) noexcept {
  const auto* found = std::ranges::find(kKindNames, name);
  if (found == kKindNames.end()) return std::nullopt;
  return static_cast<Kind>(found - kKindNames.begin());
}

Kind judge_kind(const Node& node, const Hardware& hardware) {
  if (const auto kind = kind_by_label(node)) return *kind;
  if (node.has_cpus) return Kind::dram;
  if (const Node* home = hardware.home_of(node.near.front())) {
    if (const auto kind = kind_by_speed(node, *home)) return *kind;
  }
  // Some Xeon Max firmware gives no figures. Each socket has 64 GiB of HBM.
  if (hardware.cpu_model.find("CPU Max") != std::string::npos && node.size <= 64 * GiB) return Kind::hbm;
  // The commonest memory without CPUs, and the guess that keeps "fast" away from it.
  return Kind::cxl;
}

std::map<unsigned, Kind> parse_node_kinds(std::string_view setting, const Hardware& hardware) {
  const auto wrong = [&](const std::string& why) {
    return Error::invalid("MEMFERRY_NODE_KINDS='" + std::string(setting) + "' " + why);
  };
  std::map<unsigned, Kind> kinds;
  for (const std::string_view entry : split(setting, ", ")) {
    const std::size_t equals = entry.find('=');
    const auto number = to_number(entry.substr(0, equals));
    const auto kind = kind_named(entry.substr(equals + 1));
    if (!number || !kind) {
      throw wrong("has '" + std::string(entry) +
                  "', which is not NODE=KIND; write it like 2=hbm,3=cxl, with dram, hbm, cxl or pmem");
    }
    const std::string names_node = "names node " + std::to_string(*number);
    const auto node = std::ranges::find(hardware.nodes, *number, &Node::number);
    if (node == hardware.nodes.end()) {
      std::string present;
      for (const Node& one : hardware.nodes)
        present += (present.empty() ? "" : ", ") + std::to_string(one.number);
      throw wrong(names_node + ", which this machine lacks; its nodes are " += present);
    }
    if (!kinds.emplace(node->number, *kind).second) throw wrong(names_node + " twice; give it one kind");
  }
  return kinds;
}

}  // namespace memferry::topology
