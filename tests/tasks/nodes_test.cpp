// Choices between nodes, on machines that the tests do not run on, and loops.
#include <map>
#include <set>

#include "tasks/seating.hpp"
#include "tasks/tasks.hpp"
#include "topology/topologies.hpp"

namespace memferry::testing {
namespace {

using Workers = std::vector<unsigned>;

// Two sockets. Each has two nodes of two CPUs (0, 1 and 3, 4), and one with no CPU that is near all four.
const Machine& two_sockets() {
  static const Machine machine({.synthetic = "pack:2 [numa(memory=1GiB)] group:2 [numa(memory=1GiB)] pu:2"});
  return machine;
}

std::string own_node() { return Scheduler::current().node_of(own_worker()).name; }

TEST(Seating, SharesWorkersOutOverTheNodes) {
  const tasks::Seating seating(two_sockets(), 6);
  EXPECT_EQ(seating.group_of, (Workers{0, 1, 2, 3, 0, 1}));
  EXPECT_EQ(seating.nodes.size(), 4);
  EXPECT_EQ(seating.workers_at(two_sockets().find("dram:1")), (Workers{1, 5}));
  EXPECT_EQ(seating.workers_at(two_sockets().places()[2]), (Workers{0, 1, 4, 5}));
  EXPECT_EQ(seating.victims_of(1).front(), 5);
}

TEST(Seating, FollowsDistancesAndTheCpuset) {
  const Machine machine = Topology("pack:4 [numa(memory=1GiB)] pu:2")
                              .distances({10, 30, 20, 40, 30, 10, 40, 15, 20, 40, 10, 30, 40, 15, 30, 10})
                              .cpuset("0-4", "0-3")
                              .machine();
  const tasks::Seating seating(machine, machine.threads());
  EXPECT_EQ(seating.group_of, (Workers{0, 1, 2, 0, 1}));
  EXPECT_EQ(seating.victims_of(0), (Workers{3, 2, 1, 4}));
  EXPECT_EQ(seating.workers_at(machine.find("dram:3")), (Workers{1, 4}));
}

TEST(Nodes, AQuotaBelowTheNodesLeavesAnInactiveWorkerOnEach) {
  const TempDir root;
  root.write("proc/self/cgroup", "0::/\n");
  root.write("proc/self/mountinfo", "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
  root.write("sys/fs/cgroup/cpu.max", "100000 100000\n");
  const Machine machine({.synthetic = "pack:2 [numa(memory=1GiB)] pu:4", .root = root.path()});
  Scheduler scheduler({.machine = &machine});
  EXPECT_EQ(scheduler.workers(), 2);
  EXPECT_EQ(scheduler.active_workers(), 1);
  scheduler
      .spawn(
          [] {
            EXPECT_EQ(own_node(), "dram:1");
            EXPECT_EQ(spawn(own_node).get(), "dram:0");
            EXPECT_EQ(spawn(own_node, {.place = "dram:1"}).get(), "dram:1");
          },
          {.place = "dram:1"})
      .get();
}

TEST(Nodes, EachNodeAndWorkerIsVisitedOnce) {
  Scheduler scheduler({.machine = &two_sockets()});
  Mutex mutex;
  std::multiset<std::string> nodes;
  scheduler.for_each_node([&](const Place& node) {
    const std::lock_guard lock(mutex);
    EXPECT_EQ(own_node(), node.name);
    nodes.insert(node.name);
  });
  EXPECT_EQ(nodes, (std::multiset<std::string>{"dram:0", "dram:1", "dram:3", "dram:4"}));
  std::vector<int> visits(8);
  const auto visit = [&](unsigned worker) {
    this_task::sleep_for(100us);
    visits[worker] += own_worker() == static_cast<int>(worker);
    if (worker % 2 == 1) throw Error(ErrorKind::io, "worker " + std::to_string(worker));
  };
  EXPECT_TRUE(fails(ErrorKind::io, "worker 1", [&] { scheduler.for_each_worker(visit); }));
  EXPECT_EQ(visits, std::vector<int>(8, 1));
}

// Spawns a random tree of tasks that wait in every way, and checks that each stays at its place.
void grow_tree(std::uint32_t seed, int depth, const Place* place, std::atomic<int>& open) {
  std::minstd_rand random(seed);
  const auto at_its_place = [&] {
    const Place& node = Scheduler::current().node_of(own_worker());
    return place == nullptr || std::ranges::includes(place->cpus, node.cpus);
  };
  std::vector<Future<void>> children;
  for (int step = 0; step < 5; ++step) {
    EXPECT_TRUE(at_its_place());
    const unsigned choice = random() % 16;
    if (choice == 0) this_task::sleep_for(20us);
    if (choice == 1) this_task::yield();
    if (choice == 2) Scheduler::current().set_active_workers(1 + random() % 6);
    if (choice == 3) parallel_for(0, 8, [](std::size_t) { this_task::yield(); });
    if (choice <= 5 && !children.empty()) children.pop_back();
    if (choice <= 5 || depth == 0) continue;
    const std::array<const Place*, 4> places{nullptr, nullptr, place, &two_sockets().places()[random() % 6]};
    const Place* at = places[random() % 4];
    TaskOptions options{.place = at == nullptr ? std::string_view() : at->name};
    if (choice == 6) options.priority = random() % 2 == 0 ? Priority::low : Priority::high;
    if (choice == 7) options.worker = random() % 6;
    ++open;
    children.push_back(
        spawn([=, &open, own = random() * 31] { grow_tree(own, depth - 1, at, open); }, options));
    if (choice == 8) children.back().detach();
  }
  if (random() % 2 == 0) std::ranges::reverse(children);
  children.clear();
  EXPECT_TRUE(at_its_place());
  --open;
}

TEST(Nodes, RandomTreesOfTasksEndAndStayAtTheirPlaces) {
  for (std::uint32_t seed = 1; seed <= 8; ++seed) {
    std::atomic<int> open{1};
    Scheduler({.workers = 6, .machine = &two_sockets()}).post([&] {
      grow_tree(seed * 7919, 4, nullptr, open);
    });
    EXPECT_EQ(open, 0);
  }
}

TEST(ParallelFor, CoversARangeOnceInPiecesOfTheGrain) {
  std::mt19937 random(1);
  for (const unsigned workers : {1, 2, 5}) {
    Scheduler scheduler(with_workers(workers));
    for (int round = 0; round < 100; ++round) {
      const std::size_t size = random() % (round % 2 == 0 ? 8 : 3000);
      const std::size_t begin = round % 3 == 0 ? SIZE_MAX - size : random() % 100;
      const std::size_t grain = std::array<std::size_t, 5>{0, 0, 7, 100, SIZE_MAX}[random() % 5];
      std::vector<int> visits(size);
      const auto visit = [&](std::size_t from, std::size_t to) {
        EXPECT_TRUE(from < to &&
                    (grain == 0 || to - from == grain || (to == begin + size && to - from < grain)));
        EXPECT_EQ(&Scheduler::current(), &scheduler);
        for (; from != to; ++from) ++visits[from - begin];
      };
      const auto loop = [&] { scheduler.parallel_for(begin, begin + size, visit, {.grain = grain}); };
      round % 5 == 0 ? scheduler.spawn(loop).get() : loop();
      ASSERT_EQ(visits, std::vector<int>(size, 1));
    }
  }
}

TEST(ParallelFor, UsesAsManyThreadsAsThereAreWorkersAndNests) {
  Scheduler scheduler(with_workers(4));
  std::atomic<int> arrived{0}, inner{0};
  scheduler.parallel_for(0, 4, [&](std::size_t) {
    ++arrived;
    EXPECT_TRUE(block_until([&] { return arrived == 4; }));
    parallel_for(0, 50, [&](std::size_t) { spawn([&] { ++inner; }).get(); });
  });
  EXPECT_EQ(inner, 200);
}

TEST(ParallelFor, StopsAtAnExceptionAndRefusesABackwardRange) {
  Scheduler scheduler(with_workers(3));
  const auto body = [](std::size_t at) {
    if (at == 10) throw Error(ErrorKind::io, "the tenth");
  };
  EXPECT_TRUE(
      fails(ErrorKind::io, "the tenth", [&] { scheduler.parallel_for(0, SIZE_MAX, body, {.grain = 9}); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "lower index", [&] { scheduler.parallel_for(2, 1, body); }));
}

TEST(ParallelFor, FollowsThePagesOfASpan) {
  struct Item {
    std::array<char, 1000> unused;
    int visits;
  };
  std::vector<Item> items(400 * page_size() / sizeof(Item));
  const auto places = two_sockets().places();
  // From each page on. Some lie nowhere, as untouched ones do.
  const std::map<std::size_t, const Place*> layout{{0, &places[3]},   {37, &places[0]},  {150, nullptr},
                                                   {201, &places[3]}, {290, &places[2]}, {399, &places[4]}};
  const auto page_of = [](const void* address) {
    return reinterpret_cast<std::uintptr_t>(address) / page_size();
  };
  const auto locate = [&](const void* address) {
    return std::prev(layout.upper_bound(page_of(address) - page_of(items.data())))->second;
  };
  Scheduler scheduler({.machine = &two_sockets(), .locate = locate});
  const auto is_near = [&](const Item& item) {
    return locate(&item) == nullptr ||
           std::ranges::includes(locate(&item)->cpus, scheduler.node_of(own_worker()).cpus);
  };
  scheduler.parallel_for(std::span(items), [&](std::span<Item> piece) {
    for (Item& item : piece) item.visits += is_near(item);
  });
  EXPECT_EQ(std::ranges::count(items, 1, &Item::visits), std::ssize(items));
  for (const Item* item : {&items.front(), &items.back()}) {
    EXPECT_TRUE(scheduler.spawn([&] { return is_near(*item); }, {.near = item}).get());
  }
  scheduler.parallel_for(std::span(items), [](std::span<Item>) { EXPECT_EQ(own_node(), "dram:1"); },
                         {.place = "dram:1"});
  const auto failing = [](std::span<Item>) { throw Error(ErrorKind::io, "a piece"); };
  EXPECT_TRUE(fails(ErrorKind::io, "a piece", [&] { scheduler.parallel_for(std::span(items), failing); }));
  scheduler.parallel_for(std::span<Item>(), failing);
}

}  // namespace
}  // namespace memferry::testing
