#include "memferry/memory/arena.hpp"

#include <dlfcn.h>
#include <sys/mman.h>

#include <list>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "memferry/base/size.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/memory/place_guard.hpp"
#include "memferry/topology/machine.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace {

bool lies_in(const Arena& arena, const void* block) {
  return std::ranges::any_of(arena.ranges(), [&](std::span<std::byte> range) {
    return range.data() <= block && block < range.data() + range.size();
  });
}

std::string refusal_of(Arena& arena, std::size_t size) {
  try {
    Arena::deallocate(arena.allocate(size), size);
  } catch (const std::bad_alloc& error) {
    return error.what();
  }
  return "";
}

std::uint64_t resident_bytes(const Arena& arena) {
  std::uint64_t sum = 0;
  for (const auto& [place, bytes] : where(arena)) sum += bytes;
  return sum;
}

TEST(Arena, ServesPmrAndStandardContainers) {
  Arena arena("local"), other("local");
  {
    std::pmr::unordered_map<int, std::pmr::string> names(&arena);
    std::list<double, ArenaAllocator<double>> numbers(other);
    for (int i = 0; i < 1000; ++i) {
      names[i].assign(100, 'x');
      numbers.push_back(i);
    }
    EXPECT_TRUE(lies_in(arena, names[7].data()));
    EXPECT_TRUE(lies_in(other, &numbers.back()));
    EXPECT_FALSE(lies_in(arena, &numbers.back()));
    EXPECT_EQ(other.stats().used, 1000U * 24);
  }
  EXPECT_EQ(arena.stats().used, 0U);
  EXPECT_GE(arena.stats().peak, 100'000U);
}

TEST(Arena, HonoursEveryAlignment) {
  Arena arena("local", {.when_full = WhenFull::spill});
  for (std::size_t alignment = 1; alignment <= 16 * MiB; alignment *= 2) {
    for (const std::size_t size : {0UL, 1UL, 24UL, 5000UL, alignment, 2 * alignment, 3 * alignment}) {
      void* block = arena.allocate(size, alignment);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % alignment, 0U) << alignment;
      EXPECT_EQ(detail::heap_of(block), arena.heap());
      Arena::deallocate(block, size, alignment);
    }
  }
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "power of two", [&] { (void)arena.allocate(8, 48); }));
  EXPECT_EQ(arena.stats().used, 0U);
}

TEST(Arena, FillsItsCapacityToTheByteAndThenFails) {
  Arena arena("local", {.capacity = 3 * MiB});
  std::vector<void*> blocks;
  while (blocks.size() < 3 * KiB) blocks.push_back(arena.allocate(KiB));
  EXPECT_NE(refusal_of(arena, 16).find("3 MiB of its capacity of 3 MiB"), std::string::npos);
  EXPECT_NE(refusal_of(arena, SIZE_MAX), "");
  EXPECT_EQ(arena.stats().refused, 2U);
  for (void* block : blocks) Arena::deallocate(block, KiB);
  EXPECT_EQ(refusal_of(arena, 3 * MiB), "");
  EXPECT_EQ(arena.stats().peak, 3 * MiB);
}

TEST(Arena, SpillsPastItsCapacityIfAsked) {
  Arena arena("local", {.capacity = MiB, .when_full = WhenFull::spill, .spill_to = "big"});
  void* first = arena.allocate(MiB);
  void* second = arena.allocate(100);
  EXPECT_TRUE(lies_in(arena, first));
  EXPECT_TRUE(lies_in(Arena::at("big", WhenFull::spill), second));
  EXPECT_EQ(arena.stats().spilled, 100U);
  Arena::deallocate(second, 100);
  EXPECT_EQ(arena.stats().used, MiB);
  Arena::deallocate(first, MiB);
}

TEST(Arena, RefusesMoreThanTheMachineHas) {
  Arena arena("local");
  EXPECT_NE(refusal_of(arena, Machine::current().memory()).find("no room"), std::string::npos);
  EXPECT_EQ(arena.stats().peak + arena.stats().used, 0U);
}

TEST(Arena, NamesThePlacesThatExist) {
  const std::string local = Machine::current().find("local").name;
  for (const char* name : {"hbm:99", "", "local,nowhere"}) {
    EXPECT_TRUE(fails(ErrorKind::unavailable, local, [&] { const Arena arena(name); })) << name;
  }
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "memory node", [] { const Arena arena("file:."); }));
  EXPECT_TRUE(
      fails(ErrorKind::unavailable, local, [] { const Arena arena("local", {.spill_to = "hbm:99"}); }));
  EXPECT_EQ(&Arena::at(local + "," + local), &Arena::at(local));
  EXPECT_TRUE(
      fails(ErrorKind::invalid_argument, "shared", [&] { Arena::at(local).rebind(find_place(local)); }));
}

