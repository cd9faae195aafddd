// The calls of CUDA's driver API that memferry makes. cuda.h renames each to the symbol of its present ABI,
// such as cuMemAlloc_v2. All but one are in every driver since CUDA 11.
#pragma once

#include <cuda.h>

#include <mutex>

#include "move/device/driver.hpp"

namespace memferry::device::cuda {

struct Calls {
  void* library = load_library("libcuda.so.1", "install NVIDIA's driver, or give the container its GPU");
  MEMFERRY_DRIVER_CALL(cuCtxEnablePeerAccess);
  MEMFERRY_DRIVER_CALL(cuCtxPopCurrent);
  MEMFERRY_DRIVER_CALL(cuCtxPushCurrent);
  MEMFERRY_DRIVER_CALL(cuCtxSynchronize);
  MEMFERRY_DRIVER_CALL(cuDeviceCanAccessPeer);
  MEMFERRY_DRIVER_CALL(cuDeviceGet);
  MEMFERRY_DRIVER_CALL(cuDeviceGetAttribute);
  MEMFERRY_DRIVER_CALL(cuDeviceGetCount);
  MEMFERRY_DRIVER_CALL(cuDeviceGetName);
  MEMFERRY_DRIVER_CALL(cuDevicePrimaryCtxRetain);
  MEMFERRY_DRIVER_CALL(cuDeviceTotalMem);
  MEMFERRY_DRIVER_CALL(cuDriverGetVersion);
  MEMFERRY_DRIVER_CALL(cuEventCreate);
  MEMFERRY_DRIVER_CALL(cuEventQuery);
  MEMFERRY_DRIVER_CALL(cuEventRecord);
  MEMFERRY_DRIVER_CALL(cuEventSynchronize);
  MEMFERRY_DRIVER_CALL(cuGetErrorName);
  MEMFERRY_DRIVER_CALL(cuGetErrorString);
  MEMFERRY_DRIVER_CALL(cuInit);
  MEMFERRY_DRIVER_CALL(cuLaunchKernel);
  MEMFERRY_DRIVER_CALL(cuMemAlloc);
  MEMFERRY_DRIVER_CALL(cuMemFree);
  MEMFERRY_DRIVER_CALL(cuMemHostRegister);
  MEMFERRY_DRIVER_CALL(cuMemHostUnregister);
  MEMFERRY_DRIVER_CALL(cuMemcpyDtoDAsync);
  MEMFERRY_DRIVER_CALL(cuMemcpyDtoHAsync);
  MEMFERRY_DRIVER_CALL(cuMemcpyHtoDAsync);
  MEMFERRY_DRIVER_CALL(cuMemcpyPeerAsync);
  MEMFERRY_DRIVER_CALL(cuMemsetD8Async);
  MEMFERRY_DRIVER_CALL(cuModuleGetFunction);
  MEMFERRY_DRIVER_CALL(cuModuleLoadData);
  MEMFERRY_DRIVER_CALL(cuModuleUnload);
  MEMFERRY_DRIVER_CALL(cuPointerGetAttributes);
  MEMFERRY_DRIVER_CALL(cuStreamCreate);
  MEMFERRY_DRIVER_CALL(cuStreamDestroy);
  MEMFERRY_DRIVER_CALL(cuStreamGetCtx);
  MEMFERRY_DRIVER_CALL(cuStreamSynchronize);
  MEMFERRY_DRIVER_CALL(cuThreadExchangeStreamCaptureMode);

  /// Null before CUDA 12.5.
  decltype(&::cuCtxRecordEvent) cuCtxRecordEvent =
      reinterpret_cast<decltype(&::cuCtxRecordEvent)>(dlsym(library, "cuCtxRecordEvent"));
};

/// Loads them on first use. Throws ErrorKind::unavailable.
[[nodiscard]] const Calls& cu();

/// "cannot `action`: <the driver's words for `code`>".
[[nodiscard]] Error failure(CUresult code, std::string_view action);

inline void check(CUresult code, std::string_view action) {
  if (code != CUDA_SUCCESS) throw failure(code, action);
}

[[nodiscard]] int attribute(CUdevice device, CUdevice_attribute name);

/// Makes a context current for its scope, and then puts back the program's. If that fails, the call that
/// needed the context says so. It also relaxes the thread's capture mode: in the default one, a wait or an
/// allocation breaks a graph that any thread of the program is capturing.
class Current {
 public:
  explicit Current(CUcontext context) noexcept : pushed_(cu().cuCtxPushCurrent(context) == CUDA_SUCCESS) {
    cu().cuThreadExchangeStreamCaptureMode(&other_mode_);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    cu().cuThreadExchangeStreamCaptureMode(&other_mode_);
    CUcontext popped = nullptr;
    if (pushed_) cu().cuCtxPopCurrent(&popped);
  }

 private:
  bool pushed_;
  CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// What the driver knows of an address. All is zero for one that it does not know.
struct Pointer {
  unsigned memory_type = 0;
  int ordinal = 0;
  CUdeviceptr start = 0;  ///< Of its allocation.
  std::size_t size = 0;

  [[nodiscard]] static Pointer at(const void* address) noexcept;
  [[nodiscard]] bool holds(const void* address, std::uint64_t length) const noexcept;
};

/// The events of one context. They are reused, and live as long as the process, as the context does.
class Events {
 public:
  explicit Events(CUcontext context) : context_(context) {}

  [[nodiscard]] CUcontext context() const noexcept { return context_; }

  /// Marks `stream`, or without one all the work of the context.
  [[nodiscard]] std::unique_ptr<Marker> mark(std::optional<CUstream> stream);
  void give_back(CUevent event) noexcept;

 private:
  CUcontext context_;
  std::mutex mutex_;
  std::vector<CUevent> idle_;  // Guarded by mutex_.
};

[[nodiscard]] std::unique_ptr<Context> open_context(unsigned number);
[[nodiscard]] std::unique_ptr<Queue> make_stream(Events& events);
[[nodiscard]] std::unique_ptr<Kernel> load_kernel(CUcontext context, const std::string& image,
                                                  const std::string& name);

/// A cubin or PTX for a GPU of that compute capability, such as 90, by NVRTC.
[[nodiscard]] std::string compile(const std::string& source, const std::string& name, int capability);

/// The GPUs that CUDA would show, by NVML. Throws ErrorKind::unavailable if there are none.
[[nodiscard]] std::vector<DeviceInfo> list_by_nvml();

}  // namespace memferry::device::cuda
