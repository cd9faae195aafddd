#include <array>
#include <thread>
#include <utility>

#include "codec/frame_trial.hpp"
#include "memferry/base/park.hpp"
#include "memferry/move/parallel.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace {

// Stretches of zeros, of rising numbers, of a few words and of noise.
Bytes mixed_bytes(std::size_t size, std::uint64_t seed, std::size_t stretch = 3000) {
  Bytes bytes = random_bytes(size, seed);
  for (std::size_t at = 0; at + 8 <= size; at += 8) {
    const std::size_t kind = (at / stretch + seed) % 4;
    const std::uint64_t word = kind == 0 ? 0 : kind == 1 ? at / 24 : 0x6665727279206D65 * (at % 56);
    if (kind != 3) std::memcpy(&bytes[at], &word, 8);
  }
  return bytes;
}

Bytes written_in_pieces(std::span<const std::byte> plain, const FrameOptions& options, std::mt19937& random) {
  FrameWriter writer(options);
  const std::size_t promised = writer.bound(plain.size());
  Bytes frame;
  for (bool last = false; !last;) {
    last = plain.empty();
    const auto piece = plain.first(random() % (plain.size() + 1));
    Bytes out(writer.bound(piece.size()));
    out.resize(last ? writer.finish(out) : writer.write(out, piece));
    frame.insert(frame.end(), out.begin(), out.end());
    plain = plain.subspan(piece.size());
  }
  EXPECT_LE(frame.size(), promised);
  return frame;
}

void put_word(Bytes& frame, std::size_t offset, std::uint64_t word) { std::memcpy(&frame[offset], &word, 8); }

std::size_t end_record_of(const Bytes& frame) { return framing::word_at(frame, frame.size() - 16); }

::testing::AssertionResult both_refuse(const Bytes& frame, std::string_view sought,
                                       std::string_view streamed) {
  auto result = fails(ErrorKind::io, sought, [&] { (void)decompress(frame); });
  return result ? fails(ErrorKind::io, streamed, [&] { read_as_stream(frame, 100, 1000); }) : result;
}

class EachCodec : public ::testing::TestWithParam<const char*> {
 protected:
  static FrameOptions small_chunks() { return {Codec::parse(GetParam()), 256, 2}; }
};

INSTANTIATE_TEST_SUITE_P(Frames, EachCodec, ::testing::Values("842", "lz4", "zstd", "raw", "auto"),
                         [](const auto& test) { return std::string(test.param); });

TEST_P(EachCodec, AnyCutsAndThreadsGiveOneFrameThatReadsBackInAnyParts) {
  std::mt19937 random(1);
  for (unsigned round = 0; round < 40; ++round) {
    constexpr std::array kWidths = {0U, 0U, 1U, 2U, 3U, 4U, 8U, 16U, 255U};
    FrameOptions options{Codec::parse(GetParam(), kWidths[round % kWidths.size()]),
                         static_cast<std::uint32_t>(64 + 8 * (random() % 150)), 1U << random() % 6};
    const std::size_t size = round < 3   ? round
                             : round < 6 ? 16 * options.chunk_size + round - 4
                                         : random() % 30000;
    const Bytes plain = mixed_bytes(size, round), frame = compress(plain, options);
    options.parallel = on_threads(1 + round % 4);
    ASSERT_TRUE(same_bytes(written_in_pieces(plain, options, random), frame)) << round;
    ASSERT_TRUE(same_bytes(decompress(frame, options.parallel), plain)) << round;
    const Opened streamed =
        read_as_stream(frame, 1 + random() % 20000, 1 + random() % 20000, options.parallel);
    ASSERT_TRUE(same_bytes(streamed.plain, plain)) << round;

    const Frame opened(Region::of(std::span(frame)));
    const std::size_t offset = random() % (size + 1);
    Bytes part(random() % (size - offset + 1)), again(part.size());
    opened.read(part, offset, options.parallel);
    ASSERT_TRUE(same_bytes(part, std::span(plain).subspan(offset, part.size()))) << round;
    if (part.empty()) continue;
    const std::vector<Chunk> chunks = opened.chunks({offset, part.size()});
    const Bytes fetched(&frame[chunks.front().stored_offset], &frame[chunks.back().stored().end()]);
    opened.decode(again, offset, fetched, chunks.front().stored_offset);
    ASSERT_TRUE(same_bytes(again, part)) << round;
  }
}

