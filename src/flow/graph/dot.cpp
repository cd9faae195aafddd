#include <array>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "flow/graph/blueprint.hpp"

namespace memferry::flow {
namespace {

// Graphviz refuses a quoted string of more than 16 KiB.
constexpr std::size_t kLongestLabel = 200;

std::string with_valid_utf8(const std::string& text) {
  using nlohmann::json;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace)).get<std::string>();
}

// Within quotes, Graphviz still reads escapes such as \N and entities such as &lt;.
std::string as_label(const std::string& name) {
  std::string label;
  for (const char letter : with_valid_utf8(name.substr(0, kLongestLabel))) {
    if (letter == '"' || letter == '\\') {
      label += {'\\', letter};
    } else if (letter == '&') {
      label += "&amp;";
    } else if (letter == '\n') {
      label += "\\n";
    } else {
      label += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return label;
}

std::string node_line(const Blueprint& graph, std::size_t kernel) {
  const detail::Definition& definition = *graph.kernels[kernel];
  std::string label = as_label(graph.name(kernel));
  if (definition.replicas != 1) label += " * " + std::to_string(definition.replicas);
  if (definition.ordered) label += "\\nordered";
  if (definition.hash_key) label += "\\nby key";
  return "  k" + std::to_string(kernel) + " [label=\"" + label + "\"];\n";
}

std::string traffic_label(const EdgeStats& stats) {
  std::array<char, 32> blocked{};
  std::snprintf(blocked.data(), blocked.size(), "%.3f",
                std::chrono::duration<double, std::milli>(stats.blocked).count());
  return std::to_string(stats.messages) + " messages\\n" + std::to_string(stats.queued) +
         " queued\\nblocked " + blocked.data() + " ms";
}

}  // namespace

std::string Blueprint::dot(std::span<const EdgeStats> stats) const {
  std::string text = "digraph {\n  rankdir=LR;\n  node [shape=box];\n";
  std::map<unsigned, std::string> clusters;
  for (std::size_t kernel = 0; kernel < kernels.size(); ++kernel) {
    text += node_line(*this, kernel);
    if (const auto group = groups[kernel]) clusters[*group] += " k" + std::to_string(kernel) + ';';
  }
  for (const auto& [group, members] : clusters) {
    text += "  subgraph cluster_" + std::to_string(group) + " {" + members + " }\n";
  }
  for (std::size_t at = 0; at < wires.size(); ++at) {
    const Wire& wire = wires[at];
    text += "  k" + std::to_string(wire.from) + " -> k" + std::to_string(wire.to) + " [label=\"" +
            (at < stats.size() ? traffic_label(stats[at]) : "") + '"';
    if (kernels[wire.from]->outputs.size() > 1) text += ", taillabel=" + std::to_string(wire.output);
    if (kernels[wire.to]->inputs.size() > 1) text += ", headlabel=" + std::to_string(wire.input);
    text += "];\n";
  }
  return text + "}\n";
}

}  // namespace memferry::flow
