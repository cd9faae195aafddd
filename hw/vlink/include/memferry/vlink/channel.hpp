/// Queues between the threads of a Model, of whichever kind the model was made with.
///
///     vlink::Channel<Packet> packets(model, {.name = "packets", .consumers = 4});
///     packets.push(packet); packets.close();                   // in a producer
///     while (std::optional<Packet> packet = packets.pop()) {}  // in each consumer
///
/// Each message goes to one consumer, who gets those of one producer in order. A message may have any size.
/// If it is more than the queue moves at once, it goes in up to eight pieces between one producer and one
/// consumer, and otherwise as a pointer to shared memory.
#pragma once

#include <optional>
#include <type_traits>

#include "memferry/vlink/instructions.hpp"
#include "memferry/vlink/model.hpp"

namespace memferry::vlink {

namespace sim {
class MessageQueue;
}

struct QueueOptions {
  std::string name = "queue";  ///< For errors and traces.
  unsigned producers = 1, consumers = 1;

  /// The messages that a software queue holds. A device's queue holds what the device has room for.
  std::size_t capacity = 1024;

  /// Lets the lock-free queue take more nodes when it is full, as Boost's push does.
  bool grows = false;

  /// How many messages a producer keeps in its own memory when a device refuses them, before it waits.
  /// It sends them whenever it pushes or waits, and before its thread ends.
  std::size_t backlog = 0;
};

/// Carries messages of one size, as bytes. Only the model's threads may call its members.
class Queue {
 public:
  /// Throws for an option out of range, and if the routing device has no room for another queue.
  Queue(Model& model, std::size_t message_bytes, const QueueOptions& options = {});

  /// Makes the caller a producer or a consumer now, rather than at its first push or pop. The report of a
  /// deadlock can then name it. Throws if the queue has all of them already.
  void open(Access access);

  /// Waits for room. Throws for a message of the wrong size, and after the caller's close().
  void push(std::span<const std::byte> message);

  /// Waits for a message. Returns false once every producer has closed and none is left.
  bool pop(std::span<std::byte> into);

  /// The calling producer will push no more.
  void close();

  /// The calling consumer wants no more. Its pop() gives what has already reached it, and then false.
  void leave();

 private:
  std::shared_ptr<sim::MessageQueue> queue_;
};

/// A Queue of `T`.
template <class T>
class Channel : private Queue {
  static_assert(std::is_trivially_copyable_v<T>, "a message travels as its bytes");
  static_assert(sizeof(T) <= 128 << 10,
                "a modelled thread's stack has 1 MiB; use a Queue for larger messages");

 public:
  explicit Channel(Model& model, const QueueOptions& options = {}) : Queue(model, sizeof(T), options) {}

  void push(const T& message) { Queue::push(std::as_bytes(std::span(&message, 1))); }

  std::optional<T> pop() {
    std::optional<T> message(std::in_place);
    if (!Queue::pop(std::as_writable_bytes(std::span(&*message, 1)))) message.reset();
    return message;
  }

  using Queue::close, Queue::leave, Queue::open;
};

}  // namespace memferry::vlink