TEST(Arena, BlocksOutliveItAndItsHeapIsReusedOnlyAfterThem) {
  auto arena = std::make_unique<Arena>("local");
  const detail::HeapNumber heap = arena->heap();
  auto* block = static_cast<char*>(std::memset(arena->allocate(4096), 7, 4096));
  arena.reset();
  EXPECT_NE(Arena("local").heap(), heap);
  EXPECT_EQ(std::count(block, block + 4096, 7), 4096);
  Arena::deallocate(block, 4096);
  for (int i = 0; i < 200; ++i) {
    // Credit from the heap's last use must not count toward a smaller capacity.
    Arena next("local", {.capacity = 1024});
    ASSERT_EQ(next.heap(), heap);
    ASSERT_NE(refusal_of(next, 2048), "");
  }
}

TEST(Arena, TrimGivesPagesBack) {
  Arena arena("local");
  for (const std::size_t size : {8 * MiB, 40 * MiB}) Arena::deallocate(arena.allocate(size), size);
  EXPECT_GE(resident_bytes(arena), 40 * MiB);
  arena.trim();
  EXPECT_LT(resident_bytes(arena), 4 * MiB);
}

TEST(Arena, KeepsFewLargeBlocksAndReusesOnlyThoseThatAreAligned) {
  Arena arena("local", {.capacity = 80 * MiB});
  const std::array blocks{arena.allocate(17 * MiB), arena.allocate(17 * MiB), arena.allocate(17 * MiB)};
  for (void* block : blocks) Arena::deallocate(block, 17 * MiB);
  EXPECT_LT(resident_bytes(arena), 34 * MiB);
  void* aligned = arena.allocate(17 * MiB, 2 * MiB);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(aligned) % (2 * MiB), 0U);
  Arena::deallocate(aligned, 17 * MiB);
}

TEST(Arena, GivesItsFreePagesBackWhenItIsDestroyed) {
  auto arena = std::make_unique<Arena>("local");
  auto* block = static_cast<std::byte*>(arena->allocate(17 * MiB));
  Arena::deallocate(block, 17 * MiB);
  arena.reset();
  unsigned char resident = 1;
  ASSERT_EQ(mincore(block + MiB - reinterpret_cast<std::uintptr_t>(block) % page_size(), 1, &resident), 0);
  EXPECT_EQ(resident & 1, 0);
}

TEST(Arena, ZeroedBlocksAreZeroWhetherFreshOrReused) {
  Arena arena("local");
  for (const std::size_t size : {100UL, 100UL, 17 * MiB + 5, 17 * MiB + 5}) {
    void* block = detail::take_block_slowly(arena.heap(), {.size = size, .zeroed = true});
    EXPECT_TRUE(same_bytes({static_cast<std::byte*>(block), size}, Bytes(size)));
    detail::heap_free(std::memset(block, 0xff, size));
  }
  EXPECT_EQ(arena.stats().used, 0U);
}

TEST(Arena, ReallocKeepsTheBytesAndTheAccounts) {
  Arena first("local"), second("local");
  const Bytes bytes = random_bytes(3 * MiB, 1);
  std::mt19937_64 random(2);
  void* block = detail::heap_malloc(first.heap(), 1);
  for (std::size_t round = 0, had = 0; round < 200; ++round) {
    const std::size_t size = 1 + (random() % bytes.size() >> random() % 20);
    const Arena& into = random() % 4 == 0 ? second : first;
    block = detail::heap_realloc(into.heap(), block, size);
    ASSERT_EQ(detail::heap_of(block), into.heap());
    ASSERT_EQ(std::memcmp(block, bytes.data(), std::min(had, size)), 0);
    std::memcpy(block, bytes.data(), had = size);
  }
  detail::heap_free(block);
  EXPECT_EQ(first.stats().used + second.stats().used, 0U);
}

