// The way from one replica to another.
#pragma once

#include <vector>

#include "flow/graph/atomics.hpp"
#include "flow/graph/plan.hpp"
#include "flow/graph/tray.hpp"

namespace memferry::flow {

using Duration = std::chrono::nanoseconds;

struct Bell;
struct Inlet;

/// The *window* is how many messages the producer lets wait. Where the author set no capacity it is
/// *soft*: it follows the consumer's pace, so that large, slow messages do not pile up.
///
/// The supervisor may touch anything while its scope is at rest.
struct Lane : detail::Callee {
  static constexpr std::uint64_t kDefaultCapacity = 1024, kLeastWindow = 4;

  Lane(Replica& from, Replica& to, Bell& room, const Plan& plan, const Plan::Edge& of);
  Lane(const Lane&) = delete;
  ~Lane() { delete link.load(std::memory_order_relaxed); }

  // The producer's side.

  [[nodiscard]] bool has_room() noexcept {
    if (sent - known_taken >= window) known_taken = taken.load();
    return sent - known_taken < window;
  }

  /// Requires has_room().
  void push(void* message) {
    Link* into = link.load(std::memory_order_relaxed);
    (into != nullptr ? into : open())->push(message);
    pushed.store(++sent, std::memory_order_release);
  }

  /// The window to have after a wait for room that took `time`.
  [[nodiscard]] std::uint64_t better_window(Duration time, bool slept) const noexcept;
  void set_window(std::uint64_t messages) noexcept;

  /// No message will follow. Returns false if that was said before.
  bool close() noexcept;

  // The consumer's side.

  bool pop(Tray& into) {
    // Where messages are followed, most looks find none. A stream is better served by the link's own lines.
    const bool may_have =
        streams.load(std::memory_order_relaxed) || pushed.load(std::memory_order_acquire) > consumed;
    return may_have && pop_from_link(into);
  }

  /// Tells the producer of the room that has been made.
  void report() noexcept;

  // The supervisor's.

  [[nodiscard]] bool is_empty() const noexcept { return sent == consumed; }

  /// Moves the messages to a link of twice the capacity.
  void enlarge();

  Replica& producer;
  Replica& consumer;
  Inlet& inlet;
  const Plan::Edge& edge;
  const bool nestable;  // The consumer may run on the producer's stack.
  const bool in_cycle;
  Atomic<bool> closed{false};
  Atomic<bool> streams{false};  // The producer means to queue, so the consumer should expect more.

  Atomic<Link*> link{nullptr};     // Owned, and made on first use.
  Atomic<std::uint64_t> batch{1};  // The consumer reports after this many.
  const MessageType& type;
  Bell& room_bell;  // Where the producer sleeps while the lane is full.

  alignas(kApart) std::uint64_t sent = 0;
  std::uint64_t known_taken = 0, window = 0, initial, capacity;
  Atomic<std::uint64_t> pushed{0};  // `sent`, for the consumer.
  bool soft;

  alignas(kApart) std::uint64_t consumed = 0;
  Atomic<std::uint64_t> taken{0};          // `consumed`, when last reported.
  std::atomic<std::uint64_t> progress{0};  // `consumed`, for a trial. No wait depends on it.
  Atomic<bool> producer_waits{false};
  bool roomy;  // The window is so wide that a report can wait for a whole batch.

 private:
  bool pop_from_link(Tray& into);
  Link* open();
  [[nodiscard]] std::unique_ptr<Link> make_link() const;
};

/// An input port of a replica. All but `open_lanes` belongs to whoever runs the replica.
struct alignas(kCacheLine) Inlet {
  struct Shape {
    const MessageType& type;
    std::uint8_t room;
  };
  explicit Inlet(const Shape& shape) : tray(shape.type, shape.room) {}

  /// Puts a message on the tray, if it is empty and any lane has one. Otherwise it sets `exhausted` if none
  /// will.
  bool fetch() {
    if (!tray.is_empty()) return true;
    if (turn != 0 && lanes[current]->pop(tray)) return --turn, true;
    if (turn > kTurn && open_lanes.load(std::memory_order_relaxed) != 0) return false;
    return fetch_from_any();
  }

  [[nodiscard]] bool has_queued() const noexcept;

  /// Whether fetch() may have more to find than the tray holds: a message, or the end.
  [[nodiscard]] bool has_backlog() const noexcept;

  /// The messages taken from one lane before the next has its turn. An only lane's turn never ends.
  static constexpr std::uint32_t kTurn = 16, kEndlessTurn = UINT32_MAX;

  Tray tray;
  std::vector<Lane*> lanes;
  std::uint32_t current = 0, turn = 0;
  Atomic<std::uint32_t> open_lanes{0};
  bool exhausted = false;

 private:
  bool fetch_from_any();
};

}  // namespace memferry::flow
