// Streams and caches on a device.
#include <sys/mman.h>

#include <numeric>

#include "device/devices.hpp"
#include "memferry/cache/cache.hpp"
#include "memferry/cache/stream.hpp"
#include "memferry/memory/file.hpp"

namespace memferry::testing {
namespace {

// A table of bytes, in memory or in a cold mapped file.
struct Table {
  Table(std::uint64_t rows, std::uint64_t columns, std::uint64_t gap, bool fortran, bool in_file)
      : bytes(random_bytes(rows * (columns + gap) + 3, rows)) {
    std::byte* start = bytes.data();
    if (in_file) {
      file = file_site(true).store(bytes);
      start = static_cast<std::byte*>(
          mmap(nullptr, bytes.size(), PROT_READ | PROT_WRITE, MAP_SHARED, File::of(file)->descriptor(), 0));
    }
    all = {start, bytes.size()};
    const auto pitch = static_cast<std::int64_t>(fortran ? rows : columns + gap);
    view = {start + 3, 1, {rows, columns}, {fortran ? 1 : pitch, fortran ? pitch : 1}, true};
  }
  Table(const Table&) = delete;
  ~Table() {
    if (file.owner) munmap(all.data(), all.size());
  }

  /// Appends a row of `image`, which is laid out as `bytes`.
  void append_row(const Bytes& image, std::uint64_t row, Bytes& out) const {
    const std::uint64_t columns = view.shape[1], step = view.strides[1];
    const std::byte* from = &image[3 + row * view.strides[0]];
    out.resize(out.size() + columns);
    for (std::byte *to = &out[out.size() - columns], *end = to + columns; to != end; from += step)
      *to++ = *from;
  }

  void fill_row(Bytes& image, std::uint64_t row, std::byte value) const {
    const std::uint64_t columns = view.shape[1], step = view.strides[1];
    std::byte* to = &image[3 + row * view.strides[0]];
    for (std::uint64_t column = 0; column < columns; ++column) to[column * step] = value;
  }

