#pragma once

#include <mutex>
#include <vector>

#include "move/device/driver.hpp"

namespace memferry::device {

/// The handle of a Region on a device. An allocation has only one, however often it is wrapped, so that the
/// Mover and the Cache can tell when regions overlap.
class Allocation {
 public:
  /// A block of the device's pool, which goes back there.
  [[nodiscard]] static std::shared_ptr<Allocation> adopt(std::shared_ptr<Device> device, void* memory,
                                                         std::uint64_t size);

  /// The one that is known for that memory, or else a new one that frees nothing.
  [[nodiscard]] static std::shared_ptr<Allocation> wrap(std::shared_ptr<Device> device,
                                                        const Foreign& foreign);

  /// Requires a region on a device, with a handle.
  [[nodiscard]] static Allocation& of(const Region& region) noexcept {
    return *static_cast<Allocation*>(region.handle);
  }

  Allocation(std::shared_ptr<Device> device, void* memory) : device_(std::move(device)), memory_(memory) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  [[nodiscard]] const std::shared_ptr<Device>& device() const noexcept { return device_; }
  [[nodiscard]] void* memory() const noexcept { return memory_; }

  /// A copy to or from it makes its direction's ring pin no more than this, or than one chunk.
  std::atomic<std::uint64_t> staging_budget{UINT64_MAX};

  void note_user(DeviceQueue queue);
  [[nodiscard]] bool has_users() const;

  /// Calls `done` once the work that is now on the noted queues has ended: here, if there are none.
  void after_users(const Done& done) const noexcept;
  void forget_users() noexcept;

 private:
  struct User {
    DeviceQueue queue;
    std::shared_ptr<const void> retained;
  };

  const std::shared_ptr<Device> device_;
  void* const memory_;
  std::uint64_t pooled_size_ = 0;  // 0 if the memory is the program's.
  std::shared_ptr<const void> retained_;
  mutable std::atomic<bool> may_be_in_use_{false};  // Whether a user's queue could not be marked.
  mutable std::mutex mutex_;
  std::vector<User> users_;  // Guarded by mutex_.
};

/// Calls `done` once the work that is now on a queue of the program's has ended. If it throws, it does not.
void after_queue(Device& device, DeviceQueue queue, const Done& done);

/// An owner for a consumer. When it goes, it waits out the queues that use `region`, and forgets them. So a
/// copy that keeps the region for longer does not make its reuse wait for their later work.
[[nodiscard]] std::shared_ptr<const void> lease(Region region);

}  // namespace memferry::device
