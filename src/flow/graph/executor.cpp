#include "memferry/flow/executor.hpp"

#include <sched.h>

#include <fstream>

#include "base/process.hpp"
#include "base/spin.hpp"
#include "flow/graph/core_share.hpp"
#include "memferry/tasks/scheduler.hpp"

namespace memferry {
namespace {

constexpr auto kBetweenObservations = std::chrono::milliseconds(10);

// A worker makes way for this long at most, since those that it makes way for may be blocked in the system.
constexpr auto kNap = std::chrono::milliseconds(1);
constexpr int kMostNaps = 8;

PerProcess<flow::CoreShare> core_share;

// Never inlined, since a task may change threads. See Documentation/scheduler/sched-stats.rst in Linux.
[[gnu::noinline]] void observe_this_thread(unsigned cores) {
  thread_local Deadline last;
  thread_local std::uint64_t waited_before = 0;
  const Deadline now = Clock::now();
  if (now - last < kBetweenObservations) return;
  const auto elapsed = static_cast<double>(std::chrono::nanoseconds(now - std::exchange(last, now)).count());
  std::uint64_t ran = 0, waited = 0;
  std::ifstream("/proc/thread-self/schedstat") >> ran >> waited;
  const auto lately = static_cast<double>(waited - std::exchange(waited_before, waited));
  double load = 0;
  unsigned runnable = cores;
  // It matters only while cores have been given up. See proc_loadavg(5).
  if (core_share.get().allowed(cores) < cores)
    std::ifstream("/proc/loadavg") >> load >> load >> load >> runnable;
  core_share.get().observe(now, std::min(lately / elapsed, 1.0), runnable, cores);
}

struct TaskWorker final : Executor::Worker {
  Future<void> task;
};

struct ThreadWorker final : Executor::Worker {
  ~ThreadWorker() override {
    if (thread.joinable()) thread.join();
  }
  std::thread thread;
};

}  // namespace

void Executor::park(const ParkWord& word, std::uint32_t expected) { memferry::park(word, expected); }
void Executor::wake(const ParkWord& word) noexcept { memferry::wake(word, 1); }

void Executor::pause(std::chrono::nanoseconds time) noexcept {
  for (const Deadline until = Clock::now() + time; Clock::now() < until;) relax();
}

TaskExecutor::TaskExecutor() : scheduler_(Scheduler::current()) {}

std::unique_ptr<Executor::Worker> TaskExecutor::start(std::function<void()> work, unsigned core) {
  auto worker = std::make_unique<TaskWorker>();
  worker->task = scheduler_.spawn(std::move(work), {.worker = core % scheduler_.workers()});
  return worker;
}

unsigned TaskExecutor::cores() const noexcept {
  return core_share.get().allowed(scheduler_.active_workers());
}
bool TaskExecutor::has_idle_core() const noexcept { return scheduler_.busy_workers() < cores(); }
void TaskExecutor::yield() { this_task::yield(); }

void TaskExecutor::end_slice() {
  observe_this_thread(scheduler_.active_workers());
  for (int nap = 0; nap < kMostNaps && scheduler_.busy_workers() > cores(); ++nap) this_task::sleep_for(kNap);
  this_task::yield();
}

ThreadExecutor::ThreadExecutor() : cores_(Machine::current().threads()) {}

std::unique_ptr<Executor::Worker> ThreadExecutor::start(std::function<void()> work, unsigned /*core*/) {
  auto worker = std::make_unique<ThreadWorker>();
  worker->thread = start_thread("mf-kernel", std::move(work));
  return worker;
}

void ThreadExecutor::yield() { sched_yield(); }

}  // namespace memferry
