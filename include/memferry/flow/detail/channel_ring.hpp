/// The queue inside a Channel, for one producer and one consumer at a time.
///
/// Only the producer writes the slots. Each side counts its messages on a cache line of its own, which the
/// other reads only when it has used up all that it knows of. So one look hands over every message since the
/// last, and each side can prefetch lines that the other has left for good.
#pragma once

#include <cstring>
#include <new>
#include <utility>

#include "memferry/flow/detail/channel_chunks.hpp"
#include "memferry/flow/detail/channel_waiting.hpp"

namespace memferry::detail {

template <class T, class Policy>
class Ring {
  static_assert(alignof(T) <= 4096, "a channel's storage is aligned to pages, and no further");

 public:
  Ring(std::size_t capacity, std::size_t grow_to, std::string_view place)
      : chunks_(sizeof(T), capacity, grow_to, place) {
    in_.known = chunks_.capacity();
    in_.enter(*first_);
  }

  ~Ring() {
    if constexpr (!std::is_trivially_destructible_v<T>) {
      while (has_known_messages() || find_messages(kAtOnce)) consume();
    }
  }

  [[nodiscard]] std::size_t capacity() const noexcept { return chunks_.capacity(); }

  /// Any thread may ask this and the next.
  [[nodiscard]] std::size_t size() const noexcept {
    const std::uint64_t received = received_.load(std::memory_order_acquire);
    const std::uint64_t sent = sent_.load(std::memory_order_acquire);
    return sent > received ? std::min<std::uint64_t>(sent - received, capacity()) : 0;
  }

  /// Whether put_unless() has claimed a slot and not yet settled it.
  [[nodiscard]] bool has_open_claim() const noexcept {
    const std::uint64_t claimed = claimed_.load(std::memory_order_acquire);
    return claimed > sent_.load(std::memory_order_acquire);
  }

  // The producer's side.

  /// Whether there is room that takes no news from the consumer and no new chunk.
  [[nodiscard, gnu::always_inline]] bool has_known_room() noexcept { return in_.may_use(next_to_send()); }

  /// Throws if a chunk is needed and cannot be had.
  [[nodiscard]] bool find_room(Deadline deadline) {
    const std::uint64_t sent = next_to_send();
    if (sent == in_.known) renew_credit(sent, deadline);
    if (sent == in_.known) return false;
    if (sent == in_.chunk_end) in_.enter(settle_next_chunk(sent));
    return in_.may_use(sent);
  }

  /// Sends `message` into known room, unless `refused()`. It asks that after claiming the slot and a light
  /// fence, so whoever makes it true and runs a heavy fence sees the claim or stops the message.
  template <class Message, class Refused>
  [[gnu::always_inline]] bool put_unless(Refused refused, Message&& message) noexcept {
    const std::uint64_t sent = next_to_send();
    if (!in_.may_use(sent)) [[unlikely]] {
      return false;
    }
    T* const slot = in_.slot(sent);
    claimed_.store(sent + 1, std::memory_order_release);
    Policy::light_fence();
    if (refused()) [[unlikely]] {
      claimed_.store(sent, std::memory_order_release);
      return false;
    }
    std::construct_at(slot, std::forward<Message>(message));
    Policy::wrote(slot, sizeof(T));
    sent_.store(sent + 1, std::memory_order_release);
    return true;
  }

  /// The next free slot. It and the calls below require that there is room.
  [[nodiscard]] T* back() const noexcept { return in_.slot(next_to_send()); }

  /// Hands over the `count` messages that were constructed from back() on.
  [[gnu::always_inline]] void publish(std::size_t count = 1) noexcept {
    const std::uint64_t sent = next_to_send();
    Policy::wrote(in_.slot(sent), count * sizeof(T));
    sent_.store(sent + count, std::memory_order_release);
    claimed_.store(sent + count, std::memory_order_release);
  }

  template <class Message>
  [[gnu::always_inline]] void put(Message&& message) {
    std::construct_at(back(), std::forward<Message>(message));
    publish();
  }

  /// Moves in some of the `most` messages at `from`, at least one, and returns how many.
  template <class Message>
  std::size_t put_some(Message* from, std::size_t most) {
    if constexpr (std::is_trivially_copyable_v<T> && std::is_same_v<const Message, const T>) {
      const std::size_t count = in_.use_some(next_to_send(), most);
      std::memcpy(static_cast<void*>(back()), from, count * sizeof(T));
      publish(count);
      return count;
    } else {
      put(std::move(*from));
      return 1;
    }
  }

  [[nodiscard]] std::uint64_t end_sending_streak() noexcept {
    return std::min<std::uint64_t>(in_.end_streak(next_to_send()), capacity() / 2);
  }

  // The consumer's side.

  [[nodiscard, gnu::always_inline]] bool has_known_messages() noexcept {
    return out_.may_use(next_to_receive_);
  }

  [[nodiscard]] bool find_messages(Deadline deadline) noexcept {
    const std::uint64_t received = next_to_receive_;
    if (out_.chunk == nullptr) [[unlikely]] {
      consumer_.store(&Policy::local_place(), std::memory_order_release);
      out_.enter(*first_);
    }
    if (received == out_.known) look_for_news(received, deadline);
    if (received == out_.known) return false;
    if (received == out_.chunk_end) out_.enter(*out_.chunk->next);
    return out_.may_use(received);
  }

  /// The next message. It, consume() and take_some() require that there is one.
  [[nodiscard]] T* front() const noexcept { return std::launder(out_.slot(next_to_receive_)); }

