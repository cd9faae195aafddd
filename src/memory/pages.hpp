// The one home of the system calls on pages, so each refusal is handled once.
#pragma once

#include <cstddef>
#include <span>

#include "memferry/base/size.hpp"
#include "memferry/topology/place.hpp"

namespace memferry {

inline constexpr std::uint64_t kHugePage = 2 * MiB;

/// The machine's one place, or null if it has several.
[[nodiscard]] const Place* only_node();

/// Makes those of `pages` that are touched from now on prefer the node of `place`. Returns an errno value.
[[nodiscard]] int prefer_place(std::span<std::byte> pages, const Place& place);

/// The same for nodes in ascending order, which take the pages in turn.
[[nodiscard]] int prefer_places(std::span<std::byte> pages, std::span<const Place* const> places);

/// Whether `places` is the local node, which fresh pages reach even where mbind is forbidden.
[[nodiscard]] bool first_touch_serves(std::span<const Place* const> places);

/// As mmap of private anonymous pages, at a multiple of `alignment` if they are at least that many. Empty,
/// with errno set, if it fails.
[[nodiscard]] std::span<std::byte> map_aligned(std::size_t size, int protection, int flags,
                                               std::size_t alignment = kHugePage) noexcept;

/// Fresh anonymous pages that prefer the node of `place`. `size` is a multiple of the page size.
[[nodiscard]] std::span<std::byte> map_pages(const Place& place, std::size_t size);
void unmap_pages(std::span<const std::byte> pages) noexcept;

/// The whole pages that hold `bytes`.
[[nodiscard]] std::span<std::byte> pages_around(std::span<const std::byte> bytes,
                                                std::size_t page = page_size()) noexcept;

/// Faults `bytes` in without changing them. Returns an errno value where a store or load would have
/// killed the process, else 0. Before Linux 5.14 it does nothing and returns EINVAL.
[[nodiscard]] int populate_for_writing(std::span<const std::byte> bytes) noexcept;
[[nodiscard]] int populate_for_reading(std::span<const std::byte> bytes) noexcept;

/// Whether the page at `address` is in memory.
[[nodiscard]] bool page_in_memory(const std::byte* address) noexcept;

/// Bits of a page's state, from the kernel's pagemap.rst.
inline constexpr std::uint64_t kPagePresent = 1ULL << 63, kPageSwapped = 1ULL << 62, kPageOfFile = 1ULL << 61,
                               kPageMappedOnce = 1ULL << 56;

/// Whether `holds` for the state of each page of `bytes`. False if the states cannot be read.
[[nodiscard]] bool all_pages(std::span<const std::byte> bytes, bool (*holds)(std::uint64_t state));

}  // namespace memferry
