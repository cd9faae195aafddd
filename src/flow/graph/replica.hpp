// One running copy of a kernel.
//
// Whoever moves its state to kRunning *holds* it, and alone touches its body, inlets and ports. That is
// its own worker, or a producer that *borrows* it to run it on the producer's stack.
// A producer that runs on top of its own consumer, in a cycle, may therefore use that consumer's trays.
//
//     kIdle     nothing to do: every message that was announced has been looked at
//     kReady    there is work and its worker has been rung, but anyone may claim it
//     kRunning  held
//     kNews     held, and a message has come since the holder last looked
//     kEnded    it takes no more
#pragma once

#include <list>

#include "flow/graph/port.hpp"

namespace memferry::flow {

class Run;

struct Piece;

class Replica {
 public:
  Replica(Run& in, const Plan::Node& of, unsigned number, unsigned on_core, Piece& part_of,
          std::span<Scope* const> scopes);
  Replica(const Replica&) = delete;

  // For producers, and the supervisor.

  /// Runs the replica on `message`, which comes by `lane`, if that is possible now.
  bool take_directly(Lane& lane, void* message);

  /// Call it after pushing to one of its lanes, or closing one. A `follower` runs it if nobody else is.
  void announce(Replica* follower);

  /// Runs the replica on what a `full` lane holds, if nobody else is. Returns whether it did.
  bool help(Lane& full);

  /// Lets its only producer hold it, and call its body, until give_back().
  bool lend_to(Replica& producer, detail::Outlet& outlet) noexcept;
  void give_back();

  [[nodiscard]] bool is_idle() const noexcept { return state_.load(std::memory_order_relaxed) == kIdle; }
  [[nodiscard]] bool has_ended() const noexcept { return state_.load() == kEnded; }

  /// The time that its worker last took for a message, if it has run one.
  [[nodiscard]] std::optional<Duration> cost() const noexcept;

  // For its ports.

  /// If it should send no more, this throws where a kernel is there to unwind, and is false elsewhere.
  [[nodiscard]] bool may_send();
  [[nodiscard]] bool may_borrow() const noexcept;
  void end_slice_if_due(Deadline now);
  void count_review() const noexcept;
  void begin_span() noexcept;
  void end_span();

  // For the run.

  /// Gives it its first turn, if it needs no message for that.
  void launch();
  void fail() noexcept;
  [[nodiscard]] bool is_borrowed() const noexcept { return beneath_ != nullptr; }
  void dismiss_worker() noexcept;
  void join_worker() noexcept { worker_.reset(); }

  Run& run;
  const Plan::Node& node;
  const unsigned index, core;
  Piece& piece;
  std::vector<std::unique_ptr<Port>> ports;

  /// Set on a source, or in a cycle, once nothing that it sends can reach a sink.
  Atomic<bool> unwanted{false};

  // What following a message needs lies in this one cache line.
  alignas(kApart) std::vector<Inlet> inlets;

 private:
  enum State : std::uint32_t { kIdle, kReady, kRunning, kNews, kEnded };
  enum class Progress { more, starved, over };

  [[nodiscard]] bool is_alone() const noexcept { return crew_.load(std::memory_order_acquire) == 1; }
  bool change_state(State from, State to) noexcept;
  bool claim(State from, Replica* borrower) noexcept;
  [[nodiscard]] bool is_beneath(const Replica& other) const noexcept;
  bool put_on_tray(Lane& lane, void* message);
  [[nodiscard]] bool has_every_input() const noexcept;
  [[nodiscard]] bool must_leave() const noexcept;
  bool try_release() noexcept;
  void settle(std::uint64_t budget);
  void summon_worker();

  void work() noexcept;
  void serve();
  bool linger();

  Progress drain(std::uint64_t& budget);
  Progress step();
  Progress collect();
  void fire(void* input);
  void fire_on_trays();
  void fire_with_extras(void* input);
  void begin();
  void end();

  Atomic<State> state_;
  bool collects_;
  bool plain_;            // Firing is calling the body, and no more.
  bool backlog_ = false;  // Its lanes may hold what was announced and is not on a tray.
  bool turned_away_ = false;
  Replica* beneath_ = nullptr;          // Its borrower.
  std::unique_ptr<detail::Body> body_;  // Null for a dealer or collector.
  std::unique_ptr<void*[]> messages_;   // One on each tray.
  const Atomic<std::size_t>& crew_;

  alignas(kApart) Atomic<Duration::rep> cost_{-1};
  Bell work_bell_;
  std::unique_ptr<Executor::Worker> worker_;
  std::list<detail::Outlet> extra_outlets_;  // Those that no body has.

 public:
  /// The time that its ports have spent waiting, which is not its own work.
  alignas(kApart) Duration stalled{};

  /// The reviews by replicas that have run on top of it.
  unsigned reviews_above = 0;

 private:
  bool begun_;
  std::uint64_t burst_ = 1;
  std::size_t turn_ = 0;  // The replica that a collector listens to.
  Deadline slice_began_, span_began_;
};

}  // namespace memferry::flow
