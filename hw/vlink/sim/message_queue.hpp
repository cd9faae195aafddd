// Messages of any size over a Transport, and the waiting and closing that all kinds of queue share.
#pragma once

#include <deque>
#include <map>

#include "chip.hpp"

namespace memferry::vlink::sim {

/// Its members are as in Queue, and need a thread of the model. Hold it by a shared_ptr.
class MessageQueue : public std::enable_shared_from_this<MessageQueue> {
 public:
  /// With `ends_move`, its one producer and one consumer are whichever threads call.
  MessageQueue(std::shared_ptr<Chip> chip, std::size_t message_bytes, QueueOptions options,
               bool ends_move = false);
  MessageQueue(const MessageQueue&) = delete;
  ~MessageQueue() { chip_->cores.publish_stores(); }

  void open(Access access) { end_of(chip_->caller(), access); }
  void push(std::span<const std::byte> message);
  bool pop(std::span<std::byte> into);
  void close();
  void leave();

  /// One look of a consumer, who keeps what it finds for its next pop().
  void poll();

 private:
  using Bytes = std::vector<std::byte>;

  /// A producer or a consumer. As a chore, it sends its backlog.
  struct End final : Chore {
    End(MessageQueue& of, std::unique_ptr<Port> through) : queue(of), port(std::move(through)) {}
    bool advance() override { return !queue.flush(*this); }
    [[nodiscard]] std::string owed() const override { return unsent.empty() ? "" : queue.reason_for_room_(); }

    MessageQueue& queue;
    const std::unique_ptr<Port> port;
    const Thread* thread = nullptr;  // The last that used it.
    bool is_in_use = false;          // The ends of a Graph's link may pass from thread to thread.
    bool has_closed = false, has_leftovers = false;

    std::deque<Bytes> unsent;  // Units.
    std::optional<Address> backlog;
    std::uint64_t stored = 0, loaded = 0;  // Units that went into the backlog, and out.
    std::deque<std::uint64_t> boxes;       // Its own, least recently sent first.

    Bytes arrived;  // The units so far of the next message.
    std::size_t units_arrived = 0;
  };

  /// Holds a message that goes as a pointer, after a word that says whether it is in use.
  struct Box {
    Address address;
    Word<bool> is_full;
    Bytes bytes;
  };

  End& end_of(Thread& self, Access access);
  void check_size(std::size_t bytes) const;
  std::uint64_t fill_box(End& producer, std::span<const std::byte> message);
  bool flush(End& producer);
  void store_backlog(End& producer);
  bool gather(End& consumer);
  void unpack(End& consumer, std::span<std::byte> into);
  [[nodiscard]] Address backlog_slot(const End& producer, std::uint64_t number) const noexcept;
  [[nodiscard]] std::string names_of(Access access) const;
  void trace_arrival(std::span<const std::byte> message);

  const std::shared_ptr<Chip> chip_;
  const std::size_t message_bytes_;
  const QueueOptions options_;
  const bool ends_move_, by_pointer_;
  const std::size_t unit_, units_;  // In a message.
  const std::size_t backlog_units_;
  const std::unique_ptr<Transport> transport_;
  std::deque<End> producers_, consumers_;
  std::deque<Box> boxes_;

  // Consumers poll this word. The counts behind it are the host's, since they matter only once.
  Word<bool> is_drained_;
  std::uint64_t sent_ = 0, received_ = 0;
  unsigned closed_ = 0;

  const Thread::Reason reason_for_room_, reason_for_message_;
  std::multimap<Bytes, Cycle> departures_;  // Only while a trace is on.
};

/// Makes a Graph's links of MessageQueues.
[[nodiscard]] std::unique_ptr<Allocator> make_link_allocator(std::shared_ptr<Chip> chip);

}  // namespace memferry::vlink::sim
