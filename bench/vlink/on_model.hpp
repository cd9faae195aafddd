// A workload on the model as the thesis runs them: a thread for each replica, and an M:N queue for each
// input.
#pragma once

#include <map>
#include <string>

#include "flow/workload.hpp"
#include "memferry/vlink/channel.hpp"

namespace bench::vlink {

namespace vl = memferry::vlink;
using flow::Message;

/// Makes each kernel take the data that it uses through the modelled caches.
inline void add_footprints(flow::Workload& work) {
  struct Touching final : flow::Code, flow::Footprint {
    explicit Touching(const flow::Stage& of) : stage(of) {}

    flow::Sent fire(Message* messages) noexcept override {
      try {
        const vl::Unclocked only_the_data;
        stage.uses(*messages, *this);
      } catch (const memferry::Error&) {
        failure = std::current_exception();
      }
      return stage.code->fire(messages);
    }
    flow::Sent more(Message* messages) noexcept override { return stage.code->more(messages); }

    void touch(std::span<const std::byte> array, std::size_t offset, std::size_t bytes,
               bool writes) override {
      writes ? vl::writes(array, offset, bytes) : vl::reads(array, offset, bytes);
    }

    const flow::Stage stage;
    std::exception_ptr failure;
  };
  for (flow::Stage& stage : work.stages) {
    if (!stage.uses) continue;
    const auto touching = std::make_shared<Touching>(stage);
    stage.code = touching;
    // A kernel cannot throw, and figures without its data would be wrong.
    work.answer = [touching, answer = work.answer] {
      if (touching->failure) std::rethrow_exception(touching->failure);
      return answer();
    };
  }
}

class OnModel {
 public:
  OnModel(const flow::Workload& work, vl::Model& model) : work_(work), model_(model) {
    std::map<Input, unsigned> producers;
    for (const flow::Edge& edge : work.edges)
      producers[{edge.to, edge.input}] += work.stages[edge.from].copies();
    for (const auto& [input, count] : producers) {
      const flow::Stage& stage = work.stages[input.first];
      // In a cycle, a producer that waited for room could keep its own consumer from making any.
      const vl::QueueOptions options{.name = name_of(input.first) + ", input " + std::to_string(input.second),
                                     .producers = count,
                                     .consumers = stage.copies(),
                                     .capacity = kCapacity,
                                     .grows = true,
                                     .backlog = stage.firings ? kCapacity : 0};
      inboxes_.try_emplace(input, model, options);
    }
  }

  void run() {
    unsigned threads = 0;
    for (std::size_t at = 0; at < work_.stages.size(); ++at) {
      for (unsigned copy = 0; copy < work_.stages[at].copies(); ++copy) {
        const std::string name =
            name_of(at) + (work_.stages[at].copies() > 1 ? " #" + std::to_string(copy) : "");
        model_.spawn({.name = name, .core = threads++ % model_.cores()}, [this, at] { serve(at); });
      }
    }
    model_.run();
  }

 private:
  using Input = std::pair<std::size_t, unsigned>;
  using Inbox = vl::Channel<Message>;
  static constexpr std::size_t kCapacity = 1024;

  [[nodiscard]] std::string name_of(std::size_t stage) const {
    return work_.stages[stage].name + (' ' + std::to_string(stage));
  }

  void serve(std::size_t at) {
    const flow::Stage& stage = work_.stages[at];
    std::vector<Inbox*> entries, exits;
    for (unsigned port = 0; port < stage.inputs; ++port) {
      entries.emplace_back(&inboxes_.at({at, port}))->open(vl::Access::fetch);
    }
    for (unsigned port = 0; port < stage.outputs; ++port) {
      const flow::Edge& edge = work_.edge_from(at, port);
      exits.emplace_back(&inboxes_.at({edge.to, edge.input}))->open(vl::Access::push);
    }
    std::array<Message, flow::kMostPorts> messages{};
    const auto send = [&](flow::Sent sent) {
      flow::send_all(*stage.code, sent, messages.data(), stage.outputs,
                     [&](unsigned port, const Message& message) { exits[port]->push(message); });
    };
    const auto receive = [&] {
      for (unsigned port = 0; port < stage.inputs; ++port) {
        const std::optional<Message> message = entries[port]->pop();
        if (!message) return false;
        messages[port] = *message;
      }
      return stage.inputs != 0;
    };
    if (stage.starts) send(flow::kAgain);
    for (std::uint64_t left = stage.firings.value_or(UINT64_MAX); left != 0 && receive(); --left) {
      send(stage.code->fire(messages.data()));
    }
    for (Inbox* exit : exits) exit->close();
  }

  const flow::Workload& work_;
  vl::Model& model_;
  std::map<Input, Inbox> inboxes_;
};

}  // namespace bench::vlink
