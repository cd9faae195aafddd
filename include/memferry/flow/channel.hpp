/// A queue of messages between the threads or tasks of one process.
///
///     Channel<int> numbers(1024);
///     std::jthread producer([&] { numbers.push(7); numbers.close(); });
///     while (std::optional<int> number = numbers.pop()) use(*number);
///
/// A *producer* calls push, push_batch and reserve; a *consumer* calls pop, pop_batch and peek. Those wait
/// until their `deadline`, and their try_ forms do not wait. A wait spins for microseconds and then sleeps;
/// in a task, it frees the worker. After a call that came back empty-handed, closed() tells a producer and
/// drained() tells a consumer whether to stop.
#pragma once

#include <concepts>
#include <optional>
#include <span>
#include <string>

#include "memferry/flow/detail/channel_ring.hpp"

namespace memferry {

/// How many producers, and how many consumers, may call at the same time.
enum class ChannelKind { one_to_one, many_to_one, one_to_many, many_to_many };

struct ChannelOptions {
  /// Lets the channel grow to hold this many messages, by chunks, as the consumer falls behind.
  /// No message moves, and the chunks stay until the channel goes. 0 means that it never grows.
  std::size_t grow_to = 0;

  /// The name of the place where messages lie. If it is empty, they follow the consumer to its node.
  std::string place;
};

/// Messages leave in the order in which they came, each to one consumer, and each is destroyed exactly
/// once. No call but close() may be under way when the Channel is destroyed. A push still is for a moment
/// after its message has been popped, so first join the producers, or wait for the close() that follows their
/// pushes.
template <class T, ChannelKind kKind = ChannelKind::one_to_one, class Policy = detail::ChannelPolicy>
class Channel {
  static_assert(std::is_object_v<T> && !std::is_const_v<T> && std::is_nothrow_destructible_v<T>,
                "a message is an object that is not const and whose destructor does not throw");

 public:
  class Reservation;
  class Peek;

  /// Holds exactly `capacity` messages, unless it may grow. Throws for a capacity of 0 or above 2^30.
  explicit Channel(std::size_t capacity, const ChannelOptions& options = {})
      : ring_(capacity, options.grow_to, options.place) {}

  ~Channel() { Policy::outlast(closers_); }

  /// Waits for room. Returns false, with `message` untouched, if the channel is closed or time is up.
  /// Throws ErrorKind::out_of_memory if the channel needs a chunk and gets none.
  bool push(const T& message, Deadline deadline = kNever) { return send(message, deadline); }
  bool push(T&& message, Deadline deadline = kNever) { return send(std::move(message), deadline); }
  [[nodiscard]] bool try_push(const T& message) { return send(message, detail::kAtOnce); }
  [[nodiscard]] bool try_push(T&& message) { return send(std::move(message), detail::kAtOnce); }

  /// Waits for a message. Returns nothing if the channel is drained or time is up.
  [[gnu::always_inline]] std::optional<T> pop(Deadline deadline = kNever) {
    if (!begin_receiving(deadline)) return std::nullopt;
    Receiving receiving{*this};
    return receiving.take();
  }
  [[nodiscard]] std::optional<T> try_pop() { return pop(detail::kAtOnce); }

  /// Moves `messages` in, or copies them if they are const, waiting for room as often as it must.
  /// Returns how many went. Another producer's messages may come in between only where it waited.
  /// If it throws, the messages before the one that failed have gone.
  template <std::ranges::contiguous_range Messages>
  std::size_t push_batch(Messages&& messages, Deadline deadline = kNever) {
    const std::span all(messages);
    std::size_t done = 0;
    while (done < all.size() && begin_sending(deadline)) {
      const Sending sending{*this};
      do {
        done += ring_.put_some(&all[done], all.size() - done);
      } while (done < all.size() && (ring_.has_known_room() || ring_.find_room(deadline)));
    }
    return done;
  }
  template <std::ranges::contiguous_range Messages>
  [[nodiscard]] std::size_t try_push_batch(Messages&& messages) {
    return push_batch(messages, detail::kAtOnce);
  }

  /// Waits for one message, and then moves as many as are there and fit to `into`. Returns how many.
  /// A message whose move throws stays at the front. Only if it is the first does the call throw.
  std::size_t pop_batch(std::span<T> into, Deadline deadline = kNever) {
    if (into.empty() || !begin_receiving(deadline)) return 0;
    const Receiving receiving{*this};
    std::size_t done = 0;
    try {
      do {
        done += ring_.take_some(&into[done], into.size() - done);
      } while (done < into.size() && (ring_.has_known_messages() || ring_.find_messages(detail::kAtOnce)));
    } catch (...) {
      if (done == 0) throw;
    }
    return done;
  }
  [[nodiscard]] std::size_t try_pop_batch(std::span<T> into) { return pop_batch(into, detail::kAtOnce); }

