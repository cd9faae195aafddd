// What the tests of the tasks layer share.
#pragma once

#include <atomic>
#include <thread>

#include "memferry/tasks/mutex.hpp"
#include "memferry/tasks/scheduler.hpp"
#include "support/support.hpp"

namespace memferry::testing {

using namespace std::chrono_literals;

/// One node, so that a Scheduler has just the workers that it asks for on any host.
inline const Machine& one_node() {
  static const Machine machine({.synthetic = "[numa(memory=1GiB)] pu:4"});
  return machine;
}

inline SchedulerOptions with_workers(unsigned workers) {
  return {.workers = workers, .machine = &one_node()};
}

/// The caller's worker, or -1.
inline int own_worker() { return static_cast<int>(this_task::worker().value_or(-1)); }

/// Waits without freeing the worker. Returns false after ten seconds.
template <class Ready>
bool block_until(Ready ready) {
  for (const Deadline end = Clock::now() + 10s; !ready(); std::this_thread::sleep_for(50us)) {
    if (Clock::now() > end) return false;
  }
  return true;
}

/// Goes on as the same task on the other worker of two.
inline void change_worker() {
  const int before = own_worker();
  while (own_worker() == before) {
    // A task that holds this worker leaves the caller to the other one.
    const auto gone_on = std::make_shared<std::atomic<bool>>(false);
    Scheduler::current().post([gone_on, before] {
      if (own_worker() == before) block_until([&] { return gone_on->load(); });
    });
    this_task::yield();
    *gone_on = true;
  }
}

}  // namespace memferry::testing
