/// Runs work near its data.
///
/// A task is a function that a Scheduler runs on one of its workers. A worker is a thread that stays on
/// the CPUs of one node. With nothing to do, it takes tasks from others, from the nearest first.
///
///     Future<long> sum = spawn([&] { return add(column); }, {.near = column.data()});
///     parallel_for(std::span(prices), [](std::span<float> piece) { scale(piece); });
///     use(sum.get());
///
/// A task that waits for anything of memferry's (a Future, Ticket, Mutex, Event, ...) frees its worker, and
/// may go on in another thread. So across a wait it must not hold a std::mutex, or a reference to a
/// thread_local variable, unless a KeepThread is in scope. Other waits, such as read(), block the worker.
/// A task starts with no PlaceGuard, and its own guards follow it.
#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "memferry/base/size.hpp"
#include "memferry/tasks/future.hpp"
#include "memferry/tasks/this_task.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry {

struct SchedulerOptions {
  /// 0 means Machine::threads(), which respects the CPU quota. Each node with CPUs gets at least one;
  /// those beyond this count start inactive.
  unsigned workers = 0;

  /// The stack that each task can count on. Only the pages that it touches take memory.
  std::size_t stack_size = 1 * MiB;

  /// Another machine to plan for, which must outlive the Scheduler. Its workers run on any real CPU.
  const Machine* machine = nullptr;

  /// The place of `machine` where a byte lies, or null for none. If this is empty, the kernel is asked.
  std::function<const Place*(const void*)> locate;
};

/// A task's options are its own: the tasks that it spawns do not inherit them.
struct TaskOptions {
  /// The task runs only on the CPUs of this place, or on the nearest ones if it has none.
  std::string_view place;

  /// As `place`, for the node where this byte lies now. An untouched page lies nowhere and binds nothing.
  /// Giving both is an error.
  const void* near = nullptr;

  Priority priority = Priority::normal;

  /// A hint: the worker to start on. Another may take the task while that one is busy. It counts for
  /// tasks of normal priority, and for an active worker of the task's own node, if it has one.
  std::optional<unsigned> worker;
};

struct LoopOptions {
  /// The most items in one call of the body. With 0, pieces start large and shrink towards the end.
  std::size_t grain = 0;

  /// The whole loop runs on the CPUs of this place, wherever its data lies.
  std::string_view place;

  Priority priority = Priority::normal;
};

namespace detail {

template <class Work>
concept TaskFunction = std::invocable < std::decay_t<Work>
& > ;

/// A reference to a function of a half-open range.
struct LoopBody {
  template <class Body>
  explicit LoopBody(const Body* body)
      : context(body), call([](const void* self, std::size_t begin, std::size_t end) {
          (*static_cast<const Body*>(self))(begin, end);
        }) {}

  const void* context;
  void (*call)(const void*, std::size_t, std::size_t);
};

}  // namespace detail

