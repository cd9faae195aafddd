#include "tasks/task_memory.hpp"

#include <mutex>
#include <utility>

#include "base/process.hpp"
#include "tasks/crew.hpp"

namespace memferry {
namespace tasks {
namespace {

using Block = TaskMemory::Block;

constexpr std::size_t kBlocksInBatch = 64, kBatchesKept = 256;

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

}  // namespace

TaskMemory::~TaskMemory() {
  for (const Shelf& shelf : shelves_) {
    free_blocks(shelf.loose);
    free_blocks(shelf.batch);
  }
}

void* TaskMemory::take(std::size_t size) {
  const std::size_t kind = (size - 1) / kUnit;
  Shelf& shelf = shelves_[kind];
  if (shelf.loose == nullptr) [[unlikely]] {
    const Unguarded unguarded;
    shelf.loose = std::exchange(shelf.batch, nullptr);
    if (shelf.loose == nullptr) shelf.loose = shared_memory().depots[kind].take();
    if (shelf.loose == nullptr) return ::operator new((kind + 1) * kUnit);
    shelf.count = kBlocksInBatch;
  }
  --shelf.count;
  return std::exchange(shelf.loose, shelf.loose->next);
}

void TaskMemory::give(void* memory, std::size_t size) noexcept {
  const std::size_t kind = (size - 1) / kUnit;
  Shelf& shelf = shelves_[kind];
  if (shelf.count == kBlocksInBatch) [[unlikely]] {
    if (shelf.batch != nullptr) shared_memory().depots[kind].give(shelf.batch);
    shelf.batch = std::exchange(shelf.loose, nullptr);
    shelf.count = 0;
  }
  shelf.loose = new (memory) Block{shelf.loose};
  ++shelf.count;
}

}  // namespace tasks

void* detail::Task::operator new(std::size_t size) {
  if (size > tasks::kLargestPooled) {
    const tasks::Unguarded unguarded;
    return ::operator new(size);
  }
  if (tasks::Worker* worker = tasks::this_worker()) return worker->memory.take(size);
  auto& shared = tasks::shared_memory();
  const std::lock_guard lock(shared.lock);
  return shared.of_plain_threads.take(size);
}

void detail::Task::operator delete(void* memory, std::size_t size) noexcept {
  if (size > tasks::kLargestPooled) return ::operator delete(memory);
  if (tasks::Worker* worker = tasks::this_worker()) return worker->memory.give(memory, size);
  auto& shared = tasks::shared_memory();
  const std::lock_guard lock(shared.lock);
  shared.of_plain_threads.give(memory, size);
}

void* detail::Task::operator new(std::size_t size, std::align_val_t alignment) {
  const tasks::Unguarded unguarded;
  return ::operator new(size, alignment);
}

void detail::Task::operator delete(void* memory, std::align_val_t alignment) noexcept {
  ::operator delete(memory, alignment);
}

}  // namespace memferry
