// Every thread's Share of every heap.
#pragma once

#include <cstdint>

#include "memferry/memory/detail/heaps.hpp"
#include "memory/heap_lock.hpp"

namespace memferry {

/// The calling thread's share, or null if it has none and there is no memory to make one.
/// Its credit goes back to the heap when the thread ends.
[[nodiscard]] detail::Share* own_share(detail::HeapNumber heap) noexcept;

[[nodiscard]] std::uint64_t credit_on_loan(detail::HeapNumber heap, const HeapLock&) noexcept;

/// Requires that the heap has no live block and no arena.
void cancel_credit(detail::HeapNumber heap, const HeapLock&) noexcept;

}  // namespace memferry
