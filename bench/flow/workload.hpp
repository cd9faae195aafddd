// A dataflow workload, written once for every runtime that is to run it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "memferry/base/park.hpp"

namespace bench::flow {

/// The one type of message, which fits a cache line.
struct Message {
  std::uint64_t id;
  std::array<std::uint64_t, 5> words;
};

inline constexpr unsigned kMostPorts = 4;

/// A kernel's answer: bit p says that `messages[p]` leaves by output p. kAgain asks for a call of `more`.
using Sent = unsigned;
inline constexpr Sent kAgain = 1U << kMostPorts;

/// A kernel's code. Replicas share one, so the code of a replicated stage keeps no state.
class Code {
 public:
  virtual ~Code() = default;

  /// `messages` holds one from each input, and has room for one to each output.
  virtual Sent fire(Message* messages) noexcept = 0;

  /// Sends without an input: first of all in a stage that `starts`, and after kAgain.
  virtual Sent more(Message* messages) noexcept = 0;
};

/// Hears which data a kernel uses, for a machine model that cannot see the kernel's own loads and stores.
class Footprint {
 public:
  virtual ~Footprint() = default;

  template <class Array>
  void reads(const Array& array, std::size_t first, std::size_t count = 1) {
    touch(std::as_bytes(std::span(array)), first * sizeof array[0], count * sizeof array[0], false);
  }
  template <class Array>
  void writes(const Array& array, std::size_t first, std::size_t count = 1) {
    touch(std::as_bytes(std::span(array)), first * sizeof array[0], count * sizeof array[0], true);
  }

 private:
  virtual void touch(std::span<const std::byte> array, std::size_t offset, std::size_t bytes,
                     bool writes) = 0;
};

struct Stage {
  const char* name;
  unsigned inputs = 1, outputs = 1;
  unsigned replicas = 1;  ///< 0 is the hint `* 0`.
  bool starts = false;    ///< Sources do, and so does whatever sets a cycle going.
  bool maps = false;      ///< It sends exactly one message for each.

  /// How often a stage of a cycle fires, all replicas together, for runtimes that cannot tell its end.
  std::optional<std::uint64_t> firings;
  std::shared_ptr<Code> code;

  /// What the code will use for a message, apart from its own state. Only a model asks.
  std::function<void(const Message&, Footprint&)> uses;

  [[nodiscard]] unsigned copies() const noexcept { return std::max(replicas, 1U); }
};

struct Edge {
  std::size_t from, to;
  unsigned output = 0, input = 0;
};

/// Calls `send(port, message)` for what `sent` names, and for all that the code has to send after it.
template <class Send>
void send_all(Code& code, Sent sent, Message* messages, unsigned outputs, Send send) {
  while (true) {
    for (unsigned port = 0; port < outputs; ++port) {
      if ((sent >> port & 1) != 0) send(port, messages[port]);
    }
    if ((sent & kAgain) == 0) return;
    sent = code.more(messages);
  }
}

/// Times a sample of the messages, from their source to where they end.
class Latencies {
 public:
  void expect(std::uint64_t ids) {
    shift_ = std::bit_width(ids / 2048);
    trips_.assign((ids >> shift_) + 1, {});
  }

  void depart(std::uint64_t id) {
    if (is_sampled(id)) trips_[id >> shift_].first = now();
  }
  void arrive(std::uint64_t id) {
    if (is_sampled(id)) trips_[id >> shift_].second = now();
  }

  /// In seconds. 0 if no sampled message arrived.
  [[nodiscard]] double quantile(double share) const {
    std::vector<double> times;
    for (const auto& [left, came] : trips_) {
      if (came > left) times.push_back(std::chrono::duration<double>(came - left).count());
    }
    std::ranges::sort(times);
    return times.empty() ? 0 : times[static_cast<std::size_t>(share * static_cast<double>(times.size() - 1))];
  }

  std::function<memferry::Deadline()> now = memferry::Clock::now;

 private:
  [[nodiscard]] bool is_sampled(std::uint64_t id) const noexcept { return (id >> shift_ << shift_) == id; }

  std::uint64_t shift_ = 0;
  std::vector<std::pair<memferry::Deadline, memferry::Deadline>> trips_;
};

/// Good for one run. Its stages refer to it, so it stays where it is.
struct Workload {
  Workload() = default;
  Workload(const Workload&) = delete;

