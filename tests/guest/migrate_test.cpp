#include <liburing.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include <thread>

#include "guest/guest.hpp"
#include "memferry/memferry.hpp"
#include "support/files.hpp"
#include "support/forbid.hpp"
#include "support/pages.hpp"

namespace memferry::testing {
namespace {

using Cause = MigrationReport::Cause;

// Each test runs both ways: as others may write, and with the promise that none does.
class Migrating : public ::testing::TestWithParam<bool> {
 protected:
  static Migration start(const auto& what, std::string_view place) {
    return migrate(what, place, {.exclusive = GetParam()});
  }

  // Requires that all of `bytes` moved there.
  static void expect_move(std::span<const std::byte> bytes, std::string_view place) {
    const Migration migration = start(bytes, place);
    migration.wait();
    EXPECT_EQ(migration.report().moved, bytes.size());
    EXPECT_EQ(nodes_of(bytes), Nodes{place.back() - '0'});
  }

  static const Bytes& pattern() {
    static const Bytes bytes = random_bytes(8 * MiB, 1);
    return bytes;
  }
};

INSTANTIATE_TEST_SUITE_P(Guest, Migrating, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "exclusive" : "safe"; });

TEST_P(Migrating, MovesSmallAndHugePagesToEveryNode) {
  for (const bool huge : {false, true}) {
    // Each small page costs the emulated CPUs an interrupt.
    const Bytes bytes = random_bytes((huge ? 8 : 2) * MiB, 1);
    const FreshPages pages("dram:0", bytes, huge);
    const auto flags = flags_of(pages.bytes());
    for (const char* place : {"hbm:2", "cxl:3", "dram:1"}) {
      const std::uint64_t before = kernel_count("pgmigrate_success");
      expect_move(pages.bytes(), place);
      // So it was the way that was asked for.
      EXPECT_EQ(kernel_count("pgmigrate_success") - before < kHugePage / page_size(), GetParam());
    }
    EXPECT_TRUE(same_bytes(pages.bytes(), bytes));
    EXPECT_EQ(flags_of(pages.bytes()), flags);
    EXPECT_EQ(start(pages.bytes(), "dram:1").report().already_there, bytes.size());
  }
}

TEST_P(Migrating, LeavesTheRestOfAHugePageWhereItIs) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 4; ++round) {
    const FreshPages pages("dram:0", pattern());
    const std::size_t first = page_size() + random() % MiB, size = round < 2 ? random() % MiB : 5 * MiB + 7;
    if (round == 0) {
      ASSERT_EQ(mlock(pages.bytes(first).data(), size), 0);
    }
    expect_move(pages.bytes(first, size), "hbm:2");
    EXPECT_EQ(nodes_of(pages.bytes(0, round_down(first, page_size()))), Nodes{0}) << round;
    EXPECT_EQ(nodes_of(pages.bytes(round_up(first + size, page_size()))), Nodes{0}) << round;
    EXPECT_TRUE(same_bytes(pages.bytes(), pattern()));
  }
}

TEST_P(Migrating, LosesNoWriteToANeighbourOnTheSamePage) {
  const FreshPages pages("dram:0", 6 * MiB);
  set_all(pages.bytes(), std::byte{});
  auto* const before = reinterpret_cast<volatile std::uint64_t*>(pages.bytes().data());
  auto* const after = reinterpret_cast<volatile std::uint64_t*>(pages.bytes().last(8).data());
  std::uint64_t writes = 0;
  {
    const std::jthread writer([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++writes) {
        *before = *before + 1;
        *after = *after + 1;
      }
    });
    for (const char* place : {"dram:1", "hbm:2", "cxl:3"}) expect_move(pages.bytes(8, 6 * MiB - 16), place);
  }
  EXPECT_EQ(*before, writes);
  EXPECT_EQ(*after, writes);
}

