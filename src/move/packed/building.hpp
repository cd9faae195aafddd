// Builds the kernel that a compressed transfer needs: the decoder if it goes to a device, else the encoder.
#pragma once

#include <atomic>

#include "move/device/backend.hpp"

namespace memferry::packed {

/// The first call for a device blocks for about a second.
[[nodiscard]] std::shared_ptr<const device::Kernel> kernel_for(const Transfer& transfer);

/// Builds it on a thread of its own, and sets the flag when that has ended.
/// If it fails, so will kernel_for(), which then gives the reason.
[[nodiscard]] std::shared_ptr<const std::atomic<bool>> build_kernel_for(const Transfer& transfer);

}  // namespace memferry::packed
