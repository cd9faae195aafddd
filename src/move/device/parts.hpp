#pragma once

#include <array>
#include <map>

#include "move/device/memory_pool.hpp"
#include "move/device/stage_ring.hpp"

namespace memferry::device {

class Allocation;

/// The ranges that memferry has pinned for one context. A pinned Buffer shares it, and may outlive the
/// Device.
struct PinnedRanges {
  std::mutex mutex;  // Guards the rest.
  std::map<const std::byte*, std::uint64_t> sizes;
  std::uint64_t total = 0;

  [[nodiscard]] bool hold(std::span<const std::byte> bytes);
};

/// What the shared code keeps for each Device.
struct Device::Parts {
  Parts(Device& device, std::unique_ptr<Context> opened);

  const std::unique_ptr<Context> context;
  const std::array<std::unique_ptr<Queue>, 3> queues;  // By Lane.
  const std::shared_ptr<PinnedRanges> pinned = std::make_shared<PinnedRanges>();
  MemoryPool pool;
  StageRing uploads, downloads;

  std::mutex mutex;
  std::map<void*, std::weak_ptr<Allocation>> allocations;  // Guarded by mutex.

  std::mutex build_mutex;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<const Kernel>> kernels;  // Guarded by it.
};

/// The memory node nearest to a device, or else the caller's.
[[nodiscard]] const Place& host_near(const DeviceInfo& info);

/// The most that one device's two rings pin together: $MEMFERRY_STAGING, or 64 MiB.
[[nodiscard]] std::uint64_t staging_limit();

}  // namespace memferry::device