TEST_P(Migrating, UntouchedPagesStaySoAndComeAtTheNewPlace) {
  const FreshPages pages("dram:0", 8 * MiB, false);
  set_all(pages.bytes(0, 3 * MiB), std::byte{1});
  EXPECT_EQ(pages.bytes()[5 * MiB], std::byte{});
  const Migration migration = start(pages.bytes(), "cxl:3");
  migration.wait();
  EXPECT_EQ(migration.report().absent, 5 * MiB);
  EXPECT_EQ(where(pages.bytes()), (BytesByPlace{{"cxl:3", 3 * MiB}}));
  madvise(pages.bytes().data(), MiB, MADV_DONTNEED);
  ASSERT_EQ(populate_for_writing(pages.bytes()), 0);
  EXPECT_EQ(nodes_of(pages.bytes()), Nodes{3});
}

TEST_P(Migrating, KeepsProtectionsAndLocks) {
  const FreshPages pages("dram:0", pattern());
  mprotect(pages.bytes(0).data(), 2 * MiB, PROT_READ);
  madvise(pages.bytes(2 * MiB).data(), 2 * MiB, MADV_DONTFORK);
  mlock(pages.bytes(4 * MiB).data(), 2 * MiB);
  mprotect(pages.bytes(6 * MiB).data(), 2 * MiB, PROT_READ | PROT_EXEC);
  const auto flags = flags_of(pages.bytes());
  expect_move(pages.bytes(), "dram:1");
  EXPECT_EQ(flags_of(pages.bytes()), flags);
  EXPECT_TRUE(same_bytes(pages.bytes(), pattern()));
}

TEST_P(Migrating, SharedMemoryStaysShared) {
  const OnCpu pinned(0);
  const int memory = memfd_create("shared", 0);
  ASSERT_EQ(write(memory, pattern().data(), 2 * MiB), 2 * MiB);
  const Mapped mapped("/proc/self/fd/" + std::to_string(memory));
  expect_move(mapped.bytes(), "hbm:2");
  EXPECT_EQ(pwrite(memory, "!", 1, MiB), 1);
  EXPECT_EQ(mapped.bytes()[MiB], std::byte{'!'});
  close(memory);
}

TEST_P(Migrating, MovesTheStackAndTheHeap) {
  // In a child, since they keep their policy.
  EXPECT_TRUE(holds_in_child([] {
    const OnCpu pinned(0);
    std::array<std::byte, 64 * KiB> stack;
    stack.fill(std::byte{7});
    start(std::span(stack), "dram:1").wait();
    const Bytes heap(6 * MiB, std::byte{8});
    start(std::span(heap), "cxl:3").wait();
    return nodes_of(stack) == Nodes{1} && nodes_of(heap) == Nodes{3} &&
           std::ranges::count(stack, std::byte{7}) == 64 * KiB &&
           same_bytes(heap, Bytes(6 * MiB, std::byte{8}));
  }));
}

TEST_P(Migrating, MovesHugetlbPagesWhole) {
  const OnCpu pinned(0);
  std::ofstream("/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages") << 2;
  void* mapped =
      mmap(nullptr, 4 * MiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
  ASSERT_NE(mapped, MAP_FAILED);
  const std::span bytes(static_cast<std::byte*>(mapped), 4 * MiB);
  std::memcpy(mapped, pattern().data(), bytes.size());
  expect_move(bytes.subspan(MiB, 2 * MiB), "dram:1");
  EXPECT_EQ(where(bytes), (BytesByPlace{{"dram:1", 4 * MiB}}));
  EXPECT_TRUE(same_bytes(bytes, std::span(pattern()).first(4 * MiB)));
  munmap(mapped, 4 * MiB);
  std::ofstream("/proc/sys/vm/nr_hugepages") << 0;
}

TEST_P(Migrating, AFullNodeGivesAReportAndLosesNothing) {
  const std::uint64_t kills = kernel_count("oom_kill");
  const NearlyFull full(2, 12 * MiB);
  const FreshPages pages("dram:1", 48 * MiB);
  for (std::size_t at = 0; at < 48 * MiB; at += MiB) pages.bytes()[at] = std::byte(at / MiB);
  const Migration migration = start(pages.bytes(), "hbm:2");
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "found it full", [&] { migration.wait(); }));
  const MigrationReport& report = migration.report();
  EXPECT_GT(report.moved, 4 * MiB);
  EXPECT_EQ(where(pages.bytes()),
            (BytesByPlace{{"hbm:2", report.moved}, {"dram:1", bytes_left(report, Cause::no_room)}}));
  for (const auto& left : report.left) EXPECT_EQ(nodes_of(left.bytes), Nodes{1});
  for (std::size_t at = 0; at < 48 * MiB; at += MiB) EXPECT_EQ(pages.bytes()[at], std::byte(at / MiB));
  EXPECT_EQ(kernel_count("oom_kill"), kills);
}

