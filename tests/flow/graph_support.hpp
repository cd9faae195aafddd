// What the tests of Graph share.
#pragma once

#include <numeric>
#include <thread>

#include "memferry/flow/graph.hpp"
#include "memferry/tasks/scheduler.hpp"
#include "support/support.hpp"

namespace memferry::testing {

using Numbers = std::vector<int>;

inline Numbers numbers(int count) {
  Numbers all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

inline Numbers sorted(Numbers some) {
  std::ranges::sort(some);
  return some;
}

/// A source of 0, 1, ... up to `count`.
inline auto count_to(int count, const char* name = "") {
  return Kernel([count, next = 0]() mutable { return next < count ? std::optional(next++) : std::nullopt; },
                name);
}

inline auto collect_into(Numbers& seen, const char* name = "") {
  return Kernel([&seen](int number) { seen.push_back(number); }, name);
}

inline auto pass_on(const char* name = "") {
  return Kernel([](int number) { return number; }, name);
}

inline auto add_two(const char* name = "") {
  return Kernel([](int one, int other) { return one + other; }, name);
}

/// Calls `check(options)` for each schedule, on one worker, on several, and on threads.
inline void in_every_way(const std::function<void(const RunOptions&)>& check) {
  static Scheduler& one = *new Scheduler({.workers = 1});
  static Scheduler& three = *new Scheduler({.workers = 3});
  TaskExecutor on_one(one), on_three(three);
  ThreadExecutor on_threads;
  const std::pair<const char*, Executor*> executors[] = {
      {"one worker", &on_one}, {"three workers", &on_three}, {"threads", &on_threads}};
  const std::pair<const char*, const Schedule*> schedules[] = {{"polling", &Schedule::polling()},
                                                               {"one-shot", &Schedule::one_shot()},
                                                               {"mixed", &Schedule::mixed()},
                                                               {"adaptive", &Schedule::adaptive()}};
  for (const auto& [where, executor] : executors) {
    for (const auto& [how, schedule] : schedules) {
      SCOPED_TRACE(std::string(how) + " on " + where);
      check({.executor = executor, .schedule = schedule});
    }
  }
}

/// A message that can only be moved, and counts how many of its kind hold a value.
class Counted {
 public:
  explicit Counted(int number) : value_(std::make_unique<int>(number)) { ++alive; }
  Counted(Counted&&) noexcept = default;
  ~Counted() {
    if (value_) --alive;
  }
  [[nodiscard]] int value() const { return *value_; }

  static inline std::atomic<int> alive{0};

 private:
  std::unique_ptr<int> value_;
};

}  // namespace memferry::testing
