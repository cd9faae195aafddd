// The pool behind Task's operator new. Each worker keeps free blocks of a few sizes, and trades them in
// batches, since one worker often frees what another allocates.
#pragma once

#include <array>
#include <cstddef>
#include <new>
#include <utility>

namespace memferry::tasks {

class TaskMemory {
 public:
  static constexpr std::size_t kUnit = 64, kSizes = 4, kLargest = kUnit * kSizes;

  struct Block {
    Block* next;
  };

  TaskMemory() = default;
  TaskMemory(const TaskMemory&) = delete;
  TaskMemory& operator=(const TaskMemory&) = delete;
  ~TaskMemory();

  /// Requires, as does give(): 0 < size <= kLargest.
  [[nodiscard]] void* take(std::size_t size) {
    Shelf& shelf = shelves_[kind_of(size)];
    if (shelf.loose == nullptr) return restock_and_take(size);
    --shelf.count;
    return std::exchange(shelf.loose, shelf.loose->next);
  }

  void give(void* memory, std::size_t size) noexcept {
    Shelf& shelf = shelves_[kind_of(size)];
    shelf.loose = new (memory) Block{shelf.loose};
    if (++shelf.count > kBlocksInBatch) close_batch(size);
  }

 private:
  static constexpr std::size_t kBlocksInBatch = 64;
  static std::size_t kind_of(std::size_t size) noexcept { return (size - 1) / kUnit; }
  [[gnu::noinline]] void* restock_and_take(std::size_t size);
  [[gnu::noinline]] void close_batch(std::size_t size) noexcept;

  struct Shelf {
    Block* loose = nullptr;
    std::size_t count = 0;
    Block* batch = nullptr;  // Held back, so that a worker at the boundary does not trade at each call.
  };
  std::array<Shelf, kSizes> shelves_;
};

}  // namespace memferry::tasks
