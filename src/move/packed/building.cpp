#include "move/packed/building.hpp"

#include <unistd.h>

#include "move/device/driver.hpp"
#include "move/packed/kernels.hpp"
#include "move/packed/workers.hpp"

namespace memferry::packed {
namespace {

// A compiler that hangs must not keep the process from ending.
constexpr auto kLongestBuild = std::chrono::seconds(20);

struct Builds {
  ParkWord under_way{0};
  std::atomic<bool> closed{false};
};
PerProcess<Builds> builds;

struct Building {
  Building() { ++builds.get().under_way; }
  Building(const Building&) = delete;
  Building& operator=(const Building&) = delete;
  ~Building() {
    if (--builds.get().under_way == 0 && builds.get().closed) wake(builds.get().under_way);
  }
};

// NVRTC registers exit handlers as it compiles, and crashes if they run before it ends. Only the destructors
// of the exiting thread's own variables run before those.
struct FinishBuildsAtExit {
  ~FinishBuildsAtExit() {
    if (gettid() != getpid()) return;
    auto& [under_way, closed] = builds.get();
    closed = true;
    const KeepThread exiting_thread;
    const Deadline deadline = Clock::now() + kLongestBuild;
    for (std::uint32_t seen = under_way; seen != 0 && Clock::now() < deadline; seen = under_way) {
      park(under_way, seen, deadline);
    }
  }
};

[[maybe_unused]] const bool main_thread_finishes_builds = [] {
  thread_local const FinishBuildsAtExit guard;
  return true;
}();

std::shared_ptr<const device::Kernel> kernel_on(device::Device& device, bool decodes) {
  const device::Busy busy;
  const Building building;
  if (builds.get().closed || device::exiting()) throw Error(ErrorKind::unavailable, "the process is exiting");
  return decodes ? device.kernel(decoder_source(), "decode842")
                 : device.kernel(encoder_source(), "encode842");
}

std::shared_ptr<device::Device> device_in(const Transfer& transfer) {
  return device::device_of(is_device(*transfer.dst.place) ? transfer.dst : transfer.src);
}

}  // namespace

std::shared_ptr<const device::Kernel> kernel_for(const Transfer& transfer) {
  return kernel_on(*device_in(transfer), is_device(*transfer.dst.place));
}

std::shared_ptr<const std::atomic<bool>> build_kernel_for(const Transfer& transfer) {
  const auto ended = std::make_shared<std::atomic<bool>>(false);
  const Result refusal = attempt([&] {
    const auto build = [ended, device = device_in(transfer), decodes = is_device(*transfer.dst.place)] {
      (void)attempt([&] { (void)kernel_on(*device, decodes); });
      *ended = true;
    };
    start_thread("memferry kernel", build).detach();
  });
  if (refusal) *ended = true;
  return ended;
}

}  // namespace memferry::packed