  /// A default-initialised message in the channel's own memory, to fill and commit. It is empty where
  /// push would return false. While it is held, other producers wait and its holder may not send.
  [[nodiscard]] Reservation reserve(Deadline deadline = kNever) {
    if (!begin_sending(deadline)) return Reservation(nullptr);
    Reservation reservation(this);
    send_turn_.lend();
    reservation.message_ = ::new (static_cast<void*>(ring_.back())) T;
    return reservation;
  }
  [[nodiscard]] Reservation try_reserve() { return reserve(detail::kAtOnce); }

  /// The next message where it lies. It is empty where pop would return nothing.
  /// While it is held, other consumers wait and its holder may not receive.
  [[nodiscard]] Peek peek(Deadline deadline = kNever) {
    if (!begin_receiving(deadline)) return Peek(nullptr);
    receive_turn_.lend();
    return Peek(this);
  }
  [[nodiscard]] Peek try_peek() { return peek(detail::kAtOnce); }

  /// Refuses further messages and wakes all who wait. Any thread may call it, at any time and again.
  /// Consumers still get every message that was accepted.
  void close() noexcept {
    closers_.fetch_add(1);
    if constexpr (!kManyProducers) {
      // After this fence, the producer's call is seen or is refused.
      if ((gate_.fetch_or(kClosed) & (kSealed | kNoHeavyFence)) == 0) Policy::heavy_fence();
    }
    gate_.fetch_or(kClosed | kSealed);
    consumers_.notify();
    producers_.notify();
    send_turn_.interrupt();
    closers_.fetch_sub(1);
  }

  // Any thread may ask these.
  [[nodiscard]] bool closed() const noexcept { return (gate_.load() & kClosed) != 0; }
  [[nodiscard]] bool drained() const noexcept { return no_more_will_come() && size() == 0; }
  [[nodiscard]] std::size_t size() const noexcept { return ring_.size(); }
  [[nodiscard]] std::size_t capacity() const noexcept { return ring_.capacity(); }

  /// Dropping it without commit() destroys the message unsent.
  class Reservation {
   public:
    Reservation(Reservation&& other) noexcept
        : channel_(std::exchange(other.channel_, nullptr)),
          message_(std::exchange(other.message_, nullptr)) {}
    ~Reservation() {
      if (message_ != nullptr) std::destroy_at(message_);
      if (channel_ != nullptr) channel_->end_reservation();
    }

    explicit operator bool() const noexcept { return message_ != nullptr; }
    T& operator*() const noexcept { return *message_; }
    T* operator->() const noexcept { return message_; }

    /// Sends the message, if there is one, and leaves this empty.
    void commit() noexcept {
      if (std::exchange(message_, nullptr) == nullptr) return;
      channel_->ring_.publish();
      std::exchange(channel_, nullptr)->end_reservation();
    }

   private:
    friend Channel;
    explicit Reservation(Channel* channel) noexcept : channel_(channel) {}
    Channel* channel_;
    T* message_ = nullptr;
  };

  /// Dropping it without release() leaves the message at the front of the channel.
  class Peek {
   public:
    Peek(Peek&& other) noexcept : channel_(std::exchange(other.channel_, nullptr)) {}
    ~Peek() {
      if (channel_ != nullptr) channel_->end_peek();
    }

    explicit operator bool() const noexcept { return channel_ != nullptr; }
    T& operator*() const noexcept { return *channel_->ring_.front(); }
    T* operator->() const noexcept { return channel_->ring_.front(); }

    /// Destroys the message, if there is one, frees its slot and leaves this empty.
    void release() noexcept {
      if (channel_ == nullptr) return;
      channel_->ring_.consume();
      std::exchange(channel_, nullptr)->end_peek();
    }

   private:
    friend Channel;
    explicit Peek(Channel* channel) noexcept : channel_(channel) {}
    Channel* channel_;
  };

 private:
  using Ring = detail::Ring<T, Policy>;
  static constexpr bool kManyProducers =
      kKind == ChannelKind::many_to_one || kKind == ChannelKind::many_to_many;
  static constexpr bool kManyConsumers =
      kKind == ChannelKind::one_to_many || kKind == ChannelKind::many_to_many;

  struct Sending {
    [[gnu::always_inline]] ~Sending() {
      if (!keep_turn) channel.end_sending();
    }
    Channel& channel;
    bool keep_turn = false;
  };

