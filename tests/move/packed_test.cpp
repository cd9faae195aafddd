#include "memferry/move/packed.hpp"

#include <thread>

#include "memferry/codec/frame.hpp"
#include "memferry/memory/file.hpp"
#include "move/conformance.hpp"
#include "support/files.hpp"
#include "support/packable.hpp"

namespace memferry::testing {
namespace {

Bytes plain_of(const Region& region) {
  Bytes bytes(region.size);
  copy(Region::of(std::span(bytes)), region).wait();
  return bytes;
}

Region packed_of(const Bytes& bytes) {
  Region region = Buffer("packed", bytes.size()).region();
  copy(region, Region::of(std::span(bytes))).wait();
  return region;
}

// There is no way to the bytes but the engine. PackedPlace's tests tie that to the codec.
INSTANTIATE_TEST_SUITE_P(Packed, Conformance,
                         ::testing::Values(Subject{make_packed_engine, {packed_of, plain_of}}));

TEST(PackedPlace, StartsAsZerosAndTakesWhatTheCodecMakes) {
  const Bytes bytes = mixed_bytes(MiB + 13, 1);
  const Buffer buffer("packed", bytes.size());
  EXPECT_EQ(buffer.data(), nullptr);
  EXPECT_TRUE(same_bytes(plain_of(buffer.region()), Bytes(bytes.size())));
  copy(buffer.region(), Region::of(std::span(bytes))).wait();
  EXPECT_TRUE(same_bytes(plain_of(buffer.region()), bytes));
  const Bytes frame = compress(bytes);
  EXPECT_EQ(stored_size(buffer.region()), stored_size(unpacked(Frame(Region::of(std::span(frame))))));
  EXPECT_LT(stored_size(buffer.region()), bytes.size() / 2);
}

TEST(PackedPlace, HoldsABufferLargerThanMemory) {
  const Buffer buffer("packed", 2 * packed_place().capacity);
  const Bytes bytes = packable_bytes(100'000, 2);
  const Region end = buffer.region().slice(buffer.size() - bytes.size(), bytes.size());
  copy(end, Region::of(std::span(bytes))).wait();
  EXPECT_TRUE(same_bytes(plain_of(end), bytes));
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "of packed", [] { (void)Buffer("packed", 1ULL << 62); }));
  EXPECT_TRUE(fails(ErrorKind::unavailable, "'packed' alone", [] { (void)Buffer("packed:0", 1); }));
}

TEST(PackedPlace, LosesNoneOfManyCopiesIntoOneChunk) {
  const Bytes bytes = packable_bytes(3000, 3);
  const Region region = Buffer("packed", bytes.size()).region();
  std::vector<Ticket> tickets;
  for (std::size_t at = 0; at < bytes.size(); at += 5) {
    tickets.push_back(copy(region.slice(at, 5), Region::of(std::span(bytes).subspan(at, 5))));
  }
  for (const Ticket& ticket : tickets) ticket.wait();
  EXPECT_TRUE(same_bytes(plain_of(region), bytes));
}

TEST(PackedPlace, ServesAForkedChild) {
  const Bytes bytes = packable_bytes(200'000, 4);
  const Region region = packed_of(bytes);
#ifndef __SANITIZE_THREAD__
  EXPECT_TRUE(
      holds_in_child([&] { return plain_of(region) == bytes && plain_of(packed_of(bytes)) == bytes; }));
#endif
  EXPECT_TRUE(same_bytes(plain_of(region), bytes));
}

TEST(FrameOf, IsWhatTheWriterMakesOfTheSameChunks) {
  const Bytes bytes = mixed_bytes(300'001, 8);
  const ArrayInfo array{"<i8", 8, {1000, 3}};
  EXPECT_TRUE(same_bytes(frame_of(packed_of(bytes), &array), compress(bytes, {}, array)));
  EXPECT_TRUE(same_bytes(frame_of(Region::of(std::span(bytes))), compress(bytes)));
  // With several pages of index.
  const Bytes small_chunks = compress(bytes, {.codec = {Method::lz4}, .chunk_size = 128});
  const Region plain = unpacked(Frame(Region::of(std::span(small_chunks))));
  EXPECT_TRUE(same_bytes(frame_of(plain), small_chunks));
  EXPECT_TRUE(same_bytes(decompress(frame_of(plain.slice(1280, 256))), std::span(bytes).subspan(1280, 256)));
  EXPECT_TRUE(
      fails(ErrorKind::invalid_argument, "past the end", [&] { (void)frame_of(plain.slice(0, 8), &array); }));
}

TEST(UnpackedFrame, GivesAnyRangesFromMemoryAndFromWarmAndColdFiles) {
  const Bytes bytes = mixed_bytes(2 * MiB + 5, 5);
  const TempDir dir;
  std::mt19937_64 random(5);
  for (const FrameOptions& options : {FrameOptions{.codec = {Method::ibm842, 0, 8}, .chunk_size = 100'000},
                                      {.codec = {Method::lz4}, .chunk_size = 1024, .chunks_per_page = 16},
                                      {.codec = {Method::zstd}, .chunk_size = MiB}}) {
    const Bytes stored = compress(bytes, options);
    const auto file = File::open(dir.write("frame", stored));
    for (const int kind : {0, 1, 2}) {
      const Region plain =
          unpacked(Frame(kind == 0 ? Region::of(std::span(stored)) : file->region({0, stored.size()})));
      EXPECT_EQ(plain.place->name, kind == 0 ? "packed" : "packed:file");
      // Cold comes first, since a mapped page cannot be evicted. The ranges overlap in the frame.
      kind == 1 ? evict(file->descriptor()) : (void)read_file(dir.path() / "frame");
      Bytes got(bytes.size()), expected;
      std::vector<Transfer> batch;
      for (const std::uint64_t size : {1, 7, 1024, 5000, 70'000, 250'000, 9, 900'000}) {
        const std::uint64_t at = size == 7 ? bytes.size() - size : random() % (bytes.size() - size);
        batch.push_back({Region::of(std::span(got).subspan(expected.size(), size)), plain.slice(at, size)});
        expected.insert(expected.end(), bytes.data() + at, bytes.data() + at + size);
      }
      Mover::shared().copy(batch).wait();
      EXPECT_TRUE(same_bytes(std::span(got).first(expected.size()), expected)) << kind;
      EXPECT_TRUE(same_bytes(plain_of(plain), bytes)) << kind;
      EXPECT_TRUE(fails(ErrorKind::invalid_argument, "read-only", [&] { (void)fill(plain, {}); }));
    }
  }
}

TEST(UnpackedFrame, FailsOnlyTheCopiesThatNeedADamagedChunk) {
  const Bytes bytes = packable_bytes(MiB, 6);
  Bytes stored = compress(bytes);
  const Frame frame(Region::of(std::span(stored)));
  const Chunk third = frame.chunks({2 * kDefaultChunkSize, 1}).front();
  stored[third.stored_offset + 100] ^= std::byte{4};
  const Region plain = unpacked(frame);
  EXPECT_TRUE(fails(ErrorKind::io, "chunk 2", [&] { plain_of(plain); }));
  const std::uint64_t after = third.plain().end();
  EXPECT_TRUE(same_bytes(plain_of(plain.slice(after, MiB - after)), std::span(bytes).subspan(after)));
}

TEST(UnpackedFrame, ReportsAFileThatWasCutShort) {
  const TempDir dir;
  const auto path = dir.write("frame", compress(packable_bytes(MiB, 7)));
  const Region plain = unpacked(Frame::open(path));
  std::filesystem::resize_file(path, 5000);
  EXPECT_TRUE(fails(ErrorKind::io, path.string(), [&] { plain_of(plain); }));
}

}  // namespace
}  // namespace memferry::testing
