/// The result of a task, which Scheduler::spawn returns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <new>
#include <optional>
#include <type_traits>
#include <utility>
#include <variant>

#include "memferry/base/detail/fork.hpp"
#include "memferry/base/park.hpp"

namespace memferry {

/// A worker that is free takes the waiting task of the highest priority. No task is interrupted.
enum class Priority : std::uint8_t { low, normal, high };

namespace detail {

struct Domain;

/// What a scheduler's queues hold. Its memory comes from a pool, whatever PlaceGuard is in force.
struct Task {
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  /// Does the work, or fails with `refusal` if that is not null. The task may be gone afterwards.
  virtual void run(const std::exception_ptr* refusal) noexcept = 0;

  static void* operator new(std::size_t size);
  static void* operator new(std::size_t size, std::align_val_t alignment);
  static void operator delete(void* memory, std::size_t size) noexcept;
  static void operator delete(void* memory, std::align_val_t alignment) noexcept;

  Task* before = nullptr;
  Task* after = nullptr;
  Domain* domain = nullptr;
  Priority priority = Priority::normal;
  bool is_fiber = false;
  bool dispensable = false;  ///< Whether to refuse it at once if stacks run short.
};

/// A task that nobody waits for.
template <class Work>
class Posted final : public Task {
 public:
  explicit Posted(const Work& work) : work_(work) {}
  explicit Posted(Work&& work) : work_(std::move(work)) {}

  // NOLINTNEXTLINE(bugprone-exception-escape): as with std::thread, that ends the process.
  void run(const std::exception_ptr* refusal) noexcept override {
    if (refusal != nullptr) std::rethrow_exception(*refusal);
    std::invoke(work_);
    delete this;
  }

 private:
  Work work_;
};

/// A task that a Future shares. Whichever of the two lets go last deletes it.
class Joinable : public Task {
 public:
  [[nodiscard]] bool done() const noexcept { return (state_.load(std::memory_order_acquire) & kDone) != 0; }

  bool wait(Deadline deadline) {
    if (left_in_parent()) throw_left_in_parent();
    return join(deadline);
  }

  /// A task that a fork left behind may be halfway through changing its captures, so they are left alone.
  void wait_and_delete() noexcept {
    if (done() || (!left_in_parent() && join(kNever))) delete this;
  }

  void detach() noexcept;

 protected:
  void finish() noexcept {
    const ParkWord& word = state_;
    const std::uint32_t state = state_.fetch_add(kDone, std::memory_order_acq_rel);
    if ((state & kDetached) != 0) {
      delete this;
    } else if ((state & kAwaited) != 0) {
      wake(word);
    }
  }

 private:
  [[nodiscard]] bool left_in_parent() const noexcept {
    return forks_ != static_cast<std::uint8_t>(fork_count());
  }
  [[noreturn]] static void throw_left_in_parent();
  bool join(Deadline deadline);
  bool park_until(Deadline deadline);

  enum : std::uint32_t { kDone = 1, kAwaited = 2, kDetached = 4 };
  std::uint8_t forks_ = static_cast<std::uint8_t>(fork_count());
  ParkWord state_{0};

 public:
  std::exception_ptr error;
};

template <class T>
struct TaskResult : Joinable {
  std::optional<std::conditional_t<std::is_void_v<T>, std::monostate, T>> value;
};

template <class T, class Work>
class Spawned final : public TaskResult<T> {
 public:
  explicit Spawned(const Work& work) : work_(work) {}
  explicit Spawned(Work&& work) : work_(std::move(work)) {}

  void run(const std::exception_ptr* refusal) noexcept override {
    try {
      if (refusal != nullptr) {
        this->error = *refusal;
      } else if constexpr (std::is_void_v<T>) {
        std::invoke(*work_);  // NOLINT(bugprone-unchecked-optional-access): a task runs once.
      } else {
        this->value.emplace(std::invoke(*work_));  // NOLINT(bugprone-unchecked-optional-access)
      }
    } catch (...) {
      this->error = std::current_exception();
    }
    work_.reset();
    this->finish();
  }

 private:
  std::optional<Work> work_;
};

[[noreturn]] void throw_empty_future();

}  // namespace detail

/// A task's value or exception. A thread that waits for it sleeps, and a task that does frees its worker.
/// Any number of threads and tasks may call the const members at once.
///
/// A task may refer to its spawner's variables, so a Future waits when it is destroyed or assigned to, as
/// std::jthread does. It then drops the task's exception. In a forked child, a task that had not ended
/// never will: waiting for it throws ErrorKind::cancelled, and the destructor does not wait.
template <class T>
class [[nodiscard]] Future {
 public:
  Future() = default;
  Future(Future&& other) noexcept : task_(std::exchange(other.task_, nullptr)) {}
  Future& operator=(Future&& other) noexcept {
    const Future old(std::exchange(task_, std::exchange(other.task_, nullptr)));
    return *this;
  }
  ~Future() {
    if (task_ != nullptr) task_->wait_and_delete();
  }

  /// False for a Future that is new or moved from, and after get() or detach(). Waiting for it throws.
  [[nodiscard]] bool valid() const noexcept { return task_ != nullptr; }

  /// Whether the task has ended, and what it captured is destroyed. Never waits.
  [[nodiscard]] bool done() const { return task().done(); }

  /// Returns false if `deadline` came first. Does not throw the task's exception.
  bool wait(Deadline deadline = kNever) const { return done() || task_->wait(deadline); }

  /// Waits, and then returns the task's value or throws its exception.
  T get() {
    wait();
    const Future last(std::exchange(task_, nullptr));
    if (last.task_->error) std::rethrow_exception(last.task_->error);
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a task with no error has a value.
    if constexpr (!std::is_void_v<T>) return std::move(*last.task_->value);
  }

  /// Lets the task go on alone. Its value or exception is dropped.
  void detach() noexcept {
    if (task_ != nullptr) std::exchange(task_, nullptr)->detach();
  }

 private:
  friend class Scheduler;
  explicit Future(detail::TaskResult<T>* task) noexcept : task_(task) {}

  [[nodiscard]] detail::TaskResult<T>& task() const {
    if (task_ == nullptr) detail::throw_empty_future();
    return *task_;
  }

  detail::TaskResult<T>* task_ = nullptr;
};

}  // namespace memferry
