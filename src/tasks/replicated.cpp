#include "memferry/tasks/replicated.hpp"

#include <sched.h>

#include <shared_mutex>

#include "memferry/tasks/detail/shared_lock.hpp"
#include "memferry/tasks/scheduler.hpp"
#include "tasks/queues.hpp"

namespace memferry::detail {
namespace {

// Gives a CPU's readers a reference count of their own.
struct alignas(tasks::kApart) CpuReference {
  Replicas::Copy copy;
};

// A node with no CPUs of its own is as far from `cpu` as firmware says, like any other.
std::size_t nearest_home(const std::vector<Home>& homes, unsigned cpu) {
  const Machine& machine = Machine::current();
  const Place& local = machine.find("local", cpu);
  const auto remoteness = [&](const Home& home) {
    return std::pair(!std::ranges::binary_search(home.place->cpus, cpu),
                     machine.distance(local, *home.place).value_or(home.place == &local ? 0 : 1));
  };
  return std::ranges::min_element(homes, {}, remoteness) - homes.begin();
}

}  // namespace

struct alignas(tasks::kApart) Replicas::Slot {
  mutable SharedLock lock;
  Copy copy;  // Guarded by lock.
  std::size_t home = 0;
};

Replicas::Replicas(const ReplicatedOptions& options)
    : homes_(find_homes(options.places, options.when_full)), by_cpu_(Machine::current().cpus().back() + 1) {
  for (unsigned cpu = 0; cpu < by_cpu_.size(); ++cpu) by_cpu_[cpu].home = nearest_home(homes_, cpu);
}

Replicas::~Replicas() = default;

Replicas::Copy Replicas::nearest() const {
  const auto cpu = static_cast<unsigned>(sched_getcpu());
  const Slot& slot = by_cpu_[cpu < by_cpu_.size() ? cpu : 0];
  const std::shared_lock lock(slot.lock);
  return slot.copy;
}

void Replicas::publish(const std::function<Copy(const Home&)>& make) {
  std::vector<Copy> copies(homes_.size());
  if (Machine::current().places().size() == 1) {
    std::ranges::transform(homes_, copies.begin(), make);
  } else {
    std::vector<Future<Copy>> making;
    making.reserve(homes_.size());
    for (const Home& home : homes_) {
      making.push_back(Scheduler::current().spawn([&] { return make(home); }, {.place = home.place->name}));
    }
    std::ranges::transform(making, copies.begin(), &Future<Copy>::get);
  }
  std::vector<Copy> next;
  next.reserve(by_cpu_.size());
  for (const Slot& slot : by_cpu_) {
    const Copy& copy = copies[slot.home];
    next.emplace_back(std::make_shared<CpuReference>(CpuReference{copy}), copy.get());
  }
  // With all locked at once, a reader that changes CPUs cannot see the old value after the new.
  for (Slot& slot : by_cpu_) slot.lock.lock();
  for (std::size_t cpu = 0; cpu < by_cpu_.size(); ++cpu) {
    by_cpu_[cpu].copy.swap(next[cpu]);
    by_cpu_[cpu].lock.unlock();
  }
}

std::vector<const Place*> Replicas::places() const {
  std::vector<const Place*> places(homes_.size());
  std::ranges::transform(homes_, places.begin(), &Home::place);
  return places;
}

}  // namespace memferry::detail
