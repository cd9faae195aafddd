#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/brief_mutex.hpp"
#include "base/fork_gate.hpp"
#include "memferry/memory/buffer.hpp"

namespace memferry {

/// What migration can change of a Buffer at a node. It is part of that Buffer's owner.
struct detail::Whereabouts {
  /// host_place() while the pages may lie at several.
  std::atomic<const Place*> place;

  /// Whether any page, or its policy, may have left the place that it was taken from.
  std::atomic<bool> migrated{false};
};

using detail::Whereabouts;

/// Finds the Buffer behind an address, without keeping it alive.
class AddressBook {
 public:
  /// A forked child inherits it whole, as it does the buffers.
  static AddressBook& shared() {
    static auto* const book = [] {
      lock_across_fork([] { shared().mutex_.lock(); }, [] { shared().mutex_.unlock(); },
                       [] { shared().mutex_.unlock(); });
      return new AddressBook;
    }();
    return *book;
  }

  void add(const std::byte* data, const Region& region, Whereabouts* whereabouts = nullptr) {
    const std::lock_guard lock(mutex_);
    auto next = std::next(
        buffers_.insert_or_assign(data, Known{region.borrow(0, region.size), region.owner, whereabouts})
            .first);
    // Whatever began within these addresses is dead, and would hide the new buffer.
    while (next != buffers_.end() && next->first < data + region.size) next = buffers_.erase(next);
    if (buffers_.size() < sweep_at_) return;
    std::erase_if(buffers_, [](const auto& buffer) { return buffer.second.owner.expired(); });
    sweep_at_ = 2 * buffers_.size() + kLeastSweep;
  }

  [[nodiscard]] std::optional<Region> find(std::span<const std::byte> bytes) {
    const std::lock_guard lock(mutex_);
    const auto after = buffers_.upper_bound(bytes.data());
    if (after == buffers_.begin()) return std::nullopt;
    const auto& [data, buffer] = *std::prev(after);
    const auto start =
        reinterpret_cast<std::uintptr_t>(bytes.data()) - reinterpret_cast<std::uintptr_t>(data);
    if (start + bytes.size() > buffer.region.size) return std::nullopt;
    Region part = buffer.region.borrow(start, bytes.size());
    part.owner = buffer.owner.lock();
    if (!part.owner) return std::nullopt;
    if (buffer.whereabouts != nullptr) part.place = buffer.whereabouts->place;
    return part;
  }

  /// Notes that `pages` are about to leave for `place`. Returns the buffers that will be all there if
  /// they arrive.
  [[nodiscard]] std::vector<std::shared_ptr<Whereabouts>> note_departure(std::span<const std::byte> pages,
                                                                         const Place& place) {
    // A last owner must not go under the lock.
    std::vector<std::shared_ptr<Whereabouts>> whole, partial;
    const std::byte* const end = pages.data() + pages.size();
    const std::lock_guard lock(mutex_);
    auto at = buffers_.upper_bound(pages.data());
    if (at != buffers_.begin()) --at;
    for (; at != buffers_.end() && at->first < end; ++at) {
      const auto& [data, buffer] = *at;
      if (buffer.whereabouts == nullptr || data + buffer.region.size <= pages.data()) continue;
      const auto owner = buffer.owner.lock();
      if (!owner) continue;
      const bool covered = data >= pages.data() && data + buffer.region.size <= end;
      (covered ? whole : partial).emplace_back(owner, buffer.whereabouts);
      if (buffer.whereabouts->place == &place) continue;
      any_migrated_ = true;
      buffer.whereabouts->migrated = true;
      buffer.whereabouts->place = &host_place();
    }
    return whole;
  }

  /// Whether a Region of some Buffer may name a place that its bytes have left.
  [[nodiscard]] bool any_migrated() const noexcept { return any_migrated_; }

 private:
  static constexpr std::size_t kLeastSweep = 256;

  struct Known {
    Region region;
    std::weak_ptr<const void> owner;
    Whereabouts* whereabouts = nullptr;  // Valid while the owner lives.
  };

  std::atomic<bool> any_migrated_{false};
  BriefMutex mutex_;  // Guards the rest.
  std::map<const std::byte*, Known> buffers_;
  std::size_t sweep_at_ = kLeastSweep;
};

}  // namespace memferry
