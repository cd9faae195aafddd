#include "codec/842/tuned.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>

#include "codec/842/bits.hpp"
#include "codec/842/format.hpp"
#include "codec/842/reference.hpp"
#include "codec/842/stepwise.hpp"

// The kernels want vectors of a known size, and wider ones than these would not pay for their compiling.
#define HWY_DISABLED_TARGETS (HWY_AVX3 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)

// Highway includes this file once more for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/842/tuned.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
#if HWY_TARGET == HWY_SCALAR
namespace memferry::x842::HWY_NAMESPACE {

std::uint32_t crc_of(std::span<const std::byte> bytes) { return reference::crc(bytes); }

void encode_chunks(std::span<Chunk842> chunks) {
  for (Chunk842& chunk : chunks) reference::encode(chunk);
}

void decode_chunks(std::span<Chunk842> chunks) {
  for (Chunk842& chunk : chunks) {
    chunk.size = 0;
    decode_rest(chunk, 0);
  }
}

}  // namespace memferry::x842::HWY_NAMESPACE
#else
// Each stands on those before it.
#include "codec/842/vectors-inl.hpp"

#include "codec/842/crc-inl.hpp"

#include "codec/842/decode-inl.hpp"
#include "codec/842/encode-inl.hpp"
#endif
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memferry::x842 {

HWY_EXPORT(crc_of);
HWY_EXPORT(encode_chunks);
HWY_EXPORT(decode_chunks);

std::uint32_t tuned::crc(std::span<const std::byte> bytes) noexcept {
  return HWY_DYNAMIC_DISPATCH(crc_of)(bytes);
}

void tuned::encode(std::span<Chunk842> chunks) { HWY_DYNAMIC_DISPATCH(encode_chunks)(chunks); }

void tuned::decode(std::span<Chunk842> chunks) noexcept { HWY_DYNAMIC_DISPATCH(decode_chunks)(chunks); }

}  // namespace memferry::x842
#endif
