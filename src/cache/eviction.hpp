#pragma once

#include <deque>
#include <list>
#include <unordered_map>

#include "cache/block.hpp"

namespace memferry::detail {

/// Decides which blocks go when room is needed. Everything here requires the shard's lock.
///
/// Up to nine tenths of the room is for *kept* blocks. The others are on *probation*, and go first, oldest
/// first. A block earns a kept one's place only by being asked for twice within a time in which that one was
/// not asked for at all (the rule of LIRS). So a scan passes through probation, a loop larger than the cache
/// keeps the same part of itself, and a new working set takes over in its second pass.
///
/// Hits take no lock and so cannot reorder anything. Instead the kept blocks are looked at in turn, and
/// one whose count of hits has changed goes to the back. Time is counted in new blocks.
class Eviction {
 public:
  /// Lists a new block. `room` is the memory that all blocks may take.
  void add(Block& block, std::uint64_t room);
  void remove(Block& block) noexcept;
  void recharge(Block& block, std::uint64_t charge) noexcept;

  /// Hides the next block that should go and is not in use, and gives it, still listed. Null if none.
  [[nodiscard]] Block* choose_victim();

  /// Whether the blocks that are not in use take at least `bytes`. Where thousands are in use and it is
  /// asked again and again, it looks at only some, so that a miss does not cost time for each of them.
  [[nodiscard]] bool could_free(std::uint64_t bytes) noexcept;

  void forget_history() noexcept;

  [[nodiscard]] std::vector<Block*> blocks() const;
  [[nodiscard]] std::size_t count() const noexcept { return kept_.size() + probation_.size(); }

 private:
  [[nodiscard]] std::uint64_t room_to_keep(std::uint64_t bytes, std::uint64_t room) const noexcept;
  [[nodiscard]] bool has_room_to_keep(std::uint64_t bytes, std::uint64_t room) const noexcept;
  [[nodiscard]] bool some_kept_idle_since(std::uint64_t time) noexcept;
  bool spare_oldest_kept() noexcept;
  void keep(Block& block) noexcept;
  void remember(const Key& key, std::uint64_t asked_at);

  std::list<Block*> kept_, probation_;  // Each in the order of Standing::seen_at, but for demoted blocks.
  std::uint64_t kept_bytes_ = 0;
  std::uint64_t most_kept_bytes_ = 0;
  std::uint64_t busy_bytes_ = 0;  // Probation's size when it was last all in use, at busy_at_.
  std::uint64_t busy_at_ = 0;
  std::uint64_t now_ = 0;
  std::size_t looks_left_ = 0;

  // When evicted ranges were asked for, by a hash of their key. A collision costs only speed.
  std::unordered_map<std::uint64_t, std::uint64_t> ghosts_;
  std::deque<std::uint64_t> ghost_order_;
};

}  // namespace memferry::detail