TEST_P(Migrating, ABufferTellsItsNewPlaceAndItsPagesAreNotReusedAtTheOld) {
  for (const std::uint64_t size : {64 * KiB, 4 * MiB}) {
    const Buffer before("dram:0", size, {.prefault = true});
    Buffer buffer("dram:0", size, {.prefault = true});
    const Buffer after("dram:0", size, {.prefault = true});
    start(buffer.span().first(size / 2), "cxl:3").wait();
    EXPECT_EQ(&buffer.place(), &host_place());
    start(buffer, "cxl:3").wait();
    EXPECT_EQ(buffer.place().name, "cxl:3");
    EXPECT_EQ(place_of(buffer.region()).name, "cxl:3");
    EXPECT_EQ(Buffer::region_of(buffer.span()).value_or(after.region()).place->name, "cxl:3");
    buffer = {};
    buffer = Buffer("dram:0", size);
    set_all(buffer.span(), std::byte{1});
    for (const Buffer& one : {before, buffer, after}) EXPECT_EQ(nodes_of(one.span()), Nodes{0});
  }
}

TEST_P(Migrating, ABlockOfAnArenaStaysAwayUntilItIsFreed) {
  for (const WhenFull when_full : {WhenFull::fail, WhenFull::spill}) {
    for (const std::size_t size : {MiB, 6 * MiB}) {
      Arena arena("dram:0", {.when_full = when_full});
      // The alignment keeps it off the quick path, which does not look.
      const auto take = [&] {
        return std::span(static_cast<std::byte*>(std::memset(arena.allocate(size, 64), 1, size)), size);
      };
      const std::span first = take();
      expect_move(first, "dram:1");
      const std::span neighbour = take();
      EXPECT_EQ(nodes_of(first), Nodes{1}) << size;
      Arena::deallocate(first.data(), size);
      const std::span next = take();
      EXPECT_EQ(nodes_of(next), Nodes{0}) << size;
      for (const std::span block : {neighbour, next}) Arena::deallocate(block.data(), size);
    }
  }
}

TEST(Migration, LosesNoWriteOfConcurrentWriters) {
  constexpr std::size_t kWriters = 2, kStep = 1024 / sizeof(std::uint64_t);
  const FreshPages pages("dram:0", 8 * MiB);
  madvise(pages.bytes().data(), 2 * MiB, MADV_NOHUGEPAGE);
  ASSERT_EQ(populate_for_writing(pages.bytes()), 0);
  const std::span counters(reinterpret_cast<volatile std::uint64_t*>(pages.bytes().data()), MiB);
  std::array<std::atomic<std::uint64_t>, kWriters> passes{};
  {
    std::vector<std::jthread> writers;
    for (std::size_t own = 0; own < kWriters; ++own) {
      writers.emplace_back([&, own](const std::stop_token& stop) {
        for (; !stop.stop_requested(); ++passes[own]) {
          for (std::size_t at = own; at < counters.size(); at += kStep) counters[at] = counters[at] + 1;
        }
      });
    }
    while (passes[0] == 0 || passes[1] == 0) std::this_thread::yield();
    for (const std::string_view place : {"dram:1", "hbm:2", "cxl:3"}) {
      migrate(pages.bytes(), place).wait();
      EXPECT_EQ(nodes_of(pages.bytes()), Nodes{place.back() - '0'});
    }
  }
  for (std::size_t own = 0; own < kWriters; ++own) {
    for (std::size_t at = own; at < counters.size(); at += kStep) ASSERT_EQ(counters[at], passes[own]) << at;
  }
}

