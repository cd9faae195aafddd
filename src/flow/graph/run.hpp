// One run of a graph. The thread that called Graph::run is its *supervisor*.
//
// The run counts the workers that are not asleep on one of its bells. When none is, the graph is *at rest*:
// no kernel can go on by itself. Only then does the supervisor look at lanes and replicas.
#pragma once

#include <exception>
#include <mutex>

#include "flow/graph/replica.hpp"

namespace memferry::flow {

class Run {
 public:
  Run(const Blueprint& blueprint, const RunOptions& options, Executor& on);
  Run(const Run&) = delete;
  ~Run();

  /// Returns once every worker has, with the failure if there was one.
  std::exception_ptr supervise() noexcept;

  /// Adds the figures of each wire.
  void add_stats(std::span<EdgeStats> stats) const;

  /// Stops the run. The first failure is kept. Any thread may call it.
  void fail(std::exception_ptr failure) noexcept;
  [[nodiscard]] bool is_stopping() const noexcept { return stopping_.load(); }

  void sleep(Bell& bell);

  /// Returns true if the bell has no worker yet, which the caller must then start or count out.
  bool ring(Bell& bell) noexcept;
  void count_out() noexcept;

  void note_end(Replica& replica);

  Executor& executor;
  const Schedule& schedule;
  const Allocator& allocator;
  const bool helps, tracing;

  /// The time between two reviews of a port. It grows with the ports, which may all be on one core.
  Duration between_reviews{};

  /// Cleared for good, at rest, if running kernels on each other's stacks has stopped the graph.
  bool may_borrow = true;

 private:
  void connect(const Plan::Edge& edge, bool grouped);
  void call_supervisor() noexcept;
  void wait_for_rest();
  [[nodiscard]] std::vector<bool> still_wanted() const;
  void turn_away_unwanted_sources();

  // rest.cpp
  void move_on_from_rest();
  [[nodiscard]] std::vector<Replica*> make_room();
  [[nodiscard]] bool has_drained(std::size_t cycle) const;
  bool end_a_cycle();
  [[nodiscard]] Error deadlock() const;

  const Plan plan_;
  std::vector<std::vector<std::unique_ptr<Replica>>> by_node_;
  std::vector<Replica*> replicas_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::atomic<bool> stopping_{false};

  alignas(kApart) std::atomic<std::size_t> awake_{0};
  ParkWord calls_{0};
  std::mutex mutex_;
  std::exception_ptr failure_;     // Guarded by mutex_.
  std::vector<unsigned> running_;  // Replicas of each node that have not ended. Guarded by mutex_.
};

}  // namespace memferry::flow
