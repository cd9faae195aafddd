// A workload as a oneTBB flow graph, and as a parallel_pipeline.
#pragma once

#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/parallel_pipeline.h>
#include <oneapi/tbb/task_group.h>

#include "flow/workload.hpp"

namespace bench::flow {

/// `Policy` is tbb::flow::queueing, or queueing_lightweight, with which a sender runs an idle node itself.
template <class Policy>
class OnFlowGraph {
 public:
  explicit OnFlowGraph(const Workload& work) : work_(work), nodes_(work.stages.size()) {
    for (std::size_t at = 0; at < nodes_.size(); ++at) add(work.stages[at], nodes_[at]);
    for (const Edge& edge : work.edges) {
      Receiver& to = *nodes_[edge.to].inputs[edge.input];
      nodes_[edge.from].exits[edge.output] = &to;
      if (nodes_[edge.from].sender != nullptr) tbb::flow::make_edge(*nodes_[edge.from].sender, to);
    }
  }

  void run() {
    tbb::task_group sources;
    for (std::size_t at = 0; at < nodes_.size(); ++at) {
      if (work_.stages[at].inputs == 0) sources.run([=, this] { start(at); });
    }
    start_cycles();
    sources.wait();
    graph_.wait_for_all();
  }

 private:
  using Receiver = tbb::flow::receiver<Message>;

  struct Node {
    std::array<Receiver*, kMostPorts> inputs{}, exits{};
    tbb::flow::sender<Message>* sender = nullptr;
    std::vector<std::shared_ptr<tbb::flow::graph_node>> parts;
  };

  static void send(const Stage& stage, const Node& node, Sent sent, Message* messages) {
    send_all(*stage.code, sent, messages, stage.outputs,
             [&](unsigned port, const Message& message) { node.exits[port]->try_put(message); });
  }

  void start(std::size_t at) {
    std::array<Message, kMostPorts> messages{};
    send(work_.stages[at], nodes_[at], kAgain, messages.data());
  }

  // No stage may fire while it starts, so all first messages are made before any is sent.
  void start_cycles() {
    std::vector<std::pair<Receiver*, Message>> first;
    std::array<Message, kMostPorts> messages{};
    for (std::size_t at = 0; at < nodes_.size(); ++at) {
      const Stage& stage = work_.stages[at];
      if (!stage.starts || stage.inputs == 0) continue;
      send_all(*stage.code, kAgain, messages.data(), stage.outputs,
               [&](unsigned port, const Message& message) {
                 first.emplace_back(nodes_[at].exits[port], message);
               });
    }
    for (const auto& [to, message] : first) to->try_put(message);
  }

  template <class Part, class... Arguments>
  Part& make(Node& node, Arguments... arguments) {
    auto* part = new Part(graph_, arguments...);
    node.parts.emplace_back(static_cast<tbb::flow::graph_node*>(part));
    return *part;
  }

  template <std::size_t... kPort>
  void add_join(const Stage& stage, Node& node, std::index_sequence<kPort...>) {
    using Tuple = std::tuple<decltype(kPort, Message())...>;
    auto& join = make<tbb::flow::join_node<Tuple>>(node);
    const auto body = [&stage, &node](const Tuple& in) noexcept {
      std::array<Message, kMostPorts> messages{std::get<kPort>(in)...};
      send(stage, node, stage.code->fire(messages.data()), messages.data());
      return tbb::flow::continue_msg();
    };
    tbb::flow::make_edge(
        join, make<tbb::flow::function_node<Tuple, tbb::flow::continue_msg, Policy>>(node, 1, body));
    node.inputs = {&tbb::flow::input_port<kPort>(join)...};
  }

  void add(const Stage& stage, Node& node) {
    if (stage.inputs == 2) add_join(stage, node, std::make_index_sequence<2>());
    if (stage.inputs == 3) add_join(stage, node, std::make_index_sequence<3>());
    if (stage.inputs == 4) add_join(stage, node, std::make_index_sequence<4>());
    if (stage.inputs != 1) return;
    using Function = tbb::flow::function_node<Message, Message, Policy>;
    const std::size_t concurrency = stage.copies() > 1 ? tbb::flow::unlimited : tbb::flow::serial;
    // A result that is returned can go straight on with no spawn, but may overtake the one before it.
    // A lightweight successor would run under this node's lock.
    if (stage.maps && !work_.needs_order && std::is_same_v<Policy, tbb::flow::queueing>) {
      auto& map = make<Function>(node, concurrency, [&code = *stage.code](Message message) noexcept {
        code.fire(&message);
        return message;
      });
      node.sender = &map;
      node.inputs[0] = &map;
      return;
    }
    node.inputs[0] = &make<Function>(node, concurrency, [&stage, &node](const Message& in) noexcept {
      std::array<Message, kMostPorts> messages;
      messages[0] = in;
      send(stage, node, stage.code->fire(messages.data()), messages.data());
      return in;
    });
  }

  const Workload& work_;
  tbb::flow::graph graph_;
  std::vector<Node> nodes_;
};

/// Whether it has one source, which comes first, and each message goes forwards by one path.
inline bool suits_a_pipeline(const Workload& work) {
  return work.stages[0].inputs == 0 &&
         std::ranges::count(work.stages, 1U, &Stage::inputs) + 1 == std::ssize(work.stages) &&
         std::ranges::all_of(work.edges, [](const Edge& edge) { return edge.from < edge.to; });
}

/// Each stage is a filter, which a token passes untouched unless it is bound for that stage.
inline void run_as_pipeline(const Workload& work, unsigned threads) {
  struct alignas(128) Token {
    std::array<Message, 2> messages;
    std::size_t bound_for;
    std::atomic<bool> in_use;
  };
  std::vector<Token> tokens(16 * threads);
  auto source = [&, next = std::size_t{0}, ended = false](tbb::flow_control& control) mutable -> Token* {
    if (ended) return control.stop(), nullptr;
    do next = next + 1 == tokens.size() ? 0 : next + 1;
    while (tokens[next].in_use.load(std::memory_order_acquire));
    Token& token = tokens[next];
    token.in_use.store(true, std::memory_order_relaxed);
    ended = (work.stages[0].code->more(token.messages.data()) & kAgain) == 0;
    token.bound_for = 1;
    return &token;
  };
  auto filters = tbb::make_filter<void, Token*>(tbb::filter_mode::serial_in_order,
                                                [&](tbb::flow_control& control) { return source(control); });
  for (std::size_t at = 1;; ++at) {
    const Stage& stage = work.stages[at];
    std::array<std::size_t, 2> exits{};
    for (unsigned port = 0; port < stage.outputs; ++port) exits.at(port) = work.edge_from(at, port).to;
    const auto step = [&code = *stage.code, at, exits](Token* token) {
      if (token->bound_for != at) return token;
      const Sent sent = code.fire(token->messages.data());
      if (sent == 2) token->messages[0] = token->messages[1];
      token->bound_for = sent == 0 ? 0 : exits[sent - 1];
      return token;
    };
    const auto mode = stage.copies() > 1 ? tbb::filter_mode::parallel
                      : work.needs_order ? tbb::filter_mode::serial_in_order
                                         : tbb::filter_mode::serial_out_of_order;
    if (at + 1 < work.stages.size()) {
      filters = filters & tbb::make_filter<Token*, Token*>(mode, step);
      continue;
    }
    const auto last = [step](Token* token) { step(token)->in_use.store(false, std::memory_order_release); };
    return tbb::parallel_pipeline(tokens.size(), filters & tbb::make_filter<Token*, void>(mode, last));
  }
}

}  // namespace bench::flow
