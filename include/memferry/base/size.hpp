#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace memferry {

inline constexpr std::uint64_t KiB = 1024;
inline constexpr std::uint64_t MiB = 1024 * KiB;
inline constexpr std::uint64_t GiB = 1024 * MiB;

/// Reads "4096", "1.5 GiB", "256MB" or "64k", in either case. kB, MB, GB and TB are powers of 1000;
/// KiB to TiB and the bare letters are powers of 1024. Throws for anything else, and from 2^63 up.
[[nodiscard]] std::uint64_t parse_size(std::string_view text);

/// A size for people, such as "512 B" or "1.5 GiB".
[[nodiscard]] std::string format_size(std::uint64_t bytes);

[[nodiscard]] std::size_t page_size() noexcept;

[[nodiscard]] constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit) noexcept {
  return value - value % unit;
}

[[nodiscard]] constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) noexcept {
  return round_down(value + unit - 1, unit);
}

}  // namespace memferry
