#include <map>

#include "move/cuda/api.hpp"
#include "move/device/pages.hpp"

namespace memferry::device::cuda {
namespace {

CUdevice device_numbered(unsigned number) {
  CUdevice device = 0;
  check(cu().cuDeviceGet(&device, static_cast<int>(number)), "find a GPU");
  return device;
}

// The one that CUDA's runtime uses, and so PyTorch and CuPy. It is never released.
CUcontext primary_context(CUdevice device, const std::string& name) {
  CUcontext context = nullptr;
  check(cu().cuDevicePrimaryCtxRetain(&context, device), "open " + name);
  return context;
}

class CudaContext final : public Context {
 public:
  explicit CudaContext(unsigned number)
      : number_(number),
        name_("gpu:" + std::to_string(number)),
        device_(device_numbered(number)),
        context_(primary_context(device_, name_)),
        events_(context_) {}

  [[nodiscard]] NativeContext native() const noexcept override { return {number_, nullptr, context_}; }

  void* allocate(std::uint64_t size) override {
    const Current current(context_);
    CUdeviceptr memory = 0;
    const CUresult code = cu().cuMemAlloc(&memory, size);
    if (code == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(code, "take " + format_size(size) + " of " + name_);
    return reinterpret_cast<void*>(memory);  // NOLINT(performance-no-int-to-ptr)
  }

  void free(void* memory) noexcept override {
    const Current current(context_);
    cu().cuMemFree(reinterpret_cast<CUdeviceptr>(memory));
  }

  Region pin(const Place& near, std::uint64_t size) override {
    const std::shared_ptr<std::byte> pages = own_pages(near, size);
    const Current current(context_);
    check(cu().cuMemHostRegister(pages.get(), size, CU_MEMHOSTREGISTER_PORTABLE),
          "pin " + format_size(size) + " for " + name_);
    const std::shared_ptr<std::byte> pinned(pages.get(), [pages, context = context_](std::byte* start) {
      if (!can_release(Api::cuda)) return;
      const Current again(context);
      cu().cuMemHostUnregister(start);
    });
    return {&near, pages.get(), 0, size, true, pinned};
  }

  bool pinned_by_program(std::span<const std::byte> bytes) noexcept override {
    const Current current(context_);
    const Pointer known = Pointer::at(bytes.data());
    return known.memory_type == CU_MEMORYTYPE_HOST && known.holds(bytes.data(), bytes.size());
  }

  bool reaches(Context& other) noexcept override {
    const auto& peer = static_cast<const CudaContext&>(other);
    const std::lock_guard lock(mutex_);
    const auto [known, fresh] = peers_.try_emplace(peer.number_, false);
    int able = 0;
    if (!fresh || cu().cuDeviceCanAccessPeer(&able, device_, peer.device_) != CUDA_SUCCESS || able == 0) {
      return known->second;
    }
    const Current current(context_);
    const CUresult code = cu().cuCtxEnablePeerAccess(peer.context_, 0);
    return known->second = code == CUDA_SUCCESS || code == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  }

  std::unique_ptr<Queue> make_queue() override { return make_stream(events_); }

  std::unique_ptr<Kernel> build(const std::string& source, const std::string& name) override {
    const int capability = 10 * attribute(device_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           attribute(device_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    return load_kernel(context_, compile(source, name, capability), name);
  }

  std::shared_ptr<const void> retain(DeviceQueue queue) override {
    (void)checked(queue);
    return nullptr;
  }

  std::unique_ptr<Marker> mark(DeviceQueue queue) override { return events_.mark(checked(queue)); }

  void hold_until(DeviceQueue /*queue*/, const Ticket& ticket) override { ticket.wait(); }

 private:
  [[nodiscard]] std::optional<CUstream> checked(DeviceQueue queue) const {
    if (queue == DeviceQueue::all()) return std::nullopt;
    auto* stream = static_cast<CUstream>(queue.handle);
    const Current current(context_);
    CUcontext owner = nullptr;
    check(cu().cuStreamGetCtx(stream, &owner), "use a CUDA stream");
    if (owner == context_) return stream;
    throw Error::invalid("this CUDA stream is not of the primary context of " + name_ +
                         ", where the memory is; make the stream on that GPU");
  }

  const unsigned number_;
  const std::string name_;
  const CUdevice device_;
  CUcontext context_;
  Events events_;
  std::mutex mutex_;
  std::map<unsigned, bool> peers_;  // Guarded by mutex_.
};

}  // namespace

std::unique_ptr<Context> open_context(unsigned number) { return std::make_unique<CudaContext>(number); }

}  // namespace memferry::device::cuda