  /// Destroys that message and frees its slot.
  [[gnu::always_inline]] void consume() noexcept {
    std::destroy_at(front());
    free(1);
  }

  /// Moves out at least one message and at most `most`, and returns how many.
  std::size_t take_some(T* to, std::size_t most) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      const std::size_t count = out_.use_some(next_to_receive_, most);
      std::memcpy(static_cast<void*>(to), front(), count * sizeof(T));
      free(count);
      return count;
    } else {
      *to = std::move(*front());
      consume();
      return 1;
    }
  }

 private:
  template <class Word>
  using Atomic = typename Policy::template Atomic<Word>;
  using Chunk = ChunkLoop::Chunk;

  // In messages: from one prefetch to the next, how far ahead it reaches, and the most copied at once.
  static constexpr std::size_t kStep = std::max<std::size_t>(1, 2 * kLine / sizeof(T));
  static constexpr std::size_t kAhead = std::max<std::size_t>(1, kLine* Policy::kLinesAhead / sizeof(T));
  static constexpr std::size_t kMostCopied = kAhead;

  // What one side knows. Positions are counts of messages since the start.
  template <void (*kPrefetch)(const void*) noexcept>
  struct Cursor {
    std::uint64_t limit = 0;    // Where it next prefetches, or must stop.
    std::uintptr_t origin = 0;  // Where message 0 would lie, if the chunk reached back that far.
    std::uint64_t known = 0;    // How far the other side lets it go.
    std::uint64_t chunk_end = 0;
    std::uint64_t streak_start = 0;
    Chunk* chunk = nullptr;

    [[nodiscard]] T* slot(std::uint64_t at) const noexcept {
      return reinterpret_cast<T*>(origin + at * sizeof(T));
    }

    [[gnu::always_inline]] bool may_use(std::uint64_t at) noexcept {
      if (at < limit) [[likely]] {
        return true;
      }
      const std::uint64_t stop = std::min(known, chunk_end);
      if (at + kStep + kAhead > stop) return at != (limit = stop);
      limit = at + kStep;
      prefetch(at + kAhead, kStep);
      return true;
    }

    std::size_t use_some(std::uint64_t at, std::size_t most) noexcept {
      const std::uint64_t left = std::min(known, chunk_end) - at;
      const auto count = std::min<std::size_t>({left, most, kMostCopied});
      if (count + kAhead <= left) prefetch(at + kAhead, count);
      return count;
    }

    [[gnu::always_inline]] void prefetch(std::uint64_t at, std::size_t count) const noexcept {
      const std::size_t bytes = std::min(count * sizeof(T), Policy::kLinesAhead * kLine);
      for (std::size_t done = 0; done < bytes; done += kLine) {
        kPrefetch(reinterpret_cast<const std::byte*>(slot(at)) + done);
      }
    }

    void enter(Chunk& next) noexcept {
      chunk = &next;
      origin = reinterpret_cast<std::uintptr_t>(next.buffer.data()) - chunk_end * sizeof(T);
      chunk_end += next.slots;
    }

    std::uint64_t end_streak(std::uint64_t at) noexcept { return at - std::exchange(streak_start, at); }
  };

  [[nodiscard]] std::uint64_t next_to_send() const noexcept { return Policy::load_own(claimed_); }

  [[gnu::always_inline]] void free(std::size_t count) noexcept {
    Policy::read(out_.slot(next_to_receive_), count * sizeof(T));
    received_.store(next_to_receive_ += count, std::memory_order_release);
  }

  // A look stalls the other side. One that looked for every few messages would keep it that slow, so both
  // of these stand back when a look brings little.
  void renew_credit(std::uint64_t sent, Deadline deadline) noexcept {
    in_.known = received_.load(std::memory_order_acquire) + capacity();
    const std::uint64_t gain = in_.known - sent;
    if (gain == 0 || gain >= capacity() / 4 || deadline == kAtOnce) return;
    Policy::stand_back(capacity() / 2);
    in_.known = received_.load(std::memory_order_acquire) + capacity();
  }

  // It stands back before the next look, and in proportion, so no message that it knows of waits.
  void look_for_news(std::uint64_t received, Deadline deadline) noexcept {
    const std::uint64_t gain = out_.end_streak(received);
    if (gain > kFewMessages && gain < capacity() / 4 && deadline != kAtOnce) Policy::stand_back(2 * gain);
    // So the news and the message cross together.
    if (received != out_.chunk_end) Policy::prefetch_to_read(out_.slot(received));
    out_.known = sent_.load(std::memory_order_acquire);
  }

  Chunk& settle_next_chunk(std::uint64_t sent) {
    const Place* consumer = consumer_.load(std::memory_order_acquire);
    if (!chunks_.is_final(consumer)) {
      chunks_.settle_next(*in_.chunk, sent, received_.load(std::memory_order_acquire), consumer);
    }
    return *in_.chunk->next;
  }

  static constexpr std::uint64_t kFewMessages = 2;

  alignas(kApart) Atomic<std::uint64_t> claimed_{0};
  Cursor<Policy::prefetch_to_write> in_;
  alignas(kApart) Atomic<std::uint64_t> sent_{0};
  alignas(kApart) Cursor<Policy::prefetch_to_read> out_;
  alignas(kApart) Atomic<std::uint64_t> received_{0};
  std::uint64_t next_to_receive_ = 0;
  alignas(kApart) Atomic<const Place*> consumer_{nullptr};
  ChunkLoop chunks_;
  Chunk* const first_ = &chunks_.first();
};

}  // namespace memferry::detail