  /// Returns the stage's number. `fire` and `more` are as in Code.
  template <class Fire, class More>
  std::size_t add(Stage stage, Fire fire, More more) {
    struct alignas(128) Made final : Code {
      Made(Fire on_fire, More on_more) : fire_(std::move(on_fire)), more_(std::move(on_more)) {}
      Sent fire(Message* messages) noexcept override { return fire_(messages); }
      Sent more(Message* messages) noexcept override { return more_(messages); }
      Fire fire_;
      More more_;
    };
    stage.code.reset(static_cast<Code*>(new Made(std::move(fire), std::move(more))));
    stages.push_back(std::move(stage));
    return stages.size() - 1;
  }

  template <class Fire>
  std::size_t add(const Stage& stage, Fire fire) {
    return add(stage, std::move(fire), [](Message*) { return Sent{0}; });
  }

  /// A source of the ids from `first` up to `end`. `fill` writes the rest of each message.
  template <class Fill>
  std::size_t add_source(std::uint64_t first, std::uint64_t end, Fill fill) {
    const auto next = [this, id = first, end, fill](Message* out) mutable -> Sent {
      latencies.depart(id);
      *out = {.id = id};
      fill(*out);
      return ++id == end ? 1 : 1 | kAgain;
    };
    return add(
        {.name = "source", .inputs = 0, .starts = true}, [](Message*) { return Sent{0}; }, next);
  }

  /// A stage that changes each message and sends it on.
  template <class Change>
  std::size_t add_map(const char* name, unsigned replicas, const Change& change) {
    return add({.name = name, .replicas = replicas, .maps = true},
               [change = change](Message* message) mutable { return change(*message), Sent{1}; });
  }

  /// A sink that makes the answer the sum of each message's first word.
  std::size_t add_sum(unsigned replicas = 1) {
    answer = [this] { return sum; };
    return add({.name = "sum", .outputs = 0, .replicas = replicas}, [this](Message* message) {
      sum += message->words[0];
      latencies.arrive(message->id);
      return Sent{0};
    });
  }

  void chain(const std::vector<std::size_t>& in_order) {
    for (std::size_t at = 1; at < in_order.size(); ++at) edges.push_back({in_order[at - 1], in_order[at]});
  }

  /// Says how many messages, rounds or tasks it has, which have the ids below that.
  void set_count(std::uint64_t items) {
    count = items;
    latencies.expect(items);
  }

  [[nodiscard]] const Edge& edge_from(std::size_t stage, unsigned output) const {
    return *std::ranges::find_if(edges,
                                 [&](const Edge& it) { return it.from == stage && it.output == output; });
  }

  std::vector<Stage> stages;
  std::vector<Edge> edges;
  std::uint64_t count = 0;
  bool needs_order = false;  ///< The answer depends on the order of the messages on an edge.
  Latencies latencies;

  /// A digest of what the run computed.
  std::function<std::uint64_t()> answer;
  alignas(128) std::uint64_t sum = 0;
};

/// Runs it on this thread, a message at a time, for the answer that every runtime must give.
inline void run_plainly(const Workload& workload) {
  std::vector<std::array<std::deque<Message>, kMostPorts>> queues(workload.stages.size());
  std::vector<std::array<const Edge*, kMostPorts>> exits(workload.stages.size());
  for (const Edge& edge : workload.edges) exits[edge.from][edge.output] = &edge;
  std::deque<std::size_t> due;
  std::array<Message, kMostPorts> messages{};
  const auto send_from = [&](std::size_t at, Sent sent) {
    const Stage& stage = workload.stages[at];
    send_all(*stage.code, sent, messages.data(), stage.outputs, [&](unsigned port, const Message& message) {
      queues[exits[at][port]->to][exits[at][port]->input].push_back(message);
      due.push_back(exits[at][port]->to);
    });
  };
  for (std::size_t at = 0; at < workload.stages.size(); ++at) {
    if (workload.stages[at].starts) send_from(at, kAgain);
  }
  for (; !due.empty(); due.pop_front()) {
    const Stage& stage = workload.stages[due.front()];
    const std::span inputs(queues[due.front()].data(), stage.inputs);
    if (std::ranges::any_of(inputs, &std::deque<Message>::empty)) continue;
    for (unsigned port = 0; port < stage.inputs; ++port) {
      messages[port] = inputs[port].front();
      inputs[port].pop_front();
    }
    send_from(due.front(), stage.code->fire(messages.data()));
  }
}

/// A few nanoseconds of work that cannot be skipped: SplitMix64's finaliser.
constexpr std::uint64_t scramble(std::uint64_t word) noexcept {
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

struct Size {
  double scale = 1;
  unsigned replicas = 4;

  [[nodiscard]] std::uint64_t of(std::uint64_t full) const noexcept {
    return std::max<std::uint64_t>(static_cast<std::uint64_t>(scale * static_cast<double>(full)), 8);
  }
};

}  // namespace bench::flow
