#include "device/devices.hpp"
#include "device/stand_in/controls.hpp"
#include "move/cuda/api.hpp"

namespace memferry::testing {
namespace {

namespace cuda = device::cuda;
using cuda::cu;
using device::find_symbol;

struct MoreCalls {
  void* library = cu().library;
  MEMFERRY_DRIVER_CALL(cuCtxGetCurrent);
  MEMFERRY_DRIVER_CALL(cuLaunchHostFunc);
  MEMFERRY_DRIVER_CALL(cuMemcpyDtoH);
  MEMFERRY_DRIVER_CALL(cuMemcpyHtoD);
};

struct Controls {
  void* library = cu().library;
  MEMFERRY_DRIVER_CALL(stand_in_count);
  MEMFERRY_DRIVER_CALL(stand_in_fail);
  MEMFERRY_DRIVER_CALL(stand_in_pause);
};

cuda::Current enter(const NativeContext& native) {
  return cuda::Current(static_cast<CUcontext>(native.context));
}
CUdeviceptr pointer_of(const NativeMemory& memory) { return reinterpret_cast<CUdeviceptr>(memory.address()); }

class CudaProgramQueue final : public ProgramQueue {
 public:
  explicit CudaProgramQueue(const NativeContext& native) : native_(native) {
    const auto current = enter(native_);
    cuda::check(cu().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "make a stream");
  }
  ~CudaProgramQueue() override {
    const auto current = enter(native_);
    cu().cuStreamSynchronize(stream_);
    cu().cuStreamDestroy(stream_);
  }

  [[nodiscard]] DeviceQueue handle() const override { return {stream_}; }

  void close() override {
    const auto current = enter(native_);
    MoreCalls().cuLaunchHostFunc(
        stream_, [](void* gate) { static_cast<Event*>(gate)->wait(); }, &gate_);
  }

  void open() override { gate_.set(); }

  void fill(const Region& region, std::byte value) override {
    const auto current = enter(native_);
    cu().cuMemsetD8Async(pointer_of(native_memory(region)), static_cast<unsigned char>(value), region.size,
                         stream_);
  }

  void finish() override {
    const auto current = enter(native_);
    cu().cuStreamSynchronize(stream_);
  }

 private:
  NativeContext native_;
  CUstream stream_ = nullptr;
  Event gate_;
};

using CudaDevice = Device;

TEST_F(CudaDevice, WrapsTheProgramsPointers) {
  Bytes bytes = random_bytes(MiB, 1);
  CUdeviceptr pointer = 0;
  const auto current = enter(native_context(the_device()));
  cuda::check(cu().cuMemAlloc(&pointer, 2 * MiB), "allocate");
  auto* start = reinterpret_cast<std::byte*>(pointer);  // NOLINT(performance-no-int-to-ptr)
  const Region first = cuda_region(start, MiB), shifted = cuda_region(start + 100, MiB);
  EXPECT_EQ(native_memory(shifted).address(), start + 100);
  (void)copy(first, Region::of(std::span(bytes), std::make_shared<int>()));  // Lent, so dropping it waits.
  copy(shifted, first).wait();
  EXPECT_TRUE(same_bytes(fetch(shifted), bytes));
  EXPECT_TRUE(
      fails(ErrorKind::invalid_argument, "reach outside", [&] { (void)cuda_region(start + 1, 2 * MiB); }));
  EXPECT_TRUE(
      fails(ErrorKind::invalid_argument, "no device memory", [&] { (void)cuda_region(bytes.data(), 1); }));
  cu().cuMemFree(pointer);
}

TEST_F(CudaDevice, LeavesTheCallersContextAlone) {
  const Buffer buffer(the_device(), 100);
  fill(buffer.region(), std::byte{1}).wait();
  CUcontext context = nullptr;
  MoreCalls().cuCtxGetCurrent(&context);
  EXPECT_EQ(context, nullptr);
}

TEST_F(CudaDevice, WaitsForAStreamThatItIsNotToldOf) {
  const Buffer buffer(the_device(), 100);
  const auto queue = ProgramQueue::beside(buffer.region());
  queue->close();
  const Ticket all = queued_work(buffer.region(), DeviceQueue::all());
  EXPECT_TRUE(still_waits(all));
  queue->open();
  all.wait();
}

TEST_F(CudaDevice, CopiesToAndFromOpencl) {
  if (list_devices("cl").devices.empty()) GTEST_SKIP() << "there is no OpenCL device";
  const Bytes bytes = random_bytes(5 * MiB + 1, 1);
  const Buffer gpu("gpu", bytes.size()), back("cl", bytes.size());
  copy(gpu.region(), put_on(find_place("cl"), bytes)).wait();
  copy(back, gpu).wait();
  EXPECT_TRUE(same_bytes(fetch(back.region()), bytes));
}

class CudaStandIn : public Device {
 protected:
  void SetUp() override {
    if (std::getenv("TEST_STAND_IN") == nullptr) GTEST_SKIP() << "it needs the stand-in driver";
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }

