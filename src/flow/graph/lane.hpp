// The way from one replica to another, and the places where messages rest outside a link.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <vector>

#include "flow/graph/plan.hpp"
#include "memferry/base/size.hpp"

namespace memferry::flow {

using detail::kApart;
using Duration = std::chrono::nanoseconds;

/// Room for one message, which it destroys.
class Slot {
 public:
  explicit Slot(const MessageType& type)
      : type_(type), data_(::operator new(round_up(type.size, kApart), alignment())) {}
  Slot(const Slot&) = delete;
  ~Slot() {
    clear();
    ::operator delete(data_, alignment());
  }

  [[nodiscard]] void* data() const noexcept { return data_; }
  [[nodiscard]] bool is_full() const noexcept { return full_; }

  void move_from(void* message) {
    type_.move(data_, message);
    full_ = true;
  }
  void copy_from(const void* message, detail::Wiring::Copy copy) {
    copy(data_, message);
    full_ = true;
  }
  bool pop_from(Link& link) { return full_ = link.try_pop(data_); }

  void clear() noexcept {
    if (std::exchange(full_, false) && !type_.plain) type_.destroy(data_);
  }

 private:
  [[nodiscard]] std::align_val_t alignment() const noexcept {
    return std::align_val_t{std::max(type_.alignment, kApart)};
  }

  const MessageType& type_;
  void* data_;
  bool full_ = false;
};

struct Inlet;

/// The *window* is how many messages the producer lets wait. Where the author set no capacity it is
/// *soft*: it follows the consumer's pace, so that large, slow messages do not pile up.
///
/// The supervisor may touch anything while the graph is at rest.
struct Lane {
  static constexpr std::uint64_t kDefaultCapacity = 1024, kLeastWindow = 4;

  Lane(Replica& from, Replica& to, Inlet& into, const Plan& plan, const Plan::Edge& of);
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

  /// Learns from a wait for room that took `time`.
  void adapt_window(Duration time, bool slept) noexcept;
  void set_window(std::uint64_t messages) noexcept;

  /// No message will follow. Returns false if that was said before.
  bool close() noexcept;

  // The consumer's side.

  bool pop(Slot& into) {
    // Where messages are followed, most looks find none. A stream is better served by the link's own lines.
    const bool may_have =
        streams.load(std::memory_order_relaxed) || pushed.load(std::memory_order_acquire) > consumed;
    return may_have && pop_from_link(into);
  }

  /// Tells the producer of the room that has been made.
  void report() noexcept;

  // The supervisor's.

  /// Moves the messages to a link of twice the capacity.
  void enlarge();

  Replica& producer;
  Replica& consumer;
  Inlet& inlet;
  const Plan::Edge& edge;
  const MessageType& type;
  const bool nestable;  // The consumer may run on the producer's stack.

  std::atomic<Link*> link{nullptr};     // Owned, and made on first use.
  std::atomic<std::uint64_t> batch{1};  // The consumer reports after this many.
  std::atomic<bool> closed{false};
  std::atomic<bool> streams{false};  // The producer means to queue, so the consumer should expect more.

  alignas(kApart) std::uint64_t sent = 0;
  std::uint64_t known_taken = 0, window = 0, initial, capacity;
  std::atomic<std::uint64_t> pushed{0};  // `sent`, for the consumer.
  bool soft;

  alignas(kApart) std::uint64_t consumed = 0;
  std::atomic<std::uint64_t> taken{0};  // `consumed`, when last reported.
  std::atomic<bool> producer_waits{false};
  bool roomy;  // The window is so wide that a report can wait for a whole batch.

 private:
  bool pop_from_link(Slot& into);
  Link* open();
  [[nodiscard]] std::unique_ptr<Link> make_link() const;
};

/// An input port of a replica. All but `open_lanes` belongs to whoever runs the replica.
struct alignas(kApart) Inlet {
  explicit Inlet(const MessageType& type) : slot(type) {}

  /// Fills the slot, if it is empty and any lane has a message. Otherwise it sets `exhausted` if none will.
  bool fetch() {
    if (slot.is_full()) return true;
    if (turn != 0 && lanes[current]->pop(slot)) return --turn, true;
    if (turn > kTurn && open_lanes.load(std::memory_order_relaxed) != 0) return false;
    return fetch_from_any();
  }

  /// The messages taken from one lane before the next has its turn. An only lane's turn never ends.
  static constexpr std::size_t kTurn = 16;

  Slot slot;
  std::vector<Lane*> lanes;
  std::size_t current = 0, turn = 0;
  bool exhausted = false;
  std::atomic<std::size_t> open_lanes{0};

 private:
  bool fetch_from_any();
};

}  // namespace memferry::flow