/// Any thread or task may call any member. The workers start with the first task, and sleep while there
/// is none. In a forked child, a Scheduler starts afresh, without its parent's tasks.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options = {});
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  /// Waits for every task, detached ones too. Requires: the caller is not one of them.
  ~Scheduler();

  /// The process's own. It is never destroyed, so the process may exit while it runs tasks.
  [[nodiscard]] static Scheduler& shared();

  /// The one that runs the calling task or loop, or else shared().
  [[nodiscard]] static Scheduler& current();

  /// Runs a copy of `work` as a task. A reference that it returns is copied.
  template <detail::TaskFunction Work,
            class T = std::remove_cvref_t<std::invoke_result_t<std::decay_t<Work>&>>>
  Future<T> spawn(Work&& work, const TaskOptions& options = {}) {
    auto* task = new detail::Spawned<T, std::decay_t<Work>>(std::forward<Work>(work));
    submit(task, options);
    return Future<T>(task);
  }

  /// As spawn(), with no Future. An exception that leaves `work` ends the process, as in std::thread.
  template <detail::TaskFunction Work>
  void post(Work&& work, const TaskOptions& options = {}) {
    submit(new detail::Posted<std::decay_t<Work>>(std::forward<Work>(work)), options);
  }

  /// Calls `body(index)` for each index in [begin, end), or `body(from, to)` for pieces that cover them
  /// once, and returns when all calls have. The caller takes part, so this_task::worker() may be empty in
  /// `body`. If a call throws, pieces that have not begun are skipped, and the first exception is rethrown.
  template <class Body>
  requires std::invocable<const Body&, std::size_t> || std::invocable<const Body&, std::size_t, std::size_t>
  void parallel_for(std::size_t begin, std::size_t end, const Body& body, const LoopOptions& options = {}) {
    const auto piece = [&body](std::size_t from, std::size_t to) {
      if constexpr (std::invocable<const Body&, std::size_t, std::size_t>) {
        body(from, to);
      } else {
        for (; from != to; ++from) body(from);
      }
    };
    loop(begin, end, detail::LoopBody(&piece), options);
  }

  /// Calls `body(piece)` for pieces that cover `items` once, each on the CPUs of the node where it lies.
  /// Nodes are judged by a sample of the pages. Otherwise as the loop over indexes.
  template <class T, std::size_t N, std::invocable<std::span<T>> Body>
  void parallel_for(std::span<T, N> items, const Body& body, const LoopOptions& options = {}) {
    const auto piece = [&](std::size_t from, std::size_t to) { body(items.subspan(from, to - from)); };
    loop_near(std::as_bytes(items), sizeof(T), detail::LoopBody(&piece), options);
  }

  /// Calls `work(index)` as a task that stays on that worker, for each worker, active or not. Returns when
  /// all have ended, and rethrows the first one's exception.
  void for_each_worker(const std::function<void(unsigned)>& work);

  /// Calls `work(node)` as a task at that place, for each of nodes(). Otherwise as for_each_worker().
  void for_each_node(const std::function<void(const Place&)>& work);

  /// The places that are "local" to some worker, in the order of node numbers.
  [[nodiscard]] std::span<const Place* const> nodes() const noexcept;

  /// Workers are numbered from 0, taking the nodes in turn.
  [[nodiscard]] unsigned workers() const noexcept;
  [[nodiscard]] const Place& node_of(unsigned worker) const;

  /// Makes the first `count` workers active, from 1 to workers(). Each of the others passes its tasks on
  /// when the one that it runs next waits, yields or ends. Then it runs only what no active worker may.
  void set_active_workers(unsigned count);
  [[nodiscard]] unsigned active_workers() const noexcept;

  /// How many workers are running a task at this moment.
  [[nodiscard]] unsigned busy_workers() const noexcept;

 private:
  /// Takes `task` over, even if it throws.
  void submit(detail::Task* task, const TaskOptions& options);
  Future<void> spawn_in(detail::Domain& domain, Priority priority, std::function<void()> work);
  void loop(std::size_t begin, std::size_t end, detail::LoopBody body, const LoopOptions& options);
  void loop_near(std::span<const std::byte> bytes, std::size_t item_size, detail::LoopBody body,
                 const LoopOptions& options);

  struct State;
  State* state_;
};

/// Scheduler::spawn, on Scheduler::current().
template <detail::TaskFunction Work>
auto spawn(Work&& work, const TaskOptions& options = {}) {
  return Scheduler::current().spawn(std::forward<Work>(work), options);
}

/// Scheduler::parallel_for, on Scheduler::current().
template <class Body>
void parallel_for(std::size_t begin, std::size_t end, const Body& body, const LoopOptions& options = {}) {
  Scheduler::current().parallel_for(begin, end, body, options);
}

template <class T, std::size_t N, class Body>
void parallel_for(std::span<T, N> items, const Body& body, const LoopOptions& options = {}) {
  Scheduler::current().parallel_for(items, body, options);
}

}  // namespace memferry
