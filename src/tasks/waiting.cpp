// The ways in which a task waits: for a Future, a Mutex, a ConditionVariable, a time, or its turn.
#include <sched.h>

#include "memferry/base/error.hpp"
#include "memferry/tasks/mutex.hpp"
#include "tasks/crew.hpp"

namespace memferry {
namespace {

// Spins until `ready()`, for about as long as it takes a thread to sleep and wake.
template <class Ready>
bool comes_soon(Ready ready) {
  constexpr unsigned kLongestPause = 64;
  for (unsigned pause = 1; pause <= kLongestPause; pause *= 2) {
    for (unsigned turn = 0; turn < pause; ++turn) relax();
    if (ready()) return true;
  }
  return false;
}

}  // namespace

void detail::throw_empty_future() {
  throw Error::invalid("this Future has no task: it is new or moved from, or get() or detach() was called");
}

void detail::Joinable::throw_left_in_parent() {
  throw Error(ErrorKind::cancelled, "this task was left behind in the parent process; spawn it again here");
}

[[gnu::noinline, gnu::flatten]] bool detail::Joinable::join(Deadline deadline) {
  tasks::Worker* worker = tasks::worker_at_entry;
  return (worker != nullptr && deadline == kNever && worker->run_nested(*this)) || park_until(deadline);
}

[[gnu::noinline]] bool detail::Joinable::park_until(Deadline deadline) {
  if (!detail::has_thread_parker() && comes_soon([this] { return done(); })) return true;
  while (deadline == kNever || Clock::now() < deadline) {
    const std::uint32_t state = state_.fetch_or(kAwaited, std::memory_order_acquire) | kAwaited;
    if ((state & kDone) == 0) park(state_, state, deadline);
    if (done()) return true;
  }
  return done();
}

void detail::Joinable::detach() noexcept {
  if ((state_.fetch_add(kDetached, std::memory_order_acq_rel) & kDone) != 0) delete this;
}

void Mutex::lock_contended() {
  const auto taken = [this] { return word_.load(std::memory_order_relaxed) == kFree && try_lock(); };
  if (!this_task::others_wait() && comes_soon(taken)) return;
  while (word_.exchange(kAwaited, std::memory_order_acquire) != kFree) park(word_, kAwaited);
}

ConditionVariable::~ConditionVariable() {
  while (waiters_.load(std::memory_order_acquire) != 0) this_task::yield();
}

void ConditionVariable::wait(std::unique_lock<Mutex>& lock, Deadline deadline) {
  if (!lock.owns_lock()) throw Error::invalid("lock the Mutex before waiting on a ConditionVariable");
  struct Waiting {
    ~Waiting() {
      waiters.fetch_sub(1, std::memory_order_release);
      mutex.lock();
    }
    std::atomic<std::uint32_t>& waiters;
    Mutex& mutex;
  };
  const std::uint32_t seen = changes_.load(std::memory_order_relaxed);
  waiters_.fetch_add(1, std::memory_order_relaxed);
  const Waiting waiting{waiters_, *lock.mutex()};
  waiting.mutex.unlock();
  park(changes_, seen, deadline);
}

[[gnu::noinline]] std::optional<unsigned> this_task::worker() noexcept {
  const tasks::Worker* worker = tasks::worker_at_entry;
  return worker != nullptr ? std::optional(worker->index) : std::nullopt;
}

[[gnu::noinline]] bool this_task::others_wait() noexcept {
  const tasks::Worker* worker = tasks::worker_at_entry;
  return worker != nullptr && worker->others_wait();
}

[[gnu::noinline]] void this_task::yield() {
  tasks::Worker* worker = tasks::worker_at_entry;
  if (worker != nullptr && detail::has_thread_parker()) {
    worker->yield();
  } else {
    sched_yield();
  }
}

void this_task::sleep_until(Deadline deadline) {
  const ParkWord never_woken{0};
  while (Clock::now() < deadline) park(never_woken, 0, deadline);
}

void this_task::sleep_for(Clock::duration time) {
  const Deadline now = Clock::now();
  sleep_until(time < kNever - now ? now + time : kNever);
}

}  // namespace memferry
