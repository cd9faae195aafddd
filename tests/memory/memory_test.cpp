#include <thread>

#include "memferry/memory/buffer.hpp"
#include "memferry/memory/where.hpp"
#include "memory/mapping.hpp"
#include "memory/pages.hpp"
#include "support/files.hpp"

namespace memferry::testing {
namespace {

TEST(Buffer, IsAlignedAndSharedByItsCopies) {
  Buffer copy;
  {
    const Buffer buffer("local", 3 * MiB + 1);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % (2 * MiB), 0U);
    buffer.span().back() = std::byte{7};
    copy = buffer;
  }
  const Buffer other("local", 3 * MiB + 1);
  EXPECT_NE(other.data(), copy.data());
  EXPECT_EQ(copy.span().back(), std::byte{7});
  EXPECT_TRUE(Buffer("fast", 0).span().empty());
}

TEST(Buffer, ReusesFreedPagesButNotThoseOfALiveRegion) {
  std::optional<Region> kept = Buffer("local", MiB).region();
  const std::byte* first = kept->address();
  EXPECT_NE(Buffer("local", MiB).data(), first);
  kept.reset();
  EXPECT_EQ(Buffer("local", MiB - 100).data(), first);
}

TEST(Buffer, PoolGivesBackWhatIsLongIdle) {
  const std::byte* address = Buffer("local", 100 * MiB, {.prefault = true}).data();
  EXPECT_FALSE(page_in_memory(address));
}

TEST(Buffer, SmallOnesFreeTheirPagesAndLeaveFewMappings) {
  const auto mappings = [] {
    std::ifstream maps("/proc/self/maps");
    return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
  };
  std::vector<Buffer> buffers;
  buffers.reserve(8000);
  for (int i = 0; i < 8000; ++i) buffers.emplace_back("local", page_size(), BufferOptions{.prefault = true});
  const auto before = mappings();
  const std::byte* freed = buffers[100].data();
  buffers[101].data()[0] = std::byte{7};
  for (int i = 0; i < 8000; i += 2) buffers[i] = {};
  EXPECT_LT(mappings(), before + 100);
  EXPECT_FALSE(page_in_memory(freed));
  EXPECT_EQ(buffers[101].data()[0], std::byte{7});
}

TEST(Buffer, PrefaultsOnRequestAtItsPlace) {
  const Buffer lazy("local", 70 * MiB);
  EXPECT_TRUE(where(lazy.span()).empty());
  const Buffer eager("local", 70 * MiB + 5, {.prefault = true});
  EXPECT_EQ(where(eager.span().subspan(3)),
            (decltype(where(lazy.span())){{eager.place().name, 70 * MiB + 2}}));
  EXPECT_EQ(&place_of(eager.span()), &eager.place());
}

TEST(Buffer, FootprintIsCloseToTheSize) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 1000; ++i) {
    const std::uint64_t size = (random() >> (20 + random() % 43)) + 1;
    EXPECT_GE(Buffer::footprint(size), size);
    EXPECT_LT(Buffer::footprint(size), size + size / 8 + page_size());
  }
}

TEST(Buffer, NamesWhyItCannotBeMade) {
  EXPECT_TRUE(fails(ErrorKind::unavailable, "dram:", [] { const Buffer buffer("darm", 1); }));
  EXPECT_TRUE(fails(ErrorKind::unavailable, "no folder", [] { const Buffer buffer("file:/no/such", 1); }));
  EXPECT_TRUE(
      fails(ErrorKind::out_of_memory, "which holds", [] { const Buffer buffer("local", UINT64_MAX); }));
}

TEST(Buffer, AtAFilePlaceIsAnUnnamedMappedFile) {
  const TempDir dir;
  const Buffer buffer("file:" + dir.path().string(), 5000);
  buffer.span()[4999] = std::byte{9};
  std::byte stored{};
  ASSERT_EQ(pread(File::of(buffer.region())->descriptor(), &stored, 1, 4999), 1);
  EXPECT_EQ(stored, std::byte{9});
  EXPECT_TRUE(std::filesystem::is_empty(dir.path()));
}

TEST(Buffer, ThreadsNeverShareOne) {
  std::vector<std::jthread> threads;
  for (const int mark : {1, 2, 3, 4}) {
    threads.emplace_back([mark] {
      for (int i = 0; i < 500; ++i) {
        const Buffer buffer("local", page_size() * (1 + i % 3));
        set_all(buffer.span(), std::byte(mark));
        std::this_thread::yield();
        ASSERT_TRUE(all_are(buffer.span(), std::byte(mark)));
      }
    });
  }
}

