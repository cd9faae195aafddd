#pragma once

#include <cstdint>
#include <functional>
#include <utility>

namespace memferry::named {

/// A file descriptor that a forked child does not inherit. If it did, it would keep a channel's name taken
/// and hide its parent's death from the peer.
class Descriptor {
 public:
  Descriptor() = default;

  /// Takes what `open` returns, with no fork in between. It is empty if that is negative, with errno kept.
  explicit Descriptor(const std::function<int()>& open);

  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)), forks_(other.forks_) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    std::swap(forks_, other.forks_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const noexcept { return number_ >= 0; }
  [[nodiscard]] int number() const noexcept { return number_; }

 private:
  int number_ = -1;
  std::uint32_t forks_ = 0;
};

}  // namespace memferry::named
