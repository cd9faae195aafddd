#include <hwy/targets.h>

#include "codec/842/format.hpp"
#include "codec/842/tuned.hpp"
#include "codec/842_support.hpp"

namespace memferry::testing {
namespace {

using Fields = std::vector<std::pair<std::uint64_t, unsigned>>;

// Linux's encoder made each stream.
std::vector<std::pair<Bytes, Bytes>> linux_pairs() {
  std::vector<std::pair<Bytes, Bytes>> pairs;
  for (std::filesystem::path path : std::filesystem::directory_iterator(TESTS_DIR "/codec/842")) {
    if (path.extension() != ".842") continue;
    Bytes stream = read_file(path);
    pairs.emplace_back(read_file(path.replace_extension(".raw")), std::move(stream));
  }
  EXPECT_EQ(pairs.size(), 15U);
  return pairs;
}

// Decodes with the tuned codec, and checks that the reference agrees.
Fault842 fault_of(std::span<const std::byte> stream, std::size_t room) {
  Owned842 owned(stream, room);
  Chunk842 chunk = owned.chunk();
  decode842({&chunk, 1});
  EXPECT_STREQ(compare_with_reference(chunk), nullptr);
  return chunk.fault;
}

TEST(Reference842, AgreesWithLinux) {
  EXPECT_EQ(x842::reference::crc(std::as_bytes(std::span("123456789", 9))), 0x89A1897FU);
  for (const auto& [plain, stream] : linux_pairs()) {
    EXPECT_TRUE(same_bytes(unpacked_by_reference(stream, plain.size()), plain));
    if (plain.size() > 8192) continue;
    Owned842 owned(plain, stream.size());
    Chunk842 chunk = owned.chunk();
    x842::reference::encode(chunk);
    EXPECT_EQ(chunk.size, stream.size());
    EXPECT_TRUE(same_bytes(unpacked_by_reference(owned.out, plain.size()), plain));
  }
}

TEST(Errors842, NameTheCauseAndTheWayOut) {
  Bytes plain = random_bytes(100, 1), stream = packed_842(plain), small(99);
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "give it 120", [&] { (void)encode842(small, plain); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "more than 99 bytes", [&] { decode842(small, stream); }));
  EXPECT_TRUE(fails(ErrorKind::io, "stops before", [&] { decode842(plain, {}); }));
  stream[3] ^= std::byte{1};
  EXPECT_TRUE(fails(ErrorKind::io, "CRC; it is damaged", [&] { decode842(plain, stream); }));
}

// Runs once for each instruction set.
class Tuned842 : public ::testing::TestWithParam<std::int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(On, Tuned842, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST_P(Tuned842, HasTheCrcAtEveryLength) {
  const Bytes bytes = random_bytes(400, 2);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    const auto part = std::span(bytes).last(size);
    ASSERT_EQ(x842::tuned::crc(part), x842::reference::crc(part)) << size;
  }
}

TEST_P(Tuned842, ReadsLinuxAndPacksWithinTwoPercentOfIt) {
  for (const auto& [plain, stream] : linux_pairs()) {
    Bytes got(plain.size());
    EXPECT_EQ(decode842(got, stream), plain.size());
    EXPECT_TRUE(same_bytes(got, plain));
    if (plain.size() > 8192 && GetParam() == HWY_SCALAR) continue;
    const Bytes ours = packed_842(plain);
    EXPECT_LE(ours.size(), stream.size() * 102 / 100) << plain.size();
    EXPECT_TRUE(same_bytes(unpacked_by_reference(ours, plain.size()), plain));
  }
}

TEST_P(Tuned842, PacksZerosAndPeriodicDataAsTheHardwareDoes) {
  if (GetParam() == HWY_SCALAR) GTEST_SKIP() << "this is the reference encoder";
  Bytes plain(65536);
  EXPECT_LE(packed_842(plain).size(), plain.size() * 3 / 1000);
  for (std::size_t i = 0; i < plain.size(); ++i) plain[i] = static_cast<std::byte>(i);
  EXPECT_LE(packed_842(plain).size(), plain.size() * 210 / 1000);
}

TEST_P(Tuned842, UnlikeChunksInOneCallComeBackWhateverTheirNeighboursDo) {
  std::mt19937 random(3);
  std::vector<Owned842> packing, unpacking;
  for (std::size_t i = 0; i < 40; ++i) {
    const std::size_t size = i < 10 ? i : i < 20 ? 512 * (i % 3 + 1) + i - 16 : random() % 5000;
    const Bytes plain = i % 7 == 0 ? Bytes(size, static_cast<std::byte>(i)) : matchable_bytes(size, i);
    packing.emplace_back(plain, bound842(size));
  }
  std::vector<Chunk842> packed, unpacked;
  for (Owned842& owned : packing) packed.push_back(owned.chunk());
  encode842(packed);
  for (const Chunk842& chunk : packed) {
    const auto stream = chunk.out.first(chunk.size);
    EXPECT_TRUE(same_bytes(stream, packed_842(chunk.in))) << "a chunk's stream depends on the one before";
    EXPECT_TRUE(same_bytes(unpacked_by_reference(stream, chunk.in.size()), chunk.in));
    unpacking.emplace_back(stream, chunk.in.size());
    unpacking.emplace_back(stream.first(stream.size() / 2), chunk.in.size());
  }
  for (Owned842& owned : unpacking) unpacked.push_back(owned.chunk());
  decode842(unpacked);
  for (std::size_t i = 0; i < packed.size(); ++i) {
    EXPECT_TRUE(same_bytes(unpacked[2 * i].out.first(unpacked[2 * i].size), packed[i].in)) << i;
    EXPECT_EQ(unpacked[2 * i].fault, Fault842::none);
    EXPECT_EQ(unpacked[2 * i + 1].fault, Fault842::truncated);
  }
}

TEST_P(Tuned842, CountsPastSixteenBits) {
  if (GetParam() == HWY_SCALAR) GTEST_SKIP() << "it has no narrow counters";
  const Bytes plain = matchable_bytes(140'003, 4);
  Bytes got(plain.size());
  EXPECT_EQ(decode842(got, packed_842(plain)), plain.size());
  EXPECT_TRUE(same_bytes(got, plain));
}

TEST_P(Tuned842, NeedsExactlyTheRoomThatItUses) {
  for (const std::size_t size : {0, 1, 7, 8, 15, 39, 47, 512, 1031}) {
    const Bytes plain = random_bytes(size, size), stream = packed_842(plain);
    EXPECT_GE(stream.size() + 16, bound842(size));
    for (const std::size_t room : {std::size_t{0}, stream.size() / 2, stream.size() - 1, stream.size()}) {
      Owned842 owned(plain, room);
      Chunk842 chunk = owned.chunk();
      encode842({&chunk, 1});
      EXPECT_EQ(chunk.fault, room == stream.size() ? Fault842::none : Fault842::no_room);
      EXPECT_EQ(chunk.size, room == stream.size() ? room : 0);
    }
    EXPECT_EQ(fault_of(stream, size), Fault842::none);
    EXPECT_EQ(fault_of(stream, size / 2), size == 0 ? Fault842::none : Fault842::no_room);
  }
}

TEST_P(Tuned842, RejectsWhatLinuxRejects) {
  // Literals follow, so that the fault lies where the fast passes run.
  const auto fault_after = [](unsigned words, const Fields& operation) {
    Fields fields;
    for (unsigned i = 0; i < words + 40; ++i) {
      if (i == words) fields.insert(fields.end(), operation.begin(), operation.end());
      fields.insert(fields.end(), {{0, 5}, {i + 1, 64}});
    }
    fields.insert(fields.end(), {{x842::kEnd, 5}, {1, 32}});
    return fault_of(stream_of(fields), 4096);
  };
  EXPECT_EQ(fault_after(9, {{26, 5}}), Fault842::bad_template);
  EXPECT_EQ(fault_after(9, {{31, 5}}), Fault842::bad_template);
  EXPECT_EQ(fault_after(9, {{x842::kShort, 5}, {0, 3}}), Fault842::bad_template);
  EXPECT_EQ(fault_after(0, {{x842::kRepeat, 5}, {63, 6}}), Fault842::bad_index);
  EXPECT_EQ(fault_after(0, {{x842::kShort, 5}, {7, 3}, {0, 56}, {x842::kRepeat, 5}, {0, 6}}),
            Fault842::bad_index);
  // The last slot that is filled passes as far as the CRC, and the next does not.
  for (const unsigned words : {1, 63, 255}) {
    for (const unsigned beyond : {0, 1}) {
      const Fault842 want = beyond != 0 ? Fault842::bad_index : Fault842::bad_crc;
      EXPECT_EQ(fault_after(words, {{25, 5}, {words - 1 + beyond, 8}}), want);
      EXPECT_EQ(fault_after(words, {{4, 5}, {0, 32}, {2 * words - 1 + beyond, 9}}), want);
      if (words < 64) {
        EXPECT_EQ(fault_after(words, {{1, 5}, {0, 48}, {4 * words - 1 + beyond, 8}}), want);
      }
    }
  }
}

TEST_P(Tuned842, TakesShortDataInMidStreamAndNeedsNoPadding) {
  // After 11 bytes an index still sees only 8, but by the template's last index it sees 16.
  const auto want = std::as_bytes(std::span("abcdefghXYZghabcdXY", 19));
  const Bytes stream = stream_of({{0, 5},
                                  {0x6162636465666768, 64},
                                  {x842::kShort, 5},
                                  {3, 3},
                                  {0x58595A, 24},
                                  {18, 5},
                                  {3, 8},
                                  {0, 8},
                                  {1, 8},
                                  {4, 8},
                                  {x842::kEnd, 5},
                                  {x842::reference::crc(want), 32}});
  Bytes got(want.size());
  EXPECT_EQ(decode842(got, stream), want.size());
  EXPECT_TRUE(same_bytes(got, want));
  for (std::size_t size = 0; size < stream.size(); ++size) {
    EXPECT_EQ(fault_of(std::span(stream).first(size), 64), Fault842::truncated);
  }
}

TEST_P(Tuned842, SurvivesASeededRunOfTheFuzzer) {
  std::mt19937 random(5);
  const Bytes sound = packed_842(matchable_bytes(2600, 5));
  for (int round = 0; round < 40; ++round) {
    Bytes input = sound;
    for (int flips = round % 4; flips != 0; --flips) {
      input[random() % input.size()] ^= static_cast<std::byte>(1 << random() % 8);
    }
    input.push_back(static_cast<std::byte>(random()));
    ASSERT_STREQ(try_842(input), nullptr) << round;
  }
}

}  // namespace
}  // namespace memferry::testing
