// A leg is some MiB of a copy that cross a device's link compressed. Each call returns at once.
#pragma once

#include "move/device/backend.hpp"
#include "move/packed/workers.hpp"

namespace memferry::packed {

struct Leg {
  Transfer transfer;
  std::shared_ptr<device::Device> device;
  Errand errand;
  unsigned threads = 0;  ///< For the host's share of the work. 0: all.

  /// Copies between host memory and the device, as they are.
  std::function<void(std::vector<Transfer>, const Done&)> cross;

  /// Set before it ends well: the bytes that crossed.
  std::uint64_t crossed = 0;
};

/// From a packed place. Chunks of a codec that the device lacks are decoded first.
void send_packed(const std::shared_ptr<Leg>& leg, const Done& done);

/// From host memory, encoded here.
void encode_and_send(const std::shared_ptr<Leg>& leg, const Done& done);

/// Encoded on the device. It is decoded into host memory, and stays as it is at "packed".
void receive_encoded(const std::shared_ptr<Leg>& leg, const Done& done);

}  // namespace memferry::packed