TEST(Migration, RunsInTheOrderOfTheCalls) {
  const Buffer buffer("dram:0", 4 * MiB, {.prefault = true});
  for (const char* place : {"dram:1", "cxl:3", "dram:0"}) (void)migrate(buffer, place);
  migrate(buffer, "hbm:2").wait();
  EXPECT_EQ(nodes_of(buffer.span()), Nodes{2});
}

TEST(Migration, ReportsAPinnedPageAndMovesTheOthers) {
  for (const bool huge : {false, true}) {
    const FreshPages pages("dram:0", huge ? 16 * MiB : MiB, huge);
    ASSERT_EQ(populate_for_writing(pages.bytes()), 0);
    // A pipe holds on to the pages that are spliced into it.
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    const iovec pinned{pages.bytes().data(), page_size()};
    ASSERT_EQ(vmsplice(ends[1], &pinned, 1, 0), page_size());
    const Migration migration = migrate(pages.bytes(), "dram:1", {.threads = 1});
    EXPECT_TRUE(fails(ErrorKind::io, "pinned", [&] { migration.wait(); }));
    const std::size_t stayed = huge ? kHugePage : page_size();
    EXPECT_EQ(bytes_left(migration.report(), Cause::busy), stayed);
    EXPECT_EQ(nodes_of(pages.bytes(stayed)), Nodes{1});
    for (const int end : ends) close(end);
    EXPECT_EQ(migrate(pages.bytes(), "dram:1").report().moved, stayed);
  }
}

TEST(Migration, ARegisteredBufferStillGetsItsReads) {
  // In a child, since the kernel lets go of the pages some time after the ring is closed.
  EXPECT_TRUE(holds_in_child([] {
    const FreshPages pages("dram:0", Bytes(4 * MiB));
    const iovec registered{pages.bytes().data(), page_size()};
    const int file = memfd_create("source", 0);
    io_uring ring{};
    if (write(file, "!", 1) != 1 || io_uring_queue_init(1, &ring, 0) != 0 ||
        io_uring_register_buffers(&ring, &registered, 1) != 0) {
      return false;
    }
    const Migration migration = migrate(pages.bytes(), "dram:1", {.exclusive = true});
    const std::uint64_t stayed = bytes_left(migration.report(), Cause::busy);
    io_uring_prep_read_fixed(io_uring_get_sqe(&ring), file, registered.iov_base, 1, 0, 0);
    io_uring_submit_and_wait(&ring, 1);
    return pages.bytes()[0] == std::byte{'!'} && stayed != 0 && migration.report().moved >= 2 * MiB;
  }));
}

TEST(Migration, LeavesTheProcessRoomForMappings) {
  constexpr std::size_t kRanges = 300;
  const FreshPages pages("dram:0", Bytes(2 * kRanges * page_size()), false);
  std::vector<Region> ranges(kRanges);
  for (std::size_t i = 0; i < kRanges; ++i) ranges[i] = Region::of(pages.bytes(2 * i * page_size(), 8));
  const auto mappings = [] {
    return areas_of({static_cast<const std::byte*>(nullptr), INT64_MAX}, Detail::brief).size();
  };
  const std::size_t before = mappings(), limit = before + kRanges;
  std::ofstream("/proc/sys/vm/max_map_count") << limit;
  const std::uint64_t moved = migrate(ranges, "cxl:3").report().moved;
  std::ofstream("/proc/sys/vm/max_map_count") << 65530;
  EXPECT_EQ(moved, 8 * kRanges);
  EXPECT_LE(mappings(), std::max(before, limit * 3 / 4) + 10);
  EXPECT_EQ(nodes_of(ranges.back().address()), Nodes{3});
}

