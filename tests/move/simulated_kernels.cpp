#include "move/simulated_kernels.hpp"

#include <bit>

namespace memferry::testing {
namespace {

using u64 = std::uint64_t;

unsigned group = 0, order = 0;

#define KERNEL void
#define HELPER inline
#define GLOBAL
#define LOCAL
// Like local memory, it starts with what the last group left.
#define SHARED static
#define GROUP group
#define STEP(call)                                 \
  order = (5 * order + 3) % LANES;                 \
  for (unsigned turn = 0; turn < LANES; ++turn) {  \
    const unsigned lane = turn ^ order;            \
    call; /* NOLINT(bugprone-macro-parentheses) */ \
  }
#define GLOBAL_STEP STEP
#define ATOMIC_ADD(word, value) ((*(word) += (value)) - (value))
#define ATOMIC_MAX(word, value) (*(word) = *(word) < (value) ? (value) : *(word))
#define ATOMIC_OR(word, value) (*(word) |= (value))
#define LEADING_ZEROS(word) static_cast<unsigned>(std::countl_zero(word))

// clang-format off
#include "move/packed/kernels/dialect.h"
#include "move/packed/kernels/tasks.h"
#include "move/packed/kernels/format.h"
#include "move/packed/kernels/decode.h"
#include "move/packed/kernels/encode.h"
// clang-format on

u8* raw(const std::byte* bytes) { return reinterpret_cast<u8*>(const_cast<std::byte*>(bytes)); }

}  // namespace

void simulate_decode842(unsigned groups, std::span<const std::byte> input, std::span<const std::byte> tasks,
                        std::byte* output, std::byte* scratch, std::byte* verdicts) {
  for (group = 0; group < groups; ++group) {
    decode842(raw(input.data()), 0, raw(tasks.data()), 0, raw(output), 0, raw(scratch), 0, raw(verdicts), 0);
  }
}

void simulate_encode842(std::span<const std::byte> input, std::uint32_t chunk_size, std::byte* scratch,
                        std::byte* output, std::byte* table) {
  const auto total = static_cast<u32>(input.size());
  // Backwards, since a device may run them in any order.
  for (group = (total + chunk_size - 1) / chunk_size; group-- != 0;) {
    encode842(raw(input.data()), 0, total, chunk_size, raw(scratch), 0, raw(output), 0, raw(table), 0);
  }
}

}  // namespace memferry::testing
