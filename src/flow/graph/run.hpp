// One run of a graph. The thread that called Graph::run is its *supervisor*.
//
// It looks at lanes and replicas only in a Scope that is at rest, where no kernel can go on by itself.
#pragma once

#include <deque>
#include <exception>

#include "flow/graph/replica.hpp"

namespace memferry::flow {

/// A connected piece of the graph. Each runs as it would alone.
struct Piece {
  [[nodiscard]] Trial* trial_at(const Port& port) noexcept { return &port == timed ? &*trial : nullptr; }

  /// Makes every port take the trial's way.
  void change_way() noexcept;
  void alert_ports() const noexcept;

  std::vector<Port*> ports;

  /// Cleared for good, at rest, if running kernels on each other's stacks has stopped them.
  Atomic<bool> may_borrow{true};

  Atomic<Schedule::Trial> way{Schedule::Trial::none};
  const Port* timed = nullptr;  // The one that sets the pace, if one does. The trial is its holder's.
  alignas(kApart) std::optional<Trial> trial;

  /// Counts all who may touch its replicas unasked: its workers, except those asleep for lack of work, and
  /// the supervisor. One who finds 1 here is *alone* until it rings a bell, and needs no locked instruction.
  alignas(kApart) Atomic<std::size_t> crew{1};
};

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
  void count_out(const Bell& bell) noexcept;

  void note_end(Replica& replica);

  Executor& executor;
  const Schedule& schedule;
  const Allocator& allocator;
  const bool helps, tracing;

  /// The time between two reviews of a port. It grows with the ports, which may all be on one core.
  Duration between_reviews{};

 private:
  void make_scopes();
  [[nodiscard]] Piece& piece_of(const Scope& scope) { return pieces_[plan_.nodes[scope.nodes[0]].piece]; }
  void connect(const Plan::Edge& edge, bool grouped);
  void set_up_trials();
  void call_supervisor() noexcept;
  void attend_until_end();
  void wait_for_stop();

  // unwanted.cpp
  [[nodiscard]] std::vector<bool> still_wanted() const;
  [[nodiscard]] std::vector<bool> still_circling() const;
  void turn_away_unwanted();

  // rest.cpp
  void move_on_from_rest(Scope& scope);
  bool make_room(const Scope& scope);
  [[nodiscard]] static bool has_drained(const Scope& scope, std::size_t cycle);
  bool end_a_cycle(const Scope& scope);
  [[nodiscard]] static Error deadlock(const Scope& scope);

  const Plan plan_;
  std::vector<Piece> pieces_;
  std::vector<Scope> scopes_;
  std::vector<std::vector<Scope*>> scopes_of_;  // Each node.
  std::deque<Bell> room_bells_;                 // One for each branch.
  std::vector<std::vector<std::unique_ptr<Replica>>> by_node_;
  std::vector<Replica*> replicas_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  Atomic<bool> stopping_{false};

  alignas(kApart) Atomic<std::uint32_t> calls_{0};
  Mutex mutex_;
  std::exception_ptr failure_;     // Guarded by mutex_.
  std::vector<unsigned> running_;  // Replicas of each node that have not ended. Guarded by mutex_.
};

}  // namespace memferry::flow
