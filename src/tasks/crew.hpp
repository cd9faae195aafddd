// A Scheduler's running part: its workers and their queues.
//
// Tasks run one after another on a worker's current fiber. Only a task that has to wait keeps that fiber,
// and the worker goes on with another. A fiber that can go on is queued just as a new task is.
//
//   worker.cpp   running, waiting and yielding: all that switches stacks
//   picking.cpp  which queue a task goes to, and which task a worker takes
//   idling.cpp   searching, sleeping, and whom to wake
//   crew.cpp     the start, the end, and the spare fibers
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "memferry/tasks/scheduler.hpp"
#include "tasks/context.hpp"
#include "tasks/queues.hpp"
#include "tasks/seating.hpp"
#include "tasks/task_memory.hpp"

namespace memferry {

namespace tasks {

/// A lane for each priority, and one for woken fibers of normal priority. Those go before new tasks, or
/// every queued task would begin, and take a stack, before the first could end.
enum Lane : std::uint8_t { kLow, kNormal, kHigh, kWoken };

inline Lane lane_of(const Task& task) noexcept { return static_cast<Lane>(task.priority); }

}  // namespace tasks

/// The workers that may run a task: all, those of a place, or one.
struct detail::Domain {
  explicit Domain(std::vector<unsigned> members) : workers(std::move(members)) {}

  const std::vector<unsigned> workers;  ///< Ascending. If none is active, the first serves the queues.
  std::array<tasks::Fifo, 4> queues;    ///< What is not in a worker's own queues, by Lane.
};

namespace tasks {

using detail::Domain;
class Crew;

/// A stack. Its `domain` and `priority` are those of the task on it.
struct Fiber final : Task {
  Fiber() { is_fiber = true; }
  Fiber(Crew& owner, std::size_t stack_size, void (*entry)()) : crew(&owner), context(stack_size, entry) {
    is_fiber = true;
  }

  /// A worker switches to a fiber, and never calls it.
  void run(const std::exception_ptr*) noexcept override { std::terminate(); }

  /// Lets it go on from Worker::suspend(). Any thread may call it, once, even before the fiber has left.
  void resume() noexcept;

  Crew* crew = nullptr;
  Context context;

  /// Of the waker and the worker that the fiber leaves, the first sets this and the second queues the fiber.
  std::atomic<bool> half_resumed{false};
};

/// Where the C++ runtime keeps a thread's exceptions, as the Itanium ABI lays it out.
struct ExceptionGlobals {
  void* caught;
  unsigned uncaught;
};

/// Unless a member says otherwise, only the worker's own thread may call it. After a call that may
/// switch stacks, the caller may be on another worker.
class alignas(kApart) Worker {
 public:
  Worker(Crew& owner, unsigned number, Domain& of_group);

  /// The thread's whole life.
  void work(detail::Parker& parker);

  /// Sets the running fiber aside until its resume().
  void suspend() noexcept;

  /// Queues the running fiber and runs another task, if there is one.
  void yield() noexcept;

  /// Runs `task` on the caller's stack, if it is this worker's newest and nothing speaks against that.
  bool run_nested(Task& task) noexcept;

  /// Queues a new task where this worker takes it first, or else returns false.
  bool keep(Task& task);

  /// Queues a fiber as the next to run here, or else returns false.
  bool keep_next(Fiber& fiber) noexcept;

  /// Queues a task behind this worker's others, or else returns false. For any thread.
  bool deliver(Task& task) noexcept;

  /// Takes a task out of the queue that keep() chose, if it is still the newest.
  bool take_back(Task& task) noexcept;

  [[nodiscard]] bool others_wait() const noexcept;
  [[nodiscard]] Fiber& running() const noexcept { return *running_; }

  /// For any thread.
  [[nodiscard]] bool active() const noexcept;
  [[nodiscard]] bool asleep() const noexcept { return state_.load(std::memory_order_relaxed) == kAsleep; }
  [[nodiscard]] bool sees_work(bool counting_next) const noexcept;
  bool wake_up() noexcept;

  struct Victim {
    Worker* worker;
    unsigned shelves;                  ///< How many of its shelves this worker may take from.
    std::uint32_t handovers_seen = 0;  ///< Its `handovers_` at the last look.
  };

  // Fixed before the thread starts.
  Crew& crew;
  const unsigned index;
  Domain& group;
  Domain alone;
  std::vector<Domain*> domains;  ///< All that it is in, narrowest first.
  std::vector<Victim> victims;   ///< Nearest first.

  // Written only by this worker.
  alignas(kApart) std::atomic<std::uint64_t> submitted{0};
  std::atomic<std::uint64_t> finished{0};
  TaskMemory memory;
  ExceptionGlobals* exceptions = nullptr;
  int* error_number = nullptr;

 private:
  /// A worker's own tasks of normal priority.
  struct Shelf {
    [[nodiscard]] bool empty() const noexcept {
      return next.load(std::memory_order_relaxed) == nullptr && spawned.empty() && line.empty();
    }

    Deque spawned;
    alignas(kApart) std::atomic<Task*> next{nullptr};  ///< The fiber last woken from here.
    Fifo line;                                         ///< Those that yielded, and those sent here.
  };

  /// What becomes of a fiber once the worker is off its stack.
  enum class Fate { none, spare, suspended, queued };

  enum : std::uint32_t { kWorking, kSearching, kAsleep, kAsleepInactive };

  static void run_tasks() noexcept;
  Fiber& carrier_for(Task* task) noexcept;
  Worker& switch_to(Fiber& fiber, Fate fate) noexcept;
  void settle() noexcept;
  void refuse(Task& task) noexcept;
  void give_up_on_stacks() noexcept;

