#pragma once

#include <atomic>
#include <string_view>
#include <vector>

#include "memferry/tasks/scheduler.hpp"
#include "tasks/crew.hpp"

namespace memferry {

struct Scheduler::State {
  State(Scheduler& scheduler, const SchedulerOptions& given);

  /// This process's crew, which the first call starts.
  tasks::Crew& crew();

  /// The workers for a place's name, and for the node of a byte.
  tasks::Domain& domain_at(std::string_view place);
  tasks::Domain& domain_near(const void* address);

  void submit(detail::Task& task, const TaskOptions& wishes);

  Scheduler& owner;
  const SchedulerOptions options;
  const unsigned wanted;
  const tasks::Seating seating;
  std::atomic<unsigned> active{wanted};
  std::atomic<tasks::Crew*> started{nullptr};
  std::vector<tasks::Crew*> of_ancestors;  // Their threads are gone, so they can only be left as they are.
};

namespace tasks {

/// Makes `scheduler` the current one of a plain thread that takes part in its loop. Returns the last.
Scheduler* exchange_host(Scheduler* scheduler) noexcept;

}  // namespace tasks
}  // namespace memferry
