/// The offload card: persistent memory behind a DMA engine that processes talk to directly. docs/card.md is
/// the manual.
///
///     Buffer log("card:0", size);
///     copy(log.region(), Region::of(record)).wait();   // durable from here on
///
/// "card:N" is /dev/mfcardN, and "card" is card 0. "card:sim" is the card's RTL, simulated in this process,
/// and "card:sim:PATH" the same with its memory in that file. A PersistentStore at any of them keeps buffers
/// by name. A forked child can use a card afresh, but not its parent's buffers there.
#pragma once

#include <memory>
#include <string_view>

#include "memferry/move/device.hpp"
#include "memferry/move/engine.hpp"

namespace memferry {

[[nodiscard]] inline bool is_card(const Place& place) noexcept { return place.kind == "card"; }

namespace detail {

/// Whether tiles and cached copies at `place` are plain bytes that the CPU cannot see.
[[nodiscard]] inline bool is_device_or_card(const Place& place) noexcept {
  return is_device(place) || is_card(place);
}

}  // namespace detail

/// The names of this machine's cards. find_place() may still refuse one.
[[nodiscard]] std::vector<std::string> card_places();

/// Sets who may open a named buffer at a card, as the read and write bits of a file's mode do. It starts as
/// 0600. Only its owner may, and those who have it open keep their rights.
void share_on_card(const Place& card, std::string_view name, unsigned mode);

/// "card": copies between a card and host memory, and copies, moves and fills on a card.
/// It opens a card's ring, and starts a thread for it, with the first batch.
[[nodiscard]] std::shared_ptr<Engine> make_card_engine();

/// A ring of one thread's own. Starting a copy makes no system call and allocates nothing.
///
///     const Buffer record = pinned_buffer(log.place(), 4096);
///     CardQueue queue(log.place());
///     queue.wait(queue.copy(log.region().slice(0, 4096), record.region()));
///
/// Copies take effect in order. An end is on the queue's card, or part of a pinned_buffer() for it, and the
/// caller keeps it alive until the copy is done. For one thread at a time.
class CardQueue {
 public:
  /// `entries` is a power of two from 2 to 32768.
  /// Throws ErrorKind::unavailable if every function of the card is in use.
  explicit CardQueue(const Place& card, unsigned entries = 1024);
  CardQueue(CardQueue&&) noexcept;
  CardQueue& operator=(CardQueue&&) noexcept;

  /// Waits for the copies in flight.
  ~CardQueue();

  /// Each starts one descriptor and returns its number, counting from 1. If the ring is full, it first waits
  /// for room. Ends on the card may overlap. With no bytes it starts nothing, and returns the last number.
  std::uint64_t copy(const Region& dst, const Region& src);
  std::uint64_t fill(const Region& dst, std::byte value);

  /// Whether copy() would wait.
  [[nodiscard]] bool full();

  /// Whether the descriptors up to `number` have ended, well or not.
  [[nodiscard]] bool done(std::uint64_t number);

  /// Spins briefly and then sleeps until they have. Throws for the first of them that failed,
  /// unless an earlier wait covered it.
  void wait(std::uint64_t number);

  /// The same for all so far.
  void wait();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace memferry
