// The tuned codec, on the best instruction set that the CPU has.
#pragma once

#include "memferry/codec/842.hpp"

namespace memferry::x842::tuned {

[[nodiscard]] std::uint32_t crc(std::span<const std::byte> bytes) noexcept;

/// Every instruction set makes the same stream, but for one with no vectors, which uses the reference.
void encode(std::span<Chunk842> chunks);

/// Gives the same bytes or the same fault as the reference.
void decode(std::span<Chunk842> chunks) noexcept;

}  // namespace memferry::x842::tuned