  struct Receiving {
    [[gnu::always_inline]] ~Receiving() {
      if (taken) channel.ring_.consume();
      channel.end_receiving();
    }
    // The message stays if its move throws.
    [[gnu::always_inline]] std::optional<T> take() {
      std::optional<T> message(std::in_place, std::move(*channel.ring_.front()));
      taken = true;
      return message;
    }
    Channel& channel;
    bool taken = false;
  };

  template <class Message>
  [[gnu::always_inline]] bool send(Message&& message, Deadline deadline) {
    if constexpr (!kManyProducers && std::is_nothrow_constructible_v<T, Message&&>) {
      // A claim costs a store less than the turn. If it is refused, ending the turn below tells the
      // consumers.
      const auto refused = [this] { return gate_.load(std::memory_order_relaxed) != 0; };
      if (ring_.put_unless(refused, std::forward<Message>(message))) [[likely]] {
        consumers_.notify();
        return true;
      }
      if (!wait_for_room(false, deadline)) return false;
    } else {
      if (!begin_sending(deadline)) return false;
    }
    const Sending sending{*this};
    ring_.put(std::forward<Message>(message));  // NOLINT(bugprone-use-after-move): a refusal moves nothing.
    return true;
  }

  // If true, the caller has the producers' turn and room for a message.
  [[gnu::always_inline]] bool begin_sending(Deadline deadline) {
    const bool has_turn = send_turn_.try_take();
    if (has_turn && ring_.has_known_room() && !closed()) [[likely]] {
      return true;
    }
    return wait_for_room(has_turn, deadline);
  }

  [[gnu::noinline]] bool wait_for_room(bool has_turn, Deadline deadline) {
    bool found = false;
    std::uint64_t streak = 0;
    const auto settled = [&] {
      if (!std::exchange(has_turn, false) && !send_turn_.take(deadline, [this] { return closed(); }))
        return true;
      Sending sending{*this};
      if (closed()) return true;
      sending.keep_turn = found = ring_.find_room(deadline);
      if (!found) streak = ring_.end_sending_streak();
      return found;
    };
    if (!settled()) producers_.wait(settled, deadline, streak);
    return found;
  }

  // Even with nothing sent, a consumer may be waiting for the turn to be free after a close.
  [[gnu::always_inline]] void end_sending() noexcept {
    send_turn_.give_back();
    consumers_.notify();
  }

  void end_reservation() noexcept {
    send_turn_.end_loan();
    end_sending();
  }

  // If true, the caller has the consumers' turn and a message.
  [[gnu::always_inline]] bool begin_receiving(Deadline deadline) {
    const bool has_turn = receive_turn_.try_take();
    if (has_turn && ring_.has_known_messages()) [[likely]] {
      return true;
    }
    return wait_for_message(has_turn, deadline);
  }

  [[gnu::noinline]] bool wait_for_message(bool has_turn, Deadline deadline) {
    bool found = false;
    const auto settled = [&] {
      if (!std::exchange(has_turn, false) && !receive_turn_.take(deadline, [] { return false; })) return true;
      const bool last_look = no_more_will_come();
      found = ring_.find_messages(deadline);
      if (found) return true;
      receive_turn_.give_back();
      return last_look;
    };
    if (!settled()) consumers_.wait(settled, deadline, 0);
    return found;
  }

  [[gnu::always_inline]] void end_receiving() noexcept {
    receive_turn_.give_back();
    producers_.notify();
  }

  void end_peek() noexcept {
    receive_turn_.end_loan();
    end_receiving();
  }

  // Whoever takes the turn after this was true sees that the channel is closed.
  [[nodiscard]] bool no_more_will_come() const noexcept {
    return (gate_.load() & kSealed) != 0 && !send_turn_.is_taken() && !ring_.has_open_claim();
  }

  // The bits of the gate. Any of them sends a lone producer the slow way.
  static constexpr std::uint32_t kClosed = 1, kSealed = 2, kNoHeavyFence = 4;

  Ring ring_;
  std::conditional_t<kManyProducers, detail::Turn<Policy>, detail::OnlyProducer<Policy>> send_turn_;
  [[no_unique_address]] std::conditional_t<kManyConsumers, detail::Turn<Policy>, detail::OnlyConsumer>
      receive_turn_;
  alignas(detail::kApart)
      typename Policy::template Atomic<std::uint32_t> gate_{Policy::has_heavy_fence() ? 0 : kNoHeavyFence};
  detail::Sleepers<Policy> consumers_;
  alignas(detail::kApart) detail::Sleepers<Policy> producers_;
  std::atomic<std::uint32_t> closers_{0};  // Only the destructor reads it.
};

}  // namespace memferry
