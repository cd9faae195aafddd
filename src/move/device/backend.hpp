// The thin layer that CUDA and OpenCL each implement. Staging, pooling and waiting are shared code above it.
//
//     const auto device = device_of(region);
//     const Buffer scratch = device->allocate(size);
//     Queue& queue = device->queue(Lane::compute);
//     queue.launch(*device->kernel(source, "decode"), {groups, 64}, {scratch.region(), region, count});
//     queue.then([scratch](const Result& result) { ... });
//
// Any thread may call any member. A failure throws Error, or reaches the callback if it comes later.
#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <variant>

#include "memferry/move/device.hpp"
#include "move/job.hpp"

namespace memferry::device {

using detail::Done;
using detail::Result;

enum class Api { cuda, opencl };

/// A point in a queue.
class Marker {
 public:
  virtual ~Marker() = default;

  /// Whether the work before it has ended, well or not.
  [[nodiscard]] virtual bool reached() noexcept = 0;

  /// Sleeps until then, blocking the thread, and gives that work's error if it has one.
  [[nodiscard]] virtual Result wait() noexcept = 0;
};

class Kernel {
 public:
  virtual ~Kernel() = default;
};

/// A Region becomes two parameters of the kernel: a pointer to its allocation, and a 64-bit offset in bytes.
using Argument = std::variant<Region, std::uint32_t, std::uint64_t>;

struct Grid {
  std::uint64_t groups = 1;  ///< Blocks, in CUDA's words.
  unsigned group_size = 1;
};

/// Commands run in order, and every call returns at once. Regions are of the queue's own Device and not
/// empty. The caller keeps all memory alive until a later marker is reached.
class Queue {
 public:
  virtual ~Queue() = default;

  /// The host's end should be pinned. If it is not, the call may block.
  virtual void upload(const Region& dst, const std::byte* src) = 0;
  virtual void download(std::byte* dst, const Region& src) = 0;

  /// `src` may be on another Device if this one reaches() it. The ends do not overlap.
  virtual void copy(const Region& dst, const Region& src) = 0;

  virtual void fill(const Region& dst, std::byte value) = 0;
  virtual void launch(const Kernel& kernel, Grid grid, std::initializer_list<Argument> arguments) = 0;

  /// Also makes sure that the commands so far are on their way.
  [[nodiscard]] virtual std::unique_ptr<Marker> mark() = 0;

  /// Blocks until no command is running. For when mark() fails.
  virtual void drain() noexcept = 0;

  /// Calls `done` once the commands so far have ended, with no lock held, on a thread where it may queue more
  /// but must not block.
  void then(Done done) noexcept;
};

/// Each Device has a queue for each, so that both directions of the link and kernels run at once.
enum class Lane { upload, download, compute };

/// One context on one device, as its driver offers it.
class Context {
 public:
  virtual ~Context() = default;

  [[nodiscard]] virtual NativeContext native() const noexcept = 0;

  /// A CUdeviceptr or a cl_mem, or null if the device is full.
  [[nodiscard]] virtual void* allocate(std::uint64_t size) = 0;
  virtual void free(void* memory) noexcept = 0;

  /// Page-aligned pinned memory, at `near` if the driver leaves the choice. Its owner unpins it.
  [[nodiscard]] virtual Region pin(const Place& near, std::uint64_t size) = 0;

  /// Whether the program has pinned all of `bytes` by itself.
  [[nodiscard]] virtual bool pinned_by_program(std::span<const std::byte> bytes) noexcept = 0;

  /// Whether its queues can copy straight from the memory of another context.
  [[nodiscard]] virtual bool reaches(Context& other) noexcept = 0;

  [[nodiscard]] virtual std::unique_ptr<Queue> make_queue() = 0;

  /// From OpenCL C, or from CUDA C++ in which the kernel is extern "C". An error holds the compiler's log.
  [[nodiscard]] virtual std::unique_ptr<Kernel> build(const std::string& source, const std::string& name) = 0;

  /// These three are about a queue of the program's. retain() checks it, and keeps it alive if it can.
  [[nodiscard]] virtual std::shared_ptr<const void> retain(DeviceQueue queue) = 0;
  [[nodiscard]] virtual std::unique_ptr<Marker> mark(DeviceQueue queue) = 0;
  virtual void hold_until(DeviceQueue queue, const Ticket& ticket) = 0;
};

/// A Context with its queues, pools and kernels. There is one for each place, which is never destroyed, and
/// one for each OpenCL context of the program's, which lives while a Region in it does.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device(const Place& place, DeviceInfo info, std::unique_ptr<Context> context);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  [[nodiscard]] const Place& place() const noexcept { return place_; }
  [[nodiscard]] const DeviceInfo& info() const noexcept { return info_; }
  [[nodiscard]] Api api() const noexcept { return place_.kind == "gpu" ? Api::cuda : Api::opencl; }

  /// These throw in a child that was forked after the driver started.
  [[nodiscard]] Context& context() const;
  [[nodiscard]] Queue& queue(Lane lane) const;

  /// From a pool, so it is cheap to take scratch memory for each copy. Throws ErrorKind::out_of_memory.
  [[nodiscard]] Buffer allocate(std::uint64_t size);

  /// Pinned host memory. It is not pooled and is slow to get, so keep it.
  [[nodiscard]] Buffer pinned(std::uint64_t size);

  /// Built on first use, which blocks for up to seconds, and then kept.
  [[nodiscard]] std::shared_ptr<const Kernel> kernel(const std::string& source, const std::string& name);

  struct Parts;
  [[nodiscard]] Parts& parts() const;

 private:
  const Place& place_;
  const DeviceInfo info_;
  std::unique_ptr<Parts> parts_;
};

/// Both throw unless it is a device's. The first call for a place makes its context.
[[nodiscard]] std::shared_ptr<Device> device_at(const Place& place);
[[nodiscard]] std::shared_ptr<Device> device_of(const Region& region);

}  // namespace memferry::device
