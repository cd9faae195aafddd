// What of migration shows on one node. tests/guest has the rest.
#include <sys/syscall.h>

#include <cstdarg>
#include <thread>

#include "memferry/memory/where.hpp"
#include "move/migrate/replacement.hpp"
#include "support/files.hpp"
#include "support/pages.hpp"

namespace {
enum class Remap { works, fails, unmaps_and_fails };
std::atomic<Remap> next_remap = Remap::works;
}  // namespace

// Stands in for libc's, since the kernel fails like this only when it is out of memory.
extern "C" void* mremap(void* from, std::size_t size, std::size_t new_size, int flags, ...) noexcept {
  std::va_list more;
  va_start(more, flags);
  void* to = (flags & MREMAP_FIXED) != 0 ? va_arg(more, void*) : nullptr;
  va_end(more);
  const Remap remap = next_remap.exchange(Remap::works);
  if (remap == Remap::works)
    return reinterpret_cast<void*>(syscall(SYS_mremap, from, size, new_size, flags, to));
  if (remap == Remap::unmaps_and_fails) munmap(to, new_size);
  return MAP_FAILED;
}

namespace memferry::testing {
namespace {

std::uint64_t bytes_arrived(const Migration& migration) {
  migration.wait();
  return migration.report().moved + migration.report().already_there;
}

TEST(Migrate, CountsEachByteOnceWhateverTheRanges) {
  constexpr std::size_t kSize = 12 * MiB, kTouched = 7 * MiB;
  const FreshPages pages("local", kSize, false);
  const Bytes bytes = random_bytes(kTouched, 1);
  std::ranges::copy(bytes, pages.bytes().begin());
  std::mt19937_64 random(1);
  for (int round = 0; round < 40; ++round) {
    std::vector<Region> ranges;
    std::vector<Extent> extents;
    for (auto count = random() % 5; count != 0; --count) {
      const std::size_t start = random() % kSize, size = random() % (kSize - start) >> random() % 20;
      ranges.push_back(Region::of(pages.bytes(start, size)));
      extents.push_back({start, size});
    }
    std::ranges::sort(extents, {}, &Extent::offset);
    std::uint64_t touched = 0, all = 0, counted_to = 0;
    for (const Extent extent : extents) {
      const std::uint64_t from = std::max(counted_to, extent.offset);
      counted_to = std::max(counted_to, extent.end());
      all += counted_to - from;
      touched += std::min(counted_to, kTouched) - std::min(from, kTouched);
    }
    const Migration migration = migrate(ranges, "local", {.exclusive = round % 2 == 0});
    EXPECT_EQ(bytes_arrived(migration), touched);
    EXPECT_EQ(migration.report().absent, all - touched);
  }
  EXPECT_TRUE(same_bytes(pages.bytes(0, kTouched), bytes));
  EXPECT_TRUE(where(pages.bytes(kTouched)).empty());
}

TEST(Migrate, TakesTheHeapTheStackAndMappedFiles) {
  std::vector<std::string> heap(100);
  EXPECT_EQ(bytes_arrived(migrate(heap, "local")), sizeof(std::string) * 100);
  std::array<int, 3000> stack{};
  EXPECT_EQ(bytes_arrived(migrate(stack, "local")), sizeof stack);
  const TempDir folder;
  const Mapped file(folder.write("data", random_bytes(MiB, 1)));
  EXPECT_EQ(migrate(file.bytes(), "local").report().absent, MiB);
  (void)read_file(folder.path() / "data");
  EXPECT_EQ(bytes_arrived(migrate(file.bytes(), "local")), MiB);
}

TEST(Migrate, RefusesByName) {
  const auto refused = [](std::string_view words, const Region& range, std::string_view place = "local") {
    return fails(ErrorKind::invalid_argument, words, [&] { (void)migrate(range, place); });
  };
  const FreshPages pages("local", 3 * page_size());
  EXPECT_TRUE(refused("last address", {&host_place(), pages.bytes().data(), 0, UINT64_MAX}));
  EXPECT_TRUE(refused("no place", Region{}));
  const auto areas = areas_of({static_cast<const std::byte*>(nullptr), INT64_MAX}, Detail::brief);
  const auto clock = std::ranges::find(areas, "[vvar]", &Area::path);
  ASSERT_NE(clock, areas.end());
  EXPECT_TRUE(refused("a device's or the kernel's ([vvar])",
                      {&host_place(), reinterpret_cast<void*>(clock->begin), 0, 1}));
  const TempDir folder;
  const std::string files = "file:" + folder.path().string();
  EXPECT_TRUE(refused("no memory node", Region::of(pages.bytes()), files));
  EXPECT_TRUE(refused("copy them instead", Buffer(files, MiB).region()));
  EXPECT_TRUE(fails(ErrorKind::unavailable, "dram:", [&] { (void)migrate(pages.bytes(), "dram:4000"); }));
  // Last, since a sanitizer maps a page at the first throw, and that would fill the hole.
  const std::span holed = map_pages(host_place(), 3 * page_size());
  unmap_pages(holed.subspan(page_size(), page_size()));
  EXPECT_TRUE(refused("not mapped", Region::of(holed)));
  unmap_pages(holed.first(page_size()));
  unmap_pages(holed.last(page_size()));
}

TEST(Migrate, KeepsItsOwnerUntilItEndsAndWorksAfterAFork) {
  std::vector<Migration> migrations;
  std::vector<std::weak_ptr<const void>> owners;
  for (int i = 0; i < 20; ++i) {
    const Buffer buffer("local", 4 * MiB, {.prefault = true});
    owners.push_back(buffer.region().owner);
    migrations.push_back(migrate(buffer, buffer.place().name));
  }
  for (const Migration& migration : migrations) EXPECT_EQ(bytes_arrived(migration), 4 * MiB);
  EXPECT_TRUE(std::ranges::all_of(owners, &std::weak_ptr<const void>::expired));
  EXPECT_TRUE(holds_in_child([] {
    const Buffer buffer("local", MiB, {.prefault = true});
    return bytes_arrived(migrate(buffer, buffer.place().name)) == MiB;
  }));
}

TEST(Migrate, CancelledBeforeItsTurnLeavesAll) {
  const FreshPages pages("local", MiB);
  // A callback holds up the thread that migrates, unless it comes too late and runs here.
  const auto cancelled = std::make_shared<Event>();
  for (bool held = false; !held;) {
    held = true;
    const Migration first = migrate(pages.bytes(), "local");
    first.on_done([&held, cancelled, caller = std::this_thread::get_id()](const auto&) {
      if (std::this_thread::get_id() == caller)
        held = false;
      else
        cancelled->wait();
    });
  }
  const Migration second = migrate(pages.bytes(5), "local");
  second.cancel();
  EXPECT_FALSE(second.done());
  EXPECT_TRUE(
      holds_in_child([&] { return fails(ErrorKind::cancelled, "fork", [&] { (void)second.report(); }); }));
  cancelled->set();
  EXPECT_TRUE(fails(ErrorKind::cancelled, "cancelled", [&] { second.wait(); }));
  EXPECT_EQ(bytes_left(second.report(), MigrationReport::Cause::cancelled), MiB - 5);
}

// Replaces all of `pages`, a huge page at a time.
bool replace_all(const FreshPages& pages, int node = static_cast<int>(find_place("local").node.value_or(0))) {
  const Area area = areas_of(pages.bytes(), Detail::full).front();
  detail::Replacement whole(area, find_place("local"), pages.bytes().size());
  bool replaced = detail::replaceable(area) && !whole.empty();
  for (std::size_t at = 0; replaced && at < pages.bytes().size(); at += kHugePage)
    replaced = whole.cut(kHugePage).replace(pages.bytes(at, kHugePage), node);
  return replaced;
}

TEST(Replacement, KeepsTheBytesAndTheAttributesInOneArea) {
  const Bytes bytes = random_bytes(3 * kHugePage, 1);
  for (const int advice :
       {MADV_NORMAL, MADV_DONTFORK, MADV_WIPEONFORK, MADV_DONTDUMP, MADV_NOHUGEPAGE, MADV_RANDOM}) {
    const FreshPages pages("local", bytes);
    ASSERT_EQ(madvise(pages.bytes().data(), bytes.size(), advice), 0);
    if (advice == MADV_DONTFORK) mprotect(pages.bytes().data(), bytes.size(), PROT_READ);
    const auto before = flags_of(pages.bytes());
    ASSERT_TRUE(replace_all(pages));
    EXPECT_EQ(flags_of(pages.bytes()), before);
    EXPECT_TRUE(same_bytes(pages.bytes(), bytes));
  }
}

TEST(Replacement, IsNotWorthItForPagesThatTakeNoMemoryOrAreThere) {
  const int node = static_cast<int>(find_place("local").node.value_or(0));
  for (const bool huge : {false, true}) {
    const FreshPages pages("local", 2 * kHugePage, huge);
    ASSERT_EQ(populate_for_writing(pages.bytes(0, kHugePage + (huge ? 0 : 1))), 0);
    EXPECT_FALSE(detail::worth_replacing(pages.bytes(), node + 1));
    ASSERT_EQ(populate_for_reading(pages.bytes()), 0);
    EXPECT_FALSE(detail::worth_replacing(pages.bytes(), node + 1));
    ASSERT_EQ(populate_for_writing(pages.bytes()), 0);
    EXPECT_TRUE(detail::worth_replacing(pages.bytes(), node + 1));
    EXPECT_FALSE(detail::worth_replacing(pages.bytes(), node));
  }
}

TEST(Replacement, LeavesTheOldPagesIfItFails) {
  const Bytes bytes = random_bytes(2 * kHugePage, 1);
  const FreshPages pages("local", bytes);
  EXPECT_FALSE(replace_all(pages, 4000));
  EXPECT_TRUE(same_bytes(pages.bytes(), bytes));
  for (const Remap failure : {Remap::fails, Remap::unmaps_and_fails}) {
    next_remap = failure;
    EXPECT_FALSE(replace_all(pages));
    EXPECT_EQ(next_remap, Remap::works);
    EXPECT_TRUE(same_bytes(pages.bytes(), bytes));
  }
  mprotect(pages.bytes().data(), bytes.size(), PROT_READ | PROT_EXEC);
  EXPECT_FALSE(replace_all(pages));
}

TEST(Replacement, ReadersSeeTheSameBytesThroughout) {
  const Bytes bytes = random_bytes(2 * kHugePage, 1);
  const FreshPages pages("local", bytes);
  const std::jthread reader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) ASSERT_TRUE(same_bytes(pages.bytes(), bytes));
  });
  for (int round = 0; round < 10; ++round) EXPECT_TRUE(replace_all(pages));
}

}  // namespace
}  // namespace memferry::testing
