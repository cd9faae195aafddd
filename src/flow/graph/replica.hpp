// One running copy of a kernel.
//
// Whoever moves its state to kRunning *holds* it, and alone touches its body, inlets and ports. That is
// its own worker, or a producer that *borrows* it to run it on the producer's stack.
//
//     kIdle     nothing to do: every message that was announced has been looked at
//     kReady    there is work and its worker has been rung, but anyone may claim it
//     kRunning  held
//     kNews     held, and a message has come since the holder last looked
//     kEnded    it takes no more
#pragma once

#include <deque>

#include "flow/graph/port.hpp"

namespace memferry::flow {

class Run;

/// Where one worker sleeps. A ring that comes first is kept for the next sleep.
struct Bell {
  enum : std::uint32_t { kAwake, kRung, kAsleep, kUnborn };
  ParkWord word;
};

class Replica {
 public:
  Replica(Run& in, const Plan::Node& of, unsigned number, unsigned on_core);
  Replica(const Replica&) = delete;

  // For producers, and the supervisor.

  /// Runs the replica on `message`, which comes by `lane`, if that is possible now.
  bool take_directly(Lane& lane, void* message);

  /// Call it after pushing to one of its lanes, or closing one.
  void announce(bool follow);

  /// Runs the replica on up to `count` waiting messages if nobody else is. Returns whether it did.
  bool help(std::uint64_t count);

  /// Lets its only producer hold it, and call its body, until give_back().
  bool lend_to(detail::Outlet& outlet) noexcept;
  void give_back();

  [[nodiscard]] bool is_idle() const noexcept { return state_.load(std::memory_order_relaxed) == kIdle; }
  [[nodiscard]] bool has_ended() const noexcept { return state_.load() == kEnded; }

  /// The time that its worker last took for a message, if it has run one.
  [[nodiscard]] std::optional<Duration> cost() const noexcept;

  // For its ports.

  /// Throws if the replica should send no more.
  void check_wanted();
  void sleep_until_room();
  void ring_for_room() noexcept;
  void end_slice_if_due(Deadline now);
  void begin_span() noexcept;
  void end_span();

  // For the run.

  /// Gives it its first turn, if it needs no message for that.
  void launch();
  void fail() noexcept;
  [[nodiscard]] bool is_borrowed() const noexcept { return borrowed_; }
  void dismiss_worker() noexcept;
  void join_worker() noexcept { worker_.reset(); }

  Run& run;
  const Plan::Node& node;
  const unsigned index, core;
  std::vector<std::unique_ptr<Inlet>> inlets;
  std::vector<std::unique_ptr<Port>> ports;

  /// Set on a source once nothing that it sends can reach a sink.
  std::atomic<bool> unwanted{false};

 private:
  enum : std::uint32_t { kIdle, kReady, kRunning, kNews, kEnded };
  enum class Progress { more, starved, over };

  bool claim(std::uint32_t from, bool borrowed) noexcept;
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
  void fire_with_extras(void* input);
  void begin();
  void end();

  std::unique_ptr<detail::Body> body_;        // Null for a dealer or collector.
  std::deque<detail::Outlet> extra_outlets_;  // Those that no body has.
  std::vector<void*> messages_;               // In the inlets' slots.
  bool collects_;
  bool plain_;  // Firing is calling the body, and no more.
  std::unique_ptr<Executor::Worker> worker_;

  alignas(kApart) std::atomic<std::uint32_t> state_;
  std::atomic<Duration::rep> cost_{-1};
  Bell work_bell_{Bell::kUnborn}, room_bell_{Bell::kAwake};

 public:
  /// The time that its ports have spent waiting, which is not its own work.
  alignas(kApart) Duration stalled{};

 private:
  bool borrowed_ = false, begun_, turned_away_ = false;
  std::uint64_t burst_ = 1;
  std::size_t turn_ = 0;  // The replica that a collector listens to.
  Deadline slice_began_, span_began_;
};

}  // namespace memferry::flow
