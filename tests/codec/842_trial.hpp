// What the fuzzer does with each input. A test does the same with seeded inputs.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "codec/842/nx_header.hpp"
#include "codec/842/reference.hpp"

namespace memferry::testing {

/// A chunk whose ends are allocations of exactly their size, so that ASan sees any step outside.
struct Owned842 {
  Owned842(std::span<const std::byte> input, std::size_t room, std::byte filler = {})
      : in(input.begin(), input.end()), out(room, filler) {}

  Chunk842 chunk() { return {.out = out, .in = in}; }

  std::vector<std::byte> in, out;
};

inline const char* compare_with_reference(const Chunk842& got) {
  if (got.size > got.out.size()) return "the output is longer than its room";
  if (x842::has_nx_header(got.in)) return nullptr;
  Owned842 over_zeros(got.in, got.out.size());
  Chunk842 want = over_zeros.chunk();
  x842::reference::decode(want);
  if (got.fault != want.fault) return "the faults differ";
  if (got.size != want.size) return "the sizes differ";
  std::size_t written = want.size;
  if (want.fault == Fault842::bad_crc) {
    // Few made-up streams have the right CRC. What they wrote is what two backgrounds have in common.
    Owned842 over_ones(got.in, got.out.size(), std::byte{0xFF});
    Chunk842 again = over_ones.chunk();
    x842::reference::decode(again);
    written = std::ranges::mismatch(over_zeros.out, over_ones.out).in1 - over_zeros.out.begin();
  }
  return written == 0 || std::memcmp(got.out.data(), want.out.data(), written) == 0 ? nullptr
                                                                                    : "the bytes differ";
}

/// Decodes `input`, whole and cut, into rooms of several sizes, and then packs and unpacks it.
/// Returns what went wrong, or null.
inline const char* try_842(std::span<const std::byte> input) {
  const std::size_t pick = input.empty() ? 0 : std::to_integer<std::size_t>(input.back());
  std::array owned{Owned842(input, 8192), Owned842(input.first(input.size() * pick / 256), 8192),
                   Owned842(input, pick * 13), Owned842(input.subspan(input.size() * pick / 256), 4096),
                   Owned842(input, input.size() + pick)};
  std::vector<Chunk842> chunks;
  for (std::size_t i = 0; i <= pick % owned.size(); ++i) chunks.push_back(owned[i].chunk());
  decode842(chunks);
  for (const Chunk842& chunk : chunks) {
    if (const char* failure = compare_with_reference(chunk)) return failure;
  }

  std::vector<std::byte> stream(bound842(input.size())), plain(input.size());
  stream.resize(encode842(stream, owned[0].in));
  const bool survives = decode842(plain, stream) == input.size() && plain == owned[0].in;
  return survives ? nullptr : "the input did not survive packing";
}

}  // namespace memferry::testing
