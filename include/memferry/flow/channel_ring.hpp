/// The queue inside a Channel, for one producer and one consumer at a time. Not part of the interface.
///
/// Messages lie in *groups*, as a rule one cache line each, which end in a *stamp*: the count of messages
/// sent when the group was last written. So one line brings both the news and the messages. The consumer
/// never writes to a group. It counts what it has received on a line of its own, which the producer reads
/// only when its *credit*, the room that it knows of, runs out.
#pragma once

#include <cstring>
#include <new>
#include <optional>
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
      while (has_messages()) consume();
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
  [[nodiscard, gnu::always_inline]] bool has_known_room() noexcept {
    const std::uint64_t sent = in_.position;
    if (sent != in_.limit) [[likely]] {
      return true;
    }
    if (sent + kSlots > in_.credit || sent != in_.group_end || in_.last - in_.group < 2) return false;
    in_.step();
    in_.limit = in_.group_end;
    if (in_.credit - sent > (kWriteAhead + 1) * kSlots)
      Policy::prefetch_to_write(ahead(in_.group, kWriteAhead));
    return true;
  }

  /// Throws if a chunk is needed and cannot be had.
  [[nodiscard]] bool find_room(Deadline deadline) {
    const std::uint64_t sent = in_.position;
    if (sent == in_.credit) renew_credit(sent, deadline);
    if (sent == in_.credit) return false;
    if (sent == in_.group_end) {
      if (in_.group + 1 == in_.last) settle_next_chunk(sent);
      in_.advance();
    }
    in_.limit = std::min(in_.credit, in_.group_end);
    return true;
  }

  /// The next free slot. It and the calls below require that either call above was true.
  [[nodiscard]] T* back() const noexcept { return in_.slot(in_.position); }

  /// Hands over the message that was constructed at back().
  [[gnu::always_inline]] void publish() noexcept { publish(in_.position++, 1); }

  /// As put(), if `begin()` is true, and then calls `end()`. On every path, the position is read before and
  /// written after all that fences the compiler, so a loop of calls keeps it in a register.
  template <class Message, class Begin, class End>
  [[gnu::always_inline]] bool put_between(Begin begin, Message&& message, End end) {
    std::uint64_t sent = in_.position;
    const bool has_room = begin();
    if (has_room) [[likely]] {
      std::construct_at(in_.slot(sent), std::forward<Message>(message));
      publish(sent++, 1);
      end();
    }
    in_.position = sent;
    return has_room;
  }

  template <class Message>
  [[gnu::always_inline]] void put(Message&& message) {
    std::construct_at(back(), std::forward<Message>(message));
    publish();
  }

  /// Moves in some of the `most` messages at `from`, at least one, and returns how many.
  template <class Message>
  std::size_t put_some(Message* from, std::size_t most) {
    const std::uint64_t sent = in_.position;
    if constexpr (kCopiesLines && std::is_same_v<const Message, const T>) {
      const std::size_t count = std::min<std::size_t>(in_.limit - sent, most);
      copy_few(from, count, in_.slot(sent));
      publish(sent, count);
      in_.position = sent + count;
      if (sent + count != in_.group_end || in_.group == in_.last) return count;
      const std::uint64_t room = in_.credit - in_.group_end;
      const auto groups =
          std::min<std::size_t>(std::min(room, most - count) / kSlots, in_.last - in_.group - 1);
      return count + put_groups(from + count, groups, room >= (groups + kWriteAhead) * kSlots);
    } else {
      put(std::move(*from));
      return 1;
    }
  }

  [[nodiscard]] std::uint64_t end_sending_streak() noexcept {
    return std::min<std::uint64_t>(in_.end_streak(), capacity() / 2);
  }

  // The consumer's side.

  [[nodiscard, gnu::always_inline]] bool has_messages() noexcept {
    const std::uint64_t received = out_.position;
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
    if (fresh == kSlots) Policy::prefetch_to_read(ahead(out_.group, kReadAhead));
    out_.limit = received + fresh;
    return true;
  }

  /// The next message. It, consume() and take_some() require that has_messages() was true.
  [[nodiscard]] T* front() const noexcept { return std::launder(out_.slot(out_.position)); }

  /// Destroys that message and frees its slot.
  [[gnu::always_inline]] void consume() noexcept {
    std::destroy_at(front());
    free(out_.position++, 1);
  }

  /// The counterpart of put_between(), for a trivially copyable T.
  template <class Begin, class End>
  [[gnu::always_inline]] std::optional<T> take_between(Begin begin, End end) {
    const std::uint64_t received = out_.position;
    if (!begin()) [[unlikely]] {
      out_.position = received;
      return std::nullopt;
    }
    T message(std::move(*std::launder(out_.slot(received))));
    free(received, 1);
    end();
    out_.position = received + 1;
    return message;
  }

  /// Moves out at least one message and at most `most`, and returns how many.
  std::size_t take_some(T* to, std::size_t most) {
    if constexpr (kCopiesLines) {
      const std::uint64_t received = out_.position;
      const std::size_t count = std::min<std::size_t>(out_.limit - received, most);
      copy_few(out_.slot(received), count, to);
      free(received, count);
      out_.position = received + count;
      if (received + count != out_.group_end) return count;
      return count +
             take_groups(to + count, std::min<std::size_t>((most - count) / kSlots, out_.last - out_.group));
    } else {
      *to = std::move(*front());
      consume();
      return 1;
    }
  }

  [[nodiscard]] std::uint64_t end_receiving_streak() noexcept {
    return std::min<std::uint64_t>(out_.end_streak(), capacity() / 2);
  }

 private:
  template <class Word>
  using Atomic = typename Policy::template Atomic<Word>;
  using Chunk = ChunkLoop::Chunk;

  struct alignas(std::max(kLine, alignof(T))) Group {
    alignas(T) std::byte slots[kSlots * sizeof(T)];
    Atomic<std::uint32_t> stamp;
  };
  static_assert(alignof(Group) <= 4096, "a channel's storage is aligned to pages, and no further");

  static constexpr bool kCopiesLines = std::is_trivially_copyable_v<T>;

  // In groups.
  static constexpr std::size_t kReadAhead =
      std::max<std::size_t>(1, Policy::kLinesReadAhead* kLine / sizeof(Group));
  static constexpr std::size_t kWriteAhead =
      std::max<std::size_t>(1, Policy::kLinesWriteAhead* kLine / sizeof(Group));

  // Where one side is. All positions are counts of messages since the start.
  struct alignas(kApart) Cursor {
    std::uint64_t position = 0;
    std::uint64_t limit = 0;    // It may go this far with no further look.
    std::uintptr_t origin = 0;  // Where message 0 would lie, if the group reached back that far.
    Group* group = nullptr;
    std::uint64_t group_end = 0;
    Group* last = nullptr;
    // The producer's alone. Only size() reads the count.
    std::uint64_t credit = 0;
    std::atomic<std::uint64_t> count{0};
    Chunk* chunk = nullptr;
    std::uint64_t streak_start = 0;

    [[nodiscard]] T* slot(std::uint64_t at) const noexcept {
      return reinterpret_cast<T*>(origin + at * sizeof(T));
    }

    [[gnu::always_inline]] void move_to(Group* next) noexcept {
      group = next;
      origin = reinterpret_cast<std::uintptr_t>(next) - group_end * sizeof(T);
      group_end += kSlots;
    }
    [[gnu::always_inline]] void step() noexcept { move_to(group + 1); }
    // Puts it at the end of the group that lies `groups` on.
    void skip(std::size_t groups) noexcept {
      group_end += groups * kSlots - kSlots;
      move_to(group + groups);
      position = limit = group_end;
    }
    void enter(Chunk& next) noexcept {
      chunk = &next;
      last = reinterpret_cast<Group*>(next.end) - 1;
      move_to(reinterpret_cast<Group*>(next.begin));
    }
    void advance() noexcept { group == last ? enter(*chunk->next) : step(); }

    std::uint64_t end_streak() noexcept { return position - std::exchange(streak_start, position); }
  };

  // It may lie past the chunk, which does a prefetch no harm.
  static const void* ahead(const Group* group, std::size_t groups) noexcept {
    return reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(group) + groups * sizeof(Group));
  }

  // A call of memcpy would cost more than copying part of a group does.
  static void copy_few(const T* from, std::size_t count, T* to) noexcept {
    for (std::size_t at = 0; at < kSlots && at < count; ++at) {
      std::memcpy(static_cast<void*>(to + at), from + at, sizeof(T));
      std::atomic_signal_fence(std::memory_order_seq_cst);
    }
  }

  [[gnu::always_inline]] void publish(std::uint64_t sent, std::size_t count) noexcept {
    Policy::wrote(in_.slot(sent), count * sizeof(T));
    in_.group->stamp.store(static_cast<std::uint32_t>(sent + count), std::memory_order_release);
    in_.count.store(sent + count, std::memory_order_release);
  }

  [[gnu::always_inline]] void free(std::uint64_t received, std::size_t count) noexcept {
    Policy::read(out_.slot(received), count * sizeof(T));
    received_.store(received + count, std::memory_order_release);
  }

  std::size_t put_groups(const T* from, std::size_t groups, bool prefetch) noexcept {
    std::uint64_t sent = in_.group_end;
    for (Group *group = in_.group, *const last = group + groups; group != last; from += kSlots) {
      ++group;
      if (prefetch) Policy::prefetch_to_write(ahead(group, kWriteAhead));
      std::memcpy(group->slots, from, sizeof group->slots);
      Policy::wrote(group->slots, sizeof group->slots);
      group->stamp.store(static_cast<std::uint32_t>(sent += kSlots), std::memory_order_release);
    }
    in_.skip(groups);
    in_.count.store(sent, std::memory_order_release);
    return groups * kSlots;
  }

  // Stops before a group that is not full.
  std::size_t take_groups(T* to, std::size_t most) noexcept {
    std::uint64_t received = out_.group_end;
    std::size_t groups = 0;
    for (const Group* group = out_.group + 1; groups != most; ++groups, ++group, to += kSlots) {
      if (group->stamp.load(std::memory_order_acquire) != static_cast<std::uint32_t>(received + kSlots))
        break;
      Policy::prefetch_to_read(ahead(group, kReadAhead));
      std::memcpy(static_cast<void*>(to), group->slots, sizeof group->slots);
      Policy::read(group->slots, sizeof group->slots);
      received += kSlots;
    }
    out_.skip(groups);
    received_.store(received, std::memory_order_release);
    return groups * kSlots;
  }

  static void clear_stamps(const Chunk& chunk, std::uint64_t sent) noexcept {
    for (std::byte* at = chunk.begin; at != chunk.end; at += sizeof(Group)) {
      std::construct_at(&reinterpret_cast<Group*>(at)->stamp, static_cast<std::uint32_t>(sent));
    }
  }

  void renew_credit(std::uint64_t sent, Deadline deadline) noexcept {
    in_.credit = received_.load(std::memory_order_acquire) + capacity();
    const std::uint64_t gain = in_.credit - sent;
    // Asking stalls the consumer. A producer that asked for every few slots would keep it slow and the ring
    // full.
    if (gain == 0 || gain >= capacity() / 4 || deadline == kAtOnce) return;
    Policy::stand_back(capacity() / 2);
    in_.credit = received_.load(std::memory_order_acquire) + capacity();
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
