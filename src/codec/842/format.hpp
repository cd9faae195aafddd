// The facts of the 842 stream, which docs/842.md sets out.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace memferry::x842 {

inline constexpr unsigned kWord = 8;  // The bytes that a template writes.
inline constexpr unsigned kCodeBits = 5;
inline constexpr unsigned kRepeatBits = 6;
inline constexpr unsigned kShortBits = 3;
inline constexpr unsigned kCrcBits = 32;
inline constexpr unsigned kMostRepeats = 1U << kRepeatBits;
inline constexpr std::uint32_t kPolynomial = 0x04C11DB7;

// The codes below kTemplates are templates.
enum Code : unsigned { kWholeWord = 25, kTemplates = 26, kRepeat = 27, kZeros = 28, kShort = 29, kEnd = 30 };

/// One part of a template, which writes `bytes` bytes. It is an index or else those bytes themselves.
struct Field {
  unsigned bytes = 0;
  unsigned bits = 0;
  bool is_index = false;

  /// How far back an index reaches.
  [[nodiscard]] constexpr unsigned ring() const { return bytes << bits; }
};

inline constexpr Field kD2{2, 16, false};
inline constexpr Field kI2{2, 8, true};
inline constexpr Field kI4{4, 9, true};
inline constexpr Field kI8{8, 8, true};

/// The fields of a template in order, with literals cut into pairs. Those left over are empty.
[[nodiscard]] constexpr std::array<Field, 4> fields_of(unsigned code) {
  if (code == kWholeWord) return {kI8};
  std::array<Field, 4> fields{};
  std::size_t count = 0;
  for (const unsigned half : {code / 5, code % 5}) {
    if (half == 4) {
      fields[count++] = kI4;
    } else {
      fields[count++] = (half & 2) != 0 ? kI2 : kD2;
      fields[count++] = (half & 1) != 0 ? kI2 : kD2;
    }
  }
  return fields;
}

/// The length of a template with its code.
[[nodiscard]] constexpr unsigned bits_of(unsigned code) {
  unsigned bits = kCodeBits;
  for (const Field field : fields_of(code)) bits += field.bits;
  return bits;
}

}  // namespace memferry::x842
