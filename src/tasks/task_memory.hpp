// The pool behind Task's operator new. Each worker keeps free blocks of a few sizes, and trades them in
// batches, since one worker often frees what another allocates.
#pragma once

#include <array>
#include <cstddef>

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
  [[nodiscard]] void* take(std::size_t size);
  void give(void* memory, std::size_t size) noexcept;

 private:
  struct Shelf {
    Block* loose = nullptr;
    std::size_t count = 0;
    Block* batch = nullptr;  // Held back, so that a worker at the boundary does not trade at each call.
  };
  std::array<Shelf, kSizes> shelves_;
};

}  // namespace memferry::tasks
