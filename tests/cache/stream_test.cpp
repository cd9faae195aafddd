// The many shapes and dtypes are tested from Python, against NumPy.
#include "memferry/cache/stream.hpp"

#include <numeric>

#include "memferry/cache/detail/fetch.hpp"
#include "memferry/cache/detail/lookahead.hpp"
#include "support/files.hpp"

namespace memferry::testing {
namespace {

using detail::Fetch;

using Numbers = std::vector<std::uint32_t>;

Numbers counting(std::size_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Numbers in a cold file, after a header that leaves them misaligned.
struct Column {
  explicit Column(const Numbers& numbers) : mapped(write(numbers)) {}
  [[nodiscard]] std::filesystem::path write(const Numbers& numbers) const {
    Bytes bytes(128 + 4 * numbers.size());
    std::memcpy(&bytes[128], numbers.data(), 4 * numbers.size());
    return dir.write("column", bytes);
  }
  [[nodiscard]] std::span<std::uint32_t> items() const {
    return {reinterpret_cast<std::uint32_t*>(mapped.bytes().data() + 128), (mapped.bytes().size() - 128) / 4};
  }
  TempDir dir;
  Mapped mapped;
};

TEST(Stream, KeptTilesOfAColdFileStayValidAndThePageCacheStaysEmpty) {
  const Numbers numbers = counting(2'000'003);
  const Column column(numbers);
  std::vector<Tile<std::uint32_t>> kept;
  for (const auto& tile : Stream(column.items(), {.budget = MiB})) kept.push_back(tile);
  Numbers seen;
  for (const auto& tile : kept) seen.insert(seen.end(), tile.begin(), tile.end());
  EXPECT_TRUE(seen == numbers);
  EXPECT_GT(kept.size(), 8U);
  EXPECT_EQ(column.mapped.resident_bytes(), 0U);
}

TEST(Stream, UsesResidentDataWhereItLies) {
  const Numbers numbers = counting(3'000'000);
  for (const auto& tile : Stream(std::span(numbers))) {
    EXPECT_EQ(tile.data(), &numbers[tile.rows().start]);
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "read-only", [&] { (void)tile.writable(); }));
  }
  Stream copies(std::span{numbers}, {.copy = true});
  for (const auto& tile : copies) {
    EXPECT_NE(tile.data(), &numbers[tile.rows().start]);
    EXPECT_EQ(tile[0], tile.rows().start);
  }
  EXPECT_EQ(copies.stats().bytes_copied, 4 * numbers.size());
}

// Each item becomes the sum of the old items `halo` before and after it.
void stencil(std::span<std::uint32_t> items, StreamOptions options) {
  const std::uint64_t halo = options.halo;
  for (const auto& tile : Stream(items, std::move(options))) {
    const Numbers old(tile.begin(), tile.end());
    std::uint64_t at = tile.halo_before();
    for (std::uint32_t& item : tile.writable()) {
      item = (at >= halo ? old[at - halo] : 0) + (at + halo < old.size() ? old[at + halo] : 0);
      ++at;
    }
  }
}

TEST(Stream, HalosHoldTheValuesFromBeforeThePass) {
  std::mt19937_64 random(2);
  for (int round = 0; round < 24; ++round) {
    const std::uint64_t largest = round % 2 == 0 ? 50 : round < 4 ? 300'000 : 10'000;
    const std::uint64_t tile = 1 + random() % largest, halo = random() % (3 * tile);
    Numbers numbers = counting(tile * 9 + random() % tile), expected(numbers.size());
    for (std::uint64_t i = 0; i < numbers.size(); ++i) {
      expected[i] = (i >= halo ? numbers[i - halo] : 0) + (i + halo < numbers.size() ? numbers[i + halo] : 0);
    }
    const StreamOptions options{.budget = round % 3 == 0 ? 0 : 20 * (tile + 2 * halo),
                                .tile = tile,
                                .halo = halo,
                                .write_back = true};
    const Column column(numbers);
    stencil(column.items(), options);
    ASSERT_TRUE(std::ranges::equal(column.items(), expected)) << "file, round " << round;
    stencil(numbers, options);
    ASSERT_TRUE(numbers == expected) << "memory, round " << round;
  }
}

TEST(Stream, LeftEarlyWritesTheCurrentTileAndNoLaterOne) {
  const Column column(counting(1'000'000));
  for (const auto& tile : Stream(column.items(), {.tile = 100'000, .write_back = true})) {
    std::ranges::fill(tile.writable(), 7);
    if (tile.rows().start == 100'000) break;
  }
  EXPECT_EQ(column.items()[199'999], 7U);
  EXPECT_EQ(column.items()[200'000], 200'000U);
}

TEST(Stream, ReportsAFileCutShortOnce) {
  const Column column(counting(4'000'000));
  Stream stream(column.items(), {.budget = MiB});
  std::filesystem::resize_file(column.dir.path() / "column", 4 * MiB);
  EXPECT_TRUE(fails(ErrorKind::io, "cut short", [&] {
    for (const auto& tile : stream) ASSERT_EQ(tile[0], tile.rows().start);
  }));
  stream.close();
}

TEST(Lookahead, DeepensWhileThatHelpsAndShrinksForASlowConsumer) {
  detail::Lookahead lookahead(4 * MiB, 40);
  for (int i = 0; i < 20; ++i) lookahead.observe(false, false);
  EXPECT_EQ(lookahead.depth(), 10U);  // The device is the limit.
  for (int burst = 0; burst < 3; ++burst) {
    lookahead.observe(true, true);
    lookahead.observe(false, false);
  }
  EXPECT_EQ(lookahead.depth(), 40U);
  for (int i = 0; i < 4000; ++i) lookahead.observe(true, true);
  EXPECT_EQ(lookahead.depth(), 2U);
}

TEST(Fetch, GivesTheSameBytesByEveryRoute) {
  const TempDir dir;
  const Bytes bytes = random_bytes(3 * MiB + 11, 1);
  const auto file = File::open(dir.write("data", bytes));
  const std::vector<Extent> extents{{2 * MiB + 8, MiB + 3}, {24, 100}, {7, 0}, {1000, 700'000}};
  evict(file->descriptor());
  for (const auto route : {Fetch::Route::direct, Fetch::Route::page_cache, Fetch::Route::resident}) {
    Fetch fetch(*file, extents, route == Fetch::Route::page_cache ? route : Fetch::Route::direct);
    ASSERT_TRUE(fetch.wait());
    for (std::size_t i = 0; i < extents.size(); ++i) {
      EXPECT_EQ(fetch.parts()[i].route, route);
      EXPECT_TRUE(
          same_bytes(fetch.parts()[i].bytes, std::span(bytes).subspan(extents[i].offset, extents[i].size)));
    }
  }
  EXPECT_TRUE(fails(ErrorKind::io, "cut short", [&] { const Fetch fetch(*file, {{0, 1ULL << 60}}); }));
  Fetch late(*file, extents);
  std::filesystem::resize_file(dir.path() / "data", 3 * MiB + 10);
  EXPECT_TRUE(fails(ErrorKind::io, "cut short", [&] { late.wait(); }));
}

TEST(Fetch, TakesFromACacheWhatItHasAndReadsTheRest) {
  using enum Fetch::Route;
  const TempDir dir;
  const Bytes bytes = random_bytes(3 * MiB, 2);
  const auto file = File::open(dir.write("data", bytes));
  const std::vector<Extent> extents{{108, 900}, {MiB, 2 * MiB}, {500'000, 70'000}};
  const auto routes_by = [&](Cache& from, bool may_add) {
    evict(file->descriptor());
    const std::vector<Fetch::Block> blocks{{{8, 100'000}, may_add}, {extents[1], true}, {extents[2], false}};
    Fetch fetch(*file, extents, direct, from, blocks);
    EXPECT_TRUE(fetch.wait());
    std::vector<Fetch::Route> routes;
    for (std::size_t i = 0; i < extents.size(); ++i) {
      const auto expected = std::span(bytes).subspan(extents[i].offset, extents[i].size);
      EXPECT_TRUE(same_bytes(fetch.parts()[i].bytes, expected));
      routes.push_back(fetch.parts()[i].route);
    }
    return routes;
  };
  Cache small("local", MiB);
  EXPECT_EQ(routes_by(small, false), std::vector({direct, direct, direct}));
  EXPECT_EQ(routes_by(small, true), std::vector({cache, direct, direct}));
  EXPECT_EQ(routes_by(small, false), std::vector({cache, direct, direct}));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "a block around it",
                    [&] { const Fetch fetch(*file, extents, direct, small, {}); }));

  // Cleared with its copies under way, or just done.
  Cache large("local", 8 * MiB);
  const std::vector<Fetch::Block> whole{{extents[1]}};
  Fetch cleared(*file, {extents[1]}, direct, large, whole);
  large.clear();
  ASSERT_TRUE(cleared.wait());
  EXPECT_EQ(cleared.parts()[0].route, direct);
  EXPECT_TRUE(same_bytes(cleared.parts()[0].bytes, std::span(bytes).subspan(MiB)));
}

}  // namespace
}  // namespace memferry::testing
