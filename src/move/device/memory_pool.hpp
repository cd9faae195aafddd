#pragma once

#include <deque>
#include <mutex>

#include "move/device/backend.hpp"

namespace memferry::device {

/// Keeps freed device memory for reuse, since a driver is slow to allocate and may stop the device to free.
/// Idle bytes never exceed the larger of kIdleFloor and the bytes in use, and all go before a request fails.
/// Any thread may call any member.
class MemoryPool {
 public:
  static constexpr std::uint64_t kIdleFloor = 256 * MiB;

  struct Block {
    void* memory;
    std::uint64_t size;
  };

  MemoryPool(Context& context, const Place& place) : context_(context), place_(place) {}
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  ~MemoryPool() { trim(); }

  /// At least `size` bytes. On a full device it waits for blocks that are held back, and then throws.
  [[nodiscard]] Block take(std::uint64_t size);

  /// Announces a give_back(), which follows when the work queued on the block has ended.
  void hold_back() noexcept { ++held_back_; }

  /// A block that is not known to be `unused` goes to the driver, which knows.
  void give_back(Block block, bool unused) noexcept;

  void trim() noexcept { shrink_to(0); }
  [[nodiscard]] DeviceMemory use() const;

 private:
  [[nodiscard]] void* try_take(std::uint64_t size);
  void shrink_to(std::uint64_t idle_bytes) noexcept;

  Context& context_;
  const Place& place_;
  ParkWord held_back_{0};
  mutable std::mutex mutex_;  // Guards the rest.
  std::deque<Block> idle_;    // Oldest first.
  DeviceMemory use_;
};

}  // namespace memferry::device
