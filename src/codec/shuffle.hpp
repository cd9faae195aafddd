// The byte shuffle that Packing::shuffle describes. Each function writes as many bytes as `from` has.
#pragma once

#include <cstddef>
#include <span>

namespace memferry::framing {

void shuffle(std::byte* to, std::span<const std::byte> from, unsigned width) noexcept;
void unshuffle(std::byte* to, std::span<const std::byte> from, unsigned width) noexcept;

}  // namespace memferry::framing
