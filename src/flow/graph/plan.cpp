#include "flow/graph/plan.hpp"

#include <algorithm>
#include <numeric>

#include "memferry/base/error.hpp"

namespace memferry::flow {

Plan::Plan(const Blueprint& blueprint) {
  blueprint.check();
  std::vector<std::pair<std::size_t, std::size_t>> ends;
  ends.reserve(blueprint.kernels.size());
  for (std::size_t kernel = 0; kernel < blueprint.kernels.size(); ++kernel) {
    ends.push_back(add_kernel(blueprint, kernel));
  }
  for (std::size_t at = 0; at < blueprint.wires.size(); ++at) {
    const Blueprint::Wire& wire = blueprint.wires[at];
    const Route route = blueprint.kernels[wire.to]->hash_key ? Route::by_key : Route::any;
    edges.push_back(
        {ends[wire.from].second, ends[wire.to].first, wire.output, wire.input, route, wire.copy, at});
  }
  index_edges();
  sort_and_find_cycles();
  refuse_unfed_cycles();
  mark_depths_and_forks();
  mark_pieces();
}

// Returns the nodes that take the kernel's inputs and send its outputs.
std::pair<std::size_t, std::size_t> Plan::add_kernel(const Blueprint& blueprint, std::size_t kernel) {
  detail::Definition& it = *blueprint.kernels[kernel];
  const auto add = [&](Role role, unsigned replicas, const auto& inputs, const auto& outputs) {
    nodes.push_back({&it, role, blueprint.name(kernel), replicas, inputs, outputs, blueprint.groups[kernel],
                     role != Role::kernel || it.replicas == 0});
    return nodes.size() - 1;
  };
  const auto replicas = static_cast<unsigned>(std::max<std::int64_t>(it.replicas, 1));
  const std::size_t self = add(Role::kernel, replicas, it.inputs, it.outputs);
  std::pair ends(self, self);
  // Messages that belong together on several inputs must reach the same replica.
  if (replicas > 1 && (it.ordered || it.inputs.size() > 1)) {
    ends.first = add(Role::dealer, 1, it.inputs, it.inputs);
    for (unsigned port = 0; port < it.inputs.size(); ++port) {
      edges.push_back({ends.first, self, port, port, Route::in_turn});
    }
  }
  if (replicas > 1 && it.ordered) {
    nodes[self].tagged = true;
    nodes[self].outputs.push_back(&detail::kMessageType<Tag>);
    const detail::Definition::Types sent = nodes[self].outputs;
    ends.second = add(Role::collector, 1, sent, it.outputs);
    for (unsigned port = 0; port < sent.size(); ++port) edges.push_back({self, ends.second, port, port});
  }
  return ends;
}

void Plan::index_edges() {
  for (Node& node : nodes) node.edges_in = node.edges_out = {};
  for (std::size_t at = 0; at < edges.size(); ++at) {
    nodes[edges[at].from].edges_out.push_back(at);
    nodes[edges[at].to].edges_in.push_back(at);
  }
}

// The reverse of the order in which a depth-first search leaves the nodes. It starts where messages do, so
// the edge that returns to the first kernel of a cycle is the one that points backwards.
std::vector<std::size_t> Plan::upstream_first() const {
  std::vector<std::size_t> roots(nodes.size()), order;
  std::iota(roots.begin(), roots.end(), 0);
  std::ranges::sort(roots, {}, [this](std::size_t at) {
    return std::pair(nodes[at].inputs.empty() ? 0 : nodes[at].definition->has_start ? 1 : 2, at);
  });
  std::vector<bool> seen(nodes.size());
  std::vector<std::pair<std::size_t, std::size_t>> path;
  const auto enter = [&](std::size_t node) {
    if (!seen[node]) path.emplace_back(node, 0);
    seen[node] = true;
  };
  for (const std::size_t root : roots) {
    for (enter(root); !path.empty();) {
      auto& [node, next] = path.back();
      if (next < nodes[node].edges_out.size()) {
        enter(edges[nodes[node].edges_out[next++]].to);
      } else {
        order.push_back(node);
        path.pop_back();
      }
    }
  }
  std::ranges::reverse(order);
  return order;
}

// Kosaraju's algorithm: in that order, the unclaimed nodes that reach a node are its strong component.
void Plan::sort_and_find_cycles() {
  constexpr std::size_t kUnclaimed = SIZE_MAX;
  std::vector<std::size_t> order = upstream_first(), component(nodes.size(), kUnclaimed),
                           rank_of(nodes.size());
  for (std::size_t rank = 0; rank < order.size(); ++rank) {
    rank_of[order[rank]] = rank;
    for (std::vector pending{order[rank]}; !pending.empty();) {
      const std::size_t node = pending.back();
      pending.pop_back();
      if (component[node] != kUnclaimed) continue;
      component[node] = rank;
      for (const std::size_t edge : nodes[node].edges_in) pending.push_back(edges[edge].from);
    }
  }
  std::ranges::sort(order, {}, [&](std::size_t node) { return std::pair(component[node], rank_of[node]); });

  std::vector<bool> is_cycle(nodes.size());
  for (const Edge& edge : edges) {
    if (component[edge.from] == component[edge.to]) is_cycle[component[edge.to]] = true;
  }
  std::vector<std::size_t> position(nodes.size());
  std::vector<Node> sorted;
  for (std::size_t first = 0; const std::size_t node : order) {
    position[node] = sorted.size();
    if (component[node] != component[order[first]]) first = sorted.size();
    sorted.push_back(std::move(nodes[node]));
    if (is_cycle[component[node]]) sorted.back().cycle = first;
  }
  nodes = std::move(sorted);
  for (Edge& edge : edges) {
    edge.from = position[edge.from];
    edge.to = position[edge.to];
  }
}

// Every input is connected, so if any node can get no message, the first such is in a cycle like these.
void Plan::refuse_unfed_cycles() const {
  std::vector<bool> is_fed(nodes.size());
  for (const Edge& edge : edges) {
    const std::optional<std::size_t> cycle = nodes[edge.to].cycle;
    if (cycle && (!in_cycle(edge) || nodes[edge.to].starts_by_itself())) is_fed[*cycle] = true;
  }
  for (std::size_t at = 0; at < nodes.size(); ++at) {
    if (nodes[at].cycle != at || is_fed[at]) continue;
    throw Error::invalid("nothing feeds the cycle through " + in_quotes(nodes[at].name) +
                         "; join a source to it, or send its first message from at_start");
  }
}

void Plan::mark_depths_and_forks() {
  for (std::size_t at = 0; at < nodes.size(); ++at) {
    Node& node = nodes[at];
    node.after_fork = node.cycle || (node.role == Role::kernel && node.definition->outputs.size() > 1) ||
                      (!node.tagged && node.role != Role::dealer && node.edges_out.size() > 1);
    // In a cycle, every replica may be on one stack.
    if (node.cycle && *node.cycle != at) node.depth = nodes[at - 1].depth + nodes[at - 1].replicas;
    for (const std::size_t edge : node.edges_in) {
      if (edges[edge].is_feedback()) continue;
      const Node& producer = nodes[edges[edge].from];
      node.depth = std::max(node.depth, producer.depth + (producer.cycle ? producer.replicas : 1));
      node.after_fork = node.after_fork || producer.after_fork;
    }
  }
}

// The nodes not yet `seen` that lie upstream of one, itself included, in order.
std::vector<std::size_t> Plan::reach(std::size_t from, bool downstream_too, std::vector<bool>& seen) const {
  std::vector<std::size_t> found;
  const auto add = [&](std::size_t node) {
    if (!seen[node]) found.push_back(node);
    seen[node] = true;
  };
  add(from);
  for (std::size_t next = 0; next != found.size();) {
    const Node& node = nodes[found[next++]];
    for (const std::size_t edge : node.edges_in) add(edges[edge].from);
    if (!downstream_too) continue;
    for (const std::size_t edge : node.edges_out) add(edges[edge].to);
  }
  std::ranges::sort(found);
  return found;
}

void Plan::mark_pieces() {
  std::vector<bool> seen(nodes.size());
  for (std::size_t at = 0; at < nodes.size(); ++at) {
    if (seen[at]) continue;
    for (const std::size_t node : reach(at, true, seen)) nodes[node].piece = pieces;
    ++pieces;
  }
}

std::vector<std::vector<std::size_t>> Plan::scopes() const {
  std::vector<std::vector<std::size_t>> all(pieces);
  for (std::size_t at = 0; at < nodes.size(); ++at) all[nodes[at].piece].push_back(at);
  for (std::size_t at = 0; at < nodes.size(); ++at) {
    if (nodes[at].cycle != at) continue;
    std::vector<bool> seen(nodes.size());
    std::vector<std::size_t> before = reach(at, false, seen);
    if (before.size() < all[nodes[at].piece].size()) all.push_back(std::move(before));
  }
  // Each scope slows a wake, so a meeting gets none if a larger one has nothing more to keep it busy.
  const auto engines = [this](const std::vector<std::size_t>& scope) {
    return std::ranges::count_if(
        scope, [this](std::size_t at) { return nodes[at].starts_by_itself() || nodes[at].cycle == at; });
  };
  for (std::size_t at = nodes.size(); at-- != 0;) {
    const Node& node = nodes[at];
    if (node.cycle || node.role != Role::kernel || node.inputs.size() < 2 || !node.after_fork) continue;
    std::vector<bool> seen(nodes.size());
    std::vector<std::size_t> before = reach(at, false, seen);
    const auto rests_with_it = [&](const std::vector<std::size_t>& scope) {
      return std::ranges::binary_search(scope, at) && engines(scope) == engines(before);
    };
    if (std::ranges::none_of(all, rests_with_it)) all.push_back(std::move(before));
  }
  return all;
}

GraphShape Plan::shape() const {
  GraphShape shape;
  for (const Node& node : nodes) shape.kernels.push_back({node.name, node.replicas, node.group});
  for (const Edge& edge : edges) {
    shape.edges.push_back({edge.from, edge.to, nodes[edge.to].inputs[edge.input]->size});
  }
  return shape;
}

}  // namespace memferry::flow
