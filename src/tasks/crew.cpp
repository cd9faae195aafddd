#include "tasks/crew.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <numeric>

#include "base/process.hpp"
#include "memferry/base/error.hpp"

namespace memferry::tasks {
namespace {

// What each stack has beyond a task's share. Until it is used up, a joined child runs on its parent's stack.
constexpr std::size_t kRoomForNesting = 256 * KiB;
constexpr std::size_t kSharedSpares = 1024;

int confine(std::thread& thread, const std::vector<unsigned>& cpus) {
  std::vector<cpu_set_t> sets(cpus.back() / CPU_SETSIZE + 1);
  const std::size_t bytes = sets.size() * sizeof(cpu_set_t);
  for (const unsigned cpu : cpus) CPU_SET_S(cpu, bytes, sets.data());
  return pthread_setaffinity_np(thread.native_handle(), bytes, sets.data());
}

std::exception_ptr no_stack_error() {
  return std::make_exception_ptr(
      Error(ErrorKind::out_of_memory,
            "cannot map a stack for another task; each waiting task holds one, so let fewer wait at once, "
            "lower stack_size, or raise vm.max_map_count or ulimit -v",
            ENOMEM));
}

}  // namespace

Crew::Crew(Scheduler& owner, const Seating& seats, std::size_t task_stack_size, unsigned active_workers)
    : scheduler(owner),
      seating(seats),
      stack_size(task_stack_size),
      no_stack(no_stack_error()),
      active(active_workers) {
  std::vector<unsigned> all(seating.group_of.size());
  std::iota(all.begin(), all.end(), 0);
  everyone_ = &domain_with(all);
  for (const Place& place : seating.machine.places()) {
    place_domains_.push_back(&domain_with(seating.workers_at(place)));
  }
  for (const unsigned index : all) {
    Domain& group = domain_with(seating.groups[seating.group_of[index]].workers);
    workers_.push_back(std::make_unique<Worker>(*this, index, group));
  }
  for (const auto& one : workers_) {
    one->domains.push_back(&one->alone);
    for (Domain& domain : domains_) {
      if (std::ranges::binary_search(domain.workers, one->index)) one->domains.push_back(&domain);
    }
    std::ranges::stable_sort(one->domains, {}, [](const Domain* domain) { return domain->workers.size(); });
    for (const unsigned index : seating.victims_of(one->index)) {
      const bool shares_bound_tasks = &worker(index).group == &one->group && &one->group != everyone_;
      one->victims.push_back({&worker(index), shares_bound_tasks ? 2U : 1U});
    }
  }
  spares_.reserve(kSharedSpares);
  try {
    start_threads();
  } catch (...) {
    stop_threads();
    throw;
  }
}

Crew::~Crew() {
  draining_ = true;
  full_fence();
  for (std::uint32_t notes = idle_notes_; !all_ended(); notes = idle_notes_) park(idle_notes_, notes);
  while (visitors_ != 0) sched_yield();
  stop_threads();
}

Domain& Crew::domain_with(std::vector<unsigned> workers) {
  const auto found = std::ranges::find(domains_, workers, &Domain::workers);
  return found != domains_.end() ? *found : domains_.emplace_back(std::move(workers));
}

Domain& Crew::domain_of(const Place& place) const noexcept {
  const auto places = seating.machine.places();
  // A place that is no node, such as a device, goes with a node that has the same CPUs.
  const auto found = std::ranges::find_if(places, [&](const Place& one) {
    return place.node ? one.node == place.node : !place.cpus.empty() && one.cpus == place.cpus;
  });
  return found == places.end() ? *everyone_ : *place_domains_[found - places.begin()];
}

void Crew::start_threads() {
  threads_.reserve(workers_.size());
  detail::Parker& parker = task_parker();
  // Workers run the program's code, and what that starts inherits their mask.
  sigset_t blocked;
  pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
  for (const auto& one : workers_) {
    threads_.push_back(start_thread("mf-worker", [&parker, blocked, worker = one.get()] {
      pthread_sigmask(SIG_SETMASK, &blocked, nullptr);
      worker->work(parker);
    }));
    if (&seating.machine != &Machine::current()) continue;
    // With one group, this only undoes a narrower mask of the starting thread.
    const Seating::Group& group = seating.groups[seating.group_of[one->index]];
    if (const int error = confine(threads_.back(), group.cpus); error != 0 && seating.groups.size() > 1) {
      throw Error::system(error, "cannot keep a worker on the CPUs of " + group.node->name +
                                     " (has the cpuset shrunk since the process began?)");
    }
  }
}

void Crew::stop_threads() noexcept {
  stopping = true;
  for (const auto& one : workers_) one->wake_up();
  for (std::thread& thread : threads_) thread.join();
}

std::uint64_t Crew::tasks_ended() const noexcept {
  std::uint64_t ended = 0;
  for (const auto& one : workers_) ended += one->finished.load(std::memory_order_acquire);
  return ended;
}

bool Crew::all_ended() const noexcept {
  // Ends are read before starts, so equal sums mean that there was a moment with no task.
  const std::uint64_t ended = tasks_ended();
  std::uint64_t started = 0;
  for (const auto& one : workers_) started += one->submitted.load(std::memory_order_acquire);
  return started + submitted_from_outside_ == ended;
}

void Crew::note_idle() noexcept {
  if (!draining_) return;
  ++idle_notes_;
  wake(idle_notes_);
}

std::unique_ptr<Fiber> Crew::take_fiber(void (*entry)()) noexcept {
  if (const std::lock_guard lock(spares_lock_); !spares_.empty()) {
    auto fiber = std::move(spares_.back());
    spares_.pop_back();
    return fiber;
  }
  try {
    return std::make_unique<Fiber>(*this, stack_size + kRoomForNesting, entry);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void Crew::give_fiber(std::unique_ptr<Fiber> fiber) noexcept {
  const std::lock_guard lock(spares_lock_);
  if (spares_.size() < kSharedSpares) spares_.push_back(std::move(fiber));
}

void Crew::retry_without_stack() noexcept {
  if (without_stack.empty()) return;
  std::unique_lock lock(spares_lock_);
  const std::size_t spares = spares_.size();
  lock.unlock();
  for (std::size_t retried = 0; retried < spares; ++retried) {
    Task* task = without_stack.pop();
    if (task == nullptr) return;
    share(*task);
  }
}

}  // namespace memferry::tasks
