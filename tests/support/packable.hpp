#pragma once

#include "support/support.hpp"

namespace memferry::testing {

/// 64-bit keys that rise in short runs, which 842 packs to about a fifth.
__attribute__((no_sanitize("address", "thread", "undefined"))) inline Bytes packable_bytes(
    std::size_t size, std::uint64_t seed) {
  Bytes bytes = random_bytes(size + 8, seed);
  auto* words = reinterpret_cast<std::uint64_t*>(bytes.data());
  for (std::uint64_t i = 0, key = seed << 20; i <= size / 8; ++i) words[i] = key += words[i] % 4 == 0 ? 1 : 0;
  bytes.resize(size);
  return bytes;
}

/// Stretches that shrink and stretches that do not.
inline Bytes mixed_bytes(std::size_t size, std::uint64_t seed) {
  Bytes bytes = packable_bytes(size, seed);
  const Bytes noise = random_bytes(150'000, seed);
  for (std::size_t at = 100'000; at < size; at += 700'000) {
    std::memcpy(&bytes[at], noise.data(), std::min(noise.size(), size - at));
  }
  return bytes;
}

}  // namespace memferry::testing
