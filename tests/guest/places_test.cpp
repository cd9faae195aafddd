#include "guest/guest.hpp"
#include "memferry/memferry.hpp"
#include "memory/pool.hpp"

namespace memferry::testing {
namespace {

// Elsewhere the tests would fill real nodes and write to real devices.
class InTheGuest : public ::testing::Environment {
  void SetUp() override {
    std::string product;
    std::ifstream("/sys/class/dmi/id/product_name") >> product;
    ASSERT_EQ(product, "memferry-guest") << "run this program with scripts/guest.sh";
    std::vector<std::string> names;
    for (const Place& place : Machine::current().places()) names.push_back(place.name);
    ASSERT_EQ(names, (std::vector<std::string>{"dram:0", "dram:1", "hbm:2", "cxl:3"}));
  }
};

const auto* const kInTheGuest = ::testing::AddGlobalTestEnvironment(new InTheGuest);

TEST(Places, NamesFollowTheCallersCpu) {
  const auto meanings = [](unsigned cpu) {
    const OnCpu pinned(cpu);
    std::string names;
    for (const char* name : {"local", "fast", "big", "dram", "hbm", "cxl"})
      names += find_place(name).name + " ";
    return names;
  };
  EXPECT_EQ(meanings(0), "dram:0 hbm:2 dram:0 dram:0 hbm:2 cxl:3 ");
  EXPECT_EQ(meanings(1), "dram:1 dram:1 dram:1 dram:1 hbm:2 cxl:3 ");
}

TEST(Places, BuffersLandOnTheirNodeWhoeverTouchesThem) {
  for (const Place& place : Machine::current().places()) {
    const int node = static_cast<int>(place.node.value_or(0));
    const OnCpu far_away(1 - node % 2);
    for (const std::uint64_t size : {10 * KiB, 3 * MiB}) {
      const Buffer eager(place, size, {.prefault = true}), lazy(place, size);
      std::memset(lazy.data(), 1, size);
      EXPECT_EQ(nodes_of(eager.span()), Nodes{node});
      EXPECT_EQ(nodes_of(lazy.span()), Nodes{node});
      EXPECT_EQ(where(lazy.span().subspan(1)), (BytesByPlace{{place.name, size - 1}}));
      EXPECT_EQ(&place_of(lazy.span()), &place);
    }
  }
}

TEST(Places, AFullNodeIsAnErrorOrSpillsAndKillsNobody) {
  const std::uint64_t kills = kernel_count("oom_kill");
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "which holds", [] { Buffer("hbm", 200 * MiB); }));
  PagePool::shared().free_idle(find_place("hbm"));
  const NearlyFull full(2, 24 * MiB);
  // What the pool keeps idle there must give way.
  Buffer idle("hbm", 20 * MiB, {.prefault = true});
  const Buffer most("dram:1", 22 * MiB, {.prefault = true});
  idle = {};
  migrate(most, "hbm").wait();
  EXPECT_EQ(nodes_of(most.span()), Nodes{2});
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "hbm:2, which is full",
                    [] { Buffer("hbm", 32 * MiB, {.prefault = true}); }));
  const Buffer lazy("hbm", 32 * MiB);
  for (std::size_t at = 0; at < lazy.size(); at += page_size()) lazy.data()[at] = {};
  EXPECT_NE(nodes_of(lazy.span()), Nodes{2});
  EXPECT_EQ(kernel_count("oom_kill"), kills);
}

TEST(Places, CacheEntriesLandNearTheirReader) {
  const Buffer slow("cxl", 4 * MiB);
  const Bytes bytes = random_bytes(slow.size(), 1);
  std::ranges::copy(bytes, slow.data());
  Cache cache("fast", 32 * MiB);
  for (const auto& [cpu, node] : {std::pair(0, 2), {1, 1}}) {
    const OnCpu pinned(cpu);
    const Entry entry = cache.access(slow);
    EXPECT_TRUE(same_bytes(entry.wait(), bytes));
    EXPECT_EQ(nodes_of(entry.wait()), Nodes{node});
  }
}

TEST(Places, ACacheFollowsASourceThatMigrated) {
  const OnCpu pinned(0);
  const Buffer sunk("hbm", 4 * MiB, {.prefault = true}), risen("cxl", 4 * MiB, {.prefault = true});
  migrate(sunk, "cxl").wait();
  migrate(risen, "hbm").wait();
  Cache cache("hbm", 32 * MiB);
  EXPECT_EQ(nodes_of(cache.access(sunk).wait()), Nodes{2});
  EXPECT_EQ(cache.access(risen).wait().data(), risen.data());
}

TEST(Places, StreamTilesLandWhereTheyAreAskedFor) {
  const Buffer slow("cxl", 6 * MiB);
  const Bytes bytes = random_bytes(slow.size(), 1);
  std::ranges::copy(bytes, slow.data());
  for (const auto& [to, node] : {std::pair("hbm", 2), {"dram:1", 1}, {"cxl", 3}, {"", 3}}) {
    std::size_t at = 0;
    for (const auto& tile : Stream(slow.span(), {.tile = MiB, .to = to})) {
      EXPECT_EQ(nodes_of(tile.interior()), Nodes{node});
      EXPECT_EQ(tile.data() == slow.data() + at, node == 3);
      EXPECT_TRUE(same_bytes(tile.interior(), std::span(bytes).subspan(at, MiB)));
      at += tile.size();
    }
    EXPECT_EQ(at, slow.size());
  }
}

}  // namespace
}  // namespace memferry::testing
