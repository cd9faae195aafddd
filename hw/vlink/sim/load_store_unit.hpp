// A core's misses under way, and its store buffer, which drains in order. A store to a word becomes visible
// to other cores only as it drains, so the model has total store order.
#pragma once

#include <deque>

#include "memory.hpp"
#include "timeline.hpp"

namespace memferry::vlink::sim {

class LoadStoreUnit final : public Actor {
 public:
  /// With no `word`, only its timing counts.
  struct Store {
    LineNumber line;
    void* word = nullptr;
    std::uint64_t value = 0;
    std::size_t bytes = 0;
  };

  LoadStoreUnit(unsigned core, const Parameters& parameters, Memory& memory, Timeline& timeline);

  // These act at the timeline's `now`.

  /// Asks for a line. Returns `now` if the core has it or it is on its way, and else when to ask again.
  Cycle request(LineNumber line, bool to_write, bool is_guess = false);
  [[nodiscard]] Cycle has_room_for_miss_at() const noexcept { return miss_ends_[oldest_miss_]; }

  void store(const Store& store);
  [[nodiscard]] std::size_t stores() const noexcept { return stores_.size(); }

  /// Gives `waiter` a turn once at most `count` stores are left. Requires that there are more.
  void tell_when_left(std::size_t count, Actor& waiter) noexcept;

  /// When the last store that has left the buffer is in the cache.
  [[nodiscard]] Cycle stored_at() const noexcept { return stored_at_; }

  /// The value of the youngest store to `word` in the buffer.
  [[nodiscard]] const std::uint64_t* forward(const void* word) const noexcept;

  /// Makes every store visible now, since its word may be about to go.
  void publish() noexcept;

 private:
  struct Miss {
    LineNumber line;
    bool to_write;
    Cycle looked_up, due;
  };

  bool take_turn() override;
  void complete_due_misses();
  void drain();

  const unsigned core_;
  const Parameters& parameters_;
  Memory& memory_;
  Timeline& timeline_;

  std::vector<Miss> misses_;      // That have not yet taken effect.
  std::vector<Cycle> miss_ends_;  // Of the last few, in a ring.
  std::size_t oldest_miss_ = 0;

  std::deque<Store> stores_;
  Cycle stored_at_ = 0;
  Actor* waiter_ = nullptr;
  std::size_t awaited_ = 0;
};

}  // namespace memferry::vlink::sim
