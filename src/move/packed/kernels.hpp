// The host's side of the 842 kernels, which lie in kernels/.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace memferry::packed {

using u32 = std::uint32_t;
using u64 = std::uint64_t;
#include "move/packed/kernels/tasks.h"

/// The work-items or threads that share a chunk.
inline constexpr unsigned kLanes = 32;

/// Each is both OpenCL C and CUDA C++. Their kernels are "decode842" and "encode842".
[[nodiscard]] const std::string& decoder_source();
[[nodiscard]] const std::string& encoder_source();

/// A verdict of the decoder other than DECODED, in words.
[[nodiscard]] std::string_view describe_verdict(u32 verdict) noexcept;

}  // namespace memferry::packed
