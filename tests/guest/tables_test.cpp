#include <ranges>

#include "guest/guest.hpp"
#include "memferry/tasks/hash_table.hpp"
#include "memferry/tasks/replicated.hpp"

namespace memferry::testing {
namespace {

TEST(Tables, ShardsLieOnTheirNodesAndAreVisitedThere) {
  ASSERT_TRUE(PlaceGuard::available());
  const OnCpu inserting(0);
  const std::map<std::vector<std::string>, Nodes> cases{{{}, {0, 1}}, {{"hbm", "cxl"}, {2, 3}}};
  for (const auto& [places, nodes] : cases) {
    // The key is placed by its allocator, and the value by a guard.
    HashTable<std::pmr::string, std::vector<int>> table({places});
    std::map<std::string, int, std::less<>> node_of_key;
    Nodes used;
    for (int i = 0; i < 300; ++i) {
      const std::string key = std::string(30, 'k') + std::to_string(i);
      table.insert(key, 10, i);
      table.update(key, [](std::vector<int>& value) { value.resize(500); });
      used.insert(node_of_key[key] = static_cast<int>(table.place_of(key).node.value_or(9)));
    }
    EXPECT_EQ(used, nodes);
    std::atomic<int> visited = 0;
    table.for_each([&](const std::pmr::string& key, std::vector<int>& value) {
      const int node = node_of_key.find(std::string_view(key))->second;
      for (const void* part : std::array<const void*, 3>{&value, key.data(), value.data()}) {
        EXPECT_EQ(nodes_of(part), Nodes{node});
      }
      EXPECT_EQ(sched_getcpu(), node % 2);
      ++visited;
    });
    EXPECT_EQ(visited, 300);
  }
}

TEST(Tables, AFullNodeRefusesAndLosesNoEntry) {
  // In a child, since the shared arena keeps its pages.
  EXPECT_TRUE(holds_in_child([] {
    const NearlyFull full(2, 6 * MiB);
    HashTable<int, std::array<int, 30>> table({.places = {"hbm"}});
    int count = 0;
    try {
      for (; count < 1'000'000; ++count) table.insert(count, std::array<int, 30>{count});
    } catch (const std::bad_alloc&) {
      const auto kept = [&](int key) { return table.find(key) == std::array<int, 30>{key}; };
      return std::cmp_equal(table.size(), count) && std::ranges::all_of(std::views::iota(0, count), kept);
    }
    return false;
  }));
}

template <class Vector>
void expect_replicas(const ReplicatedOptions& options, std::array<int, 2> node_by_cpu) {
  Replicated<Vector> numbers(Vector(100, 1), options);
  numbers.update([](Vector& next) { next.resize(5000, 2); });
  for (const unsigned cpu : {0, 1}) {
    const OnCpu reading(cpu);
    const auto local = numbers.read();
    EXPECT_EQ(local->back(), 2);
    EXPECT_EQ(nodes_of(local.get()), Nodes{node_by_cpu[cpu]});
    EXPECT_EQ(nodes_of(std::as_bytes(std::span(*local))), Nodes{node_by_cpu[cpu]});
  }
}

TEST(Tables, EachCpuReadsTheReplicaNearIt) {
  expect_replicas<std::pmr::vector<int>>({}, {0, 1});
  expect_replicas<std::pmr::vector<int>>({.places = {"dram:1"}}, {1, 1});
  expect_replicas<std::vector<int>>({.places = {"cxl", "hbm"}}, {2, 3});
}

}  // namespace
}  // namespace memferry::testing
