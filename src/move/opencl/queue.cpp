#include <algorithm>
#include <array>
#include <deque>
#include <mutex>

#include "move/device/allocation.hpp"
#include "move/opencl/api.hpp"

namespace memferry::device::opencl {
namespace {

using namespace std::chrono_literals;

// Some drivers spin in clWaitForEvents, so a waiter sleeps until a callback. Others call back late, or never
// after a failure, so it also looks, at intervals that grow with the wait.
constexpr Clock::duration kFirstLook = 200us, kRarestLook = 100ms;

cl_int status_of(cl_event event) noexcept {
  cl_int status = CL_QUEUED;
  const cl_int code =
      cl().clGetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof(status), &status, nullptr);
  return code == CL_SUCCESS ? status : code;
}

// A marker need not fail with a command before it, so each command's own event is looked at. A failure stays,
// since OpenCL does not say what a queue is good for after one.
class CommandLog {
 public:
  void add(cl_event event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(owned(event, cl().clReleaseEvent));
  }

  [[nodiscard]] cl_int verdict() noexcept {
    const std::lock_guard lock(mutex_);
    for (; !events_.empty(); events_.pop_front()) {
      const cl_int status = status_of(events_.front().get());
      if (status > CL_COMPLETE) break;
      if (verdict_ == CL_COMPLETE) verdict_ = status;
    }
    return verdict_;
  }

 private:
  std::mutex mutex_;  // Guards the rest.
  std::deque<Shared<cl_event>> events_;
  cl_int verdict_ = CL_COMPLETE;
};

class EventMarker final : public Marker {
 public:
  EventMarker(cl_command_queue queue, std::shared_ptr<CommandLog> log) : log_(std::move(log)) {
    cl_event event = nullptr;
    check(cl().clEnqueueMarkerWithWaitList(queue, 0, nullptr, &event), "mark an OpenCL queue");
    event_ = owned(event, cl().clReleaseEvent);
    check(cl().clFlush(queue), "flush an OpenCL queue");
  }

  bool reached() noexcept override { return status_of(event_.get()) <= CL_COMPLETE; }

  Result wait() noexcept override {
    if (!reached()) sleep();
    // It returns at once. Only a wait, and no look at the status, promises that the bytes are visible.
    cl_event event = event_.get();
    cl().clWaitForEvents(1, &event);
    const cl_int code = std::min(status_of(event_.get()), log_ ? log_->verdict() : CL_COMPLETE);
    return code == CL_COMPLETE ? Result() : failure(code, "finish work on an OpenCL device");
  }

 private:
  void sleep() {
    using Bell = std::shared_ptr<ParkWord>;
    const Bell bell = std::make_shared<ParkWord>(0);
    const auto ring = [](cl_event, cl_int, void* data) {
      const std::unique_ptr<Bell> own(static_cast<Bell*>(data));
      ++**own;
      wake(**own);
    };
    auto* given = new Bell(bell);
    if (cl().clSetEventCallback(event_.get(), CL_COMPLETE, ring, given) != CL_SUCCESS) delete given;
    const KeepThread in_driver;
    const Deadline began = Clock::now();
    for (std::uint32_t rung = 0; !reached(); rung = *bell) {
      const Deadline now = Clock::now();
      park(*bell, rung, now + std::clamp((now - began) / 2, kFirstLook, kRarestLook));
    }
  }

  const std::shared_ptr<CommandLog> log_;  // Null for a queue of the program's.
  Shared<cl_event> event_;
};

struct OpenclKernel final : Kernel {
  Shared<cl_kernel> kernel;
  mutable std::mutex mutex;  // Arguments are state of the kernel until it is queued.
};

cl_mem buffer_of(const Region& region) { return static_cast<cl_mem>(Allocation::of(region).memory()); }

class OpenclQueue final : public Queue {
 public:
  explicit OpenclQueue(Shared<cl_command_queue> queue) : queue_(std::move(queue)) {}

  void upload(const Region& dst, const std::byte* src) override {
    enqueue("copy to an OpenCL device", cl().clEnqueueWriteBuffer, buffer_of(dst), CL_FALSE, dst.offset,
            dst.size, src);
  }

  void download(std::byte* dst, const Region& src) override {
    enqueue("copy from an OpenCL device", cl().clEnqueueReadBuffer, buffer_of(src), CL_FALSE, src.offset,
            src.size, dst);
  }

