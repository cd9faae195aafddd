/// The memory of a Channel. Not part of the interface.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "memferry/memory/buffer.hpp"

namespace memferry::detail {

/// A loop of chunks, each an array of groups of slots. Only the producer changes it. It grows until it is
/// *complete*, with room for the capacity and a group more; from then on it is a plain ring.
class ChunkLoop {
 public:
  struct Chunk {
    Buffer buffer;
    std::byte* begin;
    std::byte* end;
    Chunk* next;                    ///< Settled before the producer writes to the last group.
    std::uint64_t sent_at_end = 0;  ///< The count of messages when the producer last left it.
  };

  struct Shape {
    std::size_t group_bytes, group_slots;
  };

  /// Throws for a capacity of 0, or one too large.
  ChunkLoop(Shape shape, std::size_t capacity, std::size_t grow_to, std::string_view place);

  [[nodiscard]] Chunk& first() const noexcept { return *chunks_.front(); }
  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }

  /// Whether the chunk after `current` is settled for good.
  [[nodiscard]] bool is_final(const Place* consumer) const noexcept {
    return groups_ >= groups_when_complete_ && !should_move(consumer);
  }

  /// Settles the chunk after `current`, which the producer will leave at `sent_at_end` messages.
  /// Returns it if it is new. `consumer` is null while unknown. If it throws, nothing has changed.
  Chunk* settle_next(Chunk& current, std::uint64_t sent_at_end, std::uint64_t received,
                     const Place* consumer);

 private:
  [[nodiscard]] bool should_move(const Place* consumer) const noexcept {
    return follows_consumer_ && chunks_.size() == 1 && consumer != nullptr && consumer != place_;
  }
  Chunk& allocate(std::size_t groups, const Place& place);

  Shape shape_;
  std::size_t capacity_, groups_ = 0, groups_when_complete_ = 0;
  bool follows_consumer_;
  const Place* place_;
  std::vector<std::unique_ptr<Chunk>> chunks_;
};

}  // namespace memferry::detail
