// The CRC by carry-less multiplication. tuned.cpp includes it for each instruction set.
//
// Sixteen bytes are a polynomial. To move it on by n bits, multiply its two halves by x^n and x^(n + 64),
// modulo the CRC's polynomial. So any input folds into 16 bytes that have the same CRC.
namespace memferry::x842::HWY_NAMESPACE {

constexpr std::size_t kFoldBytes = 128;
constexpr Table kReversed{{15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0}};

constexpr uint64_t power_of_x(std::size_t exponent) {
  uint32_t rest = 1;
  for (std::size_t i = 0; i < exponent; ++i) rest = rest << 1 ^ (rest >> 31) * kPolynomial;
  return rest;
}

template <std::size_t kDistance>
HWY_INLINE Words factors() {
  alignas(16) static constexpr uint64_t kFactors[] = {power_of_x(8 * kDistance),
                                                      power_of_x(8 * kDistance + 64)};
  return hn::LoadDup128(kWords, kFactors);
}

template <bool kWide>
HWY_INLINE Words move_on(Words sum, Words by) {
#if HWY_TARGET == HWY_AVX2
  // Many CPUs multiply 32 bytes at once, which Highway does only with AVX-512.
  if constexpr (kWide) {
    Words low, high;
    asm("vpclmulqdq $0x00, %2, %1, %0" : "=x"(low.raw) : "x"(sum.raw), "x"(by.raw));
    asm("vpclmulqdq $0x11, %2, %1, %0" : "=x"(high.raw) : "x"(sum.raw), "x"(by.raw));
    return low ^ high;
  }
#endif
  return hn::CLMulLower(sum, by) ^ hn::CLMulUpper(sum, by);
}

HWY_INLINE Words load_polynomials(const std::byte* from) {
  return words(reorder(load_words(from), kReversed));
}

template <bool kWide>
uint32_t fold(std::span<const std::byte> input) {
  constexpr std::size_t kSums = kFoldBytes / sizeof(Words);
  // Zeros in front change nothing, and make the length round. The spare ones behind are never used.
  std::byte first[kFoldBytes + sizeof(Words)]{};
  const std::size_t odd = input.size() % kFoldBytes;
  std::copy_n(input.data(), odd, first + kFoldBytes - odd);

  Words sums[kSums];
  for (std::size_t i = 0; i < kSums; ++i) sums[i] = load_polynomials(first + i * sizeof(Words));
  const Words by = factors<kFoldBytes>();
  for (std::size_t at = odd; at < input.size(); at += kFoldBytes) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kSums; ++i) {
      sums[i] = move_on<kWide>(sums[i], by) ^ load_polynomials(input.data() + at + i * sizeof(Words));
    }
  }
  for (std::size_t i = 0; i < kSums; ++i) store_words(first + i * sizeof(Words), reorder(sums[i], kReversed));

  Words sum = load_polynomials(first);
  for (std::size_t at = 16; at < kFoldBytes; at += 16) {
    sum = move_on<kWide>(sum, factors<16>()) ^ load_polynomials(first + at);
  }
  store_words(first, reorder(sum, kReversed));
  return reference::crc({first, 16});
}

uint32_t crc_of(std::span<const std::byte> input) {
#if HWY_TARGET == HWY_AVX2
  if (__builtin_cpu_supports("vpclmulqdq")) return fold<true>(input);
#endif
  return fold<false>(input);
}

}  // namespace memferry::x842::HWY_NAMESPACE
