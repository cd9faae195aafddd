// Lists GPUs without cuInit, after which a forked child could not use them.
#include <nvml.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "move/cuda/api.hpp"
#include "topology/text.hpp"

namespace memferry::device::cuda {
namespace {

class Nvml {
 public:
  Nvml() { require(nvmlInit()); }
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() { nvmlShutdown(); }

  // As CUDA reads CUDA_VISIBLE_DEVICES: numbers or the starts of UUIDs, up to the first that names no GPU.
  [[nodiscard]] std::vector<nvmlDevice_t> visible() const {
    unsigned count = 0;
    require(nvmlDeviceGetCount(&count));
    std::vector<nvmlDevice_t> all;
    for (unsigned index = 0; index < count; ++index) {
      // A container may be denied some.
      if (nvmlDevice_t one = nullptr; nvmlDeviceGetHandleByIndex(index, &one) == NVML_SUCCESS)
        all.push_back(one);
    }
    const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
    if (setting == nullptr) return all;
    std::vector<nvmlDevice_t> chosen;
    for (const std::string_view word : topology::split(setting, ", ")) {
      nvmlDevice_t one = named(word, all);
      if (one == nullptr) break;
      chosen.push_back(one);
    }
    return chosen;
  }

  [[nodiscard]] DeviceInfo describe(nvmlDevice_t device, std::size_t number) const {
    std::array<char, NVML_DEVICE_NAME_V2_BUFFER_SIZE> model{};
    require(nvmlDeviceGetName(device, model.data(), model.size()));
    // A GPU that shares the host's memory, and a MIG instance, each leave one of these unanswered.
    nvmlMemory_t memory{};
    nvmlDeviceGetMemoryInfo(device, &memory);
    nvmlPciInfo_t pci{};
    const bool on_bus = nvmlDeviceGetPciInfo(device, &pci) == NVML_SUCCESS;
    return {"gpu:" + std::to_string(number), model.data(), memory.total,
            on_bus ? node_of_pci(pci.domain, pci.bus, pci.device) : std::nullopt};
  }

 private:
  void require(nvmlReturn_t code) const {
    if (code == NVML_SUCCESS) return;
    throw Error(ErrorKind::unavailable,
                "cannot list the GPUs: " + std::string(nvmlErrorString(code)) + "; see nvidia-smi");
  }

  [[nodiscard]] nvmlDevice_t named(std::string_view word, const std::vector<nvmlDevice_t>& all) const {
    if (const auto number = topology::to_number(word)) return *number < all.size() ? all[*number] : nullptr;
    nvmlDevice_t found = nullptr;
    if (word.starts_with("MIG-")) {
      return nvmlDeviceGetHandleByUUID(std::string(word).c_str(), &found) == NVML_SUCCESS ? found : nullptr;
    }
    const auto match = std::ranges::find_if(all, [&](nvmlDevice_t device) {
      std::array<char, NVML_DEVICE_UUID_V2_BUFFER_SIZE> uuid{};
      nvmlDeviceGetUUID(device, uuid.data(), uuid.size());
      return std::string_view(uuid.data()).starts_with(word);
    });
    return match == all.end() ? nullptr : *match;
  }

  void* library = load_library("libnvidia-ml.so.1", "install NVIDIA's driver, or give the container its GPU");
  MEMFERRY_DRIVER_CALL(nvmlDeviceGetCount);
  MEMFERRY_DRIVER_CALL(nvmlDeviceGetHandleByIndex);
  MEMFERRY_DRIVER_CALL(nvmlDeviceGetHandleByUUID);
  MEMFERRY_DRIVER_CALL(nvmlDeviceGetMemoryInfo);
  MEMFERRY_DRIVER_CALL(nvmlDeviceGetName);
  MEMFERRY_DRIVER_CALL(nvmlDeviceGetPciInfo);
  MEMFERRY_DRIVER_CALL(nvmlDeviceGetUUID);
  MEMFERRY_DRIVER_CALL(nvmlErrorString);
  MEMFERRY_DRIVER_CALL(nvmlInit);
  MEMFERRY_DRIVER_CALL(nvmlShutdown);
};

}  // namespace

std::vector<DeviceInfo> list_by_nvml() {
  const Nvml nvml;
  std::vector<DeviceInfo> devices;
  for (nvmlDevice_t device : nvml.visible()) devices.push_back(nvml.describe(device, devices.size()));
  if (devices.empty()) {
    throw Error(ErrorKind::unavailable,
                "NVIDIA's driver shows no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  return devices;
}

}  // namespace memferry::device::cuda
