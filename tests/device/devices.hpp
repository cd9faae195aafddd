// The tests in this folder run on the place in $TEST_DEVICE, all in one process, since a driver is slow to
// start. Those named CudaStandIn need the stand-in driver as well.
#pragma once

#include "memferry/move/device.hpp"
#include "move/conformance.hpp"

namespace memferry::testing {

[[nodiscard]] std::string device_name();
[[nodiscard]] inline const Place& the_device() { return find_place(device_name()); }

/// These two call the driver themselves.
[[nodiscard]] Region put_on(const Place& device, const Bytes& bytes);
[[nodiscard]] Bytes fetch(const Region& region);

/// A queue such as a program would have, in the context of a region.
class ProgramQueue {
 public:
  [[nodiscard]] static std::unique_ptr<ProgramQueue> beside(const Region& region);
  virtual ~ProgramQueue() = default;

  [[nodiscard]] virtual DeviceQueue handle() const = 0;

  /// Later work waits until open(). Call that before the queue is destroyed.
  virtual void close() = 0;
  virtual void open() = 0;

  virtual void fill(const Region& region, std::byte value) = 0;
  virtual void finish() = 0;
};

/// The back ends' halves of the above.
struct Backdoor {
  void (*write)(const NativeMemory& dst, const Bytes& bytes);
  void (*read)(Bytes& bytes, const NativeMemory& src);
  std::unique_ptr<ProgramQueue> (*queue)(const NativeContext& context);
};
extern const Backdoor kOpenclBackdoor, kCudaBackdoor;

class Device : public ::testing::Test {
 protected:
  void SetUp() override;
};

/// Whether `holds` comes true within some seconds.
[[nodiscard]] bool eventually(const std::function<bool()>& holds);

[[nodiscard]] inline bool still_waits(const Ticket& ticket) {
  return !ticket.wait(Clock::now() + std::chrono::milliseconds(20));
}

}  // namespace memferry::testing
