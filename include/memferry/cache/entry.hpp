#pragma once

#include <optional>
#include <span>

#include "memferry/base/error.hpp"
#include "memferry/base/park.hpp"
#include "memferry/cache/detail/pin.hpp"
#include "memferry/memory/region.hpp"

namespace memferry {

namespace detail {
class CacheCore;
struct Origin;
}  // namespace detail

/// One access to a Cache: the bytes asked for, from the cache's copy when there is one and else from their
/// source. It keeps both alive, even past the Cache, and so does every copy of it; a span that it gave
/// stays valid as long. Any thread may call the const members.
///
/// A copy at "packed" is decoded by the first wait() or now() that finds it ready, into memory that the entry
/// and its copies hold and that is no part of the cache's capacity.
///
/// Once its range is invalidated it gives the source, so it never gives bytes from before a change.
class Entry {
 public:
  /// An entry of no bytes.
  Entry() noexcept = default;

  /// Sleeps until the copy ends, or until `deadline`. Gives the copy or, if there is none, the source.
  /// Throws if the CPU cannot see the bytes that it would give.
  template <class T = std::byte>
  [[nodiscard]] std::span<const T> wait(Deadline deadline = kNever) const {
    return {reinterpret_cast<const T*>(visible_bytes(deadline)), size_ / sizeof(T)};
  }

  /// Never waits: the copy if it is ready, else the source. Throws as wait() does.
  template <class T = std::byte>
  [[nodiscard]] std::span<const T> now() const {
    return {reinterpret_cast<const T*>(visible_bytes(Deadline{})), size_ / sizeof(T)};
  }

  /// Does the waiting of wait(), wherever the bytes lie. Returns false if `deadline` came first.
  bool prepare(Deadline deadline = kNever) const;

  /// Whether wait() would return at once.
  [[nodiscard]] bool done() const noexcept;

  /// The copy if it is ready, with an owner that keeps it. This is how to use a cache on a device.
  [[nodiscard]] std::optional<Region> copy() const;

  /// Sleeps until the copy ends and gives it. Throws, saying why, if there is none.
  [[nodiscard]] Region wait_for_copy() const;

  /// Where the bytes of now() lie.
  [[nodiscard]] const Place& place() const;

  /// Why a finished entry gives the source, or nothing if it has its copy or may yet get one.
  [[nodiscard]] std::optional<Error> why_not_copied() const;

  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }

 private:
  friend class Cache;
  friend class detail::CacheCore;

  Entry(detail::Pin block, std::uint64_t offset, std::uint64_t size,
        std::shared_ptr<const detail::Origin> origin = {}) noexcept
      : block_(std::move(block)), offset_(offset), size_(size), origin_(std::move(origin)) {}

  [[nodiscard]] const std::byte* visible_bytes(Deadline deadline) const {
    const std::byte* copy = block_.ready_bytes();
    return copy != nullptr ? copy + offset_ : visible_bytes_slowly(deadline);
  }
  [[nodiscard]] const std::byte* visible_bytes_slowly(Deadline deadline) const;

  detail::Pin block_;         // None if nothing is copied.
  std::uint64_t offset_ = 0;  // In the block.
  std::uint64_t size_ = 0;
  std::shared_ptr<const detail::Origin> origin_;  // Null if the source is the block's own.
};

}  // namespace memferry
