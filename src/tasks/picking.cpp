#include <algorithm>

#include "tasks/crew.hpp"

namespace memferry::tasks {
namespace {

// The newest task has the warmest data, so it goes first. These bound how long older ones wait for that.
constexpr std::uint32_t kLongestStreak = 32, kPicksPerOverdue = 32;

Task* take_next(std::atomic<Task*>& next) noexcept {
  if (next.load(std::memory_order_relaxed) == nullptr) return nullptr;
  return next.exchange(nullptr, std::memory_order_acquire);
}

class Visit {
 public:
  explicit Visit(std::atomic<int>& visitors) noexcept : visitors_(visitors) { ++visitors_; }
  ~Visit() { --visitors_; }

 private:
  std::atomic<int>& visitors_;
};

}  // namespace

void Crew::submit(Task& task, Worker* caller, Worker* hint) {
  if (caller == nullptr) {
    const Visit visit(visitors_);
    ++submitted_from_outside_;
    if (hint == nullptr || !hint->deliver(task)) share(task);
    return;
  }
  // Counted first, so that all_ended() never sees the end of a task without its start.
  bump(caller->submitted);
  // Or every queued parent would begin, and hold a stack, before the first child ran.
  if (task.priority == Priority::low && stacks_run_short()) task.priority = Priority::normal;
  try {
    if (!(hint == nullptr || hint == caller ? caller->keep(task) : hint->deliver(task))) share(task);
  } catch (...) {
    bump(caller->finished);
    throw;
  }
}

bool Crew::take_back(Task& task) noexcept {
  if (Worker* worker = caller(); worker != nullptr && worker->take_back(task)) {
    bump(worker->finished);
    return true;
  }
  if (!task.domain->queues[lane_of(task)].take_back(task)) return false;
  if (task.priority == Priority::high) --urgent;
  --submitted_from_outside_;
  return true;
}

void Crew::requeue(Fiber& fiber) noexcept {
  const Lane lane = fiber.priority == Priority::normal ? kWoken : lane_of(fiber);
  if (Worker* worker = caller()) {
    if (!worker->keep_next(fiber)) share(fiber, lane);
  } else {
    const Visit visit(visitors_);
    share(fiber, lane);
  }
}

[[gnu::noinline]] void Crew::share(Task& task, Lane lane) noexcept {
  Domain& domain = *task.domain;
  if (lane == kHigh) ++urgent;
  domain.queues[lane].push(task);
  announce(domain);
}

Worker::Shelf* Worker::shelf_for(const Task& task) noexcept {
  if (task.priority != Priority::normal) return nullptr;
  if (task.domain == &crew.everyone()) return shelves_.data();
  return task.domain == &group ? &shelves_[1] : nullptr;
}

[[gnu::flatten]] bool Worker::keep(Task& task) {
  Shelf* shelf = shelf_for(task);
  if (shelf == nullptr) return false;
  const Domain& domain = *task.domain;
  shelf->spawned.push(task);
  crew.announce(domain);
  return true;
}

bool Worker::keep_next(Fiber& fiber) noexcept {
  Shelf* shelf = shelf_for(fiber);
  if (shelf == nullptr || !active()) return false;
  const Domain& domain = *fiber.domain;
  bump(handovers_);
  if (Task* displaced = shelf->next.exchange(&fiber)) {
    shelf->line.push(*displaced);
    crew.announce(domain);
  } else {
    crew.announce_next(domain);
  }
  return true;
}

bool Worker::deliver(Task& task) noexcept {
  Shelf* shelf = shelf_for(task);
  if (shelf == nullptr || !active()) return false;
  const Domain& domain = *task.domain;
  shelf->line.push(task);
  full_fence();
  // A worker that is searching finds it, and passes on what it leaves.
  if (state_.load(std::memory_order_relaxed) == kWorking) {
    crew.announce(domain);
  } else {
    wake_up();
  }
  return true;
}

bool Worker::take_back(Task& task) noexcept {
  Shelf* shelf = shelf_for(task);
  return shelf != nullptr && shelf->spawned.take_back(task);
}

Task* Worker::pick(bool may_steal) noexcept {
  if (!active()) return pick_inactive();
  Task* task = crew.urgent.load(std::memory_order_relaxed) > 0 ? pick_shared(kHigh) : nullptr;
  if (task == nullptr) task = ++picks_ % kPicksPerOverdue == 0 ? pick_overdue() : pick_shared(kWoken);
  if (task == nullptr) task = pick_own();
  if (task == nullptr) task = pick_shared(kNormal);
  if (task == nullptr) task = pick_shared(kWoken);
  if (task == nullptr && may_steal) task = steal();
  if (task != nullptr) return task;
  crew.retry_without_stack();
  return pick_shared(kLow);
}

[[gnu::flatten]] Task* Worker::pick_own() noexcept {
  // Bound tasks go first, since fewer workers can take them.
  for (auto shelf = used_shelves_.rbegin(); shelf != used_shelves_.rend(); ++shelf) {
    if (Task* fiber = take_next(shelf->next)) {
      if (++next_streak_ < kLongestStreak || (shelf->spawned.empty() && shelf->line.empty())) return fiber;
      const Domain& domain = *fiber->domain;
      shelf->line.push(*fiber);
      crew.announce(domain);
    }
    Task* task = shelf->spawned.pop();
    if (task == nullptr) task = shelf->line.pop();
    if (task != nullptr) {
      next_streak_ = 0;
      return task;
    }
  }
  return nullptr;
}

Task* Worker::pick_shared(Lane lane) noexcept {
  for (Domain* domain : domains) {
    if (domain->queues[lane].empty() || (!active() && domain->workers.front() != index)) continue;
    if (Task* task = domain->queues[lane].pop()) {
      if (lane == kHigh) --crew.urgent;
      return task;
    }
  }
  return nullptr;
}

// Starts from each queue in turn, so none starves another of its priority.
Task* Worker::pick_overdue() noexcept {
  crew.retry_without_stack();
  const std::size_t queues = domains.size() + used_shelves_.size();
  for (std::size_t step = 0; step < queues; ++step) {
    const std::size_t at = (picks_ / kPicksPerOverdue + step) % queues;
    if (at < domains.size()) {
      if (Task* task = domains[at]->queues[kNormal].pop()) return task;
      continue;
    }
    Shelf& shelf = shelves_[at - domains.size()];
    Task* task = shelf.line.pop();
    // Bound tasks that keep coming would hide the whole first shelf.
    if (task == nullptr && &shelf != &used_shelves_.back() && !used_shelves_.back().empty()) {
      task = take_next(shelf.next);
      if (task == nullptr) task = shelf.spawned.pop();
    }
    if (task != nullptr) return task;
  }
  return nullptr;
}

Task* Worker::pick_inactive() noexcept {
  for (Shelf& shelf : used_shelves_) {
    if (Task* fiber = take_next(shelf.next)) crew.share(*fiber);
    while (Task* task = shelf.spawned.steal()) crew.share(*task);
    while (Task* task = shelf.line.pop()) crew.share(*task);
  }
  for (const Lane lane : {kHigh, kWoken, kNormal, kLow}) {
    if (Task* task = pick_shared(lane)) return task;
  }
  crew.retry_without_stack();
  return nullptr;
}

Task* Worker::steal() noexcept {
  for (const Victim& victim : victims) {
    for (Shelf& shelf : std::span(victim.worker->shelves_).first(victim.shelves)) {
      if (!shelf.spawned.empty() && !shelf.spawned.churns()) {
        if (Task* task = shelf.spawned.steal()) return task;
      }
      if (shelf.line.empty() || victim.worker->state_.load(std::memory_order_relaxed) != kWorking) continue;
      if (Task* task = shelf.line.pop()) return task;
    }
  }
  return nullptr;
}

// Takes a woken fiber that has waited since the last call: its waker is not about to make way.
Task* Worker::steal_next() noexcept {
  if (!active()) return nullptr;
  for (Victim& victim : victims) {
    const std::uint32_t handovers = victim.worker->handovers_.load(std::memory_order_relaxed);
    if (std::exchange(victim.handovers_seen, handovers) != handovers) {
      saw_handovers_ = true;
      continue;
    }
    for (Shelf& shelf : std::span(victim.worker->shelves_).first(victim.shelves)) {
      if (Task* fiber = take_next(shelf.next)) return fiber;
    }
  }
  return nullptr;
}

bool Worker::others_wait() const noexcept {
  if (!active() || !std::ranges::all_of(used_shelves_, &Shelf::empty)) return true;
  return std::ranges::any_of(
      domains, [](Domain* domain) { return !std::ranges::all_of(domain->queues, &Fifo::empty); });
}

bool Worker::sees_work(bool counting_next) const noexcept {
  if (!std::ranges::all_of(used_shelves_, &Shelf::empty)) return true;
  for (const Domain* domain : domains) {
    const bool serves = active() || domain->workers.front() == index;
    if (serves && !std::ranges::all_of(domain->queues, &Fifo::empty)) return true;
  }
  if (!active()) return false;
  for (const Victim& victim : victims) {
    for (const Shelf& shelf : std::span(victim.worker->shelves_).first(victim.shelves)) {
      if (!shelf.spawned.empty() || (counting_next && shelf.next.load() != nullptr)) return true;
      if (!shelf.line.empty() && victim.worker->state_.load() == kWorking) return true;
    }
  }
  return false;
}

}  // namespace memferry::tasks
