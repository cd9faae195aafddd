#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "memferry/memory/region.hpp"

namespace memferry {

/// How many of `bytes` lie at each place, by the kernel's word. Pages not yet touched lie nowhere.
/// Throws ErrorKind::unavailable on a machine of several nodes that forbids move_pages.
[[nodiscard]] std::map<std::string, std::uint64_t> where(std::span<const std::byte> bytes);

/// The same for a region, which may lie in a file or on a device.
[[nodiscard]] std::map<std::string, std::uint64_t> where(const Region& region);

/// The place where `bytes` seem to lie, judged by a few pages. If those differ or are absent, it is that of
/// the Buffer that they are part of, or else host_place().
[[nodiscard]] const Place& place_of(std::span<const std::byte> bytes);

/// The place of `region`, looked up as above if it names none, or if migrate() may have changed it.
[[nodiscard]] const Place& place_of(const Region& region);

/// Why buffers cannot be bound to a node here, or nothing if they can.
[[nodiscard]] std::optional<std::string> why_no_placement();

}  // namespace memferry
