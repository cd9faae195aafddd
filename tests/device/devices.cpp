#include "device/devices.hpp"

#include <thread>

namespace memferry::testing {
namespace {

const Backdoor& backdoor([[maybe_unused]] const Region& region) {
#ifdef WITH_CUDA
  if (region.place->kind == "gpu") return kCudaBackdoor;
#endif
  return kOpenclBackdoor;
}

std::string why_no_device() {
  const DeviceList list = list_devices(device_name().substr(0, device_name().find(':')));
  return list.devices.empty() ? "no device to test: " + list.why_none : "";
}

std::shared_ptr<Engine> device_engine() {
  return device_name().starts_with("gpu") ? make_cuda_engine() : make_opencl_engine();
}

Site device_site() {
  return {[](const Bytes& bytes) { return put_on(the_device(), bytes); }, fetch};
}

INSTANTIATE_TEST_SUITE_P(Device, Conformance,
                         ::testing::Values(Subject{device_engine, device_site(), why_no_device}));

}  // namespace

std::string device_name() {
  const char* name = std::getenv("TEST_DEVICE");
  return name != nullptr ? name : "gpu";
}

void Device::SetUp() {
  if (const std::string why = why_no_device(); !why.empty()) GTEST_SKIP() << why;
}

Region put_on(const Place& device, const Bytes& bytes) {
  Region region = Buffer(device, bytes.size()).region();
  backdoor(region).write(native_memory(region), bytes);
  return region;
}

Bytes fetch(const Region& region) {
  Bytes bytes(region.size);
  if (!bytes.empty()) backdoor(region).read(bytes, native_memory(region));
  return bytes;
}

std::unique_ptr<ProgramQueue> ProgramQueue::beside(const Region& region) {
  return backdoor(region).queue(native_memory(region));
}

bool eventually(const std::function<bool()>& holds) {
  for (int tries = 0; tries < 20'000; ++tries) {
    if (holds()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

}  // namespace memferry::testing
