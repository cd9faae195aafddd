#include "flow/graph/blueprint.hpp"

#include <algorithm>

namespace memferry::flow {
namespace {

// Each pair of replicas on an edge has a queue.
constexpr std::int64_t kMostReplicas = 1024;
constexpr std::int64_t kMostCapacity = std::int64_t{1} << 30;

}  // namespace

void Blueprint::add(const detail::Wiring& wiring) {
  for (const auto& kernel : wiring.kernels) {
    if (!index_.emplace(kernel.get(), kernels.size()).second) continue;
    kernels.push_back(kernel);
    groups.emplace_back();
  }
  for (const auto& [from, to] : wiring.wires) {
    const Wire wire{index_.at(from.kernel), index_.at(to.kernel), from.port, to.port, to.copy};
    const auto [at, fresh] =
        wire_index_.try_emplace({wire.from, wire.output, wire.to, wire.input}, wires.size());
    if (fresh) wires.push_back(wire);
    if (wire.copy != nullptr) wires[at->second].copy = wire.copy;
  }
  for (const auto& members : wiring.groups) add_group(members);
}

void Blueprint::add_group(const std::vector<detail::Definition*>& members) {
  const std::optional<unsigned> group = group_count_++;
  for (const detail::Definition* member : members) {
    const std::optional<unsigned> before = std::exchange(groups[index_.at(member)], group);
    if (before) std::ranges::replace(groups, before, group);
  }
}

std::string Blueprint::name(std::size_t kernel) const {
  const detail::Definition& definition = *kernels[kernel];
  if (!definition.name.empty()) return definition.name;
  const char* kind = definition.inputs.empty() ? "source " : definition.outputs.empty() ? "sink " : "kernel ";
  return kind + std::to_string(kernel + 1);
}

void Blueprint::check() const {
  for (std::size_t kernel = 0; kernel < kernels.size(); ++kernel) check_settings(kernel);
  check_ports();
}

void Blueprint::check_settings(std::size_t kernel) const {
  const detail::Definition& it = *kernels[kernel];
  const auto require = [&](bool holds, const std::string& otherwise) {
    if (!holds) throw Error::invalid(in_quotes(name(kernel)) + ' ' + otherwise);
  };
  require(!it.used, "has already run; build a new graph from new kernels");
  require(
      it.replicas >= 0 && it.replicas <= kMostReplicas,
      "cannot have " + std::to_string(it.replicas) + " replicas; give 0 to " + std::to_string(kMostReplicas));
  require(it.replicas <= 1 || it.copyable,
          "cannot be copied into replicas; let it hold its state by pointer");
  require(!it.ordered || !it.hash_key,
          "is both ordered and split by key; a split already keeps each key's order");
  if (!it.capacity) return;
  const std::int64_t capacity = *it.capacity, most = it.grow_to.value_or(capacity);
  require(!it.inputs.empty(), "is a source, and has no queue to give a capacity; set it on the consumer");
  require(capacity >= 1 && capacity <= kMostCapacity,
          "cannot have a capacity of " + std::to_string(capacity) + "; give 1 to 2^30 messages");
  require(most >= capacity && most <= kMostCapacity,
          "cannot grow its queues to " + std::to_string(most) + "; give from its capacity to 2^30 messages");
}

void Blueprint::check_ports() const {
  using Port = std::pair<std::size_t, unsigned>;
  std::map<Port, unsigned> leaving, arriving;
  for (const Wire& wire : wires) {
    ++leaving[{wire.from, wire.output}];
    ++arriving[{wire.to, wire.input}];
  }
  const auto port_name = [this](const char* kind, Port port) {
    return kind + std::to_string(port.second) + " of " + in_quotes(name(port.first));
  };
  for (std::size_t kernel = 0; kernel < kernels.size(); ++kernel) {
    for (Port port{kernel, 0}; port.second < kernels[kernel]->inputs.size(); ++port.second) {
      if (arriving.contains(port)) continue;
      throw Error::invalid(port_name("input ", port) + " is not connected; join a producer to it with >>");
    }
    for (Port port{kernel, 0}; port.second < kernels[kernel]->outputs.size(); ++port.second) {
      if (leaving.contains(port)) continue;
      throw Error::invalid(port_name("output ", port) + " is not connected; join it to a consumer with >>");
    }
  }
  for (const Wire& wire : wires) {
    const Port port{wire.from, wire.output};
    if (leaving[port] == 1 || wire.copy != nullptr) continue;
    throw Error::invalid(port_name("output ", port) + " has several consumers; to send each a copy, put " +
                         in_quotes(name(wire.to)) + " and the others in broadcast()");
  }
}

}  // namespace memferry::flow