TEST_P(EachCodec, NoiseIsStoredRawAndTheRestShrinks) {
  Bytes plain = random_bytes(3 * kDefaultChunkSize, 1);
  std::fill_n(plain.begin() + kDefaultChunkSize, kDefaultChunkSize, std::byte{7});
  const Bytes frame = compress(plain, {Codec::parse(GetParam())});
  const std::vector<Chunk> chunks = Frame(Region::of(std::span(frame))).chunks({0, plain.size()});
  ASSERT_EQ(chunks.size(), 3);
  EXPECT_EQ(chunks[0].packing.method, Method::raw);
  EXPECT_EQ(chunks[1].packing.stored_size < 1000, GetParam() != std::string("raw"));
  EXPECT_TRUE(same_bytes(std::span(frame).subspan(chunks[2].stored_offset, kDefaultChunkSize),
                         std::span(plain).last(kDefaultChunkSize)));
}

TEST_P(EachCodec, EveryChangedByteAndEveryCutIsRefused) {
  const Bytes plain = mixed_bytes(700, 1, 200);
  const Bytes frame = compress(plain, small_chunks(), ArrayInfo{"<u2", 2, {7, 50}});
  for (std::size_t at = 0; at < frame.size(); ++at) {
    Bytes changed = frame;
    changed[at] ^= std::byte{1} << at % 8;
    std::optional<Opened> opened;
    ASSERT_STREQ(try_frame(changed, &opened), nullptr) << at;
    // 842's CRC is of the plain bytes, and another index may name the same ones.
    ASSERT_TRUE(!opened || (GetParam() == std::string("842") && opened->plain == plain)) << at;
    const char* cause = at < 8 ? "does not begin" : "cut short";
    ASSERT_TRUE(both_refuse(Bytes(frame.data(), frame.data() + at), cause, cause)) << at;
  }
}

TEST_P(EachCodec, ChunksThatChangePlacesAreRefused) {
  Bytes plain(512);
  plain[9] = plain[256 + 9] = std::byte{1};
  plain[10] = std::byte{2};
  plain[256 + 10] = std::byte{3};
  const Bytes frame = compress(plain, small_chunks());
  const std::vector<Chunk> chunks = Frame(Region::of(std::span(frame))).chunks({0, 512});
  ASSERT_EQ(chunks[0].packing.stored_size, chunks[1].packing.stored_size);
  for (const std::size_t with_tag : {0, 16}) {
    Bytes swapped = frame;
    std::swap_ranges(&swapped[chunks[0].stored_offset - with_tag], &swapped[chunks[0].stored().end()],
                     &swapped[chunks[1].stored_offset - with_tag]);
    EXPECT_TRUE(both_refuse(swapped, "chunk 0", "chunk 0"));
  }
}

TEST_P(EachCodec, DamageBehindRepairedChecksumsIsHarmless) {
  std::mt19937_64 random(2);
  FrameOptions options = small_chunks();
  options.codec.shuffle = 4;
  const Bytes frame = compress(mixed_bytes(1100, 2, 300), options, ArrayInfo{"<u4", 4, {5, 50}, true, 64});
  int accepted = 0;
  for (int round = 0; round < 1000; ++round) {
    Bytes changed = frame;
    // Half of the changes hit the last records, where the sizes are.
    const std::size_t at = changed.size() - 8 - random() % (round % 2 == 0 ? 200 : changed.size() - 8);
    if (round % 3 == 0) put_word(changed, at / 8 * 8, ~std::uint64_t{0} >> random() % 64);
    if (round % 3 != 0) changed[at] = static_cast<std::byte>(random());
    reseal(changed, round % 5 != 0);
    std::optional<Opened> opened;
    ASSERT_STREQ(try_frame(changed, &opened), nullptr) << round;
    accepted += opened ? 1 : 0;
  }
  EXPECT_GT(accepted, 50);
  EXPECT_LT(accepted, 950);
}

