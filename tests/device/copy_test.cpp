// What holds on every back end.
#include <future>

#include "device/devices.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/memory/where.hpp"
#include "move/device/backend.hpp"

namespace memferry::testing {
namespace {

TEST_F(Device, IsAPlaceThatTheCpuCannotSee) {
  const Buffer buffer(device_name(), 1000);
  const Place& place = buffer.place();
  EXPECT_EQ(&find_place(place.name), &place);
  EXPECT_EQ(device_info(place).capacity, place.capacity);
  EXPECT_FALSE(place.cpus.empty());
  EXPECT_EQ(where(buffer.region()).at(place.name), 1000U);
  EXPECT_EQ(native_memory(Buffer(place, 0).region()).memory, nullptr);
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "cannot see", [&] { (void)buffer.span(); }));
  for (const char* number : {":99", ":-1", ":x"}) {
    EXPECT_TRUE(fails(ErrorKind::unavailable, "has " + place.kind + ":0",
                      [&] { (void)find_place(place.kind + number); }));
  }
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, place.name, [&] { Buffer(place, place.capacity + 1); }));
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "cannot pin", [&] { (void)pinned_buffer(place, 1ULL << 50); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "not a device", [] { (void)native_context(host_place()); }));
}

TEST_F(Device, ReadsAndWritesAColdFileInOneHop) {
  EXPECT_EQ(Mover::shared().plan(the_device(), file_place(), GiB).engines.size(), 1U);
  const Site files = file_site(true);
  const Bytes bytes = random_bytes(9 * MiB + 77, 1);
  const Region file = files.store(bytes), other = files.store(Bytes(bytes.size()));
  const Buffer buffer(the_device(), bytes.size());
  // Neither end is aligned as the other is.
  copy(buffer.region().slice(0, 9 * MiB), file.slice(77, 9 * MiB)).wait();
  copy(other.slice(5, 9 * MiB), buffer.region().slice(0, 9 * MiB)).wait();
  if (File::of(file)->direct()) {
    EXPECT_FALSE(File::of(file)->resident({MiB, 4 * MiB}));
  }
  EXPECT_TRUE(same_bytes(std::span<const std::byte>(files.load(other)).subspan(5, 9 * MiB),
                         std::span(bytes).subspan(77)));
  EXPECT_TRUE(fails(ErrorKind::io, "cut short", [&] {
    copy(buffer.region(), File::of(file)->region({MiB, buffer.size()})).wait();
  }));
}

TEST_F(Device, CopiesBothWaysAndWithinItselfAtOnce) {
  const Bytes up = random_bytes(6 * MiB, 1), down = random_bytes(6 * MiB, 2);
  const Region source = put_on(the_device(), down);
  const Buffer target(the_device(), up.size()), twin(the_device(), up.size());
  const Buffer host("local", up.size()), pinned = pinned_buffer(the_device(), up.size());
  Mover::shared()
      .copy({{target.region(), Region::of(std::span(up))},
             {host.region(), source},
             {pinned.region(), source},
             {twin.region(), source}})
      .wait();
  EXPECT_TRUE(same_bytes(fetch(target.region()), up));
  EXPECT_TRUE(same_bytes(host.span(), down));
  EXPECT_TRUE(same_bytes(pinned.span(), down));
  EXPECT_TRUE(same_bytes(fetch(twin.region()), down));
}

TEST_F(Device, ACopyWaitsForItsProducer) {
  const Region region = put_on(the_device(), Bytes(MiB));
  const auto queue = ProgramQueue::beside(region);
  queue->close();
  queue->fill(region, std::byte{7});
  const Buffer host("local", MiB);
  const Ticket produced = queued_work(region, queue->handle());
  const Ticket copied = copy(host.region(), region, {.after = &produced});
  EXPECT_TRUE(still_waits(copied));
  queue->open();
  copied.wait();
  EXPECT_TRUE(same_bytes(host.span(), Bytes(MiB, std::byte{7})));
}

TEST_F(Device, MemoryIsNotReusedUnderQueuedWork) {
  const auto address = [](const Buffer& buffer) { return native_memory(buffer.region()).memory; };
  Buffer first(the_device(), 3 * MiB);
  const Buffer spare(the_device(), 3 * MiB);
  void* const used = address(first);
  const auto queue = ProgramQueue::beside(first.region());
  // So that no allocation, which a driver may hold up, is needed below.
  { const Buffer pooled(the_device(), 3 * MiB); }
  queue->close();
  used_on(first.region(), queue->handle());
  queue->fill(first.region(), std::byte{7});
  first = {};
  const Buffer second(the_device(), 3 * MiB);
  EXPECT_NE(address(second), used);
  const std::uint64_t idle = device_memory(the_device()).idle;
  queue->open();
  EXPECT_TRUE(eventually([&] { return device_memory(the_device()).idle == idle + 3 * MiB; }));
  EXPECT_EQ(address(Buffer(the_device(), 3 * MiB)), used);
}

TEST_F(Device, BuildsAndLaunchesAKernel) {
  Bytes bytes = random_bytes(1000, 1);
  const Region region = put_on(the_device(), bytes);
  const auto gpu = device::device_of(region);
  const std::string source = gpu->api() == device::Api::cuda ? R"(
    extern "C" __global__ void add(unsigned char* bytes, size_t offset, size_t count, unsigned amount) {
      if (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count) bytes[offset + i] += amount;
    })"
                                                             : R"(
    kernel void add(global uchar* bytes, ulong offset, ulong count, uint amount) {
      if (get_global_id(0) < count) bytes[offset + get_global_id(0)] += amount;
    })";
  const auto kernel = gpu->kernel(source, "add");
  device::Queue& queue = gpu->queue(device::Lane::compute);
  const auto launch = [&](device::Grid grid) {
    queue.launch(*kernel, grid, {region.slice(100, 500), std::uint64_t{500}, std::uint32_t{3}});
  };
  EXPECT_TRUE(fails(ErrorKind::io, "cannot launch", [&] { launch({1, 1 << 20}); }));
  launch({8, 64});
  const auto succeeded = std::make_shared<std::promise<bool>>();
  queue.then([succeeded](const device::Result& error) { succeeded->set_value(!error); });
  EXPECT_TRUE(succeeded->get_future().get());
  for (std::byte& one : std::span(bytes).subspan(100, 500)) one = std::byte(static_cast<int>(one) + 3);
  EXPECT_TRUE(same_bytes(fetch(region), bytes));
  EXPECT_TRUE(fails(ErrorKind::io, "no good", [&] { (void)gpu->kernel("#error no good\n", "add"); }));
}

TEST_F(Device, AForkedChildIsRefusedAndTheParentGoesOn) {
  const Bytes bytes = random_bytes(MiB, 1);
  Region region = put_on(the_device(), bytes);
  Buffer pinned = pinned_buffer(the_device(), MiB);
  const Buffer host("local", MiB);
  EXPECT_TRUE(holds_in_child([&] {
    const bool refused = fails(ErrorKind::unavailable, "forked", [] { Buffer(device_name(), 1); }) &&
                         fails(ErrorKind::unavailable, "forked", [&] { (void)native_memory(region); }) &&
                         fails(ErrorKind::unavailable, "forked", [&] { copy(host.region(), region).wait(); });
    region = {};
    pinned = {};
    return refused;
  }));
  copy(pinned.region(), region).wait();
  EXPECT_TRUE(same_bytes(pinned.span(), bytes));
}

}  // namespace
}  // namespace memferry::testing
