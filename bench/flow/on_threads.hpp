// A workload on a thread for each replica, with a Boost.Lockfree queue for each input.
#pragma once

#include <atomic>
#include <boost/lockfree/queue.hpp>
#include <boost/lockfree/spsc_queue.hpp>
#include <thread>

#include "flow/workload.hpp"

namespace bench::flow {

class OnThreads {
 public:
  OnThreads(const Workload& work, unsigned cores) : work_(work), inboxes_(work.stages.size()) {
    unsigned threads = 0;
    for (const Stage& stage : work.stages) threads += stage.copies();
    // Spinning is fastest while each thread has a core, and otherwise only keeps the others from theirs.
    spins_ = threads <= cores ? 4096 : 0;
    for (const Edge& edge : work.edges)
      inboxes_[edge.to][edge.input].producers += work.stages[edge.from].copies();
    for (std::size_t at = 0; at < work.stages.size(); ++at) {
      for (Inbox& inbox : std::span(inboxes_[at].data(), work.stages[at].inputs)) {
        if (inbox.producers == 1 && work.stages[at].copies() == 1) {
          inbox.single.emplace(kCapacity);
        } else {
          inbox.shared.emplace(kCapacity);
        }
      }
    }
  }

  void run() {
    std::vector<std::jthread> threads;
    for (std::size_t at = 0; at < work_.stages.size(); ++at) {
      for (unsigned copy = 0; copy < work_.stages[at].copies(); ++copy)
        threads.emplace_back([=, this] { serve(at); });
    }
  }

 private:
  static constexpr std::size_t kCapacity = 1024;

  struct alignas(128) Inbox {
    bool push(const Message& message) {
      return single ? single->push(message) : shared->bounded_push(message);
    }
    bool pop(Message& message) { return single ? single->pop(message) : shared->pop(message); }

    std::optional<boost::lockfree::spsc_queue<Message>> single;
    std::optional<boost::lockfree::queue<Message>> shared;
    alignas(128) std::atomic<unsigned> producers{0};
  };

  template <class Done>
  void wait_until(Done done) const {
    for (unsigned tries = 0; !done(); ++tries) {
      if (tries >= spins_) std::this_thread::yield();
    }
  }

  // Returns false once the inbox is drained.
  bool take(Inbox& inbox, Message& message) const {
    bool got = false;
    wait_until([&] { return (got = inbox.pop(message)) || inbox.producers == 0; });
    return got || inbox.pop(message);
  }

  void serve(std::size_t at) {
    const Stage& stage = work_.stages[at];
    std::array<Inbox*, kMostPorts> exits{};
    for (unsigned port = 0; port < stage.outputs; ++port) {
      const Edge& edge = work_.edge_from(at, port);
      exits[port] = &inboxes_[edge.to][edge.input];
    }
    std::array<Message, kMostPorts> messages{};
    const auto send = [&](Sent sent) {
      send_all(*stage.code, sent, messages.data(), stage.outputs, [&](unsigned port, const Message& message) {
        wait_until([&] { return exits[port]->push(message); });
      });
    };
    if (stage.starts) send(kAgain);
    for (std::uint64_t left = stage.inputs == 0 ? 0 : stage.firings.value_or(UINT64_MAX); left != 0; --left) {
      unsigned port = 0;
      while (port < stage.inputs && take(inboxes_[at][port], messages[port])) ++port;
      if (port < stage.inputs) break;
      send(stage.code->fire(messages.data()));
    }
    for (unsigned port = 0; port < stage.outputs; ++port) --exits[port]->producers;
  }

  const Workload& work_;
  std::vector<std::array<Inbox, kMostPorts>> inboxes_;
  unsigned spins_;
};

}  // namespace bench::flow