TEST(Frames, AShuffleRegroupsBytesAsSpecified) {
  for (const unsigned width : {2, 3, 4, 8, 16}) {
    Bytes plain = mixed_bytes(2003, 1), stored(plain.size()), got(plain.size()), want = plain;
    const std::size_t count = plain.size() / width;
    for (std::size_t at = 0; at < count * width; ++at) want[at % width * count + at / width] = plain[at];
    Packing packing;
    Codec{Method::zstd, 0, width}.encode(stored, plain, 4096, {&packing, 1});
    ASSERT_EQ(std::exchange(packing.shuffle, 0), width);
    decode(std::array{Decoding{packing, std::span(stored).first(packing.stored_size), got}});
    EXPECT_TRUE(same_bytes(got, want)) << width;
  }
}

TEST(Frames, AutoShufflesNumbersAndHigherLevelsPackTighter) {
  std::vector<std::uint32_t> numbers(20000);
  std::mt19937 random(1);
  for (std::uint32_t sum = 0; std::uint32_t & number : numbers) number = sum += random() % 9;
  const auto size_with = [&](const char* name, unsigned shuffle = 0) {
    return compress(std::as_bytes(std::span(numbers)), {Codec::parse(name, shuffle)}).size();
  };
  EXPECT_LT(size_with("auto"), size_with("zstd") / 2);
  EXPECT_LT(size_with("lz4:9", 4), size_with("lz4", 4));
  EXPECT_LT(size_with("zstd:9", 4), size_with("zstd:-5", 4));
}