  static std::int64_t count(const char* name) { return Controls().stand_in_count(name); }
  static void fail(const char* call, CUresult code, int skip = 0, int times = 1) {
    Controls().stand_in_fail(call, code, skip, times);
  }

  static bool holds_nothing() {
    return eventually([] {
      for (const char* name : {"gpu:0", "gpu:1"}) trim_device(find_place(name));
      return count("device bytes") == 0 && count("pinned bytes") == 0;
    });
  }

  static bool round_trip(std::uint64_t size) {
    const Bytes bytes = random_bytes(size, size);
    Bytes back(size);
    const Buffer buffer(the_device(), size);
    copy(buffer.region(), Region::of(std::span(bytes))).wait();
    copy(Region::of(std::span(back)), buffer.region()).wait();
    return same_bytes(back, bytes);
  }

  // Runs `check` in a process that has not used the driver, and lets that exit as a program would.
  static void afresh(const std::function<void()>& check) {
    EXPECT_EXIT((check(), std::exit(HasFailure() ? 1 : 0)), ::testing::ExitedWithCode(0), "");
  }
};

TEST_F(CudaStandIn, CopiesLoadNoDriverAndListingStartsNone) {
  afresh([] {
    copy(Buffer("local", 4 * MiB), Buffer("local", 4 * MiB)).wait();
    for (const char* name : {"libcuda.so.1", "libnvidia-ml.so.1", "libOpenCL.so.1"}) {
      EXPECT_EQ(dlopen(name, RTLD_NOW | RTLD_NOLOAD), nullptr) << name;
    }
    EXPECT_EQ(list_devices("gpu").devices.size(), 2U);
    for (const char* visible : {"1", "GPU-1a", "1,7,0"}) {
      setenv("CUDA_VISIBLE_DEVICES", visible, 1);
      const DeviceList list = list_devices("gpu");
      ASSERT_EQ(list.devices.size(), 1U);
      EXPECT_EQ(list.devices[0].place + " " + list.devices[0].model, "gpu:0 Stand-in 1");
    }
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    EXPECT_NE(list_devices("gpu").why_none.find("CUDA_VISIBLE_DEVICES"), std::string::npos);
    const Buffer host("local", 1);
    EXPECT_TRUE(fails(ErrorKind::unavailable, "shows no GPU", [&] { (void)copy(host, host, {"cuda"}); }));
    EXPECT_EQ(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), nullptr);
    EXPECT_TRUE(holds_in_child([] { return Buffer("gpu", 1).size() == 1; }));
  });
}

TEST_F(CudaStandIn, SaysWhyTheDriverOrItsSettingFails) {
  afresh([] {
    fail("cuInit", CUDA_ERROR_NO_DEVICE);
    EXPECT_TRUE(fails(ErrorKind::unavailable, "no place gpu:1: cannot start CUDA",
                      [] { (void)find_place("gpu:1"); }));
    setenv("MEMFERRY_STAGING", "1MiB", 1);
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "MEMFERRY_STAGING", [] { Buffer("gpu", 1); }));
    setenv("MEMFERRY_STAGING", "4MiB", 1);
    EXPECT_TRUE(round_trip(7 * MiB));
    EXPECT_EQ(count("pinned bytes"), 4 * MiB);
  });
}

