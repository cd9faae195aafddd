#include <list>
#include <map>
#include <thread>

#include "guest/guest.hpp"
#include "memferry/memory/place_guard.hpp"
#include "memferry/move/migrate.hpp"

namespace memferry::testing {
namespace {

// Blocks of one size from an arena, each written whole, until it refuses or `most` bytes are taken.
class Filling {
 public:
  Filling(Arena& arena, std::size_t size, std::uint64_t most) : size_(size) {
    try {
      while (bytes() < most) blocks_.push_back(std::memset(arena.allocate(size), 1, size));
    } catch (const std::bad_alloc& error) {
      refusal = error.what();
    }
  }
  Filling(const Filling&) = delete;
  ~Filling() {
    for (void* block : blocks_) Arena::deallocate(block, size_);
  }

  [[nodiscard]] std::uint64_t bytes() const { return blocks_.size() * size_; }

  [[nodiscard]] std::uint64_t bytes_off(int node) const {
    return size_ *
           std::ranges::count_if(blocks_, [&](void* block) { return nodes_of(block, size_) != Nodes{node}; });
  }

  std::string refusal;

 private:
  std::size_t size_;
  std::vector<void*> blocks_;
};

TEST(Guards, PutWhatALibraryAllocatesOnTheirNode) {
  const OnCpu pinned(0);
  std::map<int, std::string> texts;
  // Each arena gets the heap of the one before, with its free pages.
  for (const auto& [place, node] : {std::pair{"hbm", 2}, {"dram:1", 1}, {"cxl:3", 3}, {"local", 0}}) {
    Arena arena(place);
    const PlaceGuard on(arena);
    const std::string small(100, 'x'), large(3 * MiB, 'x');
    EXPECT_EQ(nodes_of(small.data(), small.size()), Nodes{node}) << place;
    EXPECT_EQ(nodes_of(large.data(), large.size()), Nodes{node}) << place;
  }
  const PlaceGuard outer("cxl");
  {
    const PlaceGuard inner("hbm");
    texts[2].assign(1000, 'x');
  }
  texts[3].assign(1000, 'x');
  for (const auto& [node, text] : texts) EXPECT_EQ(nodes_of(text.data(), text.size()), Nodes{node});
}

TEST(Arenas, InterleaveTheirPlaces) {
  Arena arena("dram:1,cxl:3");
  const std::pmr::string text(16 * MiB, 'x', &arena);
  EXPECT_EQ(nodes_of(text.data(), text.size()), (Nodes{1, 3}));
  for (const auto& [place, bytes] : where(arena)) EXPECT_GE(bytes, 6 * MiB) << place;
}

TEST(Arenas, MigrateWhileAThreadAllocatesAndWrites) {
  Arena arena("dram:0"), bystander("dram:0");
  const std::pmr::string staying(MiB, 's', &bystander), large(20 * MiB, 'l', &arena);
  std::pmr::list<int> numbers(&arena);
  std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested() && numbers.size() < 500'000)
      numbers.push_back(static_cast<int>(numbers.size()));
  });
  migrate(arena, "cxl").wait();
  writer = {};
  const std::pmr::string later(40 * MiB, 'l', &arena);
  EXPECT_EQ(nodes_of(later.data(), later.size()), Nodes{3});
  EXPECT_EQ(where(arena).size(), 1U);
  EXPECT_GE(where(arena)["cxl:3"], 60 * MiB);
  EXPECT_EQ(nodes_of(staying.data(), staying.size()), Nodes{0});
  EXPECT_EQ(large.find_first_not_of('l'), large.npos);
  EXPECT_TRUE(std::ranges::all_of(numbers, [next = 0](int number) mutable { return number == next++; }));
}

TEST(Arenas, RefuseALargeBlockThatTheNodeCannotHold) {
  Arena arena("hbm");
  EXPECT_NE(Filling(arena, 150 * MiB, 1).refusal.find("hbm:2"), std::string::npos);
  const Filling filling(arena, 20 * MiB, 200 * MiB);
  EXPECT_GE(filling.bytes(), 60 * MiB);
  EXPECT_NE(filling.refusal, "");
  EXPECT_EQ(filling.bytes_off(2), 0U);
}

TEST(Arenas, RefuseSmallBlocksOnceTheNodeIsFull) {
  Arena arena("hbm");
  const Filling filling(arena, 32 * KiB, 200 * MiB);
  EXPECT_GE(filling.bytes(), 60 * MiB);
  EXPECT_NE(filling.refusal, "");
  EXPECT_LE(filling.bytes_off(2), MiB);
}

TEST(Arenas, SpillFromAFullNodeOrPastTheirCapacity) {
  Arena open("hbm", {.when_full = WhenFull::spill});
  {
    const Filling filling(open, MiB, 150 * MiB);
    EXPECT_EQ(filling.refusal, "");
    EXPECT_GT(filling.bytes_off(2), 20 * MiB);
    EXPECT_LT(filling.bytes_off(2), 100 * MiB);
  }
  open.trim();
  Arena limited("hbm", {.capacity = 2 * MiB, .when_full = WhenFull::spill, .spill_to = "cxl"});
  const Filling filling(limited, MiB, 5 * MiB);
  EXPECT_EQ(filling.bytes_off(2), 3 * MiB);
  EXPECT_EQ(filling.bytes_off(3), 2 * MiB);
}

TEST(Arenas, RefuseBeforeACgroupsLimitKills) {
  // The limit is read when a program starts, so this runs in a new one.
  if (std::getenv("IN_SMALL_CGROUP") != nullptr) {
    Arena arena("dram:0");
    const Filling filling(arena, 64 * KiB, 300 * MiB);
    EXPECT_GT(filling.bytes(), 16 * MiB);
    EXPECT_NE(filling.refusal, "");
    return;
  }
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  EXPECT_TRUE(holds_in_child([&] {
    const char* script = R"(cd /sys/fs/cgroup && echo +memory >cgroup.subtree_control && mkdir arena &&
        echo 100M >arena/memory.max && echo $$ >arena/cgroup.procs &&
        IN_SMALL_CGROUP=1 exec "$0" --gtest_brief=1 --gtest_filter=Arenas.RefuseBefore*)";
    return execl("/bin/sh", "sh", "-c", script, self.c_str(), nullptr) == 0;
  }));
}

}  // namespace
}  // namespace memferry::testing
