// The sending side of a replica. It all belongs to whoever holds the replica.
#pragma once

#include <span>

#include "flow/graph/lane.hpp"

namespace memferry::flow {

class Port;

/// One edge out of a port, with a lane to each replica of the consumer.
class Branch {
 public:
  Branch(Replica& producer, const Plan::Edge& of, const Schedule::Edge& facts, std::vector<Lane*> to);

  /// Hands `message` on, and returns whether the consumer ran on it there and then.
  bool deliver(void* message);

  /// Asks the schedule afresh. `period` is the producer's time for each message, following included.
  void decide(Duration period);

  /// Learns that following a message took `time`.
  void sample(Duration time) noexcept;

  /// Lets `outlet` call the consumer itself, if that can be and the schedule wants it.
  Replica* fuse(detail::Outlet& outlet) noexcept;

  void close();

  const Plan::Edge& edge;
  const std::vector<Lane*> lanes;
  Duration blocked{};

 private:
  bool route(void* message);
  bool deliver_to_one_of(std::span<Lane* const> choice, void* message);
  Lane* with_room(std::span<Lane* const> choice) noexcept;
  Lane* wait_for_room(std::span<Lane* const> choice);
  void sleep_until_room(std::span<Lane* const> choice, Deadline since);
  [[nodiscard]] bool may_follow(const Lane& lane) const noexcept { return follow_ && lane.nestable; }

  Lane* usual_ = nullptr;  // Where a message is followed first, unless each must be routed.
  Replica& producer_;
  Schedule::Edge facts_;
  std::size_t current_;  // In `lanes`.
  Duration run_{};       // The work that has gone to that lane in a row.
  bool follow_ = false, measured_ = false, queued_ = false;
};

/// A push is one of three, from fast to slow: *fused*, a plain call of the consumer that never comes here;
/// delivered by the branches; or a *review*, which also times the edge and asks the schedule about it.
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
  void deliver(void* message, bool timed);
  void review(void* message);
  void unfuse();

  Replica& owner_;
  detail::Outlet& outlet_;
  const unsigned number_;
  const bool tagged_;
  Replica* fused_ = nullptr;
  Branch* only_ = nullptr;  // Set if delivering is no more than this branch's.
  std::atomic<std::uint64_t> review_at_{0};

  std::optional<Slot> copy_;
  std::uint64_t stride_ = 1, sent_at_review_ = 0;
  Deadline reviewed_;
  Duration stalled_at_review_{};
  std::uint32_t jitter_;
};

}  // namespace memferry::flow
