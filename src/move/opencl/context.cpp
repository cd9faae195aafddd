#include <array>

#include "move/device/pages.hpp"
#include "move/opencl/api.hpp"

namespace memferry::device::opencl {
namespace {

Shared<cl_context> context_on(cl_device_id device, cl_context foreign) {
  if (foreign != nullptr) {
    check(cl().clRetainContext(foreign), "retain an OpenCL context");
    return owned(foreign, cl().clReleaseContext);
  }
  auto* platform = ask<cl_platform_id>(cl().clGetDeviceInfo, device, CL_DEVICE_PLATFORM);
  const std::array<cl_context_properties, 3> properties{CL_CONTEXT_PLATFORM,
                                                        reinterpret_cast<cl_context_properties>(platform), 0};
  cl_int code = CL_SUCCESS;
  cl_context made = cl().clCreateContext(properties.data(), 1, &device, nullptr, nullptr, &code);
  check(code, "make an OpenCL context");
  return owned(made, cl().clReleaseContext);
}

class OpenclContext final : public Context {
 public:
  OpenclContext(unsigned number, cl_device_id device, cl_context foreign)
      : number_(number),
        device_(device),
        largest_buffer_(ask<cl_ulong>(cl().clGetDeviceInfo, device, CL_DEVICE_MAX_MEM_ALLOC_SIZE)),
        is_cpu_((ask<cl_device_type>(cl().clGetDeviceInfo, device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) !=
                0),
        context_(context_on(device, foreign)),
        chores_(new_queue()) {}

  [[nodiscard]] NativeContext native() const noexcept override { return {number_, device_, context_.get()}; }

  void* allocate(std::uint64_t size) override {
    require_one_buffer(size);
    cl_int code = CL_SUCCESS;
    cl_mem memory = cl().clCreateBuffer(context_.get(), CL_MEM_READ_WRITE, size, nullptr, &code);
    // Drivers take the memory only at its first use, which is too late to say that there is none.
    if (code == CL_SUCCESS) {
      code = cl().clEnqueueMigrateMemObjects(chores_.get(), 1, &memory,
                                             CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, 0, nullptr, nullptr);
    }
    if (code == CL_SUCCESS) code = cl().clFinish(chores_.get());
    if (code == CL_SUCCESS) return memory;
    if (memory != nullptr) free(memory);
    if (code == CL_MEM_OBJECT_ALLOCATION_FAILURE || code == CL_OUT_OF_RESOURCES) return nullptr;
    throw failure(code, "take " + format_size(size) + " of " + name());
  }

  void free(void* memory) noexcept override { cl().clReleaseMemObject(static_cast<cl_mem>(memory)); }

  // OpenCL has no call for this, but NVIDIA's and AMD's drivers pin a buffer that they allocate on the host,
  // and know it by its address. A driver for the CPU would give small pages, which a disk fills at half the
  // speed.
  Region pin(const Place& near, std::uint64_t size) override {
    const std::shared_ptr<std::byte> pages = is_cpu_ ? own_pages(near, size) : nullptr;
    const std::uint64_t padded = pages ? size : size + page_size();
    require_one_buffer(padded);
    const std::string action = "pin " + format_size(size) + " for " + name();
    const cl_mem_flags flags = CL_MEM_READ_WRITE | (pages ? CL_MEM_USE_HOST_PTR : CL_MEM_ALLOC_HOST_PTR);
    cl_int code = CL_SUCCESS;
    const auto buffer = owned(cl().clCreateBuffer(context_.get(), flags, padded, pages.get(), &code),
                              cl().clReleaseMemObject);
    check(code, action);
    void* mapped = cl().clEnqueueMapBuffer(chores_.get(), buffer.get(), CL_TRUE, CL_MAP_READ | CL_MAP_WRITE,
                                           0, padded, 0, nullptr, nullptr, &code);
    check(code, action);
    const std::shared_ptr<void> mapping(mapped, [pages, buffer, queue = chores_](void* start) {
      if (!can_release(Api::opencl)) return;
      cl().clEnqueueUnmapMemObject(queue.get(), buffer.get(), start, 0, nullptr, nullptr);
      cl().clFinish(queue.get());
    });
    const std::uint64_t skip = -reinterpret_cast<std::uintptr_t>(mapped) % page_size();
    return Region::of(std::span(static_cast<std::byte*>(mapped) + skip, size), mapping);
  }

  bool pinned_by_program(std::span<const std::byte> /*bytes*/) noexcept override { return false; }
  bool reaches(Context& /*other*/) noexcept override { return false; }

  std::unique_ptr<Queue> make_queue() override { return queue_over(new_queue()); }

  std::unique_ptr<Kernel> build(const std::string& source, const std::string& name) override {
    return build_kernel(context_.get(), device_, source, name);
  }

  std::shared_ptr<const void> retain(DeviceQueue queue) override {
    check(cl().clRetainCommandQueue(checked(queue)), "retain an OpenCL queue");
    return owned(static_cast<cl_command_queue>(queue.handle), cl().clReleaseCommandQueue);
  }

  std::unique_ptr<Marker> mark(DeviceQueue queue) override { return mark_queue(checked(queue)); }

  void hold_until(DeviceQueue queue, const Ticket& ticket) override {
    cl_command_queue held = checked(queue);
    if (ticket.done()) return;
    const auto kept = retain(queue);
    cl_int code = CL_SUCCESS;
    const auto gate = owned(cl().clCreateUserEvent(context_.get(), &code), cl().clReleaseEvent);
    check(code, "make an OpenCL event");
    cl_event event = gate.get();
    code = cl().clEnqueueBarrierWithWaitList(held, 1, &event, nullptr);
    // An event that failed could take the program's whole context with it.
    // The queue must outlive the gate, since AMD's driver waits for a queue as it releases it.
    ticket.on_done([gate, kept](const Result&) { cl().clSetUserEventStatus(gate.get(), CL_COMPLETE); });
    check(code, "make an OpenCL queue wait");
  }

 private:
  [[nodiscard]] std::string name() const { return "cl:" + std::to_string(number_); }

  void require_one_buffer(std::uint64_t size) const {
    if (size <= largest_buffer_) return;
    throw Error(ErrorKind::out_of_memory,
                "cannot take " + format_size(size) + " of " + name() + ", whose driver allows " +
                    format_size(largest_buffer_) + " in one buffer; use several, or stream the data in tiles",
                ENOMEM);
  }

  [[nodiscard]] Shared<cl_command_queue> new_queue() const {
    cl_int code = CL_SUCCESS;
    cl_command_queue queue = cl().clCreateCommandQueue(context_.get(), device_, 0, &code);
    check(code, "make an OpenCL queue");
    return owned(queue, cl().clReleaseCommandQueue);
  }

  [[nodiscard]] cl_command_queue checked(DeviceQueue queue) const {
    if (queue.handle == nullptr || queue == DeviceQueue::all()) {
      throw Error::invalid("OpenCL has no default queue; give a cl_command_queue");
    }
    auto* handle = static_cast<cl_command_queue>(queue.handle);
    if (ask<cl_context>(cl().clGetCommandQueueInfo, handle, CL_QUEUE_CONTEXT) != context_.get()) {
      throw Error::invalid("this queue is of another OpenCL context than the memory on " + name() +
                           "; make it in the memory's context");
    }
    return handle;
  }

  const unsigned number_;
  cl_device_id device_;
  const std::uint64_t largest_buffer_;
  const bool is_cpu_;
  const Shared<cl_context> context_;
  const Shared<cl_command_queue> chores_;  // For calls that block, so that they wait for no copy.
};

}  // namespace

std::unique_ptr<Context> open_context(unsigned number, cl_device_id device, cl_context foreign) {
  return std::make_unique<OpenclContext>(number, device, foreign);
}

}  // namespace memferry::device::opencl
