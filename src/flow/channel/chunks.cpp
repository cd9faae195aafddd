#include <algorithm>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "memferry/flow/channel_chunks.hpp"

namespace memferry::detail {
namespace {

// Stamps are compared modulo 2^32.
constexpr std::size_t kMostMessages = std::size_t{1} << 30;

// Bounds the pause of the push that adds a chunk.
constexpr std::size_t kLargestAddedChunk = 256 * KiB;

}  // namespace

ChunkLoop::ChunkLoop(Shape shape, std::size_t capacity, std::size_t grow_to, std::string_view place)
    : shape_(shape),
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
  const auto groups_for = [&](std::size_t messages) { return (messages - 1) / shape.group_slots + 2; };
  groups_when_complete_ = groups_for(capacity_);
  groups_ = groups_for(capacity);
  allocate(groups_, *place_);
}

ChunkLoop::Chunk& ChunkLoop::allocate(std::size_t groups, const Place& place) {
  const Buffer buffer(place, groups * shape_.group_bytes);
  const std::span bytes = buffer.span();
  Chunk& chunk = *chunks_.emplace_back(
      std::make_unique<Chunk>(Chunk{buffer, bytes.data(), bytes.data() + bytes.size(), nullptr}));
  chunk.next = &chunk;
  return chunk;
}

ChunkLoop::Chunk* ChunkLoop::settle_next(Chunk& current, std::uint64_t sent_at_end, std::uint64_t received,
                                         const Place* consumer) {
  current.sent_at_end = sent_at_end;
  // The consumer finishes the old chunk and never comes back to it.
  if (should_move(consumer)) return current.next = &allocate(groups_, *consumer);
  // Only a message from beyond a chunk shows that the consumer has followed that chunk's link.
  if (groups_ >= groups_when_complete_ || received > current.next->sent_at_end) return nullptr;

  const std::size_t most = std::min(groups_, kLargestAddedChunk / shape_.group_bytes);
  const std::size_t groups = std::max<std::size_t>(2, std::min(most, groups_when_complete_ - groups_));
  Chunk& added = allocate(groups, follows_consumer_ && consumer != nullptr ? *consumer : *place_);
  groups_ += groups;
  added.next = current.next;
  return current.next = &added;
}

}  // namespace memferry::detail
