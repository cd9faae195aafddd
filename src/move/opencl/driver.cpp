#include <algorithm>
#include <array>

#include "move/opencl/api.hpp"

namespace memferry::device {
namespace opencl {
namespace {

// From cl_ext.h, where older releases lack the first.
constexpr cl_uint kPciBusInfoKhr = 0x410F;
constexpr cl_int kPlatformNotFoundKhr = -1001;

const char* name_of_code(cl_int code) {
  switch (code) {
#define MEMFERRY_NAME(code) \
  case code:                \
    return #code
    MEMFERRY_NAME(CL_BUILD_PROGRAM_FAILURE);
    MEMFERRY_NAME(CL_COMPILER_NOT_AVAILABLE);
    MEMFERRY_NAME(CL_DEVICE_NOT_AVAILABLE);
    MEMFERRY_NAME(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST);
    MEMFERRY_NAME(CL_INVALID_ARG_INDEX);
    MEMFERRY_NAME(CL_INVALID_ARG_SIZE);
    MEMFERRY_NAME(CL_INVALID_BUFFER_SIZE);
    MEMFERRY_NAME(CL_INVALID_COMMAND_QUEUE);
    MEMFERRY_NAME(CL_INVALID_CONTEXT);
    MEMFERRY_NAME(CL_INVALID_KERNEL_ARGS);
    MEMFERRY_NAME(CL_INVALID_KERNEL_NAME);
    MEMFERRY_NAME(CL_INVALID_MEM_OBJECT);
    MEMFERRY_NAME(CL_INVALID_OPERATION);
    MEMFERRY_NAME(CL_INVALID_VALUE);
    MEMFERRY_NAME(CL_INVALID_WORK_GROUP_SIZE);
    MEMFERRY_NAME(CL_INVALID_WORK_ITEM_SIZE);
    MEMFERRY_NAME(CL_MAP_FAILURE);
    MEMFERRY_NAME(CL_MEM_OBJECT_ALLOCATION_FAILURE);
    MEMFERRY_NAME(CL_OUT_OF_HOST_MEMORY);
    MEMFERRY_NAME(CL_OUT_OF_RESOURCES);
#undef MEMFERRY_NAME
    default:
      return "OpenCL error";
  }
}

cl_device_type type_of(cl_device_id id) {
  return ask<cl_device_type>(cl().clGetDeviceInfo, id, CL_DEVICE_TYPE);
}

std::vector<cl_device_id> all_devices() {
  cl_uint count = 0;
  const cl_int code = cl().clGetPlatformIDs(0, nullptr, &count);
  if (code != kPlatformNotFoundKhr) check(code, "list the OpenCL platforms");
  std::vector<cl_platform_id> platforms(code == CL_SUCCESS ? count : 0);
  if (!platforms.empty())
    check(cl().clGetPlatformIDs(count, platforms.data(), nullptr), "list the OpenCL platforms");
  std::vector<cl_device_id> ids;
  for (cl_platform_id platform : platforms) {
    // A driver whose hardware is absent must not hide the others.
    if (cl().clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) != CL_SUCCESS) continue;
    ids.resize(ids.size() + count);
    check(cl().clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, count, ids.data() + ids.size() - count, nullptr),
          "list the OpenCL devices");
  }
  std::ranges::stable_partition(ids, [](cl_device_id id) { return (type_of(id) & CL_DEVICE_TYPE_GPU) != 0; });
  return ids;
}

DeviceInfo describe(cl_device_id id, std::size_t number) {
  DeviceInfo info{.place = "cl:" + std::to_string(number),
                  .model = ask<std::array<char, 1024>>(cl().clGetDeviceInfo, id, CL_DEVICE_NAME).data(),
                  .capacity = ask<cl_ulong>(cl().clGetDeviceInfo, id, CL_DEVICE_GLOBAL_MEM_SIZE),
                  .is_cpu = (type_of(id) & CL_DEVICE_TYPE_CPU) != 0};
  std::array<cl_uint, 4> pci{};
  if (!info.is_cpu &&
      cl().clGetDeviceInfo(id, kPciBusInfoKhr, sizeof(pci), pci.data(), nullptr) == CL_SUCCESS) {
    info.near_node = node_of_pci(pci[0], pci[1], pci[2]);
  }
  return info;
}

class OpenclDriver final : public Driver {
 public:
  const std::vector<DeviceInfo>& devices() override { return found().infos; }

