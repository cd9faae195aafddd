/// The queues between kernels, as a Graph sees them. Kernels never do, so any kind of queue can join them.
#pragma once

#include <memory>
#include <type_traits>

#include "memferry/flow/channel.hpp"

namespace memferry {

/// A queue from one replica of a kernel to one replica of another. Each end is used by one worker at a time.
/// The graph does the waiting, and never has more messages in a link than it asked room for.
/// Destroying a link destroys the messages in it.
class Link {
 public:
  virtual ~Link() = default;

  /// Moves from `message`, which the caller still destroys. A try_pop that starts later must find it.
  virtual void push(void* message) = 0;

  /// Constructs the oldest message in the raw memory `into`, or returns false if there is none.
  [[nodiscard]] virtual bool try_pop(void* into) = 0;
};

/// What it takes to carry messages without knowing their type.
struct MessageType {
  std::size_t size, alignment;

  /// If true, copying the bytes moves a message, and nothing needs destroying.
  bool plain;

  /// Constructs at `to` by moving from `from`.
  void (*move)(void* to, void* from);
  void (*destroy)(void* message) noexcept;

  /// A link that is a Channel of this type.
  std::unique_ptr<Link> (*make_channel)(std::size_t capacity, const ChannelOptions& options);
};

namespace detail {

template <class T>
class ChannelLink final : public Link {
 public:
  ChannelLink(std::size_t capacity, const ChannelOptions& options) : channel_(capacity, options) {}

  static std::unique_ptr<Link> make(std::size_t capacity, const ChannelOptions& options) {
    return std::unique_ptr<Link>(new ChannelLink(capacity, options));
  }

  void push(void* message) override { channel_.push(std::move(*static_cast<T*>(message))); }

  bool try_pop(void* into) override {
    auto front = channel_.try_peek();
    if (!front) return false;
    ::new (into) T(std::move(*front));
    front.release();
    return true;
  }

 private:
  Channel<T> channel_;
};

template <class T>
inline constexpr MessageType kMessageType{
    .size = sizeof(T),
    .alignment = alignof(T),
    .plain = std::is_trivially_copyable_v<T>,
    .move = [](void* to, void* from) { ::new (to) T(std::move(*static_cast<T*>(from))); },
    .destroy = [](void* message) noexcept { static_cast<T*>(message)->~T(); },
    .make_channel = &ChannelLink<T>::make};

}  // namespace detail
}  // namespace memferry
