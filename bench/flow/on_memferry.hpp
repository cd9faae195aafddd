// A workload as a memferry Graph.
#pragma once

#include <string>

#include "flow/workload.hpp"
#include "memferry/flow/graph.hpp"

namespace bench::flow {

/// As Kernel::capacity, for every queue.
struct Capacity {
  std::int64_t messages, grow_to;
};

struct Ports {
  std::vector<memferry::Chain<Message, void>> in;
  std::vector<memferry::Chain<void, Message>> out;
};

template <std::size_t, class T>
using Each = T;

template <class Ins, class Outs>
struct StageKernel;

template <std::size_t... kIn, std::size_t... kOut>
struct StageKernel<std::index_sequence<kIn...>, std::index_sequence<kOut...>> {
  using Out = memferry::Out<Message>;
  static constexpr std::size_t kRoom = std::max(sizeof...(kIn), sizeof...(kOut));

  void operator()(Each<kIn, Message&>... in, Each<kOut, Out&>... out) const {
    if constexpr (sizeof...(kIn) == 1 && kRoom == 1) {
      send(code->fire(&in...), &in..., out...);
    } else {
      std::array<Message, kRoom> messages;
      ((messages[kIn] = in), ...);
      send(sizeof...(kIn) == 0 ? kAgain : code->fire(messages.data()), messages.data(), out...);
    }
  }

  void send(Sent sent, Message* messages, Each<kOut, Out&>... out) const {
    for (;; sent = code->more(messages)) {
      // NOLINTNEXTLINE(performance-move-const-arg): it spares the push a copy.
      (((sent >> kOut & 1) != 0 ? out.push(std::move(messages[kOut])) : void()), ...);
      if ((sent & kAgain) == 0) return;
    }
  }

  void start(Each<kOut, Out&>... out) const {
    std::array<Message, kRoom> messages;
    send(kAgain, messages.data(), out...);
  }

  template <class Base>
  struct Starting : Base {
    void at_start(Each<kOut, Out&>... out) const { Base::start(out...); }
  };

  template <bool kStarts>
  static Ports make(const Stage& stage, const std::string& name, std::optional<Capacity> capacity) {
    using Made = std::conditional_t<kStarts, Starting<StageKernel>, StageKernel>;
    const auto kernel = memferry::Kernel(Made{StageKernel{stage.code.get()}}, name) * stage.replicas;
    if (capacity && stage.inputs != 0) kernel.capacity(capacity->messages, capacity->grow_to);
    return {{{kernel.template input<kIn>().wiring}...}, {{kernel.template output<kOut>().wiring}...}};
  }

  Code* code;
};

// Only the shapes that the workloads have, since each takes time to compile.
inline Ports make_kernel(const Stage& stage, const std::string& name, std::optional<Capacity> capacity) {
  std::optional<Ports> ports;
  const auto offer = [&]<std::size_t kIn, std::size_t kOut, bool kStarts>() {
    if (stage.inputs != kIn || stage.outputs != kOut || (kIn != 0 && stage.starts) != kStarts) return;
    using Shape = StageKernel<std::make_index_sequence<kIn>, std::make_index_sequence<kOut>>;
    ports = Shape::template make<kStarts>(stage, name, capacity);
  };
  offer.operator()<0, 1, false>();
  offer.operator()<1, 0, false>();
  offer.operator()<1, 1, false>();
  offer.operator()<1, 2, false>();
  offer.operator()<2, 1, false>();
  offer.operator()<2, 2, false>();
  offer.operator()<1, 1, true>();
  offer.operator()<1, 2, true>();
  offer.operator()<2, 2, true>();
  offer.operator()<3, 3, true>();
  offer.operator()<4, 4, true>();
  if (!ports) throw memferry::Error::invalid("add the shape of " + name + " to make_kernel");
  return *ports;
}

[[nodiscard]] inline memferry::Graph as_graph(const Workload& work, std::optional<Capacity> capacity = {}) {
  std::vector<Ports> kernels;
  kernels.reserve(work.stages.size());
  for (const Stage& stage : work.stages) {
    kernels.push_back(make_kernel(stage, stage.name + (' ' + std::to_string(kernels.size())), capacity));
  }
  memferry::Graph graph;
  for (const Edge& edge : work.edges)
    graph += kernels[edge.from].out[edge.output] >> kernels[edge.to].in[edge.input];
  return graph;
}

}  // namespace bench::flow
