// The plain codec, written to be read. Tests compare the tuned one against it.
#pragma once

#include "memferry/codec/842.hpp"

namespace memferry::x842::reference {

[[nodiscard]] std::uint32_t crc(std::span<const std::byte> bytes) noexcept;

/// Finds every match, and so makes a stream as long as Linux does.
void encode(Chunk842& chunk);

void decode(Chunk842& chunk) noexcept;

}  // namespace memferry::x842::reference
