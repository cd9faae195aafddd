// Loads and stores at any alignment.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace memferry::x842 {

static_assert(std::endian::native == std::endian::little);

template <class T>
[[nodiscard, gnu::always_inline]] inline T load(const void* from) noexcept {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] inline void store(void* to, T value) noexcept {
  std::memcpy(to, &value, sizeof value);
}

/// 64 bits of a stream, the first at the top.
[[nodiscard, gnu::always_inline]] inline std::uint64_t load_bits(const void* from) noexcept {
  return __builtin_bswap64(load<std::uint64_t>(from));
}

[[gnu::always_inline]] inline void store_bits(void* to, std::uint64_t bits) noexcept {
  store(to, __builtin_bswap64(bits));
}

}  // namespace memferry::x842
