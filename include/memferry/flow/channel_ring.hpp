/// The queue inside a Channel, for one producer and one consumer at a time. Not part of the interface.
///
/// Messages lie in *groups*, as a rule one cache line each, which end in a *stamp*: the count of messages
/// sent when the group was last written. So one line brings both the news and the messages. The consumer
/// never writes to a group. It counts what it has received on a line of its own, which the producer reads
/// only when its *credit*, the room that it knows of, runs out.
#pragma once

#include <new>
#include <utility>

#include "memferry/base/size.hpp"
#include "memferry/flow/channel_chunks.hpp"
#include "memferry/flow/channel_waiting.hpp"

namespace memferry::detail {

inline constexpr std::size_t kLine = 64;

/// The slots in the shortest run of lines that messages fill to three quarters, beside a stamp.
constexpr std::size_t slots_in_group(std::size_t size, std::size_t alignment) {
  const std::size_t step = std::max(kLine, alignment);
  for (std::size_t bytes = round_up(size, step);; bytes += step) {
    const std::size_t slots = (bytes - sizeof(std::uint32_t)) / size;
    if (slots * size * 4 >= bytes * 3) return slots;
  }
}

template <class T, class Policy>
class Ring {
 public:
  static constexpr std::size_t kSlots = slots_in_group(sizeof(T), alignof(T));

  Ring(std::size_t capacity, std::size_t grow_to, std::string_view place)
      : chunks_({sizeof(Group), kSlots}, capacity, grow_to, place) {
    clear_stamps(*first_, 0);
    in_.enter(*first_);
    in_.credit = chunks_.capacity();
  }

  ~Ring() {
    if constexpr (!std::is_trivially_destructible_v<T>) {
      while (has_messages()) consume(messages());
    }
  }

  [[nodiscard]] std::size_t capacity() const noexcept { return chunks_.capacity(); }

  /// Any thread may ask.
  [[nodiscard]] std::size_t size() const noexcept {
    const std::uint64_t received = received_.load(std::memory_order_acquire);
    const std::uint64_t sent = in_.count.load(std::memory_order_acquire);
    return sent > received ? std::min<std::uint64_t>(sent - received, capacity()) : 0;
  }

  // The producer's side.

  /// Whether there is room that takes no news from the consumer and no new chunk.
  [[nodiscard]] bool has_known_room() noexcept {
    const std::uint64_t sent = in_.position();
    if (sent != in_.limit) [[likely]] {
      return true;
    }
    if (sent + kSlots > in_.credit || sent != in_.group_end || in_.last - in_.group < 2) return false;
    in_.step();
    in_.limit = in_.group_end;
    if (in_.credit - sent > (kWriteAhead + 1) * kSlots) Policy::prefetch_to_write(in_.ahead(kWriteAhead));
    return true;
  }

  /// Throws if a chunk is needed and cannot be had.
  [[nodiscard]] bool find_room() {
    const std::uint64_t sent = in_.position();
    if (sent == in_.credit) in_.credit = received_.load(std::memory_order_acquire) + capacity();
    if (sent == in_.credit) return false;
    if (sent == in_.group_end) {
      if (in_.group + 1 == in_.last) settle_next_chunk(sent);
      in_.advance();
    }
    in_.limit = std::min(in_.credit, in_.group_end);
    return true;
  }

  /// The free slots in a row, once either call above was true.
  [[nodiscard]] std::size_t room() const noexcept { return in_.limit - in_.position(); }
  [[nodiscard]] T* back() const noexcept { return in_.slot(); }

  /// Hands over the `count` messages that were constructed at back().
  void publish(std::size_t count) noexcept {
    Policy::wrote(back(), count * sizeof(T));
    const std::uint64_t sent = in_.position() + count;
    in_.group->stamp.store(static_cast<std::uint32_t>(sent), std::memory_order_release);
    in_.count.store(sent, std::memory_order_release);
  }

  [[nodiscard]] std::uint64_t end_sending_streak() noexcept { return in_.end_streak(); }

  // The consumer's side.

  [[nodiscard]] bool has_messages() noexcept {
    const std::uint64_t received = out_.position();
    if (received != out_.limit) [[likely]] {
      return true;
    }
    if (received == out_.group_end) {
      if (out_.group == out_.last) [[unlikely]] {
        follow_link();
      } else {
        out_.step();
      }
    }
    const std::uint32_t stamp = out_.group->stamp.load(std::memory_order_acquire);
    const auto fresh = static_cast<std::int32_t>(stamp - static_cast<std::uint32_t>(received));
    if (fresh <= 0) return false;
    // A whole group at once suggests that the producer is well ahead.
    if (fresh == kSlots) Policy::prefetch_to_read(out_.ahead(kReadAhead));
    out_.limit = received + fresh;
    return true;
  }

