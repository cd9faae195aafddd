#pragma once

#include "move/device/backend.hpp"
#include "move/router.hpp"

namespace memferry::device {

/// Up to this size, a thread copies host bytes itself, and the caller of a copy spins for the device.
inline constexpr std::uint64_t kSmallCopy = 64 * KiB;

/// The devices at the ends of some transfers. Null stands for host memory or a file.
struct Ends {
  std::shared_ptr<Device> dst, src;
  bool operator==(const Ends&) const = default;
};

/// Copies through pinned stages: each is filled from the source and then drained to the destination, many at
/// once. `host` moves the bytes at an end that is no device. Calls `done` once, unless it throws.
void copy_staged(const Ends& ends, Batch work, detail::Router& host, Done done);

}  // namespace memferry::device