  Bytes bytes;
  Region file;
  std::span<std::byte> all;
  ArrayView view;
};

TEST_F(Device, StreamsAnyArrayInAnyOrderAndWritesItBack) {
  std::mt19937 random(3);
  for (int round = 0; round < 48; ++round) {
    const std::uint64_t columns = round % 2 == 0 ? 1 + random() % 40 : 4096 + random() % 999;
    const std::uint64_t rows = 20 + random() % 30;
    const bool gathers = round / 2 % 2 == 1, in_file = round / 4 % 2 == 1, fortran = round / 8 % 3 == 2;
    Table table(rows, columns, round / 8 % 3 == 1 ? 9 : 0, fortran, in_file);
    const Bytes before = table.bytes;
    Bytes after = before;
    StreamOptions options{.tile = 3 + random() % 9,
                          .halo = gathers ? 0 : random() % 5,
                          .write_back = round < 24,
                          .to = device_name()};
    std::vector<std::uint64_t> order(rows);
    std::iota(order.begin(), order.end(), 0);
    if (gathers) {
      std::ranges::shuffle(order, random);
      options.order = order;
    }
    ArrayStream stream({table.view}, options);
    std::uint64_t seen = 0;
    while (const std::optional<Step> step = stream.next()) {
      const Region& tile = step->on_device.at(0);
      Bytes expected;
      for (std::uint64_t row = 0; row < step->tiles[0].shape[0]; ++row) {
        table.append_row(before, order[step->rows.start - step->halo_before + row], expected);
      }
      ASSERT_TRUE(same_bytes(fetch(tile), expected)) << round;
      ASSERT_EQ(tile.writable, options.write_back);
      seen += step->rows.count();
      if (!tile.writable) continue;
      fill(tile, std::byte(step->rows.start)).wait();
      for (std::uint64_t row = step->rows.start; row < step->rows.stop; ++row) {
        table.fill_row(after, order[row], std::byte(step->rows.start));
      }
    }
    EXPECT_EQ(seen, rows);
    ASSERT_TRUE(same_bytes(table.all, after)) << round;
  }
}

TEST_F(Device, AStreamKeepsToItsBudgetBehindSlowKernelsAndWritesWhatTheyMade) {
  constexpr std::uint64_t kBudget = 4 * MiB, kTile = 512 * KiB;
  for (const bool write_back : {false, true}) {
    trim_device(the_device());
    // A driver may hold up an allocation behind the closed queue, so the pools are filled first.
    Bytes bytes = random_bytes(16 * MiB, 1);
    const StreamOptions options{
        .budget = kBudget, .tile = kTile, .write_back = write_back, .to = device_name()};
    std::vector<Buffer> warm;
    while (warm.size() < kBudget / kTile) warm.emplace_back(the_device(), kTile);
    copy(Buffer(the_device(), kBudget), Buffer("local", kBudget)).wait();
    const auto queue = ProgramQueue::beside(warm[0].region());
    warm.clear();

    ArrayStream stream({{bytes.data(), 1, {bytes.size()}, {1}, true}}, options);
    const auto compute = [&](const Step& step) {
      used_on(step.on_device[0], queue->handle());
      if (write_back) queue->fill(step.on_device[0], std::byte{9});
      // Another thread takes a tile back, a moment after its kernels have ended.
      EXPECT_TRUE(eventually([] { return device_memory(the_device()).used <= kBudget; }));
    };
    queue->close();
    std::uint64_t ahead = 0;
    for (; ahead < 20 && stream.prepare(Clock::now() + std::chrono::milliseconds(50)); ++ahead)
      compute(*stream.next());
    EXPECT_LE(ahead, kBudget / kTile);
    queue->open();
    while (const auto step = stream.next()) compute(*step);
    EXPECT_TRUE(
        same_bytes(bytes, write_back ? Bytes(bytes.size(), std::byte{9}) : random_bytes(bytes.size(), 1)));
    EXPECT_TRUE(eventually([] { return device_memory(the_device()).used == 0; }));
  }
}

TEST_F(Device, AStreamPinsNoMoreThanItsBudget) {
  for (const bool write_back : {false, true}) {
    trim_device(the_device());
    const Table table(16, MiB, 0, false, true);
    ArrayStream stream({table.view}, {.budget = 5 * MiB, .write_back = write_back, .to = device_name()});
    while (stream.next()) {
    }
    EXPECT_LE(device_memory(the_device()).pinned, 5 * MiB);
    EXPECT_EQ(stream.stats().bytes_read + stream.stats().bytes_copied, 16 * MiB);
  }
}

TEST_F(Device, ATypedTileGivesItsRegionAndNoPointer) {
  const Bytes bytes = random_bytes(1000, 1);
  std::vector<Tile<std::byte>> kept;
  for (const auto& tile : Stream(std::span(bytes), {.tile = 400, .to = device_name()})) kept.push_back(tile);
  ASSERT_EQ(kept.size(), 3U);
  EXPECT_TRUE(same_bytes(fetch(kept[1].region()), std::span(bytes).subspan(400, 400)));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "region()", [&] { (void)kept[0].data(); }));
}

TEST_F(Device, ACacheGivesItsCopyOrSaysWhyNot) {
  const Bytes bytes = random_bytes(3 * MiB, 1);
  const Region file = file_site(true).store(bytes);
  Cache cache(device_name(), 2 * MiB);
  for (const Region& source : {Region::of(std::span(bytes)), file, put_on(the_device(), bytes)}) {
    const Region block = cache.access(source.slice(3, MiB)).wait_for_copy();
    EXPECT_EQ(block.place, &the_device());
    EXPECT_EQ(block.offset, 0U);
    EXPECT_TRUE(same_bytes(fetch(cache.access(source.slice(10, 99)).wait_for_copy()),
                           std::span(bytes).subspan(10, 99)));
    EXPECT_TRUE(fails(ErrorKind::out_of_memory, "the cache holds",
                      [&] { (void)cache.access(source).wait_for_copy(); }));
  }
  EXPECT_EQ(cache.stats().hits, 3U);
  EXPECT_LE(cache.stats().bytes_held, 2 * MiB);
}

}  // namespace
}  // namespace memferry::testing