  std::unique_ptr<Context> open(unsigned number, void* context) override {
    auto* foreign = static_cast<cl_context>(context);
    return open_context(number, foreign != nullptr ? first_device(foreign) : found().ids[number], foreign);
  }

  Foreign identify(void* memory, Extent part) override {
    if (memory == nullptr) throw Error::invalid("a null cl_mem holds no bytes");
    const std::vector<cl_device_id>& ids = found().ids;
    auto* buffer = static_cast<cl_mem>(memory);
    const auto about = cl().clGetMemObjectInfo;
    if (ask<cl_mem_object_type>(about, buffer, CL_MEM_TYPE) != CL_MEM_OBJECT_BUFFER) {
      throw Error::invalid("this cl_mem is an image or a pipe; only buffers can be copied");
    }
    const auto size = ask<std::size_t>(about, buffer, CL_MEM_SIZE);
    const auto offset = ask<std::size_t>(about, buffer, CL_MEM_OFFSET);
    // Throws if the part reaches outside.
    (void)Region{.size = size}.slice(part.offset, part.size);
    if (auto* parent = ask<cl_mem>(about, buffer, CL_MEM_ASSOCIATED_MEMOBJECT)) buffer = parent;
    auto* context = ask<cl_context>(about, buffer, CL_MEM_CONTEXT);
    cl_device_id device = first_device(context);
    while (auto* whole = ask<cl_device_id>(cl().clGetDeviceInfo, device, CL_DEVICE_PARENT_DEVICE))
      device = whole;
    const auto known = std::ranges::find(ids, device);
    if (known == ids.end()) {
      throw Error(ErrorKind::unavailable,
                  "this cl_mem is of a driver that libOpenCL.so.1 does not list; add it to OCL_ICD_VENDORS");
    }
    check(cl().clRetainMemObject(buffer), "retain a cl_mem");
    return {.number = static_cast<unsigned>(known - ids.begin()),
            .memory = buffer,
            .offset = offset + part.offset,
            .context = context,
            .retained = owned(buffer, cl().clReleaseMemObject)};
  }

 private:
  struct Found {
    std::vector<cl_device_id> ids;
    std::vector<DeviceInfo> infos;
  };

  static const Found& found() {
    static const Found* const once = [] {
      (void)cl();
      note_start(Api::opencl);
      Found all{all_devices(), {}};
      for (cl_device_id id : all.ids) all.infos.push_back(describe(id, all.infos.size()));
      return new Found(std::move(all));
    }();
    if (once->ids.empty()) {
      throw Error(ErrorKind::unavailable,
                  "OpenCL finds no device; install your GPU's driver, or pocl-opencl-icd for the CPU");
    }
    return *once;
  }

  static cl_device_id first_device(cl_context context) {
    std::vector<cl_device_id> ids(ask<cl_uint>(cl().clGetContextInfo, context, CL_CONTEXT_NUM_DEVICES));
    check(cl().clGetContextInfo(context, CL_CONTEXT_DEVICES, std::span(ids).size_bytes(),
                                static_cast<void*>(ids.data()), nullptr),
          "list the devices of an OpenCL context");
    return ids.front();
  }
};

}  // namespace

const Calls& cl() {
  static const Calls calls;
  return calls;
}

Error failure(cl_int code, std::string_view action) {
  const bool full = code == CL_MEM_OBJECT_ALLOCATION_FAILURE || code == CL_OUT_OF_HOST_MEMORY;
  return {full ? ErrorKind::out_of_memory : ErrorKind::io,
          "cannot " + std::string(action) + ": " + name_of_code(code) + " (" + std::to_string(code) + ")"};
}

}  // namespace opencl

Driver& opencl_driver() {
  static auto* const driver = new opencl::OpenclDriver;
  return *driver;
}

}  // namespace memferry::device
