#include "memferry/tasks/scheduler.hpp"

#include <mutex>
#include <string>

#include "base/process.hpp"
#include "memferry/base/error.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/memory/where.hpp"
#include "tasks/scheduler_state.hpp"

namespace memferry {
namespace {

constexpr unsigned kMostWorkers = 4096;
constexpr std::size_t kLeastStack = 16 * KiB, kMostStack = 1 * GiB;

thread_local Scheduler* host_of_thread = nullptr;

// Guards the start of any crew, and the changes of its active workers.
std::mutex& crew_mutex() {
  static PerProcess<std::mutex> mutex;
  return mutex.get();
}

const SchedulerOptions& checked(const SchedulerOptions& options) {
  if (options.workers > kMostWorkers) {
    throw Error::invalid("a Scheduler can have " + std::to_string(kMostWorkers) + " workers, not " +
                         std::to_string(options.workers) + "; give 0 for one on each CPU");
  }
  if (options.stack_size < kLeastStack || options.stack_size > kMostStack) {
    throw Error::invalid("a stack_size of " + format_size(options.stack_size) + " will not do; give " +
                         format_size(kLeastStack) + " to " + format_size(kMostStack));
  }
  return options;
}

const Machine& machine_of(const SchedulerOptions& options) {
  return options.machine != nullptr ? *options.machine : Machine::current();
}

void check_worker(unsigned worker, unsigned workers) {
  if (worker < workers) return;
  throw Error::invalid("there is no worker " + std::to_string(worker) + "; give 0 to " +
                       std::to_string(workers - 1));
}

}  // namespace

[[gnu::noinline]] Scheduler* tasks::exchange_host(Scheduler* scheduler) noexcept {
  return std::exchange(host_of_thread, scheduler);
}

Scheduler::State::State(Scheduler& scheduler, const SchedulerOptions& given)
    : owner(scheduler),
      options(checked(given)),
      wanted(options.workers != 0 ? options.workers : machine_of(options).threads()),
      seating(machine_of(options), wanted) {}

tasks::Crew& Scheduler::State::crew() {
  tasks::Crew* crew = started.load(std::memory_order_acquire);
  if (crew != nullptr && crew->forks == detail::fork_count()) return *crew;
  const tasks::Unguarded unguarded;
  const std::lock_guard lock(crew_mutex());
  crew = started;
  if (crew != nullptr && crew->forks == detail::fork_count()) return *crew;
  if (crew != nullptr) of_ancestors.push_back(crew);
  started = new tasks::Crew(owner, seating, options.stack_size, active);
  return *started;
}

tasks::Domain& Scheduler::State::domain_at(std::string_view place) {
  const bool real = &seating.machine == &Machine::current();
  return crew().domain_of(real ? find_place(place) : seating.machine.find(place));
}

tasks::Domain& Scheduler::State::domain_near(const void* address) {
  if (seating.groups.size() == 1) return crew().everyone();
  const Place* place =
      options.locate ? options.locate(address) : &place_of({static_cast<const std::byte*>(address), 1});
  return place != nullptr && place->node ? crew().domain_of(*place) : crew().everyone();
}

Scheduler::Scheduler(const SchedulerOptions& options) {
  const tasks::Unguarded unguarded;
  state_ = new State(*this, options);
}

Scheduler::~Scheduler() {
  if (tasks::Crew* crew = state_->started; crew != nullptr && crew->forks == detail::fork_count()) {
    // A task called exit(), and this is a static object. The workers need their state to the last.
    if (crew->caller() != nullptr) return;
    delete crew;
  }
  delete state_;
}

[[gnu::noinline]] Scheduler& Scheduler::shared() {
  // Not a guarded static, which a fork could leave locked.
  static std::atomic<Scheduler*> shared{nullptr};
  Scheduler* scheduler = shared.load(std::memory_order_acquire);
  if (scheduler != nullptr) return *scheduler;
  const tasks::Unguarded unguarded;
  auto fresh = std::make_unique<Scheduler>();
  return shared.compare_exchange_strong(scheduler, fresh.get()) ? *fresh.release() : *scheduler;
}

[[gnu::noinline]] Scheduler& Scheduler::current() {
  if (const tasks::Worker* worker = tasks::worker_at_entry) return worker->crew.scheduler;
  return host_of_thread != nullptr ? *host_of_thread : shared();
}

[[gnu::noinline]] void Scheduler::State::submit(detail::Task& task, const TaskOptions& wishes) {
  if (!wishes.place.empty() && wishes.near != nullptr) {
    throw Error::invalid("give a task a place or a pointer to be near, not both");
  }
  if (wishes.worker) check_worker(*wishes.worker, owner.workers());
  tasks::Crew& own = crew();
  task.domain = &own.everyone();
  if (!wishes.place.empty()) task.domain = &domain_at(wishes.place);
  if (wishes.near != nullptr) task.domain = &domain_near(wishes.near);
  own.submit(task, own.caller(), wishes.worker ? &own.worker(*wishes.worker) : nullptr);
}

[[gnu::noinline, gnu::flatten]] void Scheduler::submit(detail::Task* task, const TaskOptions& options) try {
  tasks::Worker* caller = tasks::worker_at_entry;
  task->priority = options.priority;
  const bool anywhere = options.place.empty() && options.near == nullptr && !options.worker;
  if (!anywhere || caller == nullptr || &caller->crew.scheduler != this)
    return state_->submit(*task, options);
  task->domain = &caller->crew.everyone();
  caller->crew.submit(*task, caller);
} catch (...) {
  delete task;
  throw;
}

void Scheduler::for_each_worker(const std::function<void(unsigned)>& work) {
  tasks::Crew& crew = state_->crew();
  std::vector<Future<void>> futures;
  futures.reserve(workers());
  for (unsigned index = 0; index < workers(); ++index) {
    futures.push_back(spawn_in(crew.worker(index).alone, Priority::normal, [&work, index] { work(index); }));
  }
  for (Future<void>& future : futures) future.get();
}

void Scheduler::for_each_node(const std::function<void(const Place&)>& work) {
  std::vector<Future<void>> futures;
  futures.reserve(nodes().size());
  for (const Place* node : nodes())
    futures.push_back(spawn([&work, node] { work(*node); }, {.place = node->name}));
  for (Future<void>& future : futures) future.get();
}

Future<void> Scheduler::spawn_in(detail::Domain& domain, Priority priority, std::function<void()> work) {
  auto task = std::make_unique<detail::Spawned<void, std::function<void()>>>(std::move(work));
  task->domain = &domain;
  task->priority = priority;
  tasks::Crew& crew = state_->crew();
  crew.submit(*task, crew.caller());
  return Future<void>(task.release());
}

std::span<const Place* const> Scheduler::nodes() const noexcept { return state_->seating.nodes; }

unsigned Scheduler::workers() const noexcept {
  return static_cast<unsigned>(state_->seating.group_of.size());
}

const Place& Scheduler::node_of(unsigned worker) const {
  check_worker(worker, workers());
  return *state_->seating.groups[state_->seating.group_of[worker]].node;
}

void Scheduler::set_active_workers(unsigned count) {
  if (count == 0 || count > workers()) {
    throw Error::invalid("cannot have " + std::to_string(count) + " active workers; give 1 to " +
                         std::to_string(workers()));
  }
  const tasks::Unguarded unguarded;
  const std::lock_guard lock(crew_mutex());
  state_->active = count;
  if (tasks::Crew* crew = state_->started; crew != nullptr && crew->forks == detail::fork_count())
    crew->set_active(count);
}

unsigned Scheduler::active_workers() const noexcept { return state_->active.load(std::memory_order_relaxed); }

unsigned Scheduler::busy_workers() const noexcept {
  const tasks::Crew* crew = state_->started.load(std::memory_order_acquire);
  if (crew == nullptr || crew->forks != detail::fork_count()) return 0;
  const int idle =
      crew->sleepers.load(std::memory_order_relaxed) + crew->searchers.load(std::memory_order_relaxed);
  return std::max(static_cast<int>(active_workers()) - idle, 0);
}

}  // namespace memferry
