#include "move/device/memory_pool.hpp"

#include <algorithm>

#include "move/device/driver.hpp"

namespace memferry::device {
namespace {

// Bounds the search for a block.
constexpr std::size_t kMostIdleBlocks = 1024;

// The work that holds a block back might be waiting for the caller.
constexpr auto kWaitForRoom = std::chrono::seconds(10);

}  // namespace

MemoryPool::Block MemoryPool::take(std::uint64_t size) {
  const std::uint64_t rounded = Buffer::footprint(size);
  const Deadline deadline = Clock::now() + kWaitForRoom;
  while (true) {
    const std::uint32_t held = held_back_;
    if (void* memory = try_take(rounded)) return {memory, rounded};
    if (use().idle != 0) {
      trim();
    } else if (held != 0 && Clock::now() < deadline) {
      park(held_back_, held, deadline);
    } else {
      break;
    }
  }
  throw Error(ErrorKind::out_of_memory,
              "cannot take " + format_size(size) + " of " + place_.name + ", which holds " +
                  format_size(place_.capacity) + " and has given memferry " + format_size(use().used) +
                  "; free some, or stream the data in tiles",
              ENOMEM);
}

void* MemoryPool::try_take(std::uint64_t size) {
  std::unique_lock lock(mutex_);
  const auto found =
      std::find_if(idle_.rbegin(), idle_.rend(), [&](Block idle) { return idle.size == size; });
  if (found != idle_.rend()) {
    void* memory = found->memory;
    idle_.erase(std::next(found).base());
    use_.idle -= size;
    use_.used += size;
    return memory;
  }
  // Some drivers promise more than they have.
  if (use_.used + use_.idle + size > place_.capacity) return nullptr;
  lock.unlock();
  void* memory = context_.allocate(size);
  lock.lock();
  if (memory != nullptr) use_.used += size;
  return memory;
}

void MemoryPool::give_back(Block block, bool unused) noexcept {
  const Busy busy;
  std::unique_lock lock(mutex_);
  use_.used -= block.size;
  const std::uint64_t limit = std::max(kIdleFloor, use_.used);
  const bool kept = unused && block.size <= limit;
  if (kept) {
    use_.idle += block.size;
    idle_.push_back(block);
  }
  lock.unlock();
  if (!kept && !exiting()) context_.free(block.memory);
  shrink_to(limit);
  --held_back_;
  wake(held_back_);
}

void MemoryPool::shrink_to(std::uint64_t idle_bytes) noexcept {
  const Busy busy;
  std::unique_lock lock(mutex_);
  while (use_.idle > idle_bytes || idle_.size() > kMostIdleBlocks) {
    const Block oldest = idle_.front();
    idle_.pop_front();
    use_.idle -= oldest.size;
    lock.unlock();
    if (!exiting()) context_.free(oldest.memory);
    lock.lock();
  }
}

DeviceMemory MemoryPool::use() const {
  const std::lock_guard lock(mutex_);
  return use_;
}

}  // namespace memferry::device
