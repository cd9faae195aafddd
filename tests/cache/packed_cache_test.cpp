#include "memferry/cache/cache.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/move/packed.hpp"
#include "support/files.hpp"
#include "support/packable.hpp"

namespace memferry::testing {
namespace {

TEST(PackedCache, HoldsMoreThanItsCapacityAndCountsWhatItUses) {
  std::vector<Bytes> columns;
  for (const std::size_t size : {3 * MiB, MiB + 3, MiB}) columns.push_back(packable_bytes(size, size));
  Cache cache("packed", 2 * MiB);
  std::vector<Entry> entries;
  for (const Bytes& column : columns) entries.push_back(cache.access(std::span(column)));
  std::uint64_t stored = 0;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    EXPECT_TRUE(same_bytes(entries[i].wait(), columns[i]));
    EXPECT_NE(entries[i].wait().data(), columns[i].data());
    EXPECT_EQ(entries[i].wait().data(), Entry(entries[i]).now().data());
    EXPECT_EQ(entries[i].place().name, "packed");
    stored += stored_size(entries[i].wait_for_copy());
  }
  EXPECT_GT(cache.stats().bytes_held, stored);
  EXPECT_LT(cache.stats().bytes_held, stored + stored / 50);

  const std::span part = std::span(columns[0]).subspan(100'001, 70'000);
  const Entry hit = cache.access(part);
  EXPECT_TRUE(same_bytes(hit.now(), part));
  EXPECT_EQ(cache.stats().hits, 1);
  cache.invalidate(part);
  EXPECT_EQ(hit.now().data(), part.data());
}

TEST(PackedCache, RefusesWhatWouldNotFitWithoutEvicting) {
  const Bytes keys = packable_bytes(MiB, 1), noise = random_bytes(2 * MiB, 1);
  Cache cache("packed", MiB);
  (void)cache.access(std::span(keys)).wait();
  EXPECT_EQ(cache.access(std::span(noise)).wait().data(), noise.data());
  EXPECT_EQ(cache.stats().no_room, 1);
  EXPECT_TRUE(cache.peek(std::span(keys)));
}

// A cold file is not sampled, so each block starts with almost no room.
TEST(PackedCache, MakesRoomAsABlockGrowsAndNeverPassesItsCapacity) {
  const TempDir dir;
  const Bytes noise = random_bytes(3 * MiB, 2);
  const auto file = File::open(dir.write("noise", noise));
  evict(file->descriptor());
  Cache cache("packed", MiB);
  for (const std::uint64_t at : {0, 600'000, 1'200'000}) {
    const Entry entry = cache.access(file->region({at, 600'000}));
    EXPECT_TRUE(same_bytes(entry.wait(), std::span(noise).subspan(at, 600'000)));
    EXPECT_EQ(entry.place().name, "packed");
    EXPECT_GT(cache.stats().bytes_held, 600'000);
    EXPECT_LE(cache.stats().bytes_held, MiB);
  }
  EXPECT_EQ(cache.stats().evictions, 2);
  const Entry too_large = cache.access(file->region({0, noise.size()}));
  EXPECT_TRUE(same_bytes(too_large.wait(), noise));
  EXPECT_EQ(too_large.why_not_copied().value().kind(), ErrorKind::out_of_memory);
  cache.flush();
  EXPECT_EQ(cache.stats().bytes_held, 0);
}

}  // namespace
}  // namespace memferry::testing
