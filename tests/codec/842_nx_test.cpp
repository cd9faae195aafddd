#include <thread>

#include "codec/842/nx.hpp"
#include "codec/842_nx_device.hpp"
#include "codec/chunks.hpp"

namespace memferry::testing {
namespace {

// Packs chunks of these sizes from odd addresses, checks that the streams are bare, and unpacks them.
void round_trip_by(x842::NxOrCpu& codec, const std::vector<std::size_t>& sizes) {
  const Bytes source = matchable_bytes(std::ranges::max(sizes) + 8 * sizes.size(), 6);
  std::vector<Bytes> streams, plains;
  std::vector<Chunk842> packed, unpacked;
  for (const std::size_t size : sizes) {
    const auto plain = std::span(source).subspan(8 * packed.size(), size);
    packed.push_back({.out = std::span(streams.emplace_back(bound842(size) + 1)).subspan(1), .in = plain});
  }
  codec.encode(packed);
  for (const Chunk842& chunk : packed) {
    EXPECT_TRUE(same_bytes(unpacked_by_reference(chunk.out.first(chunk.size), chunk.in.size()), chunk.in));
    unpacked.push_back({.out = plains.emplace_back(chunk.in.size()), .in = chunk.out.first(chunk.size)});
  }
  codec.decode(unpacked);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    EXPECT_EQ(unpacked[i].fault, Fault842::none);
    EXPECT_TRUE(same_bytes(unpacked[i].out.first(unpacked[i].size), packed[i].in));
  }
}

TEST(Nx, TakesSixtyFourChunksInASystemCallAndKeepsItsSession) {
  NxDevice device;
  x842::NxOrCpu codec(device);
  round_trip_by(codec, std::vector<std::size_t>(70, 200));
  EXPECT_EQ(device.chunks, 140U);
  EXPECT_EQ(device.runs, 4U);
  EXPECT_EQ(device.opened, 1U);
  EXPECT_EQ(device.headers, 0U);
}

TEST(Nx, LeavesToTheCpuWhatBreaksItsRules) {
  NxDevice device;
  x842::NxOrCpu codec(device);
  round_trip_by(codec, {0, 5, 8, 1001, 65536, 65544});
  EXPECT_EQ(device.headers, 0U);
  EXPECT_GE(device.chunks, 4U);
}

TEST(Nx, MakesBareStreamsOnAUnitWithALowerLimitAndLearnsIt) {
  NxDevice device;
  device.limit = 4096;
  x842::NxOrCpu codec(device);
  round_trip_by(codec, {4096, 12000});
  EXPECT_EQ(device.headers, 2U);
  device.chunks = device.headers = 0;
  round_trip_by(codec, {4096, 12000});
  EXPECT_EQ(device.headers, 0U);
  EXPECT_EQ(device.chunks, 2U);
}

TEST(Nx, IsUsedOnlyIfItIsHardware) {
  for (const auto module : {NxDevice::Module::absent, NxDevice::Module::stock, NxDevice::Module::software}) {
    NxDevice device;
    device.module = module;
    x842::NxOrCpu codec(device);
    round_trip_by(codec, {800});
    EXPECT_EQ(device.runs, 0U);
    EXPECT_LE(device.opened, 1U);
  }
}

TEST(Nx, AFailingUnitCostsOnlySpeed) {
  NxDevice device;
  device.failure = EBUSY;
  x842::NxOrCpu codec(device);
  round_trip_by(codec, {800, 1600});
  EXPECT_EQ(device.runs, 2U);
}

TEST(Nx, EachChunkKeepsItsOwnFault) {
  NxDevice device;
  x842::NxOrCpu codec(device);
  const Bytes plain = random_bytes(800, 7), stream = packed_842(plain);
  Owned842 sound(stream, 800), cramped(stream, 799), damaged(stream, 800);
  damaged.in[2] ^= std::byte{4};
  std::vector chunks{cramped.chunk(), damaged.chunk(), sound.chunk()};
  codec.decode(chunks);
  EXPECT_EQ(chunks[0].fault, Fault842::no_room);
  EXPECT_EQ(chunks[1].fault, Fault842::bad_crc);
  EXPECT_EQ(chunks[2].fault, Fault842::none);
  EXPECT_TRUE(same_bytes(sound.out, plain));
}

TEST(Nx, ThreadsShareItsSessions) {
  NxDevice device;
  x842::NxOrCpu codec(device);
  {
    std::array<std::jthread, 3> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int round = 0; round < 10; ++round) round_trip_by(codec, {256, 512});
      });
    }
  }
  EXPECT_EQ(device.chunks, 120U);
  EXPECT_LE(device.opened, 3U);
}

TEST(NxHeader, IsReadOnAnyMachine) {
  for (const std::size_t size : {1, 8, 1021, 1024, 3003}) {
    const Bytes plain = matchable_bytes(size, size), input = with_nx_header(plain, 1024);
    Bytes got(size), small(size - 1);
    EXPECT_EQ(decode842(got, input), size);
    EXPECT_TRUE(same_bytes(got, plain));
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "more than", [&] { decode842(small, input); }));
  }
}

TEST(NxHeader, IsNoChunkOfAFrame) {
  Bytes plain(1024);
  const Bytes stored = with_nx_header(plain, 1024);
  const Packing packing{Method::ibm842, 0, 1024, static_cast<std::uint32_t>(stored.size()),
                        framing::checksum_of(Method::ibm842, stored)};
  const Decoding chunk{packing, stored, plain};
  EXPECT_TRUE(fails(ErrorKind::io, "not a bare 842 stream", [&] { decode({&chunk, 1}); }));
}

TEST(NxHeader, IsNotBelieved) {
  const Bytes sound = with_nx_header(matchable_bytes(1500, 8), 1024);
  const auto fault_of_input = [](std::span<const std::byte> input) {
    Owned842 owned(input, 1500);
    Chunk842 chunk = owned.chunk();
    decode842({&chunk, 1});
    EXPECT_EQ(chunk.size, 0U);
    return chunk.fault;
  };
  for (std::size_t size = 2; size < sound.size(); size += 1 + size / 8) {
    EXPECT_EQ(fault_of_input(std::span(sound).first(size)), Fault842::bad_header) << size;
  }
  // Byte 3 is part of `ignore`, which nothing can check.
  for (std::size_t at = 2; at < 25; at += at == 2 ? 2 : 1) {
    Bytes input = sound;
    input[at] ^= std::byte{0x40};
    EXPECT_NE(fault_of_input(input), Fault842::none) << at;
  }
}

}  // namespace
}  // namespace memferry::testing
