// The loops that copy between addresses.
#pragma once

#include <cstddef>

#include "memferry/move/layout.hpp"

namespace memferry {

/// As memcpy and memset, with stores that bypass the cache. They are visible to others on return.
void copy_non_temporal(std::byte* dst, const std::byte* src, std::size_t size) noexcept;
void fill_non_temporal(std::byte* dst, std::byte value, std::size_t size) noexcept;

/// The instruction set that those two use on this CPU, such as "AVX2".
[[nodiscard]] const char* non_temporal_instruction_set() noexcept;

/// Copies `part` of the bytes of `layout`. `dst` and `src` are the arrays' first elements.
void copy_strided(const Layout& layout, std::byte* dst, const std::byte* src, Extent part) noexcept;

}  // namespace memferry