TEST_F(CudaStandIn, AFailedCallFailsItsCopyAndLeaksNothing) {
  for (const char* call : {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuEventRecord"}) {
    for (const auto& [size, skip] : {std::pair{100, 0}, {3'000'000, 0}, {3'000'000, 5}}) {
      fail(call, CUDA_ERROR_UNKNOWN, skip);
      EXPECT_TRUE(fails(ErrorKind::io, "the stand-in failed", [size = size] { round_trip(size); })) << call;
      EXPECT_TRUE(round_trip(size));
    }
  }
  EXPECT_TRUE(holds_nothing());
  EXPECT_EQ(count("pageable copies"), 0);
}

TEST_F(CudaStandIn, MakesDoWithThePinnedMemoryThatItGets) {
  ASSERT_TRUE(holds_nothing());
  fail("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY, 0, INT32_MAX);
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "cannot pin", [] { round_trip(MiB); }));
  fail("cuMemHostRegister", CUDA_SUCCESS, 0, 0);
  EXPECT_TRUE(round_trip(1));
  fail("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY, 0, INT32_MAX);
  EXPECT_TRUE(round_trip(9 * MiB));
  fail("cuMemHostRegister", CUDA_SUCCESS, 0, 0);
}

TEST_F(CudaStandIn, AFullDeviceGivesUpItsIdleMemoryAndThenSaysSo) {
  { const Buffer pooled(the_device(), 200 * MiB); }
  {
    const Buffer most(the_device(), 160 * MiB);
    EXPECT_TRUE(fails(ErrorKind::out_of_memory, "free some", [] { Buffer(the_device(), 160 * MiB); }));
    fail("cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_TRUE(
        fails(ErrorKind::out_of_memory, "cannot take 1 MiB of gpu:0", [] { Buffer(the_device(), MiB); }));
  }
  EXPECT_TRUE(holds_nothing());
}

TEST_F(CudaStandIn, MemoryWhoseUsersCannotBeWaitedForIsNotReused) {
  ASSERT_TRUE(holds_nothing());
  used_on(Buffer(the_device(), MiB).region(), DeviceQueue::all());
  EXPECT_TRUE(eventually([] { return device_memory(the_device()).idle == MiB; }));
  fail("cuCtxRecordEvent", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  used_on(Buffer(the_device(), MiB).region(), DeviceQueue::all());
  EXPECT_EQ(count("device bytes"), 0);
}

TEST_F(CudaStandIn, PinnedMemoryAndPeersTakeOneCommand) {
  const Bytes bytes = random_bytes(5 * MiB, 1);
  const Buffer pinned = pinned_buffer(the_device(), bytes.size()), registered("local", bytes.size());
  const Buffer here(the_device(), bytes.size()), there("gpu:1", bytes.size());
  std::ranges::copy(bytes, pinned.data());
  const auto current = enter(native_context(the_device()));
  cuda::check(cu().cuMemHostRegister(registered.data(), registered.size(), 0), "pin");
  const auto commands = [] {
    return count("cuMemcpyHtoDAsync") + count("cuMemcpyPeerAsync") + count("cuMemcpyDtoHAsync");
  };
  const std::int64_t before = commands();
  copy(here.region(), Region::of(pinned.span())).wait();
  copy(there, here).wait();
  copy(registered, there).wait();
  EXPECT_EQ(commands() - before, 3);
  EXPECT_TRUE(same_bytes(registered.span(), bytes));
  cu().cuMemHostUnregister(registered.data());

  const auto queue = ProgramQueue::beside(here.region());
  EXPECT_TRUE(
      fails(ErrorKind::invalid_argument, "on that GPU", [&] { used_on(there.region(), queue->handle()); }));
}

TEST_F(CudaStandIn, StagesBetweenGpusThatAreNotPeers) {
  afresh([] {
    fail("cuCtxEnablePeerAccess", CUDA_ERROR_TOO_MANY_PEERS);
    const Bytes bytes = random_bytes(5 * MiB, 1);
    const Buffer there("gpu:1", bytes.size());
    copy(there.region(), put_on(the_device(), bytes)).wait();
    EXPECT_TRUE(same_bytes(fetch(there.region()), bytes));
    EXPECT_EQ(count("cuMemcpyPeerAsync") + count("pageable copies"), 0);
  });
}

TEST_F(CudaStandIn, WaitsWithoutCallingTheDriverAgainAndAgain) {
  const Buffer host("local", 8 * MiB), buffer(the_device(), 8 * MiB);
  Controls().stand_in_pause(true);
  const Ticket ticket = copy(buffer, host);
  EXPECT_TRUE(eventually([&] {
    const std::int64_t before = count("cuEventQuery");
    return still_waits(ticket) && count("cuEventQuery") == before;
  }));
  Controls().stand_in_pause(false);
  ticket.wait();
}

TEST_F(CudaStandIn, AKernelThatCrashesFailsEveryLaterCopy) {
  afresh([] {
    const Buffer host("local", 5 * MiB), buffer(the_device(), 5 * MiB);
    const auto gpu = device::device_of(buffer.region());
    const auto crash = gpu->kernel("anything", "crash");
    Controls().stand_in_pause(true);
    gpu->queue(device::Lane::upload).launch(*crash, {}, {});
    const Ticket behind = copy(buffer, host);
    Controls().stand_in_pause(false);
    EXPECT_TRUE(fails(ErrorKind::io, "CUDA_ERROR_ILLEGAL_ADDRESS", [&] { behind.wait(); }));
    EXPECT_TRUE(fails(ErrorKind::io, "CUDA_ERROR_ILLEGAL_ADDRESS", [&] { copy(host, buffer).wait(); }));
  });
}

TEST_F(CudaStandIn, ExitsWithCopiesInFlight) {
  afresh([] {
    for (int i = 0; i < 4; ++i) {
      (void)copy(Buffer(the_device(), 16 * MiB), Buffer("local", 16 * MiB));
      (void)copy(Buffer("local", 16 * MiB), Buffer(the_device(), 16 * MiB));
    }
  });
}

}  // namespace

const Backdoor kCudaBackdoor{
    [](const NativeMemory& dst, const Bytes& bytes) {
      const auto current = enter(dst);
      cuda::check(MoreCalls().cuMemcpyHtoD(pointer_of(dst), bytes.data(), bytes.size()), "write");
      // From pageable memory, that call may return before the bytes have arrived.
      cuda::check(cu().cuStreamSynchronize(nullptr), "write");
    },
    [](Bytes& bytes, const NativeMemory& src) {
      const auto current = enter(src);
      cuda::check(MoreCalls().cuMemcpyDtoH(bytes.data(), pointer_of(src), bytes.size()), "read");
    },
    [](const NativeContext& context) -> std::unique_ptr<ProgramQueue> {
      return std::make_unique<CudaProgramQueue>(context);
    }};

}  // namespace memferry::testing