  Shelf* shelf_for(const Task& task) noexcept;
  Task* pick(bool may_steal = true) noexcept;
  Task* pick_inactive() noexcept;
  Task* pick_own() noexcept;
  Task* pick_shared(Lane lane) noexcept;
  Task* pick_overdue() noexcept;
  Task* steal() noexcept;
  Task* steal_next() noexcept;

  Task* search() noexcept;
  Task* spin() noexcept;
  bool sleep() noexcept;
  bool end_sleep() noexcept;

  Fiber home_;  // The thread's own stack, on which it idles.
  Fiber* running_ = &home_;
  Fiber* left_ = nullptr;
  Fate fate_ = Fate::none;
  Task* first_task_ = nullptr;  // For the fiber that is being switched to.
  std::vector<std::unique_ptr<Fiber>> spares_;
  std::uint32_t picks_ = 0;
  std::uint32_t next_streak_ = 0;
  bool saw_handovers_ = false;

  std::array<Shelf, 2> shelves_;  // Tasks for any worker, and those bound to this one's group.
  const std::span<Shelf> used_shelves_;
  alignas(kApart) std::atomic<std::uint32_t> handovers_{0};  // Counts the stores to a `next`.
  alignas(kApart) ParkWord state_{kWorking};
};

/// The worker whose thread calls, or null.
[[nodiscard]] Worker* this_worker() noexcept;

/// The same without a call. A compiler keeps a thread_local's address across a switch of stacks, so read it
/// only at the start of a function that is never inlined.
inline constinit thread_local Worker* worker_at_entry = nullptr;

/// Any thread may call any member.
class Crew {
 public:
  /// Starts the workers.
  Crew(Scheduler& owner, const Seating& seats, std::size_t task_stack_size, unsigned active_workers);

  /// Waits for all tasks.
  ~Crew();

  [[nodiscard]] Domain& everyone() const noexcept { return *everyone_; }
  [[nodiscard]] Domain& domain_of(const Place& place) const noexcept;
  [[nodiscard]] Worker& worker(unsigned index) const noexcept { return *workers_[index]; }

  /// The calling thread's worker, if it is one of these.
  [[nodiscard]] Worker* caller() const noexcept {
    Worker* worker = this_worker();
    return worker != nullptr && &worker->crew == this ? worker : nullptr;
  }

  /// Queues a new task whose domain and priority are set. If it throws, the task is still the caller's.
  void submit(Task& task, Worker* caller, Worker* hint = nullptr);

  /// Takes back a task that the caller submitted with no hint, if that is easy. It then never runs.
  bool take_back(Task& task) noexcept;

  /// Queues a fiber that can go on.
  void requeue(Fiber& fiber) noexcept;

  /// Queues a task with its domain.
  void share(Task& task) noexcept { share(task, lane_of(task)); }
  void share(Task& task, Lane lane) noexcept;

  /// Call one after queueing work: for any of `domain`, or in a worker's `next`.
  void announce(const Domain& domain) noexcept;
  void announce_next(const Domain& domain) noexcept;

  /// Wakes workers for what was announced while the caller was searching.
  void wake_for_leftovers() noexcept;

  void set_active(unsigned count) noexcept;

  /// A fiber that runs `entry`, or null if no stack can be had.
  std::unique_ptr<Fiber> take_fiber(void (*entry)()) noexcept;
  void give_fiber(std::unique_ptr<Fiber> fiber) noexcept;

  /// Queues as many of `without_stack` again as there are spare fibers.
  void retry_without_stack() noexcept;

  [[nodiscard]] std::uint64_t tasks_ended() const noexcept;

  /// Lets the destructor look again whether all tasks have ended.
  void note_idle() noexcept;

  Scheduler& scheduler;
  const Seating& seating;
  const std::size_t stack_size;
  const std::uint32_t forks = detail::fork_count();
  const std::exception_ptr no_stack;  ///< Made early: with no mappings left, malloc may fail too.
  std::atomic<unsigned> active;
  std::atomic<bool> stopping{false};

  Fifo without_stack;  ///< New tasks for which no fiber could be had.

  alignas(kApart) std::atomic<int> urgent{0};    ///< Queued tasks of high priority.
  alignas(kApart) std::atomic<int> sleepers{0};  ///< Active workers that sleep.
  std::atomic<int> watchers{0};                  ///< Those of them that will soon look at each `next`.
  alignas(kApart) std::atomic<int> searchers{0};

 private:
  Domain& domain_with(std::vector<unsigned> workers);
  void start_threads();
  void stop_threads() noexcept;
  void wake_one_of(const Domain& domain) noexcept;
  [[nodiscard]] bool all_ended() const noexcept;

  alignas(kApart) std::deque<Domain> domains_;
  Domain* everyone_ = nullptr;
  std::vector<Domain*> place_domains_;  // In the order of the machine's places.
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<std::thread> threads_;
  std::atomic<bool> draining_{false};
  ParkWord idle_notes_{0};

  alignas(kApart) std::atomic<std::int64_t> submitted_from_outside_{0};
  std::atomic<int> visitors_{0};  // Outside threads that have queued a task and may still touch the Crew.

  alignas(kApart) SpinLock spares_lock_;
  std::vector<std::unique_ptr<Fiber>> spares_;
};

inline bool Worker::active() const noexcept { return index < crew.active.load(std::memory_order_relaxed); }

/// Parks tasks, for every Crew of the process. The first call in a process starts the timer's thread.
/// Requires: no two threads call it at once.
[[nodiscard]] detail::Parker& task_parker();

}  // namespace tasks
}  // namespace memferry
