// The workloads with feedback: ping-pong, halo, sweep and bitonic. A latency is that of a round, or a task.
#pragma once

#include <numeric>
#include <utility>

#include "flow/workload.hpp"
#include "memferry/base/error.hpp"

namespace bench::flow {

inline void ping_pong(Workload& work, Size size) {
  const std::uint64_t rounds = size.of(100'000);
  work.set_count(rounds);
  work.answer = [&work] { return work.sum; };
  const auto serve = [&work](Message* ball) {
    *ball = {.id = 0, .words = {1}};
    work.latencies.depart(0);
    return Sent{1};
  };
  const auto hit = [&work, rounds](Message* ball) -> Sent {
    work.latencies.arrive(ball->id);
    work.sum += ball->words[0];
    if (++ball->id == rounds) return 0;
    work.latencies.depart(ball->id);
    return 1;
  };
  const std::size_t ping = work.add({.name = "ping", .starts = true, .firings = rounds}, hit, serve);
  const std::size_t pong = work.add_map("pong", 1, [](Message& ball) { ball.words[0] += ball.id; });
  work.stages[pong].firings = rounds;
  work.chain({ping, pong, ping});
}

inline constexpr int kSide = 4;

inline bool on_grid(int row, int column) { return row >= 0 && row < kSide && column >= 0 && column < kSide; }

// Joins stages by their next free ports.
class GridWiring {
 public:
  explicit GridWiring(Workload& work) : work_(work), inputs_(work.stages.size()), outputs_(inputs_) {}
  void join(std::size_t from, std::size_t to) {
    work_.edges.push_back({from, to, outputs_[from]++, inputs_[to]++});
  }

 private:
  Workload& work_;
  std::vector<unsigned> inputs_, outputs_;
};

/// In each round, every cell of a grid takes its neighbours' values and sends them its new one.
inline void halo(Workload& work, Size size) {
  struct alignas(128) Cell {
    std::uint64_t value, round;
  };
  constexpr std::array<std::pair<int, int>, 4> kSteps{{{-1, 0}, {1, 0}, {0, -1}, {0, 1}}};
  const std::uint64_t rounds = size.of(4000);
  work.set_count(rounds);
  work.needs_order = true;
  const auto cells = std::make_shared<std::array<Cell, kSide * kSide>>();
  for (int at = 0; at < kSide * kSide; ++at) {
    const auto has = [at](auto step) { return on_grid(at / kSide + step.first, at % kSide + step.second); };
    const auto ports = static_cast<unsigned>(std::ranges::count_if(kSteps, has));
    Cell& cell = (*cells)[at] = {static_cast<std::uint64_t>(at), 0};
    const auto tell = [&work, &cell, at, ports](Message* out) {
      if (at == 0) work.latencies.depart(cell.round);
      std::fill_n(out, ports, Message{cell.round, {cell.value}});
      return (Sent{1} << ports) - 1;
    };
    const auto update = [&work, &cell, at, ports, rounds, tell](Message* in) {
      for (unsigned port = 0; port < ports; ++port) cell.value += in[port].words[0] * (port + 1);
      cell.value = scramble(cell.value);
      if (at == 0) work.latencies.arrive(cell.round);
      return ++cell.round == rounds ? 0 : tell(in);
    };
    work.add({.name = "cell", .inputs = ports, .outputs = ports, .starts = true, .firings = rounds}, update,
             tell);
  }
  GridWiring wiring(work);
  for (int at = 0; at < kSide * kSide; ++at) {
    for (const auto& [down, right] : kSteps) {
      if (on_grid(at / kSide + down, at % kSide + right)) wiring.join(at, at + down * kSide + right);
    }
  }
  work.answer = [cells] {
    return std::accumulate(cells->begin(), cells->end(), std::uint64_t{0},
                           [](std::uint64_t sum, const Cell& cell) { return scramble(sum + cell.value); });
  };
}

/// In each round a wave crosses a grid from corner to corner, and then comes back by stages of its own.
inline void sweep(Workload& work, Size size) {
  constexpr int kCells = kSide * kSide;
  const std::uint64_t rounds = size.of(3000);
  work.set_count(rounds);
  work.answer = [&work] { return work.sum; };
  const auto launch = [&work](Message* out, std::uint64_t round) {
    work.latencies.depart(round);
    out[0] = out[1] = {round, {work.sum + 1}};
    return Sent{3};
  };
  work.add(
      {.name = "corner", .outputs = 2, .starts = true, .firings = rounds},
      [&work, rounds, launch](Message* in) {
        work.latencies.arrive(in->id);
        work.sum = in->words[0];
        return in->id + 1 == rounds ? 0 : launch(in, in->id + 1);
      },
      [launch](Message* out) { return launch(out, 0); });
  for (int at = 1; at < 2 * kCells; ++at) {
    const int row = at % kCells / kSide, column = at % kSide;
    const unsigned inputs = row > 0 && column > 0 ? 2 : 1, outputs = on_grid(row + 1, column + 1) ? 2 : 1;
    work.add({.name = "cell", .inputs = inputs, .outputs = outputs, .firings = rounds}, [=](Message* in) {
      in->words[0] = scramble(in->words[0] + at + (inputs == 2 ? 3 * in[1].words[0] : 0));
      if (outputs == 2) in[1] = in[0];
      return (Sent{1} << outputs) - 1;
    });
  }
  GridWiring wiring(work);
  for (int at = 0; at < 2 * kCells; ++at) {
    if (at % kSide + 1 < kSide) wiring.join(at, at + 1);
    if (at % kCells + kSide < kCells) wiring.join(at, at + kSide);
    if (at % kCells + 1 == kCells) wiring.join(at, (at + 1) % (2 * kCells));
  }
}

/// A master hands out each pass of a bitonic sort in blocks, and waits for all before the next pass.
inline void bitonic(Workload& work, Size size) {
  constexpr std::uint64_t kPairs = 128;
  struct Sort {
    std::vector<std::uint32_t> keys;
    alignas(128) std::uint64_t run = 2, gap = 1, sent = 0, done = 0;
  };
  const auto sort = std::make_shared<Sort>();
  sort->keys.resize(std::clamp<std::uint64_t>(std::bit_floor(size.of(1 << 16)), 4 * kPairs, 1 << 17));
  std::ranges::generate(sort->keys, [at = 0]() mutable { return scramble(++at); });
  const std::uint64_t blocks = sort->keys.size() / 2 / kPairs, levels = std::countr_zero(sort->keys.size());
  const std::uint64_t tasks = blocks * levels * (levels + 1) / 2;
  work.set_count(tasks);

  const auto hand_out = [&work, &it = *sort, blocks](Message* task) -> Sent {
    work.latencies.depart(it.sent);
    *task = {it.sent, {it.run, it.gap, it.sent % blocks * kPairs}};
    return ++it.sent % blocks == 0 ? 1 : 1 | kAgain;
  };
  const auto take_back = [&work, &it = *sort, tasks](Message* task) -> Sent {
    work.latencies.arrive(task->id);
    if (++it.done != it.sent || it.done == tasks) return 0;
    if ((it.gap /= 2) == 0) it.gap = std::exchange(it.run, it.run * 2);
    return kAgain;
  };
  const std::size_t master =
      work.add({.name = "master", .starts = true, .firings = tasks}, take_back, hand_out);
  const std::size_t worker =
      work.add_map("compare", size.replicas, [keys = sort->keys.data()](Message& task) {
        const std::uint64_t run = task.words[0], gap = task.words[1], first = task.words[2];
        for (std::uint64_t pair = first; pair < first + kPairs; ++pair) {
          const std::uint64_t low = pair + (pair & ~(gap - 1));
          const std::uint32_t one = keys[low], other = keys[low + gap];
          const std::uint32_t swap = (one ^ other) * ((one > other) == ((low & run) == 0));
          keys[low] = one ^ swap;
          keys[low + gap] = other ^ swap;
        }
      });
  work.stages[worker].firings = tasks;
  work.stages[worker].uses = [&keys = sort->keys](const Message& task, Footprint& data) {
    const std::uint64_t gap = task.words[1], low = task.words[2] + (task.words[2] & ~(gap - 1));
    for (const std::uint64_t first : {low, low + std::max(gap, +kPairs)}) {
      data.reads(keys, first, kPairs);
      data.writes(keys, first, kPairs);
    }
  };
  work.chain({master, worker, master});
  work.answer = [sort] {
    if (!std::ranges::is_sorted(sort->keys)) throw memferry::Error::invalid("bitonic did not sort its keys");
    return std::accumulate(sort->keys.begin(), sort->keys.end(), std::uint64_t{0});
  };
}

}  // namespace bench::flow
