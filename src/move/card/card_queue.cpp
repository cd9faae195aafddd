#include <deque>
#include <utility>

#include "memferry/move/card.hpp"
#include "move/card/ring.hpp"

namespace memferry {

class CardQueue::State {
 public:
  State(const Place& place, unsigned entries)
      : session_(card::Session::at(place)), ring_(session_, entries) {}
  State(const State&) = delete;

  ~State() {
    try {
      if (!session_.inherited()) ring_.wait(ring_.submitted());
    } catch (const Error&) {
      // A card that has stopped touches nothing more.
    }
  }

  card::Ring& reaped_ring() {
    if (session_.inherited()) throw Error::invalid("this CardQueue is from before a fork; make another");
    while (const auto status = ring_.reap()) {
      if (*status != MFC_STATUS_OK) faults_.push_back({ring_.reaped(), *status});
    }
    return ring_;
  }

  // Returns the card's address for the end in host memory, if there is one.
  std::uint64_t check(const Region& dst, const Region& src) {
    if (dst.place == nullptr || src.place == nullptr) throw Error::invalid("a region has no place");
    if (!dst.writable) throw Error::invalid("the destination is read-only");
    if (dst.size != src.size) {
      throw Error::invalid("the destination has " + std::to_string(dst.size) + " bytes and the source " +
                           std::to_string(src.size) + "; they must match");
    }
    const bool to_card = dst.handle == &session_, from_card = src.handle == &session_;
    if (dst.size == 0 || (to_card && from_card)) return 0;
    const Region& host = to_card ? src : dst;
    if (to_card != from_card && host.place->addressable) {
      if (const auto window = window_of(host)) return *window;
    }
    throw Error::invalid("a CardQueue needs one end at " + session_.place().name +
                         ", and the other there or in a pinned_buffer for it; copy() takes any memory");
  }

  std::uint64_t start(const mfc_descriptor& descriptor) {
    if (descriptor.length == 0) return ring_.submitted();
    // Waiting for half the ring takes one sleep, and not one for each copy.
    if (reaped_ring().full()) {
      ring_.wait(ring_.reaped() + ring_.entries() / 2);
      reaped_ring();
    }
    ring_.push(descriptor);
    ring_.ring_bell();
    return ring_.submitted();
  }

  void wait(std::uint64_t number) {
    if (number > reaped_ring().submitted()) {
      throw Error::invalid("there is no copy " + std::to_string(number) + " to wait for; the last is " +
                           std::to_string(ring_.submitted()));
    }
    ring_.wait(number);
    reaped_ring();
    if (faults_.empty() || faults_.front().number > number) return;
    const std::uint32_t status = faults_.front().status;
    while (!faults_.empty() && faults_.front().number <= number) faults_.pop_front();
    throw ring_.error_for(status);
  }

 private:
  struct Fault {
    std::uint64_t number;
    std::uint32_t status;
  };

  // The last buffer is remembered, so that threads do not meet at the session's lock.
  std::optional<std::uint64_t> window_of(const Region& region) {
    const std::uint64_t version = session_.pinned_version();
    if (std::exchange(recent_version_, version) != version || !recent_.window_of(region)) {
      recent_ = session_.pinned_near(region.address());
    }
    return recent_.window_of(region);
  }

  card::Session& session_;
  card::Ring ring_;
  card::Pinned recent_;
  std::uint64_t recent_version_ = 0;
  std::deque<Fault> faults_;  // Those that no wait has covered yet.
};

CardQueue::CardQueue(const Place& card, unsigned entries) : state_(std::make_unique<State>(card, entries)) {}
CardQueue::CardQueue(CardQueue&&) noexcept = default;
CardQueue& CardQueue::operator=(CardQueue&&) noexcept = default;
CardQueue::~CardQueue() = default;

std::uint64_t CardQueue::copy(const Region& dst, const Region& src) {
  const std::uint64_t window = state_->check(dst, src);
  return state_->start(card::copy_descriptor(dst, src, window));
}

std::uint64_t CardQueue::fill(const Region& dst, std::byte value) {
  (void)state_->check(dst, dst);
  return state_->start(card::fill_descriptor(dst, value));
}

bool CardQueue::full() { return state_->reaped_ring().full(); }
bool CardQueue::done(std::uint64_t number) { return state_->reaped_ring().reaped() >= number; }
void CardQueue::wait(std::uint64_t number) { state_->wait(number); }
void CardQueue::wait() { wait(state_->reaped_ring().submitted()); }

}  // namespace memferry
