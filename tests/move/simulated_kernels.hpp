// The 842 kernels compiled as C++, so that the sanitizers see their every access.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace memferry::testing {

// A step's lanes run one after another, in an order that changes, so a step whose lanes race gives wrong
// bytes. The arguments are the kernels' own.

void simulate_decode842(unsigned groups, std::span<const std::byte> input, std::span<const std::byte> tasks,
                        std::byte* output, std::byte* scratch, std::byte* verdicts);

void simulate_encode842(std::span<const std::byte> input, std::uint32_t chunk_size, std::byte* scratch,
                        std::byte* output, std::byte* table);

}  // namespace memferry::testing
