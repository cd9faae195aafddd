#include "codec/shuffle.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace memferry::framing {
namespace {

// Every x86-64 and AArch64 CPU has vectors of this size, and interleaves two in one instruction.
using Lanes = std::uint8_t __attribute__((vector_size(16)));
constexpr std::size_t kLanes = sizeof(Lanes);

// Interleaves the first half of the bytes with the second, which rotates the bits of each byte's position
// left by one. A transposition is such a rotation, by the number of bits in the length of a column.
template <std::size_t kWidth>
[[gnu::always_inline]] inline void riffle(std::array<Lanes, kWidth>& block, unsigned times) {
#pragma GCC unroll 4
  for (unsigned time = 0; time < times; ++time) {
    const std::array<Lanes, kWidth> old = block;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kWidth / 2; ++i) {
      const Lanes a = old[i], b = old[i + kWidth / 2];
      block[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      block[2 * i + 1] =
          __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
  }
}

// Returns how many of the `count` items it did.
template <bool kApart, std::size_t kWidth>
std::size_t regroup_by_vectors(std::byte* to, const std::byte* from, std::size_t count) {
  std::size_t item = 0;
  for (; item + kLanes <= count; item += kLanes) {
    const auto position = [&](bool apart, std::size_t i) {
      return apart ? i * count + item : item * kWidth + i * kLanes;
    };
    std::array<Lanes, kWidth> block;
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kWidth; ++i) std::memcpy(&block[i], from + position(!kApart, i), kLanes);
    riffle(block, __builtin_ctz(kApart ? kLanes : kWidth));
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kWidth; ++i) std::memcpy(to + position(kApart, i), &block[i], kLanes);
  }
  return item;
}

template <bool kApart>
void regroup(std::byte* to, std::span<const std::byte> from, std::size_t width) {
  const std::size_t count = from.size() / width;
  const std::size_t done = width == 2    ? regroup_by_vectors<kApart, 2>(to, from.data(), count)
                           : width == 4  ? regroup_by_vectors<kApart, 4>(to, from.data(), count)
                           : width == 8  ? regroup_by_vectors<kApart, 8>(to, from.data(), count)
                           : width == 16 ? regroup_by_vectors<kApart, 16>(to, from.data(), count)
                                         : 0;
  for (std::size_t byte = 0; byte < width; ++byte) {
    for (std::size_t item = done; item < count; ++item) {
      const std::size_t together = item * width + byte, apart = byte * count + item;
      to[kApart ? apart : together] = from[kApart ? together : apart];
    }
  }
  std::ranges::copy(from.subspan(count * width), to + count * width);
}

}  // namespace

void shuffle(std::byte* to, std::span<const std::byte> from, unsigned width) noexcept {
  regroup<true>(to, from, width);
}

void unshuffle(std::byte* to, std::span<const std::byte> from, unsigned width) noexcept {
  regroup<false>(to, from, width);
}

}  // namespace memferry::framing
