#include <algorithm>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "memferry/flow/detail/channel_chunks.hpp"

namespace memferry::detail {
namespace {

constexpr std::size_t kMostMessages = std::size_t{1} << 30;

// Bounds the pause of the push that adds a chunk.
constexpr std::size_t kLargestAddedChunk = 256 * KiB;

}  // namespace

ChunkLoop::ChunkLoop(std::size_t slot_size, std::size_t capacity, std::size_t grow_to, std::string_view place)
    : slot_size_(slot_size),
      capacity_(std::max(capacity, grow_to)),
      follows_consumer_(place.empty()),
      place_(&find_place(place.empty() ? "local" : place)) {
  if (capacity == 0) throw Error::invalid("a channel's capacity must be at least 1 message");
  if (grow_to != 0 && grow_to < capacity) {
    throw Error::invalid("a channel of capacity " + std::to_string(capacity) + " cannot grow to " +
                         std::to_string(grow_to) + "; give a larger grow_to, or 0 for none");
  }
  if (capacity_ > kMostMessages) {
    throw Error::invalid("a channel holds at most " + std::to_string(kMostMessages) + " messages, not " +
                         std::to_string(capacity_));
  }
  // The spare line keeps the two sides of a full ring apart.
  const std::size_t spare = (kLine - 1) / slot_size + 1;
  slots_when_complete_ = capacity_ + spare;
  slots_ = capacity + spare;
  allocate(slots_, *place_);
}

ChunkLoop::Chunk& ChunkLoop::allocate(std::size_t slots, const Place& place) {
  Chunk& chunk = *chunks_.emplace_back(
      std::make_unique<Chunk>(Chunk{Buffer(place, slots * slot_size_), slots, nullptr}));
  chunk.next = &chunk;
  return chunk;
}

void ChunkLoop::settle_next(Chunk& current, std::uint64_t sent_at_end, std::uint64_t received,
                            const Place* consumer) {
  current.sent_at_end = sent_at_end;
  if (should_move(consumer)) {
    // The consumer finishes the old chunk and never comes back to it.
    current.next = &allocate(slots_, *consumer);
    return;
  }
  // Only a message from beyond a chunk shows that the consumer has followed that chunk's link.
  if (slots_ >= slots_when_complete_ || received > current.next->sent_at_end) return;

  const std::size_t most = std::max<std::size_t>(1, kLargestAddedChunk / slot_size_);
  const std::size_t slots = std::min({slots_, most, slots_when_complete_ - slots_});
  Chunk& added = allocate(slots, follows_consumer_ && consumer != nullptr ? *consumer : *place_);
  slots_ += slots;
  added.next = current.next;
  current.next = &added;
}

}  // namespace memferry::detail
