// A checked graph, with the nodes that keep replicas in order added, and its cycles found.
#pragma once

#include "flow/graph/blueprint.hpp"

namespace memferry::flow {

/// The tags by which an ordered replica tells its collector what it sent: a port's number, or this.
using Tag = std::uint32_t;
inline constexpr Tag kFired = UINT32_MAX;

struct Plan {
  /// A dealer hands messages to a kernel's replicas in turn, and a collector takes their results in turn.
  enum class Role { kernel, dealer, collector };

  /// How a producer chooses among its consumer's replicas.
  enum class Route { any, in_turn, by_key };

  struct Node {
    detail::Definition* definition;  // Of the kernel that it is, or serves.
    Role role;
    std::string name;
    unsigned replicas;
    detail::Definition::Types inputs, outputs;
    std::optional<unsigned> group;
    bool on_demand = false;
    bool tagged = false;  // Its last output carries tags.

    std::optional<std::size_t> cycle;  // The first node of the cycle that it is in.
    std::size_t depth = 0;             // Bounds the replicas that can be running beneath it on a stack.
    bool after_fork = false;           // Its messages may reach one node by two paths.
    std::size_t piece = 0;             // Nodes that any edges join have the same.
    std::vector<std::size_t> edges_in, edges_out;

    [[nodiscard]] bool starts_by_itself() const noexcept {
      return role == Role::kernel && (inputs.empty() || definition->has_start);
    }
  };

  struct Edge {
    std::size_t from, to;
    unsigned output, input;
    Route route = Route::any;
    detail::Wiring::Copy copy = nullptr;
    std::optional<std::size_t> wire;  // In the blueprint.

    [[nodiscard]] bool is_feedback() const noexcept { return to <= from; }
  };

  explicit Plan(const Blueprint& blueprint);

  [[nodiscard]] bool in_cycle(const Edge& edge) const noexcept {
    return nodes[edge.from].cycle && nodes[edge.from].cycle == nodes[edge.to].cycle;
  }

  [[nodiscard]] GraphShape shape() const;

  /// The nodes of each piece, and then of each lesser part that may be stuck while the rest is busy: a cycle,
  /// or a kernel where parted paths meet, with all that comes before it.
  [[nodiscard]] std::vector<std::vector<std::size_t>> scopes() const;

  /// Producers come before consumers, except over feedback edges. The nodes of a cycle are neighbours.
  std::vector<Node> nodes;
  std::vector<Edge> edges;
  std::size_t pieces = 0;

 private:
  std::pair<std::size_t, std::size_t> add_kernel(const Blueprint& blueprint, std::size_t kernel);
  void index_edges();
  [[nodiscard]] std::vector<std::size_t> upstream_first() const;
  void sort_and_find_cycles();
  void refuse_unfed_cycles() const;
  void mark_depths_and_forks();
  void mark_pieces();
  [[nodiscard]] std::vector<std::size_t> reach(std::size_t from, bool downstream_too,
                                               std::vector<bool>& seen) const;
};

}  // namespace memferry::flow
