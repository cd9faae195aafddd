// A graph as its author wrote it.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "memferry/flow/graph.hpp"

namespace memferry::flow {

struct Blueprint {
  struct Wire {
    std::size_t from, to;
    unsigned output, input;
    detail::Wiring::Copy copy;
  };

  /// What was added before is not added again.
  void add(const detail::Wiring& wiring);

  /// Throws if the graph cannot run.
  void check() const;

  /// The name that it was given, or one such as "sink 3".
  [[nodiscard]] std::string name(std::size_t kernel) const;

  /// `stats` is empty, or has an entry for each wire.
  [[nodiscard]] std::string dot(std::span<const EdgeStats> stats) const;

  std::vector<std::shared_ptr<detail::Definition>> kernels;
  std::vector<std::optional<unsigned>> groups;  // Of each kernel. Groups that overlap are one.
  std::vector<Wire> wires;

 private:
  void add_group(const std::vector<detail::Definition*>& members);
  void check_settings(std::size_t kernel) const;
  void check_ports() const;

  std::map<const detail::Definition*, std::size_t> index_;
  std::map<std::tuple<std::size_t, unsigned, std::size_t, unsigned>, std::size_t> wire_index_;
  unsigned group_count_ = 0;
};

/// A name as messages show it.
[[nodiscard]] inline std::string in_quotes(const std::string& name) { return '"' + name + '"'; }

}  // namespace memferry::flow
