#pragma once

#include "memferry/base/error.hpp"
#include "move/card/session.hpp"

namespace memferry::card {

/// One function of the card. Descriptors are numbered from 1. For one thread at a time.
class Ring {
 public:
  Ring(Session& session, std::uint32_t entries);
  Ring(const Ring&) = delete;

  /// Drops what is still queued. After it, the card touches nothing on the ring's behalf.
  ~Ring();

  [[nodiscard]] std::uint64_t submitted() const noexcept { return submitted_; }
  [[nodiscard]] std::uint64_t reaped() const noexcept { return reaped_; }
  [[nodiscard]] std::uint32_t entries() const noexcept { return mapped_.info.entries; }
  [[nodiscard]] bool full() const noexcept { return submitted_ - reaped_ == entries(); }

  /// Requires room. The card sees it after ring_bell().
  void push(const mfc_descriptor& descriptor) noexcept;
  void ring_bell() noexcept;

  /// The status of the oldest descriptor, which frees its slot, or nothing if it has not completed.
  [[nodiscard]] std::optional<std::uint32_t> reap() noexcept;

  /// Spins briefly and then sleeps until descriptor `number` has completed. Throws if the card has failed.
  void wait(std::uint64_t number);

  [[nodiscard]] Error error_for(std::uint32_t status) const;

 private:
  [[nodiscard]] std::optional<std::uint32_t> status_of(std::uint64_t number) const noexcept;
  void close() noexcept;

  Session& session_;
  MappedRing mapped_;
  std::uint64_t submitted_ = 0, rung_ = 0, reaped_ = 0;
};

/// A copy or move. `window` stands for the end in host memory, if there is one.
[[nodiscard]] mfc_descriptor copy_descriptor(const Region& dst, const Region& src,
                                             std::uint64_t window) noexcept;
[[nodiscard]] mfc_descriptor fill_descriptor(const Region& dst, std::byte value) noexcept;

}  // namespace memferry::card
