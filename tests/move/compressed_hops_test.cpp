// Copies that cross a device's link compressed. Only a stand-in clock is read, which the link's bytes move.
#include <thread>

#include "memferry/codec/frame.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/move/device.hpp"
#include "memferry/move/mover.hpp"
#include "memferry/move/packed.hpp"
#include "move/router.hpp"
#include "support/files.hpp"
#include "support/packable.hpp"

namespace memferry::testing {
namespace {

// A device's engine behind a link of 1 MB/s.
class SlowLink final : public Engine {
 public:
  explicit SlowLink(std::shared_ptr<Engine> inner) : inner_(std::move(inner)) {}
  [[nodiscard]] std::string_view name() const noexcept override { return inner_->name(); }
  [[nodiscard]] std::string description() const override { return inner_->description(); }
  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return inner_->piece_size(); }
  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    return inner_->serves(operation, dst, src);
  }

  void submit(Batch batch, Completion done) override {
    // A compressed leg ends with, or begins with, a short table coming back.
    const bool is_table = batch.transfers[0].dst.place->addressable && batch.transfers[0].dst.size < 4 * KiB;
    if (is_table && loses_tables) throw Error(ErrorKind::io, "the stand-in broke");
    bytes += detail::bytes_of(batch.transfers);
    inner_->submit(std::move(batch), std::move(done));
  }

  [[nodiscard]] Deadline now() const { return Deadline(std::chrono::microseconds(bytes.load())); }

  std::atomic<std::uint64_t> bytes{0};
  std::atomic<bool> loses_tables{false};

 private:
  std::shared_ptr<Engine> inner_;
};

class CompressedHops : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const DeviceList list = list_devices(GetParam()); list.devices.empty()) GTEST_SKIP() << list.why_none;
  }

  // Returns the share of the plain bytes that crossed the link.
  double send(const Region& dst, const Region& src, std::optional<bool> compress = {},
              const std::stop_token& stop = {}) {
    const std::uint64_t before = link->bytes;
    const auto job = std::make_shared<detail::Job>(std::vector{dst.owner, src.owner});
    router.run({.transfers = {{dst, src}}, .stop = stop, .hints = {.compress = compress}}, router.choose({}),
               [job](const detail::Result& result) { job->finish(result); });
    detail::ticket_of(job).wait();
    return static_cast<double>(link->bytes - before) / static_cast<double>(dst.size);
  }

  static Region on_device(const Bytes& bytes) {
    Region region = Buffer(GetParam(), bytes.size()).region();
    copy(region, Region::of(std::span(bytes))).wait();
    return region;
  }

  static Bytes on_host(const Region& region) {
    Bytes bytes(region.size);
    copy(Region::of(std::span(bytes)), region, {.hints = {.compress = false}}).wait();
    return bytes;
  }

  [[nodiscard]] ::testing::AssertionResult plans(const Region& dst, const Region& src, bool compressed,
                                                 std::string_view words, const Hints& hints = {}) const {
    const Plan plan = router.plan(*dst.place, src, hints);
    if (plan.compressed == compressed && plan.why.find(words) != std::string::npos)
      return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << plan.why;
  }

  void await_kernel(const Region& dst, const Region& src) const {
    while (plans(dst, src, false, "being built")) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  const std::shared_ptr<SlowLink> link =
      std::make_shared<SlowLink>(GetParam() == "cl" ? make_opencl_engine() : make_cuda_engine());
  detail::Router router{{link, make_packed_engine()},
                        {},
                        {.least_sample = 256 * KiB,
                         .patience = std::chrono::milliseconds(1000),
                         .cpu_devices_have_links = true,
                         .now = [this] { return link->now(); }}};
};

