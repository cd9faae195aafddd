#include <algorithm>
#include <cstdint>
#include <cstring>

#include "move/cpu/kernels.hpp"

// Highway includes this file once more for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "move/cpu/non_temporal.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace memferry::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kLine = 64;
using Words = hn::CappedTag<std::uint64_t, kLine / 8>;

// The bytes before the first whole cache line.
std::size_t head_of(const std::byte* dst, std::size_t size) {
  return std::min(size, -reinterpret_cast<std::uintptr_t>(dst) % kLine);
}

HWY_INLINE void copy_line(std::byte* dst, const std::byte* src) {
  const Words words;
  for (std::size_t i = 0; i < kLine / 8; i += hn::Lanes(words)) {
    hn::Stream(hn::LoadU(words, reinterpret_cast<const std::uint64_t*>(src) + i), words,
               reinterpret_cast<std::uint64_t*>(dst) + i);
  }
}

void copy_lines(std::byte* dst, const std::byte* src, std::size_t size) {
  std::size_t at = head_of(dst, size);
  std::memcpy(dst, src, at);
  for (; at + kLine <= size; at += kLine) copy_line(dst + at, src + at);
  std::memcpy(dst + at, src + at, size - at);
  hwy::FlushStream();
}

void fill_lines(std::byte* dst, int value, std::size_t size) {
  alignas(kLine) std::byte line[kLine];
  std::memset(line, value, kLine);
  std::size_t at = head_of(dst, size);
  std::memset(dst, value, at);
  for (; at + kLine <= size; at += kLine) copy_line(dst + at, line);
  std::memset(dst + at, value, size - at);
  hwy::FlushStream();
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace memferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memferry {

HWY_EXPORT(copy_lines);
HWY_EXPORT(fill_lines);
HWY_EXPORT(target_name);

const char* non_temporal_instruction_set() noexcept { return HWY_DYNAMIC_DISPATCH(target_name)(); }

void copy_non_temporal(std::byte* dst, const std::byte* src, std::size_t size) noexcept {
  HWY_DYNAMIC_DISPATCH(copy_lines)(dst, src, size);
}

void fill_non_temporal(std::byte* dst, std::byte value, std::size_t size) noexcept {
  HWY_DYNAMIC_DISPATCH(fill_lines)(dst, static_cast<int>(value), size);
}

}  // namespace memferry
#endif
