#include <sys/mman.h>

#include "guest/guest.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/tasks/scheduler.hpp"

namespace memferry::testing {
namespace {

// The only CPU that the kernel lets the caller use, or -1.
int only_cpu() {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  return CPU_COUNT(&allowed) == 1 ? sched_getcpu() : -1;
}

TEST(Tasks, RunAtAPlaceAndNextToAPointer) {
  Scheduler scheduler;
  const auto after_a_wait = [] {
    this_task::sleep_for(std::chrono::microseconds(100));
    return only_cpu();
  };
  for (const Place& place : Machine::current().places()) {
    const Buffer buffer(place.name, page_size());
    buffer.data()[0] = std::byte{1};
    const int cpu = *nodes_of(buffer.data()).begin() % 2;
    EXPECT_EQ(scheduler.spawn(after_a_wait, {.place = place.name}).get(), cpu) << place.name;
    EXPECT_EQ(scheduler.spawn(after_a_wait, {.near = buffer.data()}).get(), cpu) << place.name;
  }
  std::vector<int> cpus(2, -1);
  scheduler.for_each_node([&](const Place& node) { cpus.at(node.node.value_or(-1)) = only_cpu(); });
  EXPECT_EQ(cpus, (std::vector{0, 1}));
}

TEST(Tasks, AParallelForFollowsThePages) {
  struct alignas(4096) Page {
    int ran_on;
  };
  constexpr std::size_t kRun = 50;
  auto* mapped =
      mmap(nullptr, 4 * kRun * sizeof(Page), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const std::span pages(static_cast<Page*>(mapped), 4 * kRun);
  for (unsigned node = 0; node < 4; ++node) {
    const unsigned long mask = 1UL << node;
    ASSERT_EQ(mbind(&pages[node * kRun], kRun * sizeof(Page), MPOL_BIND, &mask, 8, 0), 0);
  }
  for (Page& page : pages) page.ran_on = -1;
  Scheduler().parallel_for(pages, [](std::span<Page> piece) {
    for (Page& page : piece) page.ran_on = only_cpu();
  });
  for (const Page& page : pages) ASSERT_EQ(page.ran_on, *nodes_of(&page).begin() % 2);
  munmap(mapped, pages.size_bytes());
}

}  // namespace
}  // namespace memferry::testing
