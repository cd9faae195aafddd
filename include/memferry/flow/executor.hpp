/// What a Graph runs on. A graph starts workers, waits and reads the time only through its executor, so
/// one that simulates a machine can run it unchanged.
#pragma once

#include <functional>
#include <memory>

#include "memferry/base/park.hpp"
#include "memferry/flow/graph_parts.hpp"

namespace memferry {

class Scheduler;

/// Any worker, and the caller of Graph::run, may call any member. Several graphs may share one.
class Executor {
 public:
  /// Destroying it waits for its work to return.
  class Worker {
   public:
    virtual ~Worker() = default;
  };

  virtual ~Executor() = default;

  /// Hears of a graph before any of it runs, and may refuse it by throwing.
  virtual void prepare(const GraphShape& /*shape*/) {}

  /// Starts `work` on a stack of its own, preferably on `core`. `work` does not throw.
  /// If that turns out to be impossible, destroying `work` uncalled fails the run.
  [[nodiscard]] virtual std::unique_ptr<Worker> start(std::function<void()> work, unsigned core) = 0;

  /// How many workers should run at once now. At least 1.
  [[nodiscard]] virtual unsigned cores() const noexcept = 0;

  /// Whether a worker that is woken now would get a core of its own.
  [[nodiscard]] virtual bool has_idle_core() const noexcept = 0;

  /// Lets other workers have the caller's core.
  virtual void yield() = 0;

  /// A worker calls it after about half a millisecond of work.
  virtual void end_slice() { yield(); }

  /// As memferry::park and memferry::wake.
  virtual void park(const ParkWord& word, std::uint32_t expected);
  virtual void wake(const ParkWord& word) noexcept;

  /// Passes ten microseconds at most, keeping the core.
  virtual void pause(std::chrono::nanoseconds time) noexcept;

  [[nodiscard]] virtual Deadline now() const noexcept { return Clock::now(); }

  /// The parts to use where RunOptions names none.
  [[nodiscard]] virtual const Allocator& allocator() const noexcept { return Allocator::standard(); }
  [[nodiscard]] virtual const Schedule& schedule() const noexcept { return Schedule::adaptive(); }
};

/// Workers are tasks of a Scheduler. This is the default. It uses fewer cores while other processes keep
/// the scheduler's threads waiting, and takes them back afterwards.
class TaskExecutor : public Executor {
 public:
  /// On Scheduler::current().
  TaskExecutor();
  explicit TaskExecutor(Scheduler& scheduler) noexcept : scheduler_(scheduler) {}

  [[nodiscard]] std::unique_ptr<Worker> start(std::function<void()> work, unsigned core) override;
  [[nodiscard]] unsigned cores() const noexcept override;
  [[nodiscard]] bool has_idle_core() const noexcept override;
  void yield() override;
  void end_slice() override;

 private:
  Scheduler& scheduler_;
};

/// Each worker is a thread, and the schedule is Schedule::polling(). It suits kernels that block in the
/// system, need a deep stack or use thread-local state.
class ThreadExecutor : public Executor {
 public:
  ThreadExecutor();

  [[nodiscard]] std::unique_ptr<Worker> start(std::function<void()> work, unsigned core) override;
  [[nodiscard]] unsigned cores() const noexcept override { return cores_; }
  [[nodiscard]] bool has_idle_core() const noexcept override { return true; }
  void yield() override;
  void end_slice() override {}
  [[nodiscard]] const Schedule& schedule() const noexcept override { return Schedule::polling(); }

 private:
  unsigned cores_;
};

}  // namespace memferry
