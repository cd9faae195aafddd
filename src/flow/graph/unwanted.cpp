// Stops whatever would go on sending for ever after the last sink that it could reach has ended.
#include "flow/graph/run.hpp"

namespace memferry::flow {

void Run::note_end(Replica& replica) {
  const std::lock_guard lock(mutex_);
  const bool last = --running_[&replica.node - plan_.nodes.data()] == 0;
  // Only a kernel with several inputs can end before its producers.
  if (last && replica.node.inputs.size() > 1) turn_away_unwanted();
}

// Marks the nodes from which a message can still reach a sink. A whole cycle with no way out is a sink too.
std::vector<bool> Run::still_wanted() const {
  const std::size_t count = plan_.nodes.size();
  const auto part_of = [this](std::size_t at) { return plan_.nodes[at].cycle.value_or(at); };
  std::vector<bool> is_sink(count, true), wanted(count);
  for (const Plan::Edge& edge : plan_.edges) {
    if (!plan_.in_cycle(edge) || running_[edge.from] == 0) is_sink[part_of(edge.from)] = false;
  }
  std::vector<std::size_t> pending;
  for (std::size_t at = 0; at < count; ++at) {
    if (is_sink[part_of(at)]) pending.push_back(at);
  }
  while (!pending.empty()) {
    const std::size_t at = pending.back();
    pending.pop_back();
    if (wanted[at] || running_[at] == 0) continue;
    wanted[at] = true;
    for (const std::size_t edge : plan_.nodes[at].edges_in) pending.push_back(plan_.edges[edge].from);
  }
  return wanted;
}

// Marks the nodes of cycles that messages can still go round. Those that only feed on one count too.
std::vector<bool> Run::still_circling() const {
  std::vector<bool> circling(plan_.nodes.size());
  for (std::size_t at = 0; at < circling.size(); ++at)
    circling[at] = plan_.nodes[at].cycle && running_[at] != 0;
  const auto feeds = [&](std::size_t edge) {
    return plan_.in_cycle(plan_.edges[edge]) && circling[plan_.edges[edge].from];
  };
  for (bool changed = true; std::exchange(changed, false);) {
    for (std::size_t at = 0; at < circling.size(); ++at) {
      if (!circling[at] || std::ranges::any_of(plan_.nodes[at].edges_in, feeds)) continue;
      circling[at] = false;
      changed = true;
    }
  }
  return circling;
}

void Run::turn_away_unwanted() {
  const std::vector<bool> wanted = still_wanted(), circling = still_circling();
  for (std::size_t at = 0; at < wanted.size(); ++at) {
    const Plan::Node& node = plan_.nodes[at];
    // Ordered replicas must keep in step, so their collector stops for them.
    const bool can_stop = !node.tagged && node.role != Plan::Role::dealer;
    if (wanted[at] || !(node.inputs.empty() || (circling[at] && can_stop))) continue;
    for (const auto& replica : by_node_[at]) {
      replica->unwanted.store(true);
      for (const auto& port : replica->ports) port->alert();
    }
  }
}

}  // namespace memferry::flow
