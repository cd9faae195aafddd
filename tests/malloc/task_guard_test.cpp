#include <gtest/gtest.h>

#include "memferry/memory/place_guard.hpp"
#include "memferry/tasks/scheduler.hpp"

namespace memferry::testing {
namespace {

TEST(Guard, FollowsItsTaskAndReachesNoOther) {
  const auto heap_now = [] { return detail::heap_of(std::make_unique<int>().get()); };
  std::array<Arena, 2> arenas{Arena("local"), Arena("local")};
  Scheduler scheduler({.workers = 3});
  std::atomic<int> moves{0};
  const auto guarded = [&](Arena& arena) {
    const PlaceGuard on(arena);
    for (int round = 0; round < 20 || moves == 0; ++round) {
      const auto worker = this_task::worker();
      // The child may run inline, on this task's own stack.
      EXPECT_EQ(scheduler.spawn(heap_now).get(), 0);
      this_task::sleep_for(std::chrono::microseconds(50));
      EXPECT_EQ(heap_now(), arena.heap());
      moves += this_task::worker() != worker;
    }
  };
  scheduler.parallel_for(0, 16,
                         [&](std::size_t i) { scheduler.spawn([&] { guarded(arenas[i % 2]); }).get(); });
  scheduler.for_each_worker([&](unsigned) { EXPECT_EQ(heap_now(), 0); });
}

}  // namespace
}  // namespace memferry::testing
