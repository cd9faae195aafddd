// Where messages rest outside a link.
#pragma once

#include <algorithm>
#include <new>

#include "memferry/base/size.hpp"
#include "memferry/flow/detail/graph_core.hpp"

namespace memferry::flow {

using detail::kApart;
inline constexpr std::size_t kCacheLine = 64;

/// A queue of a few messages, for one worker at a time. A kernel runs on the front one where it lies.
class Tray {
 public:
  /// `room` is a power of two.
  explicit Tray(const MessageType& type, std::uint8_t room = 1)
      : type_(type),
        data_(static_cast<std::byte*>(::operator new(round_up(type.size* room, kCacheLine), alignment()))),
        room_(room) {}
  Tray(const Tray&) = delete;
  ~Tray() {
    clear();
    ::operator delete(data_, alignment());
  }

  [[nodiscard]] bool is_empty() const noexcept { return count_ == 0; }
  [[nodiscard]] bool is_full() const noexcept { return count_ == room_; }
  [[nodiscard]] void* front() const noexcept { return data_ + first_ * type_.size; }

  // Each of these three requires room.
  void move_from(void* message) {
    type_.move(back(), message);
    ++count_;
  }
  void copy_from(const void* message, detail::Wiring::Copy copy) {
    copy(back(), message);
    ++count_;
  }
  bool pop_from(Link& link) { return link.try_pop(back()) && (++count_, true); }

  void drop_front() noexcept {
    if (!type_.plain) type_.destroy(front());
    // Starting over keeps to the fewest cache lines.
    first_ = --count_ == 0 ? 0 : wrap(first_ + 1);
  }
  void clear() noexcept {
    while (!is_empty()) drop_front();
  }

 private:
  [[nodiscard]] unsigned wrap(unsigned place) const noexcept { return place & (room_ - 1U); }
  [[nodiscard]] void* back() const noexcept { return data_ + wrap(first_ + count_) * type_.size; }
  [[nodiscard]] std::align_val_t alignment() const noexcept {
    return std::align_val_t{std::max(type_.alignment, kCacheLine)};
  }

  const MessageType& type_;
  std::byte* data_;
  std::uint16_t room_, first_ = 0, count_ = 0;
};

}  // namespace memferry::flow