TEST_P(CompressedHops, CrossBothWaysAtAnyOffsetWhenAsked) {
  const Bytes bytes = mixed_bytes(2 * MiB + 300, 1);
  for (const std::uint64_t size : {std::uint64_t{1}, std::uint64_t{70'001}, 2 * MiB + 9}) {
    Bytes expected(size + 200, std::byte{0xEE}), back = expected;
    const Region there = on_device(expected);
    std::memcpy(&expected[99], &bytes[8], size);
    const double up = send(there.slice(99, size), Region::of(std::span(bytes).subspan(8, size)), true);
    EXPECT_TRUE(same_bytes(on_host(there), expected));
    const double down = send(Region::of(std::span(back).subspan(99, size)), there.slice(99, size), true);
    EXPECT_TRUE(same_bytes(back, expected));
    EXPECT_TRUE(size == 1 || std::max(up, down) < 0.5) << up << " and " << down;
  }
}

TEST_P(CompressedHops, TakeThePackedTierAndFramesAsTheyAreStored) {
  const Bytes bytes = mixed_bytes(MiB + 100'001, 2);
  const Region tier = Buffer("packed", bytes.size()).region();
  copy(tier, Region::of(std::span(bytes))).wait();
  const Bytes shuffled = compress(bytes, {.codec = {Method::ibm842, 0, 8}, .chunk_size = 50'000});
  const Bytes zstd = compress(bytes, {.codec = {Method::zstd}});
  const TempDir dir;
  const auto file =
      File::open(dir.write("frame", compress(bytes, {.chunk_size = 4096, .chunks_per_page = 64})));
  evict(file->descriptor());
  const Region other_codec = unpacked(Frame(Region::of(std::span(zstd))));
  for (const Region& whole : {tier, unpacked(Frame(Region::of(std::span(shuffled)))),
                              unpacked(Frame(file->region({0, file->size()}))), other_codec}) {
    for (const bool compress : {true, false}) {
      const Region src = whole.slice(777, whole.size - 1000), dst = on_device(Bytes(src.size));
      const bool decodable = whole.handle != other_codec.handle;
      EXPECT_TRUE(
          plans(dst, src, compress && decodable, decodable ? "a hint" : "only 842", {.compress = compress}));
      const double crossed = send(dst, src, compress);
      EXPECT_TRUE(compress && decodable ? crossed < 0.6 : crossed == 1) << crossed;
      EXPECT_TRUE(same_bytes(on_host(dst), std::span(bytes).subspan(777, src.size)));
    }
  }
}

TEST_P(CompressedHops, FillThePackedTierWithWhatTheDeviceEncodes) {
  const Bytes bytes = mixed_bytes(MiB + 200'003, 6);
  const Region there = on_device(bytes);
  for (const Extent part : {Extent{0, bytes.size()}, {5, 9}, {70'001, MiB + 65'536}}) {
    const Region tier = Buffer("packed", bytes.size()).region();
    const double crossed =
        send(tier.slice(part.offset, part.size), there.slice(part.offset, part.size), true);
    EXPECT_TRUE(part.size < KiB || crossed < 0.5) << crossed;
    Bytes expected(bytes.size());
    std::memcpy(&expected[part.offset], &bytes[part.offset], part.size);
    EXPECT_TRUE(same_bytes(decompress(frame_of(tier)), expected));
  }
  EXPECT_TRUE(plans(Buffer("packed", 1).region(), there, true, "encoded on the device", {.compress = true}));
}

TEST_P(CompressedHops, ReportDamageThatTheDeviceOrTheHostFinds) {
  const Bytes bytes = mixed_bytes(300'000, 3);
  Bytes stored = compress(bytes);
  const Frame frame(Region::of(std::span(stored)));
  const Region dst = on_device(bytes);
  for (const auto& [number, method] : {std::pair{0, Method::ibm842}, {2, Method::raw}}) {
    const Chunk chunk = frame.chunks({0, bytes.size()})[number];
    ASSERT_EQ(chunk.packing.method, method);
    stored[chunk.stored_offset + 3] ^= std::byte{1};
    EXPECT_TRUE(
        fails(ErrorKind::io, "chunk " + std::to_string(number), [&] { send(dst, unpacked(frame), true); }));
    stored[chunk.stored_offset + 3] ^= std::byte{1};
  }
  std::stop_source stop;
  stop.request_stop();
  EXPECT_TRUE(
      fails(ErrorKind::cancelled, "cancelled", [&] { send(dst, unpacked(frame), true, stop.get_token()); }));
}

TEST_P(CompressedHops, BeginOnASlowLinkStopOnNoiseAndBeginAgain) {
  const Bytes keys = packable_bytes(MiB, 4), noise = random_bytes(MiB, 4);
  for (const bool upward : {true, false}) {
    Bytes host(MiB);
    const Region here = Region::of(std::span(host)), there = on_device(host);
    const Region &dst = upward ? there : here, &src = upward ? here : there;
    const auto send_checked = [&](const Bytes& bytes) {
      copy(src, Region::of(std::span(bytes))).wait();
      fill(dst, {}).wait();
      const double crossed = send(dst, src);
      EXPECT_TRUE(same_bytes(on_host(dst), bytes));
      return crossed;
    };
    EXPECT_TRUE(plans(dst, src, false, "not been tried"));
    EXPECT_EQ(send_checked(keys), 1);
    await_kernel(dst, src);
    EXPECT_LT(send_checked(keys), 0.3);
    EXPECT_TRUE(plans(dst, src, true, "as seen"));
    (void)send_checked(noise);
    EXPECT_TRUE(plans(dst, src, false, "did not shrink"));
    EXPECT_EQ(send_checked(keys), 1);
    for (int copies = 0; copies < 30 && send(dst, src) == 1;) ++copies;
    EXPECT_TRUE(plans(dst, src, true, "as seen"));
  }
}

TEST_P(CompressedHops, TakePackedBytesOnceThatWinsAndGoPlainIfItFails) {
  const Bytes bytes = packable_bytes(MiB, 5), stored = compress(bytes),
              noise = compress(random_bytes(MiB, 5));
  const Region src = unpacked(Frame(Region::of(std::span(stored)))), dst = on_device(Bytes(MiB));
  EXPECT_EQ(send(dst, src), 1);
  await_kernel(dst, src);
  EXPECT_LT(send(dst, src), 0.3);
  EXPECT_TRUE(plans(dst, src, true, "decoded on the device"));
  EXPECT_TRUE(plans(dst, unpacked(Frame(Region::of(std::span(noise)))), false, "has not shrunk"));
  EXPECT_TRUE(plans(dst, src.slice(0, 1000), false, "too small"));

  link->loses_tables = true;
  fill(dst, {}).wait();
  EXPECT_GT(send(dst, src), 1);
  EXPECT_TRUE(same_bytes(on_host(dst), bytes));
  EXPECT_TRUE(plans(dst, src, false, "the stand-in broke"));
  EXPECT_TRUE(fails(ErrorKind::io, "the stand-in broke", [&] { send(dst, src, true); }));
}

INSTANTIATE_TEST_SUITE_P(On, CompressedHops, ::testing::Values("cl", "gpu"),
                         [](const auto& place) { return place.param; });

}  // namespace
}  // namespace memferry::testing