TEST(Migration, ReportsPagesThatAChildSharesUnlessItMayCopyThem) {
  const FreshPages pages("dram:0", 4 * MiB);
  ASSERT_EQ(populate_for_writing(pages.bytes()), 0);
  EXPECT_TRUE(holds_in_child([&] {
    const Migration migration = migrate(pages.bytes(), "dram:1");
    return fails(ErrorKind::io, "another process", [&] { migration.wait(); }) &&
           bytes_left(migration.report(), Cause::shared) == 4 * MiB &&
           migrate(pages.bytes(), "dram:1", {.exclusive = true}).report().moved == 4 * MiB;
  }));
  EXPECT_EQ(nodes_of(pages.bytes()), Nodes{0});
}

TEST(Migration, AccountsForPagesThatCannotBeRead) {
  const FreshPages pages("dram:0", 4 * MiB);
  ASSERT_EQ(populate_for_writing(pages.bytes(0, 2 * MiB)), 0);
  mprotect(pages.bytes().data(), 4 * MiB, PROT_NONE);
  const Migration migration = migrate(pages.bytes(), "dram:1", {.exclusive = true});
  const std::uint64_t refused = bytes_left(migration.report(), Cause::refused);
  // Whether they move depends on the kernel's version.
  EXPECT_EQ(migration.report().moved + refused, 2 * MiB);
  mprotect(pages.bytes().data(), 4 * MiB, PROT_READ);
  EXPECT_EQ(nodes_of(pages.bytes(0, 2 * MiB)), Nodes{refused == 0 ? 1 : 0});
}

TEST(Migration, CopyingDoesNotDoubleTheMemory) {
  EXPECT_TRUE(holds_in_child([] {
    const Buffer buffer("dram:0", 64 * MiB, {.prefault = true});
    const auto peak = [] {
      rusage usage{};
      getrusage(RUSAGE_SELF, &usage);
      return usage.ru_maxrss * KiB;
    };
    const std::uint64_t before = peak();
    return migrate(buffer, "dram:1", {.exclusive = true}).report().moved == 64 * MiB &&
           peak() < before + 24 * MiB;
  }));
}

TEST(Migration, RefusesPersistentMemory) {
  const auto refused = [](const char* path, std::size_t size, std::string_view words) {
    const int descriptor = open(path, O_RDWR);
    void* mapped = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
    const std::span bytes(static_cast<const std::byte*>(mapped), size);
    const auto result = fails(ErrorKind::invalid_argument, words, [&] { (void)migrate(bytes, "dram:1"); });
    munmap(mapped, size);
    close(descriptor);
    return result;
  };
  std::ofstream("/mnt/pmem/to-migrate") << "bytes";
  EXPECT_TRUE(refused("/mnt/pmem/to-migrate", page_size(), "persistent memory (/mnt/pmem/to-migrate)"));
  std::filesystem::remove("/mnt/pmem/to-migrate");
  EXPECT_TRUE(refused("/dev/dax1.0", kHugePage, "persistent memory (/dev/dax1.0)"));
}

TEST(Migration, SaysWhatAContainerForbids) {
  for (const auto& [call, words] :
       {std::pair(SYS_move_pages, "move_pages is forbidden"), {SYS_mbind, "mbind is refused"}}) {
    EXPECT_TRUE(holds_in_child([call = call, words = words] {
      const Buffer buffer("dram:0", MiB, {.prefault = true});
      return forbid(call) && fails(ErrorKind::unavailable, words, [&] { (void)migrate(buffer, "dram:1"); });
    }));
  }
}

}  // namespace
}  // namespace memferry::testing