TEST(Buffer, IsFoundByItsAddressOnlyWhileItLives) {
  std::optional<Buffer> buffer(std::in_place, "local", 10'000);
  const auto bytes = buffer->span();
  const Region found = Buffer::region_of(bytes.subspan(7, 100)).value_or(Region{});
  EXPECT_EQ(found.address(), bytes.data() + 7);
  EXPECT_EQ(found.owner, buffer->region().owner);
  EXPECT_FALSE(Buffer::region_of({bytes.data(), 10'001}));
  const auto freed = Buffer("local", 10'000).span();
  EXPECT_FALSE(Buffer::region_of(freed));
}

TEST(File, HasAnotherVersionAfterEveryChange) {
  const TempDir dir;
  const auto file = File::open(dir.write("data", "0"), File::Access::read_write);
  for (int change = 0; change < 5; ++change) {
    std::optional<File::Version> before;
    while (!before) before = file->version();
    EXPECT_EQ(file->version(), before);
    ASSERT_EQ(pwrite(file->descriptor(), "1", 1, 0), 1);
    EXPECT_NE(file->version(), before);
  }
}

TEST(Region, SlicesStayInside) {
  const Region region = Buffer("local", 100).region();
  EXPECT_EQ(region.slice(40, 60).address(), region.address() + 40);
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "outside", [&] { (void)region.slice(40, 61); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "outside", [&] { (void)region.slice(2, UINT64_MAX); }));
}

TEST(File, NamesWhatCannotBeOpened) {
  const TempDir dir;
  EXPECT_TRUE(fails(ErrorKind::io, "absent: No such file", [&] { (void)File::open(dir.path() / "absent"); }));
  EXPECT_TRUE(
      fails(ErrorKind::invalid_argument, "not a regular file", [&] { (void)File::open(dir.path()); }));
}

TEST(File, TellsColdFromResident) {
  const TempDir dir;
  const auto file = File::open(dir.write("data", random_bytes(4 * MiB, 1)));
  EXPECT_TRUE(file->resident({0, 4 * MiB}));
  evict(file->descriptor());
  EXPECT_FALSE(file->resident({0, 4 * MiB}));
  file->warm({MiB, MiB});
  ASSERT_EQ(populate_for_reading(file->mapped().subspan(MiB, MiB)), 0);
  EXPECT_TRUE(file->resident({MiB, MiB}));
  EXPECT_FALSE(file->resident({2 * MiB, MiB}));
}

TEST(File, TellsColdFromResidentForAUserWhoMayOnlyRead) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root, to become another user";
  const TempDir dir;
  const auto path = dir.write("data", random_bytes(4 * MiB, 1));
  const int descriptor = open(path.c_str(), O_RDONLY);
  evict(descriptor);
  EXPECT_TRUE(holds_in_child([&] {
    if (setuid(65534) != 0) return false;
    const auto file = std::make_shared<File>(descriptor, "data", File::Access::read);
    const bool cold = !file->resident({0, 4 * MiB});
    return cold && populate_for_reading(file->mapped()) == 0 && file->resident({0, 4 * MiB});
  }));
  close(descriptor);
}

TEST(FileMapping, FindsTheFileAndOffsetAcrossSplitAreas) {
  const TempDir dir;
  const Mapped mapped(dir.write("a name with spaces", random_bytes(MiB, 1)));
  madvise(mapped.bytes().data() + 64 * KiB, 64 * KiB, MADV_RANDOM);
  const auto part = mapped.bytes().subspan(100, 500 * KiB);
  const auto mapping = FileMapping::find(part);
  ASSERT_TRUE(mapping);
  EXPECT_EQ(mapping->extent_of(part), (Extent{100, 500 * KiB}));
  EXPECT_FALSE(FileMapping::find(Buffer("local", MiB).span()));
}

TEST(FileMapping, IsNotFooledByAFileThatTookThePath) {
  const TempDir dir;
  const Bytes old_bytes = random_bytes(MiB, 1);
  const Mapped mapped(dir.write("data", old_bytes));
  std::filesystem::rename(dir.write("new", random_bytes(MiB, 2)), dir.path() / "data");
  dir.write("data (deleted)", random_bytes(MiB, 3));
  const auto mapping = FileMapping::find(mapped.bytes());
  ASSERT_TRUE(mapping);
  EXPECT_TRUE(same_bytes(mapping->file().mapped(), old_bytes));
}

TEST(FileMapping, KnowsWhichPrivatePagesDifferFromTheFile) {
  const TempDir dir;
  const Mapped mapped(dir.write("data", random_bytes(MiB, 1)), MAP_PRIVATE);
  mapped.bytes()[700 * KiB] = ~mapped.bytes()[0];
  const auto mapping = FileMapping::find(mapped.bytes());
  ASSERT_TRUE(mapping);
  EXPECT_TRUE(mapping->file_holds(mapped.bytes().first(512 * KiB)));
  EXPECT_FALSE(mapping->file_holds(mapped.bytes().last(512 * KiB)));
}

}  // namespace
}  // namespace memferry::testing
