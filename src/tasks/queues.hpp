// Where tasks wait for a worker.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/spin.hpp"
#include "memferry/tasks/future.hpp"
#include "tasks/unguarded.hpp"

namespace memferry::tasks {

using detail::Task;

/// Two cache lines, since CPUs fetch them in pairs.
inline constexpr std::size_t kApart = 128;

/// Adds to a counter that only one thread writes.
template <class T>
void bump(std::atomic<T>& counter) noexcept {
  counter.store(counter.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

/// A list through the `before` and `after` of its items, which are null outside it.
template <class Item>
class List {
 public:
  [[nodiscard]] Item* front() const noexcept { return front_; }
  [[nodiscard]] bool holds(const Item& item) const noexcept {
    return item.before != nullptr || front_ == &item;
  }

  void push_back(Item& item) noexcept {
    item.before = back_;
    (back_ != nullptr ? back_->after : front_) = &item;
    back_ = &item;
  }

  void erase(Item& item) noexcept {
    (item.before != nullptr ? item.before->after : front_) = item.after;
    (item.after != nullptr ? item.after->before : back_) = item.before;
    item.before = item.after = nullptr;
  }

 private:
  Item* front_ = nullptr;
  Item* back_ = nullptr;
};

/// First in, first out, for any thread. It never allocates.
class alignas(64) Fifo {
 public:
  [[nodiscard]] bool empty() const noexcept { return empty_.load(std::memory_order_relaxed); }

  void push(Task& task) noexcept {
    const std::lock_guard lock(lock_);
    tasks_.push_back(task);
    empty_.store(false, std::memory_order_relaxed);
  }

  Task* pop() noexcept {
    if (empty()) return nullptr;
    const std::lock_guard lock(lock_);
    Task* task = tasks_.front();
    if (task != nullptr) erase(*task);
    return task;
  }

  /// Whether it was still here. Requires: it is in no other Fifo.
  bool take_back(Task& task) noexcept {
    if (empty()) return false;
    const std::lock_guard lock(lock_);
    if (!tasks_.holds(task)) return false;
    erase(task);
    return true;
  }

 private:
  void erase(Task& task) noexcept {
    tasks_.erase(task);
    empty_.store(tasks_.front() == nullptr, std::memory_order_relaxed);
  }

  SpinLock lock_;
  std::atomic<bool> empty_{true};
  List<Task> tasks_;
};

/// Chase and Lev's deque. Its owner pushes and pops the newest, and any thread steals the oldest.
class Deque {
 public:
  Deque() { grow(0, 0); }

  [[nodiscard]] bool empty() const noexcept {
    return top_.load(std::memory_order_relaxed) >= bottom_.load(std::memory_order_relaxed);
  }

  void push(Task& task) {
    const std::int64_t bottom = bottom_.load(std::memory_order_relaxed);
    if (bottom >= full_at_) make_room(bottom);
    slot(bottom).store(&task, std::memory_order_relaxed);
    bump(pushes_);
    bottom_.store(bottom + 1, std::memory_order_release);
  }

  Task* pop() noexcept {
    const std::int64_t last = bottom_.load(std::memory_order_relaxed) - 1;
    std::int64_t top = top_.load(std::memory_order_relaxed);
    Task* task = slot(last).load(std::memory_order_relaxed);
    if (top < last) {
      bottom_.store(last, std::memory_order_release);
      full_fence();
      top = top_.load(std::memory_order_relaxed);
      if (top < last) return task;
      bottom_.store(last + 1, std::memory_order_release);
    }
    // A thief may be after the only one, so it is taken as a thief would.
    return top == last && top_.compare_exchange_strong(top, top + 1) ? task : nullptr;
  }

  /// Pops `task` if it is the newest.
  bool take_back(const Task& task) noexcept {
    const std::int64_t last = bottom_.load(std::memory_order_relaxed) - 1;
    return slot(last).load(std::memory_order_relaxed) == &task && pop() != nullptr;
  }

  /// Whether the only task is taken back within a moment. One that its spawner joins
  /// at once costs far more to steal than to run.
  [[nodiscard]] bool churns() const noexcept {
    constexpr int kMoment = 8;
    if (bottom_.load(std::memory_order_relaxed) - top_.load(std::memory_order_relaxed) != 1) return false;
    const std::uint32_t pushes = pushes_.load(std::memory_order_relaxed);
    for (int turn = 0; turn < kMoment; ++turn) relax();
    const std::int64_t size = bottom_.load(std::memory_order_relaxed) - top_.load(std::memory_order_relaxed);
    return size < 1 || (size == 1 && pushes_.load(std::memory_order_relaxed) != pushes);
  }

  Task* steal() noexcept {
    while (!empty()) {
      std::int64_t top = top_.load(std::memory_order_acquire);
      full_fence();
      if (top >= bottom_.load(std::memory_order_acquire)) break;
      Task* task = (*ring_.load(std::memory_order_acquire))[top].load(std::memory_order_relaxed);
      if (top_.compare_exchange_strong(top, top + 1)) return task;
    }
    return nullptr;
  }

 private:
  struct Ring {
    std::atomic<Task*>& operator[](std::int64_t at) noexcept { return slots[at & (size - 1)]; }

    std::int64_t size;
    std::vector<std::atomic<Task*>> slots;
    std::unique_ptr<Ring> smaller;  // A thief may still be reading it.
  };

  std::atomic<Task*>& slot(std::int64_t at) noexcept { return slots_[at & mask_]; }

  [[gnu::noinline]] void make_room(std::int64_t bottom) {
    const std::int64_t top = top_.load(std::memory_order_acquire);
    if (bottom - top > largest_->size / 2) grow(top, bottom);
    full_at_ = top + largest_->size;
  }

  void grow(std::int64_t top, std::int64_t bottom) {
    const Unguarded unguarded;
    const std::int64_t size = largest_ ? 2 * largest_->size : 256;
    auto ring = std::make_unique<Ring>(Ring{size, std::vector<std::atomic<Task*>>(size)});
    for (; top < bottom; ++top) (*ring)[top].store(slot(top).load(), std::memory_order_relaxed);
    ring->smaller = std::move(largest_);
    largest_ = std::move(ring);
    slots_ = largest_->slots.data();
    mask_ = size - 1;
    ring_.store(largest_.get(), std::memory_order_release);
  }

  alignas(kApart) std::atomic<std::int64_t> top_{0};
  std::atomic<Ring*> ring_{nullptr};
  alignas(kApart) std::atomic<std::int64_t> bottom_{0};
  std::atomic<std::uint32_t> pushes_{0};
  std::int64_t full_at_ = 0;
  std::unique_ptr<Ring> largest_;
  std::atomic<Task*>* slots_ = nullptr;  // Its slots and size, a load nearer.
  std::int64_t mask_ = 0;
};

}  // namespace memferry::tasks
