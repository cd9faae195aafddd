// No work waits while a worker that may run it sleeps. Three rules see to that:
//  - Whoever queues work then wakes a sleeper, unless a worker is searching, and so will find it.
//  - A worker is counted as a sleeper, and no longer as a searcher, before its last look at the queues.
//  - A searcher that finds work wakes a sleeper for any that it leaves.
// A fence in each makes one side of a race see the other.
//
// Tasks that wake each other in turn would keep an idle worker searching for ever. So one that has seen
// such handovers sleeps for a short time as a watcher, and while there is one they wake nobody.
#include <sched.h>

#include <algorithm>

#include "tasks/crew.hpp"

namespace memferry::tasks {
namespace {

using std::chrono::microseconds;

// Waking a thread takes some tens of microseconds, so a shorter gap between tasks is spun through.
constexpr auto kSearchTime = microseconds(50);

// How long a woken fiber is left for its waker's worker.
constexpr auto kHandoverTime = microseconds(5);
constexpr auto kWatchTime = microseconds(200);

// How long tasks wait for a stack while no task ends.
constexpr auto kPatienceForStacks = std::chrono::seconds(2);

// Each look costs the workers looked at a cache miss, so looks grow rarer.
constexpr auto kFirstPause = std::chrono::nanoseconds(100), kLongestPause = std::chrono::nanoseconds(1600);

}  // namespace

void Crew::announce(const Domain& domain) noexcept {
  full_fence();
  if (&domain == everyone_) {
    if (sleepers.load(std::memory_order_relaxed) <= 0 || searchers.load(std::memory_order_relaxed) > 0)
      return;
  }
  wake_one_of(domain);
}

void Crew::announce_next(const Domain& domain) noexcept {
  // The store to `next` was sequentially consistent, as these loads are.
  if (&domain != everyone_ || (sleepers > 0 && watchers == 0)) announce(domain);
}

[[gnu::noinline]] void Crew::wake_one_of(const Domain& domain) noexcept {
  if (Worker& first = worker(domain.workers.front()); !first.active()) {
    first.wake_up();
    return;
  }
  if (sleepers.load(std::memory_order_relaxed) <= 0) return;
  if (const Worker* own = caller(); own != nullptr && &domain == everyone_) {
    for (const Worker::Victim& near : own->victims) {
      if (near.worker->asleep() && near.worker->wake_up()) return;
    }
    return;
  }
  for (const unsigned index : domain.workers) {
    if (worker(index).asleep() && worker(index).wake_up()) return;
  }
}

void Crew::wake_for_leftovers() noexcept {
  full_fence();
  // With several groups, another searcher may not be allowed what is left.
  if (sleepers <= 0 || (searchers > 0 && seating.groups.size() == 1)) return;
  for (const Seating::Group& group : seating.groups) {
    for (const unsigned index : group.workers) {
      Worker& other = worker(index);
      if (other.asleep() && (!other.sees_work(watchers == 0) || other.wake_up())) break;
    }
  }
}

void Crew::set_active(unsigned count) noexcept {
  if (active.exchange(count) == count) return;
  full_fence();
  for (const auto& one : workers_) one->wake_up();
}

bool Worker::wake_up() noexcept {
  if (!end_sleep()) return false;
  wake(state_, 1);
  return true;
}

// The waker counts the worker as a searcher at once, so the next task does not wake another.
bool Worker::end_sleep() noexcept {
  std::uint32_t state = state_.load();
  do {
    if (state != kAsleep && state != kAsleepInactive) return false;
  } while (!state_.compare_exchange_weak(state, kSearching));
  ++crew.searchers;
  if (state == kAsleep) --crew.sleepers;
  return true;
}

// Returns null only when the crew stops.
Task* Worker::search() noexcept {
  state_ = kSearching;
  ++crew.searchers;
  Task* task = spin();
  while (task == nullptr && !crew.stopping) {
    const bool work_is_likely = sleep();
    task = work_is_likely ? spin() : pick();
    if (task == nullptr && !work_is_likely) task = steal_next();
  }
  state_ = kWorking;
  --crew.searchers;
  crew.wake_for_leftovers();
  return task;
}

Task* Worker::spin() noexcept {
  if (Task* task = pick()) return task;
  const Deadline start = Clock::now();
  Deadline now = start, looked_at_next = start;
  for (auto pause = kFirstPause; now - start < kSearchTime && active();) {
    for (const Deadline until = now + pause; now < until; now = Clock::now()) relax();
    pause = std::min(2 * pause, kLongestPause);
    if (Task* task = pick()) return task;
    if (now - looked_at_next < kHandoverTime) continue;
    if (Task* fiber = steal_next()) return fiber;
    looked_at_next = now;
    // The thread that would bring work may be waiting for this CPU.
    sched_yield();
  }
  return nullptr;
}

// Returns false if it only watched, and nobody called.
bool Worker::sleep() noexcept {
  const bool was_active = active();
  const bool watches = std::exchange(saw_handovers_, false) && was_active;
  const std::uint32_t sleeping = was_active ? kAsleep : kAsleepInactive;
  if (watches) ++crew.watchers;
  if (was_active) ++crew.sleepers;
  state_ = sleeping;
  --crew.searchers;
  full_fence();
  if (!was_active) crew.wake_for_leftovers();
  crew.note_idle();
  const bool needed = crew.stopping || active() != was_active || sees_work(!watches);
  const bool short_of_stacks = !watches && !crew.without_stack.empty();
  const std::uint64_t ended = short_of_stacks ? crew.tasks_ended() : 0;
  Deadline until = kNever;
  if (watches || short_of_stacks) until = Clock::now() + (watches ? kWatchTime : kPatienceForStacks);
  while (!needed && state_ == sleeping && Clock::now() < until) park(state_, sleeping, until);
  const bool called = !end_sleep();
  if (watches) --crew.watchers;
  if (short_of_stacks && !needed && !called && crew.tasks_ended() == ended) give_up_on_stacks();
  return needed || called;
}

}  // namespace memferry::tasks
