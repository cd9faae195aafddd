#include <sched.h>

#include <atomic>
#include <thread>

#include "memferry/topology/machine.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace {

// Only a fresh process shows what the first Machine::current() does.
template <class Check>
void expect_in_fresh_process(Check check) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(_exit(check() ? 0 : 1), ::testing::ExitedWithCode(0), "");
}

void pin_to(unsigned cpu) {
  cpu_set_t set{};
  CPU_SET(cpu, &set);
  ASSERT_EQ(sched_setaffinity(0, sizeof set, &set), 0);
}

std::size_t affinity_size() {
  cpu_set_t set{};
  sched_getaffinity(0, sizeof set, &set);
  return CPU_COUNT(&set);
}

auto running_threads() { return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}); }

TEST(Current, HasMemoryAndCpus) {
  const Machine& machine = Machine::current();
  for (const char* name : {"local", "fast", "big"}) EXPECT_GT(machine.find(name).capacity, 0U) << name;
  for (const Place& place : machine.places()) EXPECT_EQ(&machine.find(place.name), &place);
  EXPECT_EQ(machine.cpus().size(), affinity_size());
  EXPECT_GE(machine.threads(), 1U);
  EXPECT_LE(machine.threads(), affinity_size());
  EXPECT_GT(machine.available_memory(), 0U);
  EXPECT_LE(machine.available_memory(), machine.memory());
}

TEST(Current, KeepsItsPlacesAcrossFork) {
  const Place* place = Machine::current().places().data();
  EXPECT_TRUE(holds_in_child([&] { return Machine::current().places().data() == place; }));
}

TEST(Current, StartsNoThread) {
  expect_in_fresh_process([] {
    const auto before = running_threads();
    (void)Machine::current();
    return running_threads() == before;
  });
}

TEST(Current, IsOneForThreadsThatRace) {
  expect_in_fresh_process([] {
    const Machine* theirs = nullptr;
    std::thread other([&] { theirs = &Machine::current(); });
    const Machine* ours = &Machine::current();
    other.join();
    return ours == theirs;
  });
}

TEST(Current, WorksInAChildForkedDuringTheLoad) {
  expect_in_fresh_process([] {
    std::atomic<bool> forked = false;
    const std::jthread loader([&] {
      (void)Machine::current();
      forked.wait(false);
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const bool works = holds_in_child([] {
      alarm(20);
      return Machine::current().threads() > 0;
    });
    forked = true;
    forked.notify_one();
    return works;
  });
}

TEST(Current, IsNotNarrowedByThePinnedThreadThatLoadsIt) {
  std::size_t seen = 0;
  std::thread([&] {
    pin_to(sched_getcpu());
    seen = Machine({.root = "/"}).cpus().size();
  }).join();
  EXPECT_EQ(seen, affinity_size());
}

TEST(Current, HonoursTheAffinityOfTheProcess) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer runs a thread of its own, which stays unpinned";
#endif
  expect_in_fresh_process([] {
    pin_to(sched_getcpu());
    return Machine::current().threads() == 1;
  });
}

TEST(Current, ReadsTheOverrideAndReportsABadOne) {
  expect_in_fresh_process([] {
    const std::string node = std::to_string(Machine({.root = "/"}).places()[0].node.value_or(0));
    setenv("MEMFERRY_NODE_KINDS", "quick", 1);
    if (!fails(ErrorKind::invalid_argument, "MEMFERRY_NODE_KINDS", [] { (void)Machine::current(); }))
      return false;
    setenv("MEMFERRY_NODE_KINDS", (node + "=pmem").c_str(), 1);
    return Machine::current().places()[0].name == "pmem:" + node;
  });
}

TEST(Find, AsksForTheCallersCpuByDefault) {
  const auto cpus = Machine::current().cpus();
  const Machine node_per_cpu({.synthetic = "numa:" + std::to_string(cpus.back() + 1) + " pu:1"});
  std::thread([&] {
    for (const unsigned cpu : {cpus.back(), cpus.front()}) {
      pin_to(cpu);
      EXPECT_EQ(node_per_cpu.find("local").node, cpu);
    }
  }).join();
}

}  // namespace
}  // namespace memferry::testing
