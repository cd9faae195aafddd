// The order of events. Those at the same cycle keep the order in which they were planned.
#pragma once

#include <queue>
#include <vector>

#include "parameters.hpp"

namespace memferry::vlink::sim {

/// A thread or a device. It has at most one turn planned, and must outlive all that were.
class Actor {
 public:
  virtual ~Actor() = default;

  /// Returns whether it is a thread, whose stack the caller must switch to.
  virtual bool take_turn() = 0;

 private:
  friend class Timeline;
  Cycle due_ = kNoCycle;
  std::uint64_t ticket_ = 0;
};

class Timeline {
 public:
  /// Gives `actor` a turn at that time, unless it has an earlier one.
  void plan(Actor& actor, Cycle at) {
    at = std::max(at, now);
    if (at >= actor.due_) return;
    actor.due_ = at;
    turns_.push({at, actor.ticket_ = ++tickets_, &actor});
  }

  /// No turn comes before this.
  [[nodiscard]] Cycle next() const noexcept { return turns_.empty() ? kNoCycle : turns_.top().at; }

  /// Moves `now` to the next turn and returns its actor, or null if there is none.
  Actor* advance() {
    while (!turns_.empty()) {
      const Turn turn = turns_.top();
      turns_.pop();
      if (turn.ticket != turn.actor->ticket_) continue;
      now = turn.at;
      turn.actor->due_ = kNoCycle;
      return turn.actor;
    }
    return nullptr;
  }

  Cycle now = 0;

 private:
  struct Turn {
    bool operator<(const Turn& other) const noexcept {
      return at != other.at ? at > other.at : ticket > other.ticket;
    }
    Cycle at;
    std::uint64_t ticket;
    Actor* actor;
  };

  std::priority_queue<Turn> turns_;
  std::uint64_t tickets_ = 0;
};

}  // namespace memferry::vlink::sim
