/// The memory of a Channel.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "memferry/memory/buffer.hpp"

namespace memferry::detail {

inline constexpr std::size_t kLine = 64;

/// A loop of chunks, each an array of slots. Only the producer changes it. It grows until it is *complete*,
/// with room for the capacity and a cache line more; from then on it is a plain ring.
class ChunkLoop {
 public:
  struct Chunk {
    Buffer buffer;
    std::size_t slots;
    Chunk* next;                    ///< Settled before the first message beyond this chunk is sent.
    std::uint64_t sent_at_end = 0;  ///< The count of messages when the producer last left it.
  };

  /// Throws for a capacity of 0, or one too large.
  ChunkLoop(std::size_t slot_size, std::size_t capacity, std::size_t grow_to, std::string_view place);

  [[nodiscard]] Chunk& first() const noexcept { return *chunks_.front(); }
  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }

  /// Whether the chunk after `current` is settled for good.
  [[nodiscard]] bool is_final(const Place* consumer) const noexcept {
    return slots_ >= slots_when_complete_ && !should_move(consumer);
  }

  /// Settles the chunk after `current`, which the producer leaves at `sent_at_end` messages.
  /// `consumer` is null while unknown. If it throws, nothing has changed.
  void settle_next(Chunk& current, std::uint64_t sent_at_end, std::uint64_t received, const Place* consumer);

 private:
  [[nodiscard]] bool should_move(const Place* consumer) const noexcept {
    return follows_consumer_ && chunks_.size() == 1 && consumer != nullptr && consumer != place_;
  }
  Chunk& allocate(std::size_t slots, const Place& place);

  std::size_t slot_size_, capacity_, slots_ = 0, slots_when_complete_ = 0;
  bool follows_consumer_;
  const Place* place_;
  std::vector<std::unique_ptr<Chunk>> chunks_;
};

}  // namespace memferry::detail
