#include <array>

#include "move/cuda/api.hpp"

namespace memferry::device {
namespace cuda {
namespace {

DeviceInfo describe(int ordinal) {
  CUdevice device = 0;
  std::array<char, 256> model{};
  std::size_t capacity = 0;
  check(cu().cuDeviceGet(&device, ordinal), "find a GPU");
  check(cu().cuDeviceGetName(model.data(), static_cast<int>(model.size()) - 1, device),
        "ask for a GPU's name");
  check(cu().cuDeviceTotalMem(&capacity, device), "ask for a GPU's memory");
  return {"gpu:" + std::to_string(ordinal), model.data(), capacity,
          node_of_pci(attribute(device, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
                      attribute(device, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID),
                      attribute(device, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID))};
}

std::vector<DeviceInfo> start() {
  const Calls& calls = cu();
  note_start(Api::cuda);
  CUresult code = calls.cuInit(0);
  int count = 0;
  if (code == CUDA_SUCCESS) code = calls.cuDeviceGetCount(&count);
  if (code == CUDA_SUCCESS && count == 0) code = CUDA_ERROR_NO_DEVICE;
  if (code != CUDA_SUCCESS) {
    const char* way_out = code == CUDA_ERROR_NOT_INITIALIZED
                              ? "; if this process was forked from one that used CUDA, spawn it instead"
                              : "; see nvidia-smi and CUDA_VISIBLE_DEVICES";
    throw Error(ErrorKind::unavailable, failure(code, "start CUDA").what() + std::string(way_out));
  }
  std::vector<DeviceInfo> devices(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) devices[ordinal] = describe(ordinal);
  return devices;
}

class CudaDriver final : public Driver {
 public:
  const std::vector<DeviceInfo>& devices() override {
    static const auto* const once = new std::vector(start());
    return *once;
  }

  std::vector<DeviceInfo> preview() override { return started(Api::cuda) ? devices() : list_by_nvml(); }

  std::unique_ptr<Context> open(unsigned number, void* /*context*/) override { return open_context(number); }

  Foreign identify(void* memory, Extent part) override {
    const std::size_t count = devices().size();
    const Pointer known = Pointer::at(memory);
    if (known.memory_type != CU_MEMORYTYPE_DEVICE || static_cast<std::size_t>(known.ordinal) >= count) {
      throw Error::invalid("CUDA knows no device memory at that pointer; for host memory, use Region::of");
    }
    const std::uint64_t offset = reinterpret_cast<CUdeviceptr>(memory) - known.start;
    if (!known.holds(memory, part.size)) {
      throw Error::invalid(std::to_string(part.size) + " bytes from byte " + std::to_string(offset) +
                           " reach outside a CUDA allocation of " + std::to_string(known.size));
    }
    return {static_cast<unsigned>(known.ordinal), static_cast<std::byte*>(memory) - offset, offset};
  }
};

}  // namespace

const Calls& cu() {
  static const Calls calls;
  return calls;
}

Error failure(CUresult code, std::string_view action) {
  const char *name = nullptr, *text = nullptr;
  cu().cuGetErrorName(code, &name);
  cu().cuGetErrorString(code, &text);
  return {code == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::out_of_memory : ErrorKind::io,
          "cannot " + std::string(action) + ": " + (text != nullptr ? text : "CUDA error") + " (" +
              (name != nullptr ? name : std::to_string(code)) + ")"};
}

int attribute(CUdevice device, CUdevice_attribute name) {
  int value = 0;
  check(cu().cuDeviceGetAttribute(&value, name, device), "ask about a GPU");
  return value;
}

Pointer Pointer::at(const void* address) noexcept {
  Pointer known;
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, 4> answers{&known.memory_type, &known.ordinal, &known.start, &known.size};
  const CUresult code = cu().cuPointerGetAttributes(names.size(), names.data(), answers.data(),
                                                    reinterpret_cast<CUdeviceptr>(address));
  return code == CUDA_SUCCESS ? known : Pointer{};
}

bool Pointer::holds(const void* address, std::uint64_t length) const noexcept {
  const std::uint64_t offset = reinterpret_cast<CUdeviceptr>(address) - start;
  return offset <= size && length <= size - offset;
}

}  // namespace cuda

Driver& cuda_driver() {
  static auto* const driver = new cuda::CudaDriver;
  return *driver;
}

}  // namespace memferry::device
