#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "tasks/crew.hpp"

namespace memferry::tasks {
namespace {

constexpr std::size_t kSparesPerWorker = 16;

// A task that forks is a plain thread in the child.
[[maybe_unused]] const int kLeaveCrewInChild = pthread_atfork(nullptr, nullptr, [] {
  if (std::exchange(worker_at_entry, nullptr) != nullptr) detail::set_thread_parker(nullptr);
});

Worker& worker_after_task() noexcept {
  Worker* worker = this_worker();
  // The task forked, and in the child it was the only thread.
  if (worker == nullptr) _exit(0);
  return *worker;
}

// What C and C++ keep in the thread though it belongs to the task. This leaves the thread clean for
// another task, and gives it all to whichever thread goes on with this one.
class StateSetAside {
 public:
  explicit StateSetAside(Worker& worker) noexcept
      : exceptions_(std::exchange(*worker.exceptions, {})), error_number_(*worker.error_number) {}

  void put_back(Worker& worker) const noexcept {
    *worker.exceptions = exceptions_;
    *worker.error_number = error_number_;
  }

 private:
  ExceptionGlobals exceptions_;
  int error_number_;
  Unguarded unguarded_;
};

}  // namespace

[[gnu::noinline]] Worker* this_worker() noexcept { return worker_at_entry; }

Worker::Worker(Crew& owner, unsigned number, Domain& of_group)
    : crew(owner),
      index(number),
      group(of_group),
      alone({number}),
      used_shelves_(shelves_.data(), &of_group == &owner.everyone() ? 1 : 2) {
  spares_.reserve(kSparesPerWorker);
}

[[gnu::noinline]] void Worker::work(detail::Parker& parker) {
  worker_at_entry = this;
  exceptions = reinterpret_cast<ExceptionGlobals*>(abi::__cxa_get_globals());
  error_number = &errno;
  while (true) {
    Task* task = first_task_ != nullptr ? std::exchange(first_task_, nullptr) : search();
    if (task == nullptr) break;
    if (Fiber& fiber = carrier_for(task); &fiber != &home_) {
      // Only tasks park through it: this stack has nothing to switch to.
      detail::set_thread_parker(&parker);
      switch_to(fiber, Fate::none);
      detail::set_thread_parker(nullptr);
    } else {
      first_task_ = nullptr;
      task->dispensable ? refuse(*task) : crew.without_stack.push(*task);
    }
  }
  worker_at_entry = nullptr;
}

void Worker::refuse(Task& task) noexcept {
  task.run(&crew.no_stack);
  bump(finished);
}

// The tasks that hold the stacks may be waiting for those that have none.
void Worker::give_up_on_stacks() noexcept {
  if (std::unique_ptr<Fiber> fiber = crew.take_fiber(run_tasks)) return crew.give_fiber(std::move(fiber));
  while (Task* task = crew.without_stack.pop()) refuse(*task);
}

// The life of every fiber. A spare one waits at the end of the outer loop.
[[gnu::noinline]] void Worker::run_tasks() noexcept {
  this_worker()->settle();
  while (true) {
    Worker* worker = this_worker();
    Fiber& self = *worker->running_;
    Task* task = std::exchange(worker->first_task_, nullptr);
    for (; task != nullptr && !task->is_fiber; task = worker->pick()) {
      self.domain = task->domain;
      self.priority = task->priority;
      task->run(nullptr);
      worker = &worker_after_task();
      bump(worker->finished);
    }
    worker->switch_to(worker->carrier_for(task), Fate::spare);
  }
}

// The fiber on which `task` runs: itself or a spare one. With no task or no stack, it is `home_`.
Fiber& Worker::carrier_for(Task* task) noexcept {
  if (task == nullptr) return home_;
  if (task->is_fiber) return static_cast<Fiber&>(*task);
  first_task_ = task;
  std::unique_ptr<Fiber> fiber;
  if (spares_.empty()) {
    fiber = crew.take_fiber(run_tasks);
  } else {
    fiber = std::move(spares_.back());
    spares_.pop_back();
  }
  return fiber ? *fiber.release() : home_;
}

Worker& Worker::switch_to(Fiber& fiber, Fate fate) noexcept {
  fate_ = fate;
  left_ = std::exchange(running_, &fiber);
  left_->context.switch_to(fiber.context);
  Worker& now_on = *this_worker();
  now_on.settle();
  return now_on;
}

// Until its registers are saved, no other worker may find the fiber that this one left.
void Worker::settle() noexcept {
  Fiber& left = *left_;
  switch (fate_) {
    case Fate::none:
      break;
    case Fate::spare:
      if (spares_.size() < kSparesPerWorker && crew.without_stack.empty()) {
        spares_.emplace_back(&left);
      } else {
        crew.give_fiber(std::unique_ptr<Fiber>(&left));
      }
      break;
    case Fate::suspended:
      left.resume();
      break;
    case Fate::queued:
      if (!deliver(left)) crew.share(left);
      break;
  }
}

void Fiber::resume() noexcept {
  if (!half_resumed.load(std::memory_order_acquire) && !half_resumed.exchange(true)) return;
  half_resumed.store(false, std::memory_order_relaxed);
  crew->requeue(*this);
}

void Worker::suspend() noexcept {
  const StateSetAside state(*this);
  state.put_back(switch_to(carrier_for(pick()), Fate::suspended));
}

void Worker::yield() noexcept {
  // A task that polls must not starve one that is queued behind a long task elsewhere.
  Task* other = pick(picks_ % 16 == 0);
  if (other == nullptr && (active() || running_->domain->workers.front() == index)) return;
  const StateSetAside state(*this);
  state.put_back(switch_to(carrier_for(other), Fate::queued));
}

bool Worker::run_nested(Task& task) noexcept {
  Fiber& fiber = *running_;
  const bool needed_elsewhere = crew.urgent.load(std::memory_order_relaxed) > 0 || !active();
  if (needed_elsewhere && detail::has_thread_parker()) return false;
  if (fiber.context.room() < crew.stack_size || !take_back(task)) return false;
  // If the child waits, the fiber must go on where both may run.
  Domain* const domain = fiber.domain;
  const Priority priority = fiber.priority;
  if (task.domain != domain && task.domain->workers.size() < domain->workers.size())
    fiber.domain = task.domain;
  fiber.priority = std::max(priority, task.priority);
  const StateSetAside state(*this);
  task.run(nullptr);
  fiber.domain = domain;
  fiber.priority = priority;
  Worker& worker = worker_after_task();
  state.put_back(worker);
  bump(worker.finished);
  return true;
}

}  // namespace memferry::tasks
