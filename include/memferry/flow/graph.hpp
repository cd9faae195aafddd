/// Kernels joined by queues, run on all cores. kernel.hpp says what a kernel is.
///
///     Graph g;
///     g += source >> filter * 4 >> sink;
///     g.run();
///
/// Messages from one replica to another keep their order, and each is destroyed exactly once.
/// A kernel ends when its producers have ended and it has taken all that they sent. A *cycle* ends when
/// all that feeds it has ended and no message is left in it.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "memferry/flow/executor.hpp"
#include "memferry/flow/kernel.hpp"

namespace memferry {

/// Each part must outlive the run.
struct RunOptions {
  Executor* executor = nullptr;              ///< Null: a TaskExecutor on Scheduler::current().
  const Schedule* schedule = nullptr;        ///< Null: the executor's.
  const Allocator* allocator = nullptr;      ///< Null: the executor's.
  const Partitioner* partitioner = nullptr;  ///< Null: Partitioner::standard().
};

/// What went over one edge, for all replicas together.
struct EdgeStats {
  std::string producer, consumer;
  std::uint64_t messages = 0;
  std::uint64_t queued = 0;            ///< Of those, how many went through a queue. The rest were followed.
  std::chrono::nanoseconds blocked{};  ///< How long producers slept because the edge was full.
};

/// For one thread at a time, except for cancel().
class Graph {
 public:
  Graph();
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  template <class In, class Sent>
  Graph& operator+=(const Chain<In, Sent>& chain) {
    return *this += chain.wiring;
  }
  Graph& operator+=(const detail::Wiring& wiring);

  /// Runs the kernels until all have ended, and then destroys them, so a graph runs once.
  ///
  /// Throws ErrorKind::invalid_argument before anything runs if a port is unconnected, a cycle unfed or a
  /// setting impossible, and later, with the kernels' names, if they deadlock. If a kernel throws, the others
  /// are stopped at their next message or push, and the first exception is rethrown here.
  void run(const RunOptions& options = {});
  void run(Executor& executor) { run({.executor = &executor}); }

  /// Stops the run as a failure would, or the one to come, which then throws ErrorKind::cancelled.
  /// Any thread or kernel may call it. It does not wait.
  void cancel() noexcept;

  /// The edges in the order in which they were added. The figures are 0 until run() returns or throws.
  [[nodiscard]] std::vector<EdgeStats> stats() const;

  /// The graph in Graphviz's DOT language, with stats() on its edges once it has run.
  [[nodiscard]] std::string dot() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace memferry
