#include "tasks/task_memory.hpp"

#include <mutex>
#include <utility>

#include "base/process.hpp"
#include "tasks/crew.hpp"

namespace memferry {
namespace tasks {
namespace {

using Block = TaskMemory::Block;

constexpr std::size_t kBatchesKept = 256;

// A pool would hide a use after free from the sanitizer.
#if defined(__SANITIZE_ADDRESS__)
constexpr std::size_t kLargestPooled = 0;
#else
constexpr std::size_t kLargestPooled = TaskMemory::kLargest;
#endif

void free_blocks(Block* block) noexcept {
  while (block != nullptr) ::operator delete(std::exchange(block, block->next));
}

class Depot {
 public:
  Block* take() noexcept {
    const std::lock_guard lock(lock_);
    return count_ == 0 ? nullptr : batches_[--count_];
  }

  void give(Block* batch) noexcept {
    {
      const std::lock_guard lock(lock_);
      if (count_ < kBatchesKept) batches_[count_++] = std::exchange(batch, nullptr);
    }
    free_blocks(batch);
  }

 private:
  SpinLock lock_;
  std::size_t count_ = 0;
  std::array<Block*, kBatchesKept> batches_{};
};

struct SharedMemory {
  std::array<Depot, TaskMemory::kSizes> depots;
  SpinLock lock;  // Guards `of_plain_threads`.
  TaskMemory of_plain_threads;
};

SharedMemory& shared_memory() {
  static PerProcess<SharedMemory> shared;
  const Unguarded unguarded;
  return shared.get();
}

[[gnu::noinline]] void* take_slowly(std::size_t size) {
  const Unguarded unguarded;
  if (size > kLargestPooled) return ::operator new(size);
  SharedMemory& shared = shared_memory();
  const std::lock_guard lock(shared.lock);
  return shared.of_plain_threads.take(size);
}

[[gnu::noinline]] void give_slowly(void* memory, std::size_t size) noexcept {
  if (size > kLargestPooled) return ::operator delete(memory);
  SharedMemory& shared = shared_memory();
  const std::lock_guard lock(shared.lock);
  shared.of_plain_threads.give(memory, size);
}

}  // namespace

TaskMemory::~TaskMemory() {
  for (const Shelf& shelf : shelves_) {
    free_blocks(shelf.loose);
    free_blocks(shelf.batch);
  }
}

void* TaskMemory::restock_and_take(std::size_t size) {
  const Unguarded unguarded;
  Shelf& shelf = shelves_[kind_of(size)];
  shelf.loose = std::exchange(shelf.batch, nullptr);
  if (shelf.loose == nullptr) shelf.loose = shared_memory().depots[kind_of(size)].take();
  if (shelf.loose == nullptr) return ::operator new(round_up(size, kUnit));
  shelf.count = kBlocksInBatch - 1;
  return std::exchange(shelf.loose, shelf.loose->next);
}

void TaskMemory::close_batch(std::size_t size) noexcept {
  Shelf& shelf = shelves_[kind_of(size)];
  if (shelf.batch != nullptr) shared_memory().depots[kind_of(size)].give(shelf.batch);
  shelf.batch = std::exchange(shelf.loose->next, nullptr);
  shelf.count = 1;
}

}  // namespace tasks

[[gnu::noinline]] void* detail::Task::operator new(std::size_t size) {
  tasks::Worker* worker = tasks::worker_at_entry;
  return worker != nullptr && size <= tasks::kLargestPooled ? worker->memory.take(size)
                                                            : tasks::take_slowly(size);
}

[[gnu::noinline]] void detail::Task::operator delete(void* memory, std::size_t size) noexcept {
  tasks::Worker* worker = tasks::worker_at_entry;
  worker != nullptr&& size <= tasks::kLargestPooled ? worker->memory.give(memory, size)
                                                    : tasks::give_slowly(memory, size);
}

void* detail::Task::operator new(std::size_t size, std::align_val_t alignment) {
  const tasks::Unguarded unguarded;
  return ::operator new(size, alignment);
}

void detail::Task::operator delete(void* memory, std::align_val_t alignment) noexcept {
  ::operator delete(memory, alignment);
}

}  // namespace memferry