TEST(Arena, ABlockThatGrowsIsNotRefusedOrSpilledForItsSpareRoom) {
  for (const WhenFull when_full : {WhenFull::fail, WhenFull::spill}) {
    Arena arena("local", {.capacity = 17 * MiB, .when_full = when_full});
    void* block = detail::heap_malloc(arena.heap(), 8 * MiB);
    block = detail::heap_realloc(arena.heap(), block, 8 * MiB + 1);
    ASSERT_EQ(detail::heap_of(block), arena.heap());
    EXPECT_EQ(arena.stats().refused + arena.stats().spilled, 0U);
    detail::heap_free(block);
  }
}

TEST(Arena, ASpilledBlockGrowsWithFewCopies) {
  Arena arena("local", {.capacity = KiB, .when_full = WhenFull::spill});
  void* block = detail::heap_malloc(arena.heap(), 2 * MiB);
  int copies = 0;
  for (std::size_t more = 1; more <= 100; ++more) {
    void* grown = detail::heap_realloc(arena.heap(), block, 2 * MiB + 100 * more);
    copies += std::exchange(block, grown) != grown;
  }
  EXPECT_EQ(copies, 1);
  detail::heap_free(block);
}

// Blocks of random sizes pass through a common table, so most are freed by another thread, or a later one.
TEST(Arena, ThreadsThatComeAndGoNeverShareABlockOrPassTheCapacity) {
  struct Block {
    std::uint64_t* words = nullptr;
    std::size_t count = 0;
    std::uint64_t mark = 0;
  };
  const auto release = [](const Block& block) {
    if (block.words == nullptr) return;
    EXPECT_TRUE(block.words[0] == block.mark && block.words[block.count - 1] == block.mark);
    Arena::deallocate(block.words, 8 * block.count);
  };
  Arena tight("local", {.capacity = 2 * MiB}), roomy("local", {.when_full = WhenFull::spill});
  std::vector<Block> table(256);
  std::mutex mutex;
  const auto churn = [&](unsigned seed) {
    std::mt19937_64 random(seed);
    for (int i = 0; i < 3000; ++i) {
      Arena& arena = random() % 2 == 0 ? tight : roomy;
      Block block{nullptr, 1 + (random() % (i % 500 == 0 ? 4 * MiB : 32 * KiB) >> random() % 12), random()};
      try {
        block.words = static_cast<std::uint64_t*>(arena.allocate(8 * block.count));
        EXPECT_EQ(detail::heap_of(block.words), arena.heap());
        block.words[0] = block.words[block.count - 1] = block.mark;
      } catch (const std::bad_alloc&) {
        EXPECT_EQ(&arena, &tight);
      }
      release((std::lock_guard(mutex), std::exchange(table[random() % table.size()], block)));
    }
  };
  for (unsigned wave = 0; wave < 4; ++wave) {
    const std::jthread a(churn, 3 * wave), b(churn, 3 * wave + 1), c(churn, 3 * wave + 2);
  }
  std::uint64_t live = 0;
  for (const Block& block : table)
    live += block.words != nullptr ? std::max<std::size_t>(16, 8 * block.count) : 0;
  EXPECT_EQ(tight.stats().used + roomy.stats().used, live);
  EXPECT_LE(tight.stats().peak, 2 * MiB);
  EXPECT_GT(tight.stats().refused, 0U);
  std::ranges::for_each(table, release);
  EXPECT_EQ(refusal_of(tight, 2 * MiB), "");
}

TEST(Arena, WorksInAChildForkedWhileAnotherThreadAllocates) {
  Arena arena("local");
  void* block = arena.allocate(64);
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) Arena::deallocate(arena.allocate(20 * MiB), 20 * MiB);
  });
  for (int i = 0; i < 5; ++i) {
    EXPECT_TRUE(holds_in_child([&] {
      Arena::deallocate(block, 64);
      return refusal_of(arena, 20 * MiB).empty() && arena.stats().used <= 20 * MiB;
    }));
  }
  Arena::deallocate(block, 64);
}

TEST(PlaceGuard, SaysWhichLibraryItNeeds) {
  EXPECT_FALSE(PlaceGuard::available());
  EXPECT_TRUE(fails(ErrorKind::unavailable, "memferry::malloc", [] { const PlaceGuard on("local"); }));
}

TEST(Linking, ReplacesNoAllocator) {
  for (const char* name : {"malloc", "free", "strdup", "_Znwm", "_ZdlPvm"}) {
    Dl_info found{};
    ASSERT_NE(dladdr(dlsym(RTLD_DEFAULT, name), &found), 0);
    EXPECT_EQ(std::string_view(found.dli_fname).find("malloc"), std::string_view::npos) << found.dli_fname;
  }
}

}  // namespace
}  // namespace memferry::testing
