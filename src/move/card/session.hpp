#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "base/process.hpp"
#include "base/spin.hpp"
#include "memferry/memory/buffer.hpp"
#include "move/card/port.hpp"

namespace memferry::card {

/// Host memory that the card can reach.
struct Pinned {
  const std::byte* data = nullptr;
  std::uint64_t size = 0;
  std::uint64_t window = 0;  ///< The card's address for `data`.

  /// The card's address for `region`, if that is part of these bytes.
  [[nodiscard]] std::optional<std::uint64_t> window_of(const Region& region) const noexcept {
    const auto start =
        reinterpret_cast<std::uintptr_t>(region.address()) - reinterpret_cast<std::uintptr_t>(data);
    return start < size && region.size <= size - start ? std::optional(window + start) : std::nullopt;
  }
};

/// A process's address space on one card. A Region there has its Session as the handle, and its address as
/// the offset. It is never destroyed, and any thread may call any member.
class Session {
 public:
  Session(const Place& place, std::unique_ptr<Port> port);

  /// This process's, at a place that find_place() gave.
  [[nodiscard]] static Session& at(const Place& place);

  /// Throws for a region from before a fork.
  [[nodiscard]] static Session& of(const Region& region);

  [[nodiscard]] const Place& place() const noexcept { return place_; }
  [[nodiscard]] Port& port() const noexcept { return *port_; }
  [[nodiscard]] bool inherited() const noexcept { return forks_ != detail::fork_count(); }
  [[nodiscard]] mfcard_info info() const;

  /// Buffers smaller than a page share pages, which may be of 16 GiB.
  [[nodiscard]] Buffer allocate(std::uint64_t size);

  /// Pages of its own, with MFCARD_ZEROED or no `flags`.
  [[nodiscard]] Buffer allocate_pages(std::uint64_t size, std::uint32_t flags);

  /// Takes over what the driver has mapped.
  [[nodiscard]] Buffer adopt(const mfcard_memory& memory);

  [[nodiscard]] Buffer pinned_buffer(std::uint64_t size);

  /// The pinned_buffer() that may hold `address`. It stays valid while pinned_version() is the same.
  [[nodiscard]] Pinned pinned_near(const std::byte* address);
  [[nodiscard]] std::uint64_t pinned_version() const noexcept { return pinned_version_; }

  /// Returns an errno value. After 0, the card finds the bytes at `window` until unpin().
  [[nodiscard]] int pin(const Region& region, bool writable, std::uint64_t& window) noexcept;
  void unpin(std::uint64_t window) noexcept;

 private:
  struct Chunk;
  struct Share;
  struct PinnedOwner;

  [[nodiscard]] std::shared_ptr<Share> take_from(const std::shared_ptr<Chunk>& chunk, std::uint64_t size);

  const Place& place_;
  const std::unique_ptr<Port> port_;
  const std::uint32_t forks_ = detail::fork_count();
  const std::uint64_t page_size_;

  std::mutex chunks_mutex_;  // Guards chunks_, and the free extents of each.
  std::vector<std::weak_ptr<Chunk>> chunks_;

  SpinLock pinned_lock_;  // Guards pinned_.
  std::map<const std::byte*, Pinned> pinned_;
  std::atomic<std::uint64_t> pinned_version_{0};
};

}  // namespace memferry::card
