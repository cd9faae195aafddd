/// GPUs and other OpenCL devices as places. docs/gpu.md is the manual.
///
///     Buffer weights("gpu:0", size);
///     copy(weights.region(), Region::of(bytes)).wait();
///     launch(native_memory(weights.region()).address());
///
/// "gpu:N" is CUDA's device N, in its primary context. "cl:N" is the Nth OpenCL device, counted over all
/// platforms with GPUs first. "gpu" and "cl" mean device 0. A driver is loaded when one of its places is
/// first named, and a child that is forked after that cannot use it.
///
/// A *queue* is a CUDA stream or an OpenCL command queue of the program's. A ticket for a copy to a device
/// ends when the bytes are there, so work that is put on any queue after wait() sees them. Any thread may
/// call any function.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "memferry/base/size.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/move/engine.hpp"
#include "memferry/move/ticket.hpp"

namespace memferry {

struct DeviceInfo {
  std::string place;  ///< "gpu:0".
  std::string model;  ///< As its driver names it.
  std::uint64_t capacity = 0;
  std::optional<unsigned> near_node;  ///< The NUMA node of its PCI slot, where the system says.
  bool is_cpu = false;                ///< An OpenCL device that is the host's own processor, as with PoCL.
};

struct DeviceList {
  std::vector<DeviceInfo> devices;
  std::string why_none;  ///< If there are none: why, and the way out.
};

/// The devices of `kind`, "gpu" or "cl". GPUs are listed through NVML, which does not start CUDA.
/// OpenCL has no such way: its drivers are loaded, though no context is made.
[[nodiscard]] DeviceList list_devices(std::string_view kind);

[[nodiscard]] inline bool is_device(const Place& place) noexcept {
  return place.kind == "gpu" || place.kind == "cl";
}

/// Throws unless `place` is a device.
[[nodiscard]] DeviceInfo device_info(const Place& place);

/// A device and a context on it, in the driver's terms. memferry keeps its own references to them.
struct NativeContext {
  unsigned number = 0;      ///< The N of the place.
  void* device = nullptr;   ///< A cl_device_id. Null for CUDA, where `number` is the ordinal.
  void* context = nullptr;  ///< A CUcontext or a cl_context.
};

/// Bytes on a device, in the driver's terms. They are valid while the Region's owner lives.
struct NativeMemory : NativeContext {
  void* memory = nullptr;    ///< The CUdeviceptr or cl_mem of the whole allocation. Null for an empty Buffer.
  std::uint64_t offset = 0;  ///< From there to the region's first byte.

  /// For CUDA: the device pointer to the first byte.
  [[nodiscard]] void* address() const noexcept { return static_cast<std::byte*>(memory) + offset; }
};

/// The context in which Buffers at `place` are made. Throws unless that is a device.
[[nodiscard]] NativeContext native_context(const Place& place);

/// Throws unless `region` is on a device.
[[nodiscard]] NativeMemory native_memory(const Region& region);

/// CUDA memory of the program's as a writable Region, at the GPU that holds it. `owner` keeps it alive, as in
/// Region::of. Throws if the bytes are not inside one allocation of device or managed memory.
[[nodiscard]] Region cuda_region(void* pointer, std::uint64_t size, std::shared_ptr<const void> owner = {});

/// Part of a cl_mem buffer of any context as a writable Region, which retains it and also holds `owner`.
/// In a context of several devices it counts as lying on the first.
[[nodiscard]] Region opencl_region(void* memory, Extent part, std::shared_ptr<const void> owner = {});

/// Host memory near `device` that is pinned for it, and so crosses the link without staging.
/// Memory that the program has pinned through CUDA is recognised too.
[[nodiscard]] Buffer pinned_buffer(const Place& device, std::uint64_t size);

/// A CUstream or a cl_command_queue. For CUDA, 0 and 1 are the legacy default stream, and 2 is the calling
/// thread's. It must belong to the context of the Region that it is given with.
struct DeviceQueue {
  void* handle = nullptr;

  /// For CUDA only: every stream of the context, for when the stream is unknown or may be destroyed.
  [[nodiscard]] static DeviceQueue all() noexcept {
    return {reinterpret_cast<void*>(~std::uintptr_t{0})};  // NOLINT(performance-no-int-to-ptr)
  }

  bool operator==(const DeviceQueue&) const = default;
};

/// Ends when the work that is now on `queue` has, and keeps `region` alive until then. Give it as
/// CopyOptions::after, so that a copy waits for the kernels that produce or still read its bytes.
Ticket queued_work(const Region& region, DeviceQueue queue);

/// The same for every queue that used_on() has noted for the region's allocation.
Ticket queued_work(const Region& region);

/// Notes that work on `queue` uses `region`, now or later. When the last handle to its Buffer goes, the
/// memory is not reused until all that is then on the queue has finished; a Stream's write-back waits
/// likewise. An OpenCL queue is retained. A CUDA stream must live until then, or else pass
/// DeviceQueue::all().
void used_on(const Region& region, DeviceQueue queue);

/// Makes work that is put on `queue` from now on start after `ticket`, a copy to or from `region`.
/// With OpenCL it returns at once, and the queue goes on even if the copy fails, so check the ticket.
/// With CUDA it is ticket.wait(): a stream that waited for copies not yet issued could block them.
void queue_after(const Region& region, DeviceQueue queue, const Ticket& ticket);

struct DeviceMemory {
  std::uint64_t used = 0;    ///< Device bytes in live Buffers, or held back for queued work.
  std::uint64_t idle = 0;    ///< Device bytes kept for the next Buffer.
  std::uint64_t pinned = 0;  ///< Host bytes in staging buffers and pinned Buffers.
};

[[nodiscard]] DeviceMemory device_memory(const Place& device);

/// Gives the driver back the idle device memory and staging buffers.
void trim_device(const Place& device);

struct DeviceEngineOptions {
  /// The engines that fill and drain staging buffers. Empty: a cpu, a file and a packed engine of its own.
  std::vector<std::shared_ptr<Engine>> host_engines;
};

/// "cuda" and "opencl": copies and fills on their devices, and copies between those and host memory, files or
/// any other device. Making one loads no driver and starts no thread.
[[nodiscard]] std::shared_ptr<Engine> make_cuda_engine(DeviceEngineOptions options = {});
[[nodiscard]] std::shared_ptr<Engine> make_opencl_engine(DeviceEngineOptions options = {});

}  // namespace memferry