TEST(Frames, APartIsReadAlthoughTheRestIsDamaged) {
  const Bytes plain = mixed_bytes(100'000, 3);
  Bytes frame = compress(plain, {Codec::parse("lz4"), 512, 4});
  const std::vector<Chunk> page = Frame(Region::of(std::span(frame))).chunks({100 * 512, 4 * 512});
  std::fill(&frame[24], &frame[page.front().stored_offset - 16], std::byte{0xAB});
  std::fill(&frame[page.back().stored().end() + 8 + 5 * 16], &frame[end_record_of(frame)], std::byte{0xAB});
  const TempDir folder;
  const Frame opened = Frame::open(folder.write("part.mfz", frame));
  Bytes part(2000);
  opened.read(part, 100 * 512 + 7);
  EXPECT_TRUE(same_bytes(part, std::span(plain).subspan(100 * 512 + 7, 2000)));
  EXPECT_TRUE(fails(ErrorKind::io, "part.mfz is damaged: page 0", [&] { opened.read(part, 0); }));
  std::filesystem::resize_file(folder.path() / "part.mfz", 100);
  EXPECT_TRUE(fails(ErrorKind::io, "cut short", [&] { opened.read(part, 100 * 512); }));
}

TEST(Frames, LiesAreNamed) {
  const Bytes frame = compress(Bytes(1000), {Codec::parse("zstd"), 256}, ArrayInfo{"<u8", 8, {125}});
  const std::size_t end = end_record_of(frame);
  const auto with = [&](std::size_t offset, std::uint64_t word) {
    Bytes changed = frame;
    put_word(changed, offset, word);
    reseal(changed, false);
    return changed;
  };
  EXPECT_TRUE(both_refuse(with(8, framing::word_at(frame, 8) + 1), "version 2", "upgrade"));
  EXPECT_TRUE(both_refuse(with(8, 1 | GiB << 32), "impossible", "impossible"));
  EXPECT_TRUE(both_refuse(with(end + 16, 1001), "index", "index"));
  EXPECT_TRUE(both_refuse(with(end + 16, GiB << 20), "shorter than", "shorter than"));
  EXPECT_TRUE(both_refuse(with(end + 24, 1 * GiB), "index", "index"));
  EXPECT_TRUE(both_refuse(with(end + 72, 126), "array reaches past", "array reaches past"));
  EXPECT_TRUE(both_refuse(with(end + 72, GiB << 31), "impossible shape", "impossible shape"));
  Bytes twice = frame;
  twice.insert(twice.end(), frame.begin(), frame.end());
  EXPECT_TRUE(both_refuse(twice, "other bytes follow", "other bytes follow"));

  const Bytes unknown_field = with(end + 32, framing::word_at(frame, end + 32) + 8);
  EXPECT_EQ(read_as_stream(unknown_field, 100, 100), (Opened{Bytes(1000), std::nullopt}));
}

TEST(Frames, AConsistentLieAboutATerabyteAllocatesNothing) {
  using namespace framing;
  constexpr std::uint32_t kCount = 1 << 17;
  Bytes frame(kCount * 40 + 1000);
  Header{kMaxChunkSize, kCount / 2}.write(frame.data());
  std::byte* out = frame.data() + kHeaderSize;
  End end{std::uint64_t{kCount} * kMaxChunkSize};
  const Packing lie{Method::zstd, 0, kMaxChunkSize, 8, hash(std::span(out + kTagSize, 8))};
  std::vector<Tag> tags;
  for (std::uint32_t number = 0; number < kCount; ++number) {
    out = enclose(out, tags.emplace_back(Tag::of_chunk(lie, number)), 8);
    if (tags.size() < kCount / 2) continue;
    end.pages.push_back(out - frame.data());
    out = write_block(out, kPageKind, std::as_bytes(std::span(tags)), end.pages.size() - 1);
    tags.clear();
  }
  std::byte* trailer = write_block(out, kEndKind, end.body(), 0);
  write_trailer(trailer, out - frame.data());
  frame.resize(trailer + kTrailerSize - frame.data());
  EXPECT_EQ(Frame(Region::of(std::span(frame))).plain_size(), 1024 * GiB);
  EXPECT_TRUE(both_refuse(frame, "chunk 0 does not decode", "chunk 0 does not decode"));
}

TEST(Frames, BadArgumentsAreRefusedAndLoseNothing) {
  const auto invalid = [](std::string_view words, const std::function<void()>& action) {
    return fails(ErrorKind::invalid_argument, words, action);
  };
  for (const char* name : {"gzip", "", "zstd:", "zstd:1x"})
    EXPECT_TRUE(invalid("there are 842", [&] { (void)Codec::parse(name); })) << name;
  for (const char* name : {"842:1", "zstd:23", "lz4:-1"})
    EXPECT_TRUE(invalid("has no level", [&] { (void)Codec::parse(name); })) << name;
  EXPECT_TRUE(invalid("up to 255", [] { (void)Codec::parse("lz4", 256); }));
  EXPECT_TRUE(invalid("multiple of 8", [] { (void)FrameWriter({.chunk_size = 100}); }));
  EXPECT_TRUE(invalid("power of two", [] { (void)FrameWriter({.chunks_per_page = 3}); }));

  const Bytes plain = mixed_bytes(100, 1);
  Bytes out(1000);
  FrameWriter writer;
  EXPECT_TRUE(invalid("has room for 10", [&] { (void)writer.write(std::span(out).first(10), plain); }));
  std::size_t size = writer.write(out, plain);
  EXPECT_TRUE(invalid("reaches past", [&] { (void)writer.finish(out, ArrayInfo{"<u8", 8, {13}}); }));
  size += writer.finish(std::span(out).subspan(size));
  EXPECT_TRUE(invalid("is finished", [&] { (void)writer.write(out, plain); }));
  const Frame frame(Region::of(std::span(out).first(size)));
  EXPECT_TRUE(same_bytes(decompress(std::span(out).first(size)), plain));
  Bytes part(10);
  EXPECT_TRUE(invalid("past the end", [&] { frame.read(part, 91); }));
  EXPECT_TRUE(invalid("past the end", [&] { frame.read(part, UINT64_MAX - 5); }));
  EXPECT_TRUE(invalid("lack some", [&] { frame.decode(part, 0, part, 0); }));
}

TEST(Frames, ThreadsShareAFrameAndThePool) {
  const Bytes plain = mixed_bytes(200'000, 5), frame = compress(plain, {Codec::parse("zstd", 8), 512, 1});
  const Frame opened(Region::of(std::span(frame)));
  std::vector<std::jthread> readers;
  for (std::size_t reader = 0; reader < 4; ++reader) {
    readers.emplace_back([&, reader] {
      Bytes part(150'000);
      opened.read(part, reader * 1001, on_threads(3));
      EXPECT_TRUE(same_bytes(part, std::span(plain).subspan(reader * 1001, part.size())));
    });
  }
}

TEST(Frames, OnThreadsRunsWorkOnThatManyAtOnce) {
  std::atomic<int> arrived = 0;
  Event all_here;
  on_threads(3).run(3, [&] {
    if (++arrived == 3) all_here.set();
    EXPECT_TRUE(all_here.wait(Clock::now() + std::chrono::seconds(60)));
  });
  EXPECT_EQ(arrived, 3);
}

}  // namespace
}  // namespace memferry::testing
