#include "move/device/allocation.hpp"

#include <algorithm>

#include "move/device/parts.hpp"
#include "move/device/watcher.hpp"
#include "move/parts.hpp"

namespace memferry::device {

std::shared_ptr<Allocation> Allocation::adopt(std::shared_ptr<Device> device, void* memory,
                                              std::uint64_t size) {
  Device::Parts& parts = device->parts();
  auto allocation = std::make_shared<Allocation>(std::move(device), memory);
  allocation->pooled_size_ = size;
  const std::lock_guard lock(parts.mutex);
  parts.allocations[memory] = allocation;
  return allocation;
}

std::shared_ptr<Allocation> Allocation::wrap(std::shared_ptr<Device> device, const Foreign& foreign) {
  Device::Parts& parts = device->parts();
  const std::lock_guard lock(parts.mutex);
  std::weak_ptr<Allocation>& entry = parts.allocations[foreign.memory];
  if (auto known = entry.lock()) return known;
  auto allocation = std::make_shared<Allocation>(std::move(device), foreign.memory);
  allocation->retained_ = foreign.retained;
  entry = allocation;
  return allocation;
}

// NOLINTNEXTLINE(bugprone-exception-escape): parts() throws only where can_release() is false.
Allocation::~Allocation() {
  if (!can_release(device_->api())) return;
  Device::Parts& parts = device_->parts();
  std::unique_lock lock(parts.mutex);
  const auto entry = parts.allocations.find(memory_);
  if (entry != parts.allocations.end() && entry->second.expired()) parts.allocations.erase(entry);
  lock.unlock();
  if (pooled_size_ == 0) return;
  parts.pool.hold_back();
  after_users([device = device_, block = MemoryPool::Block{memory_, pooled_size_},
               unsure = may_be_in_use_.load()](const Result& error) {
    device->parts().pool.give_back(block, !error && !unsure);
  });
}

void Allocation::note_user(DeviceQueue queue) {
  constexpr std::uintptr_t kStreamOfThisThread = 2;
  // Another thread may be the one to let go of the memory.
  if (device_->api() == Api::cuda && reinterpret_cast<std::uintptr_t>(queue.handle) == kStreamOfThisThread) {
    queue = DeviceQueue::all();
  }
  std::shared_ptr<const void> retained = device_->context().retain(queue);
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(users_, queue, &User::queue) == 0) users_.push_back({queue, std::move(retained)});
}

bool Allocation::has_users() const {
  const std::lock_guard lock(mutex_);
  return !users_.empty();
}

void Allocation::after_users(const Done& done) const noexcept {
  std::unique_lock lock(mutex_);
  const std::vector<User> users = users_;
  lock.unlock();
  if (users.empty()) return done(std::nullopt);
  const Done all = detail::join(users.size(), done);
  for (const User& user : users) {
    try {
      after_queue(*device_, user.queue, all);
    } catch (const Error& error) {
      may_be_in_use_ = true;
      all(error);
    }
  }
}

void Allocation::forget_users() noexcept {
  const std::lock_guard lock(mutex_);
  users_.clear();
}

void after_queue(Device& device, DeviceQueue queue, const Done& done) {
  std::unique_ptr<Marker> marker = device.context().mark(queue);
  if (marker->reached()) return done(marker->wait());
  watch({&device, queue.handle}, std::move(marker), done);
}

std::shared_ptr<const void> lease(Region region) {
  const auto end = [](const Region* leased) {
    const std::unique_ptr<const Region> last(leased);
    Allocation& allocation = Allocation::of(*last);
    if (!can_release(allocation.device()->api())) return;
    allocation.after_users([owner = last->owner](const Result&) {});
    allocation.forget_users();
  };
  return std::shared_ptr<const Region>(new Region(std::move(region)), end);
}

}  // namespace memferry::device
