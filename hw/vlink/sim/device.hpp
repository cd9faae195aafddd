// The routing device as the cores reach it: the real one behind the interconnect, or the ideal one.
#pragma once

#include <memory>

#include "parameters.hpp"

namespace memferry::vlink::sim {

struct Chip;
class Thread;

class Device {
 public:
  virtual ~Device() = default;

  /// The thread waits for the answer, and cannot be preempted meanwhile.
  virtual Answer send(Thread& from, const Packet& packet) = 0;

  /// For the operating system, whose calls take no time. It never answers `busy`.
  virtual Answer command(const Packet& packet) = 0;

  [[nodiscard]] static std::unique_ptr<Device> real(Chip& chip);

  /// With no latency and no limit.
  [[nodiscard]] static std::unique_ptr<Device> ideal(Chip& chip);
};

}  // namespace memferry::vlink::sim
