// This program links the malloc library, so it cannot run under a sanitizer.
#include <dlfcn.h>
#include <malloc.h>

#include <future>
#include <map>
#include <thread>

#include "flow/channel/descriptor.hpp"
#include "memferry/base/park.hpp"
#include "memferry/base/size.hpp"
#include "memferry/memory/place_guard.hpp"
#include "memferry/topology/machine.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace {

using detail::heap_of;

detail::HeapNumber heap_of_new_block() { return heap_of(std::make_unique<int>().get()); }

TEST(Guard, NestsAndEndsWithItsScope) {
  Arena outer("local"), inner("local");
  EXPECT_EQ(heap_of_new_block(), 0);
  {
    const PlaceGuard first(outer);
    EXPECT_EQ(heap_of_new_block(), outer.heap());
    try {
      const PlaceGuard second(inner);
      EXPECT_EQ(heap_of_new_block(), inner.heap());
      const PlaceGuard third("fast");
      EXPECT_EQ(heap_of_new_block(), Arena::at("fast").heap());
      const PlaceGuard missing("hbm:99");
    } catch (const Error&) {
      EXPECT_EQ(heap_of_new_block(), outer.heap());
    }
    EXPECT_EQ(std::async(std::launch::async, heap_of_new_block).get(), 0);
  }
  EXPECT_EQ(heap_of_new_block(), 0);
}

TEST(Guard, TakesEveryWayToAllocate) {
  struct alignas(256) Wide {};
  Arena arena("local");
  std::vector<std::pair<void*, std::size_t>> blocks;
  blocks.reserve(20);
  {
    const PlaceGuard on(arena);
    void* aligned = nullptr;
    EXPECT_EQ(posix_memalign(&aligned, 24, 8), EINVAL);
    EXPECT_EQ(posix_memalign(&aligned, 512, 8), 0);
    blocks.assign({{aligned, 512},
                   {malloc(0), 16},
                   {malloc(40 * MiB), 16},
                   {calloc(3, 5), 16},
                   {realloc(nullptr, 9), 16},
                   {reallocarray(nullptr, 3, 3), 16},
                   {aligned_alloc(64, 64), 64},
                   {memalign(2 * MiB, 1), 2 * MiB},
                   {valloc(1), page_size()},
                   {pvalloc(1), page_size()},
                   {strdup("made inside the C library"), 16}});
    const auto wide = std::make_unique<Wide>();
    EXPECT_EQ(heap_of(wide.get()), arena.heap());
  }
  for (const auto& [block, alignment] : blocks) {
    EXPECT_EQ(heap_of(block), arena.heap());
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % alignment, 0U);
    EXPECT_GT(malloc_usable_size(block), 0U);
    std::thread(free, block).join();
  }
  EXPECT_EQ(arena.stats().used, 0U);
}

TEST(Guard, LeavesAnAlignmentThatNoArenaHasToTheNextAllocator) {
  Arena arena("local");
  void* block = (PlaceGuard(arena), aligned_alloc(32 * MiB, 32 * MiB));
  EXPECT_NE(block, nullptr);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % (32 * MiB), 0U);
  free(block);
}

TEST(Guard, ReallocCarriesBytesInAndOut) {
  Arena arena("local");
  void* outside = strdup("the same text");
  void* inside = (PlaceGuard(arena), realloc(outside, 5000));
  EXPECT_EQ(heap_of(inside), arena.heap());
  auto* text = static_cast<char*>(realloc(inside, 20));
  EXPECT_EQ(heap_of(text), 0);
  EXPECT_STREQ(text, "the same text");
  EXPECT_EQ(arena.stats().used, 0U);
  free(text);
}

TEST(Guard, AFullArenaFailsAsMallocAndNewDo) {
  Arena arena("local", {.capacity = MiB});
  volatile std::size_t huge = SIZE_MAX / 2;
  std::map<int, std::string> filled;
  const auto fill = [&] {
    const PlaceGuard on(arena);
    while (true) filled[static_cast<int>(filled.size())].resize(100);
  };
  EXPECT_THROW(fill(), std::bad_alloc);
  EXPECT_GT(filled.size(), 4000U);
  filled.clear();
  const PlaceGuard on(arena);
  for (void* block : {malloc(2 * MiB), malloc(huge), calloc(huge, 4), pvalloc(2 * huge)})
    EXPECT_EQ(block, nullptr);
  EXPECT_EQ(errno, ENOMEM);
}

TEST(Guard, ServesDestructorsThatRunAsAThreadEnds) {
  static Arena arena("local");
  static pthread_key_t key;
  static std::atomic<int> calls;
  pthread_key_create(&key, [](void*) {
    const PlaceGuard on(arena);
    if (heap_of_new_block() == arena.heap() && ++calls % 3 != 0) pthread_setspecific(key, &key);
  });
  for (int i = 0; i < 20; ++i) std::thread([] { pthread_setspecific(key, &key); }).join();
  EXPECT_EQ(calls, 60);
  EXPECT_EQ(arena.stats().used, 0U);
}

TEST(Guard, AForkLetsThreadsAllocateWhileItWaitsForThem) {
  EXPECT_TRUE(holds_in_child([] {
    alarm(10);
    Arena arena("local");
    Event delaying;
    const std::jthread opener([&] {
      // It opens under a lock that a fork takes too.
      const named::Descriptor descriptor([&] {
        delaying.set();
        std::this_thread::sleep_for(std::chrono::milliseconds(30));
        const PlaceGuard on(arena);
        heap_of_new_block();
        return -1;
      });
    });
    delaying.wait();
    return holds_in_child([] { return true; });
  }));
}

TEST(Malloc, KeepsTheErrorOfAFailedDlopen) {
  ASSERT_EQ(dlopen("no-such-library.so", RTLD_NOW), nullptr);
  void* block = realloc(aligned_alloc(64, 64), 100);
  EXPECT_GE(malloc_usable_size(block), 100U);
  free(block);
  EXPECT_NE(dlerror(), nullptr);
}

TEST(Guard, TheSixtyFifthArenaIsRefusedByName) {
  std::vector<std::unique_ptr<Arena>> arenas;
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "at most 64 arenas", [&] {
    while (true) arenas.push_back(std::make_unique<Arena>("local"));
  }));
  for (const auto& arena : arenas) {
    const PlaceGuard on(*arena);
    EXPECT_EQ(heap_of_new_block(), arena->heap());
  }
}

}  // namespace
}  // namespace memferry::testing
