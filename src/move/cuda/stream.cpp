#include <bit>
#include <climits>

#include "move/cuda/api.hpp"
#include "move/device/allocation.hpp"

namespace memferry::device::cuda {
namespace {

Result outcome_of(CUresult code) {
  return code == CUDA_SUCCESS ? Result() : failure(code, "finish work on the GPU");
}

class RecordedEvent final : public Marker {
 public:
  RecordedEvent(Events& events, CUevent event) : events_(events), event_(event) {}
  RecordedEvent(const RecordedEvent&) = delete;
  RecordedEvent& operator=(const RecordedEvent&) = delete;
  ~RecordedEvent() override { events_.give_back(event_); }

  bool reached() noexcept override {
    if (status_ != CUDA_ERROR_NOT_READY) return true;
    const Current current(events_.context());
    status_ = cu().cuEventQuery(event_);
    return status_ != CUDA_ERROR_NOT_READY;
  }

  Result wait() noexcept override {
    if (status_ != CUDA_ERROR_NOT_READY) return outcome_of(status_);
    const Current current(events_.context());
    return outcome_of(status_ = cu().cuEventSynchronize(event_));
  }

 private:
  Events& events_;
  CUevent event_;
  CUresult status_ = CUDA_ERROR_NOT_READY;
};

// For a driver that cannot record a whole context. It also waits for later work, and may spin.
class IdleContext final : public Marker {
 public:
  explicit IdleContext(CUcontext context) : context_(context) {}

  bool reached() noexcept override { return false; }

  Result wait() noexcept override {
    const Current current(context_);
    return outcome_of(cu().cuCtxSynchronize());
  }

 private:
  CUcontext context_;
};

// Its Device keeps it, and its module, for the life of the process.
struct CudaKernel final : Kernel {
  CUfunction function = nullptr;
};

CUdeviceptr base_of(const Region& region) {
  return reinterpret_cast<CUdeviceptr>(Allocation::of(region).memory());
}
CUdeviceptr pointer_to(const Region& region) { return base_of(region) + region.offset; }

class CudaStream final : public Queue {
 public:
  explicit CudaStream(Events& events) : events_(events), context_(events.context()) {
    const Current current(context_);
    // Otherwise copies would take turns with every kernel on the default stream.
    check(cu().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "make a CUDA stream");
  }
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;

  ~CudaStream() override {
    const Current current(context_);
    cu().cuStreamDestroy(stream_);
  }

  void upload(const Region& dst, const std::byte* src) override {
    const Current current(context_);
    check(cu().cuMemcpyHtoDAsync(pointer_to(dst), src, dst.size, stream_), "copy to the GPU");
  }

  void download(std::byte* dst, const Region& src) override {
    const Current current(context_);
    check(cu().cuMemcpyDtoHAsync(dst, pointer_to(src), src.size, stream_), "copy from the GPU");
  }

  void copy(const Region& dst, const Region& src) override {
    auto* other = static_cast<CUcontext>(Allocation::of(src).device()->context().native().context);
    const Current current(context_);
    if (other == context_) {
      check(cu().cuMemcpyDtoDAsync(pointer_to(dst), pointer_to(src), dst.size, stream_), "copy on the GPU");
    } else {
      check(cu().cuMemcpyPeerAsync(pointer_to(dst), context_, pointer_to(src), other, dst.size, stream_),
            "copy between GPUs");
    }
  }

  void fill(const Region& dst, std::byte value) override {
    const Current current(context_);
    check(cu().cuMemsetD8Async(pointer_to(dst), static_cast<unsigned char>(value), dst.size, stream_),
          "fill memory on the GPU");
  }

  void launch(const Kernel& kernel, Grid grid, std::initializer_list<Argument> arguments) override {
    if (grid.groups > INT_MAX) throw Error::invalid("a CUDA kernel takes fewer than 2^31 blocks");
    // The driver reads as many bytes as each parameter has, and the low ones come first.
    static_assert(std::endian::native == std::endian::little);
    std::vector<std::uint64_t> values;
    for (const Argument& argument : arguments) {
      if (const auto* region = std::get_if<Region>(&argument)) {
        values.insert(values.end(), {base_of(*region), region->offset});
      } else if (const auto* narrow = std::get_if<std::uint32_t>(&argument)) {
        values.push_back(*narrow);
      } else {
        values.push_back(std::get<std::uint64_t>(argument));
      }
    }
    std::vector<void*> parameters(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) parameters[i] = &values[i];
    const Current current(context_);
    check(cu().cuLaunchKernel(dynamic_cast<const CudaKernel&>(kernel).function,
                              static_cast<unsigned>(grid.groups), 1, 1, grid.group_size, 1, 1, 0, stream_,
                              parameters.data(), nullptr),
          "launch a CUDA kernel");
  }

  std::unique_ptr<Marker> mark() override { return events_.mark(stream_); }

  void drain() noexcept override {
    const Current current(context_);
    cu().cuStreamSynchronize(stream_);
  }

 private:
  Events& events_;
  CUcontext context_;
  CUstream stream_ = nullptr;
};

}  // namespace

std::unique_ptr<Marker> Events::mark(std::optional<CUstream> stream) {
  if (!stream && cu().cuCtxRecordEvent == nullptr) return std::make_unique<IdleContext>(context_);
  CUevent event = nullptr;
  std::unique_lock lock(mutex_);
  if (!idle_.empty()) {
    event = idle_.back();
    idle_.pop_back();
  }
  lock.unlock();
  const Current current(context_);
  if (event == nullptr) {
    // Without the first flag, a thread that waits for the event spins.
    check(cu().cuEventCreate(&event, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), "make a CUDA event");
  }
  auto marker = std::make_unique<RecordedEvent>(*this, event);
  check(stream ? cu().cuEventRecord(event, *stream) : cu().cuCtxRecordEvent(context_, event),
        "record a CUDA event");
  return marker;
}

void Events::give_back(CUevent event) noexcept {
  const std::lock_guard lock(mutex_);
  idle_.push_back(event);
}

std::unique_ptr<Queue> make_stream(Events& events) { return std::make_unique<CudaStream>(events); }

std::unique_ptr<Kernel> load_kernel(CUcontext context, const std::string& image, const std::string& name) {
  const Current current(context);
  CUmodule module = nullptr;
  check(cu().cuModuleLoadData(&module, image.c_str()), "load the kernel " + name);
  auto kernel = std::make_unique<CudaKernel>();
  const CUresult code = cu().cuModuleGetFunction(&kernel->function, module, name.c_str());
  if (code != CUDA_SUCCESS) cu().cuModuleUnload(module);
  check(code, "find the kernel " + name);
  return kernel;
}

}  // namespace memferry::device::cuda
