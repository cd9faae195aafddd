#pragma once

#include <atomic>
#include <cstdint>

namespace memferry::detail {

extern std::atomic<std::uint32_t> forks;

/// Rises by one in the child of each fork.
[[nodiscard]] inline std::uint32_t fork_count() noexcept { return forks.load(std::memory_order_relaxed); }

}  // namespace memferry::detail
