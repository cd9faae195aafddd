// The sending side of a replica. It all belongs to whoever holds the replica.
#pragma once

#include <span>

#include "flow/graph/scope.hpp"
#include "flow/graph/trial.hpp"

namespace memferry::flow {

class Port;

/// One edge out of a port, with a lane to each replica of the consumer.
class Branch {
 public:
  Branch(Replica& producer, const Plan::Edge& of, const Schedule::Edge& facts, std::vector<Lane*> to);

  /// Hands `message` on, and returns whether the consumer ran on it there and then.
  bool deliver(void* message);

  /// As deliver(), once the usual lane has been tried.
  bool route(void* message);

  /// Asks the schedule afresh. `period` is the producer's time for each message, following included.
  void decide(Duration period);

  /// Learns that following a message took `time`.
  void sample(Duration time) noexcept;

  /// Lets `outlet` call the consumer itself, if that can be. Requires usual().
  Replica* fuse(detail::Outlet& outlet) noexcept;

  /// Where a message is followed first, unless each must be queued or routed.
  [[nodiscard]] Lane* usual() const noexcept { return usual_; }

  void close();

  const Plan::Edge& edge;
  const std::vector<Lane*> lanes;
  Duration blocked{};

 private:
  bool deliver_to_one_of(std::span<Lane* const> choice, void* message);
  Lane* with_room(std::span<Lane* const> choice) noexcept;
  Lane* wait_for_room(std::span<Lane* const> choice);
  void stand_back();
  void sleep_until_room(std::span<Lane* const> choice, Deadline since);
  [[nodiscard]] bool may_follow(const Lane& lane) const noexcept { return follow_ && lane.nestable; }
  [[nodiscard]] Replica* follower(const Lane& lane) const noexcept {
    return may_follow(lane) ? &producer_ : nullptr;
  }

  Lane* usual_ = nullptr;
  Replica& producer_;
  Schedule::Edge facts_;
  std::size_t current_;  // In `lanes`.
  Duration run_{};       // The work that has gone to that lane in a row.
  Duration stand_back_{};
  Deadline stood_back_;
  bool merges_;  // Other producers feed the same input.
  bool follow_ = false, measured_ = false, queued_ = false;
};

/// A push is one of four, from fast to slow: *fused*, a plain call of the consumer that never comes here;
/// a call of follow(), which must claim the consumer first; delivered by the branches; or a *review*, which
/// also times the edge and asks the schedule about it.
class alignas(kApart) Port {
 public:
  Port(Replica& owner, detail::Outlet& outlet, unsigned number) noexcept;

  void push(void* message) { outlet_.push(message); }
  void push_tag(Tag tag) { push(&tag); }
  void send(void* message);
  void close();

  /// Makes the next push a review. Any thread may call it.
  void alert() noexcept;

  [[nodiscard]] std::uint64_t sent() const noexcept { return outlet_.sent; }

  std::vector<Branch> branches;

 private:
  static void follow(detail::Callee& usual, void* message);
  void route(void* message);
  void deliver(void* message, bool timed);
  void deliver_and_time(Branch& branch, void* message);
  void report_to(Trial& trial, Deadline now);
  void review(void* message);
  void unfuse();

  Replica& owner_;
  detail::Outlet& outlet_;
  const unsigned number_;
  const bool tagged_;
  Replica* fused_ = nullptr;
  Branch* only_ = nullptr;  // Set if delivering is no more than this branch's.
  Atomic<std::uint64_t> review_at_{0};

  std::optional<Tray> copy_;
  std::uint64_t stride_ = 1, sent_at_review_ = 0, taken_at_review_ = 0;
  Deadline reviewed_;
  Duration stalled_at_review_{};
  std::uint32_t jitter_;
};

}  // namespace memferry::flow
