// Decoding an operation at a time, with every check. The tuned decoder leaves to it the end of each stream
// and all that is odd or wrong.
#pragma once

#include "memferry/codec/842.hpp"

namespace memferry::x842 {

/// Decodes to the end from `bit` of the input, where `chunk.size` bytes of the output are already right.
void decode_rest(Chunk842& chunk, std::uint64_t bit) noexcept;

}  // namespace memferry::x842