  /// The messages in a row, once has_messages() was true.
  [[nodiscard]] std::size_t messages() const noexcept { return out_.limit - out_.position(); }
  [[nodiscard]] T* front() const noexcept { return std::launder(out_.slot()); }

  /// Destroys `count` messages at front() and frees their slots.
  void consume(std::size_t count) noexcept {
    Policy::read(front(), count * sizeof(T));
    std::destroy_n(front(), count);
    const std::uint64_t received = out_.position() + count;
    out_.count.store(received, std::memory_order_relaxed);
    received_.store(received, std::memory_order_release);
  }

  [[nodiscard]] std::uint64_t end_receiving_streak() noexcept { return out_.end_streak(); }

 private:
  template <class Word>
  using Atomic = typename Policy::template Atomic<Word>;
  using Chunk = ChunkLoop::Chunk;

  struct alignas(std::max(kLine, alignof(T))) Group {
    alignas(T) std::byte slots[kSlots * sizeof(T)];
    Atomic<std::uint32_t> stamp;
  };
  static_assert(alignof(Group) <= 4096, "a channel's storage is aligned to pages, and no further");

  // In groups.
  static constexpr std::size_t kReadAhead = std::max<std::size_t>(1, 8 * kLine / sizeof(Group));
  static constexpr std::size_t kWriteAhead = std::max<std::size_t>(1, 8 * kLine / sizeof(Group));

  // Where one side is. All positions are counts of messages since the start.
  struct alignas(kApart) Cursor {
    Atomic<std::uint64_t> count{0};
    std::uint64_t limit = 0;    // It may go this far with no further look.
    std::uintptr_t origin = 0;  // Where message 0 would lie, if the group reached back that far.
    Group* group = nullptr;
    std::uint64_t group_end = 0;
    Group* last = nullptr;
    std::uint64_t credit = 0;  // The producer's alone.
    Chunk* chunk = nullptr;
    std::uint64_t streak_start = 0;

    [[nodiscard]] std::uint64_t position() const noexcept { return count.load(std::memory_order_relaxed); }
    [[nodiscard]] T* slot() const noexcept { return reinterpret_cast<T*>(origin + position() * sizeof(T)); }

    [[nodiscard]] const void* ahead(std::size_t groups) const noexcept {
      return reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(group) + groups * sizeof(Group));
    }

    void move_to(Group* next) noexcept {
      group = next;
      origin = reinterpret_cast<std::uintptr_t>(next) - group_end * sizeof(T);
      group_end += kSlots;
    }
    void step() noexcept { move_to(group + 1); }
    void enter(Chunk& next) noexcept {
      chunk = &next;
      last = reinterpret_cast<Group*>(next.end) - 1;
      move_to(reinterpret_cast<Group*>(next.begin));
    }
    void advance() noexcept { group == last ? enter(*chunk->next) : step(); }

    std::uint64_t end_streak() noexcept { return position() - std::exchange(streak_start, position()); }
  };

  static void clear_stamps(const Chunk& chunk, std::uint64_t sent) noexcept {
    for (std::byte* at = chunk.begin; at != chunk.end; at += sizeof(Group)) {
      std::construct_at(&reinterpret_cast<Group*>(at)->stamp, static_cast<std::uint32_t>(sent));
    }
  }

  void settle_next_chunk(std::uint64_t sent) {
    const Place* consumer = consumer_.load(std::memory_order_acquire);
    if (chunks_.is_final(consumer)) return;
    const std::uint64_t received = received_.load(std::memory_order_acquire);
    if (const Chunk* added = chunks_.settle_next(*in_.chunk, sent + kSlots, received, consumer)) {
      clear_stamps(*added, sent);
    }
  }

  // The consumer's first look comes here too, and tells the producer where it runs.
  [[gnu::noinline]] void follow_link() noexcept {
    if (out_.chunk != nullptr) return out_.advance();
    consumer_.store(&Policy::local_place(), std::memory_order_release);
    out_.enter(*first_);
  }

  Cursor in_, out_;
  alignas(kApart) Atomic<std::uint64_t> received_{0};
  alignas(kApart) Atomic<const Place*> consumer_{nullptr};
  ChunkLoop chunks_;
  Chunk* const first_ = &chunks_.first();
};

}  // namespace memferry::detail
