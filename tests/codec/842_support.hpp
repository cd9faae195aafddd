// Data and streams for the tests of 842.
#pragma once

#include <utility>

#include "codec/842_trial.hpp"
#include "support/support.hpp"

namespace memferry::testing {

/// Data in which every template has its turn: pieces of each width come again from near and far.
inline Bytes matchable_bytes(std::size_t size, std::uint64_t seed) {
  Bytes bytes = random_bytes(size + 1024, seed);
  std::mt19937_64 random(seed);
  for (std::size_t at = 0; at < size; at += 2) {
    const std::size_t dice = random() % 64, width = dice < 24 ? 2 : dice < 36 ? 4 : 8;
    if (at % width != 0 || dice >= 52) continue;
    const std::size_t back = width * (1 + random() % ((width == 2 ? 600 : 2200) / width));
    if (dice < 44) {
      if (back <= at) std::memcpy(&bytes[at], &bytes[at - back], width);
    } else if (dice < 48 || at == 0) {
      std::memset(&bytes[at], 0, 8);
    } else {
      for (std::size_t left = random() % 32 == 0 ? random() % 120 : random() % 3; left != 0;
           --left, at += 8) {
        std::memcpy(&bytes[at], &bytes[at - 8], 8);
      }
      std::memcpy(&bytes[at], &bytes[at - 8], 8);
    }
    at += width - 2;
  }
  bytes.resize(size);
  return bytes;
}

/// A stream of these values, each with its number of bits. It has no padding.
inline Bytes stream_of(const std::vector<std::pair<std::uint64_t, unsigned>>& fields) {
  Bytes stream;
  std::size_t written = 0;
  for (auto [value, bits] : fields) {
    for (; bits != 0; ++written) {
      if (written % 8 == 0) stream.emplace_back();
      stream.back() |= static_cast<std::byte>((value >> --bits & 1) << (7 - written % 8));
    }
  }
  return stream;
}

inline Bytes packed_842(std::span<const std::byte> plain) {
  Bytes stream(bound842(plain.size()));
  stream.resize(encode842(stream, plain));
  return stream;
}

/// What the reference makes of a stream that holds at most `room` bytes.
inline Bytes unpacked_by_reference(std::span<const std::byte> stream, std::size_t room) {
  Bytes plain(room);
  Chunk842 chunk{.out = plain, .in = stream};
  x842::reference::decode(chunk);
  EXPECT_EQ(chunk.fault, Fault842::none);
  plain.resize(chunk.size);
  return plain;
}

}  // namespace memferry::testing