  void copy(const Region& dst, const Region& src) override {
    enqueue("copy on an OpenCL device", cl().clEnqueueCopyBuffer, buffer_of(src), buffer_of(dst), src.offset,
            dst.offset, dst.size);
  }

  // A driver writes one pattern at a time, so the longest goes wherever it is aligned.
  void fill(const Region& dst, std::byte value) override {
    std::array<std::byte, 128> pattern{};
    pattern.fill(value);
    const auto fill_part = [&](std::uint64_t begin, std::uint64_t end, std::size_t length) {
      if (begin == end) return;
      enqueue("fill memory on an OpenCL device", cl().clEnqueueFillBuffer, buffer_of(dst), pattern.data(),
              length, begin, end - begin);
    };
    const std::uint64_t end = dst.offset + dst.size;
    const std::uint64_t head_end = std::min(end, round_up(dst.offset, pattern.size()));
    const std::uint64_t tail_begin = std::max(head_end, round_down(end, pattern.size()));
    fill_part(dst.offset, head_end, 1);
    fill_part(head_end, tail_begin, pattern.size());
    fill_part(tail_begin, end, 1);
  }

  void launch(const Kernel& kernel, Grid grid, std::initializer_list<Argument> arguments) override {
    const auto& own = dynamic_cast<const OpenclKernel&>(kernel);
    const std::lock_guard lock(own.mutex);
    cl_uint index = 0;
    const auto pass = [&]<class Value>(const Value& value) {
      // NOLINTNEXTLINE(bugprone-sizeof-expression): a cl_mem is passed by its handle.
      check(cl().clSetKernelArg(own.kernel.get(), index++, sizeof(Value), static_cast<const void*>(&value)),
            "pass a kernel its arguments");
    };
    for (const Argument& argument : arguments) {
      if (const auto* region = std::get_if<Region>(&argument)) {
        pass(buffer_of(*region));
        pass(region->offset);
      } else if (const auto* narrow = std::get_if<std::uint32_t>(&argument)) {
        pass(*narrow);
      } else {
        pass(std::get<std::uint64_t>(argument));
      }
    }
    const std::size_t local = grid.group_size, global = grid.groups * local;
    enqueue("launch an OpenCL kernel", cl().clEnqueueNDRangeKernel, own.kernel.get(), 1, nullptr, &global,
            &local);
  }

  std::unique_ptr<Marker> mark() override { return std::make_unique<EventMarker>(queue_.get(), log_); }
  void drain() noexcept override { cl().clFinish(queue_.get()); }

 private:
  template <class Call, class... Arguments>
  void enqueue(std::string_view action, Call call, Arguments... arguments) {
    cl_event event = nullptr;
    check(call(queue_.get(), arguments..., 0, nullptr, &event), action);
    log_->add(event);
  }

  const Shared<cl_command_queue> queue_;
  const std::shared_ptr<CommandLog> log_ = std::make_shared<CommandLog>();
};

}  // namespace

std::unique_ptr<Queue> queue_over(Shared<cl_command_queue> queue) {
  return std::make_unique<OpenclQueue>(std::move(queue));
}

std::unique_ptr<Marker> mark_queue(cl_command_queue queue) {
  return std::make_unique<EventMarker>(queue, nullptr);
}

std::unique_ptr<Kernel> build_kernel(cl_context context, cl_device_id device, const std::string& source,
                                     const std::string& name) {
  const std::string action = "build the kernel " + name;
  const char* text = source.c_str();
  cl_int code = CL_SUCCESS;
  const auto program =
      owned(cl().clCreateProgramWithSource(context, 1, &text, nullptr, &code), cl().clReleaseProgram);
  check(code, action);
  code = cl().clBuildProgram(program.get(), 1, &device, "", nullptr, nullptr);
  if (code != CL_SUCCESS) {
    std::size_t size = 0;
    cl().clGetProgramBuildInfo(program.get(), device, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
    std::vector<char> log(size + 1);
    cl().clGetProgramBuildInfo(program.get(), device, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
    throw Error(ErrorKind::io, failure(code, action).what() + std::string("\n") + log.data());
  }
  auto kernel = std::make_unique<OpenclKernel>();
  kernel->kernel = owned(cl().clCreateKernel(program.get(), name.c_str(), &code), cl().clReleaseKernel);
  check(code, action);
  return kernel;
}

}  // namespace memferry::device::opencl
