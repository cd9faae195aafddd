#include "device/devices.hpp"
#include "move/opencl/api.hpp"

namespace memferry::testing {
namespace {

namespace ocl = device::opencl;
using ocl::cl;

class OpenclProgramQueue final : public ProgramQueue {
 public:
  explicit OpenclProgramQueue(const NativeContext& native)
      : context_(static_cast<cl_context>(native.context)),
        queue_(cl().clCreateCommandQueue(context_, static_cast<cl_device_id>(native.device), 0, nullptr)) {}
  ~OpenclProgramQueue() override {
    cl().clFinish(queue_);
    cl().clReleaseCommandQueue(queue_);
  }

  [[nodiscard]] DeviceQueue handle() const override { return {queue_}; }

  void close() override {
    gate_ = cl().clCreateUserEvent(context_, nullptr);
    ocl::check(cl().clEnqueueBarrierWithWaitList(queue_, 1, &gate_, nullptr), "close a queue");
  }

  void open() override {
    cl().clSetUserEventStatus(gate_, CL_COMPLETE);
    cl().clReleaseEvent(gate_);
  }

  void fill(const Region& region, std::byte value) override {
    const NativeMemory dst = native_memory(region);
    ocl::check(cl().clEnqueueFillBuffer(queue_, static_cast<cl_mem>(dst.memory), &value, 1, dst.offset,
                                        region.size, 0, nullptr, nullptr),
               "fill");
  }

  void finish() override { cl().clFinish(queue_); }

  template <class Call, class Data>
  void transfer(Call call, const NativeMemory& memory, Data& bytes) {
    ocl::check(call(queue_, static_cast<cl_mem>(memory.memory), CL_TRUE, memory.offset, bytes.size(),
                    bytes.data(), 0, nullptr, nullptr),
               "copy");
  }

 private:
  cl_context context_;
  cl_command_queue queue_;
  cl_event gate_ = nullptr;
};

// A buffer in a context of its own.
ocl::Shared<cl_mem> foreign_buffer(std::size_t size) {
  auto* id = static_cast<cl_device_id>(native_context(the_device()).device);
  const auto context =
      ocl::owned(cl().clCreateContext(nullptr, 1, &id, nullptr, nullptr, nullptr), cl().clReleaseContext);
  return ocl::owned(cl().clCreateBuffer(context.get(), CL_MEM_READ_WRITE, size, nullptr, nullptr),
                    cl().clReleaseMemObject);
}

using OpenclDevice = Device;

TEST_F(OpenclDevice, CopiesAmongTheProgramsContexts) {
  const Bytes bytes = random_bytes(3 * MiB + 5, 1);
  Region last = put_on(the_device(), bytes);
  // More than stay open, and each buffer is released before it is used.
  for (std::uint64_t hop = 0; hop < 4; ++hop) {
    const Region next = opencl_region(foreign_buffer(4 * MiB).get(), {hop * 3, bytes.size()});
    EXPECT_NE(native_memory(next).context, native_memory(last).context);
    copy(next, last).wait();
    last = next;
  }
  EXPECT_EQ(last.place, &the_device());
  EXPECT_TRUE(same_bytes(fetch(last), bytes));
}

TEST_F(OpenclDevice, RefusesWhatIsNotInABufferOrItsContext) {
  const auto buffer = foreign_buffer(100);
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "reach outside", [&] {
    (void)opencl_region(buffer.get(), {1, 100});
  }));
  const Region region = opencl_region(buffer.get(), {0, 100});
  EXPECT_EQ(opencl_region(buffer.get(), {5, 5}).handle, region.handle);
  const auto queue = ProgramQueue::beside(Buffer(the_device(), 1).region());
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "another OpenCL context",
                    [&] { used_on(region, queue->handle()); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "no default queue", [&] { used_on(region, {}); }));
}

TEST_F(OpenclDevice, AQueueWaitsForACopyThatHasNotBegun) {
  const Region region = put_on(the_device(), Bytes(MiB));
  const auto producer = ProgramQueue::beside(region), consumer = ProgramQueue::beside(region);
  producer->close();
  const Ticket produced = queued_work(region, producer->handle());
  const Ticket filled = fill(region, std::byte{1}, {.after = &produced});
  queue_after(region, consumer->handle(), filled);
  consumer->fill(region.slice(0, 1), std::byte{2});
  EXPECT_TRUE(still_waits(queued_work(region, consumer->handle())));
  producer->open();
  consumer->finish();
  EXPECT_EQ(fetch(region.slice(0, 2)), (Bytes{std::byte{2}, std::byte{1}}));
}

}  // namespace

const Backdoor kOpenclBackdoor{[](const NativeMemory& dst, const Bytes& bytes) {
                                 OpenclProgramQueue(dst).transfer(cl().clEnqueueWriteBuffer, dst, bytes);
                               },
                               [](Bytes& bytes, const NativeMemory& src) {
                                 OpenclProgramQueue(src).transfer(cl().clEnqueueReadBuffer, src, bytes);
                               },
                               [](const NativeContext& context) -> std::unique_ptr<ProgramQueue> {
                                 return std::make_unique<OpenclProgramQueue>(context);
                               }};

}  // namespace memferry::testing
