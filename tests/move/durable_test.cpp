// A ticket for persistent memory ends only once its bytes are durable, whichever way they came.
#include <mutex>

#include "memferry/cache/cache.hpp"
#include "memferry/cache/stream.hpp"
#include "move/conformance.hpp"
#include "move/dsa_host.hpp"
#include "support/files.hpp"
#include "support/flushes.hpp"

namespace memferry::testing {
namespace {

// `medium_` holds what a loss of power would leave of `buffer_`: only the bytes that were flushed.
class Durable : public ::testing::TestWithParam<const char*> {
 protected:
  static constexpr std::uint64_t kSize = 9 * MiB;

  // Both while the ticket ends and afterwards, `changed` or more bytes are new, and all are on the medium.
  void expect_durable(const Ticket& ticket, std::uint64_t changed) {
    const auto seen = std::make_shared<Event>();
    ticket.on_done([this, seen](const std::optional<Error>&) {
      const std::lock_guard lock(mutex_);
      EXPECT_TRUE(same_bytes(medium_, buffer_.span()));
      seen->set();
    });
    ticket.wait();
    seen->wait();
    const std::lock_guard lock(mutex_);
    EXPECT_GE(std::exchange(flushed_, 0), changed);
  }

  std::span<std::byte> part(std::uint64_t offset, std::uint64_t size) {
    return buffer_.span().subspan(offset, size);
  }

  const PretendGranularity pretend_{GetParam()};
  const TempDir dir_;
  const std::string place_ = "pmem:" + dir_.path().string();
  const Buffer buffer_ = PersistentStore(place_).create("data", kSize);
  std::mutex mutex_;
  Bytes medium_ = Bytes(kSize);
  std::uint64_t flushed_ = 0;
  const OnFlush to_medium_{[this](std::span<const std::byte> bytes) {
    const std::lock_guard lock(mutex_);
    flushed_ += bytes.size();
    if (bytes.data() >= buffer_.data() && bytes.data() < buffer_.data() + kSize) {
      std::memcpy(&medium_[bytes.data() - buffer_.data()], bytes.data(), bytes.size());
    }
    return 0;
  }};
};

TEST_P(Durable, CopiesFillsAndMovesOfAnySize) {
  for (const std::uint64_t size : {std::uint64_t{1}, std::uint64_t{4099}, detail::kInlineCopyLimit + 1}) {
    SCOPED_TRACE(size);
    const Bytes source = random_bytes(2 * size, size);
    const std::span first = std::span(source).first(size), second = std::span(source).last(size);
    expect_durable(copy(part(61, size), first), size);
    EXPECT_TRUE(same_bytes(part(61, size), first));
    expect_durable(copy(buffer_.region().slice(3, size), Region::of(second)), size);
    expect_durable(copy(part(4, size), part(3, size)), size);
    expect_durable(fill(Region::of(part(70, size)), std::byte{9}), size);
    expect_durable(copy(part(5, size), first, {.engine = "cpu"}), size);
    const Ticket before = fill(Region::of(part(kSize - size, size)), std::byte{7});
    expect_durable(copy(part(6, size), part(kSize - size, size), {.after = &before}), 2 * size);
  }
}

TEST_P(Durable, StridedCopiesScattersAndBatches) {
  Bytes source = random_bytes(32 * KiB, 1);
  const ArrayView packed{source.data(), 8, {64, 64}, {512, 8}};
  for (const char* engine : {"", "cpu"}) {
    const auto at = [&](std::uint64_t offset) { return buffer_.data() + offset + std::strlen(engine) * MiB; };
    for (const ArrayView& dst : {ArrayView{at(0), 8, {64, 64}, {8200, 16}, true},
                                 ArrayView{at(2 * MiB), 8, {64, 64}, {-200, -13'000}, true}}) {
      expect_durable(Mover::shared().copy(dst, packed, {engine}), source.size());
    }
    const ArrayView scattered{at(900 * KiB), 8, {3, 64}, {4096, 8}, true, {}, {20, 2, 9}};
    expect_durable(Mover::shared().copy(scattered, {source.data(), 8, {3, 64}, {512, 8}}, {engine}), 3 * 512);
    const ArrayView square{at(0), 8, {64, 64}, {8200, 16}, true}, flipped{at(0), 8, {64, 64}, {16, 8200}};
    expect_durable(Mover::shared().copy(square, flipped, {engine}), source.size());
  }
  Bytes elsewhere(100);
  const Region hundred = Region::of(std::span(source).first(100));
  expect_durable(Mover::shared().copy({{Region::of(part(8 * MiB, 100)), hundred},
                                       {Region::of(std::span(elsewhere)), hundred},
                                       {buffer_.region().slice(7 * MiB, 100), hundred}}),
                 200);
}

TEST_P(Durable, EveryEngineAndRoute) {
  const Bytes source = random_bytes(kSize, 2);
  // It is large and untouched, so it would pass for a cold mapped file.
  const Mapped mapped(dir_.write("source", source));
  expect_durable(copy(buffer_.span(), mapped.bytes()), kSize);
  EXPECT_TRUE(same_bytes(buffer_.span(), source));

  const Bytes little = random_bytes(300 * KiB, 3);
  const auto at = [&](std::uint64_t offset) { return Region::of(part(offset, little.size())); };
  expect_durable(copy(at(4096), file_site(true).store(little), {.engine = "file"}), little.size());

  DsaHost host({DsaSetup{}});
  Mover with_dsa({host.engine()});
  expect_durable(with_dsa.copy(at(1), Region::of(std::span(little)), {.engine = "dsa"}), little.size());
  expect_durable(with_dsa.fill(at(2), std::byte{5}, {.engine = "dsa"}), little.size());

  Mover mended({failing_after(1000, make_cpu_engine()), make_cpu_engine()});
  expect_durable(mended.copy({{at(3), Region::of(std::span(little))}}), little.size());

  Mover with_vault({make_vault_engine()});
  expect_durable(with_vault.copy(at(5), vault_site().store(little)), little.size());

  // A device that cannot fill gets copies from a staging buffer.
  DsaHost without_fills({DsaSetup{.fills = false}});
  Mover relayed({without_fills.engine()});
  expect_durable(relayed.fill(at(7), std::byte{6}, {.engine = "dsa"}), little.size());
}

TEST_P(Durable, StreamsAndCaches) {
  const auto items = part(0, 3 * MiB);
  for (const auto& tile : Stream(items, {.tile = 700 * KiB, .write_back = true})) {
    set_all(tile.writable(), std::byte{3});
  }
  expect_durable({}, items.size());
  EXPECT_EQ(items.back(), std::byte{3});

  const Bytes source = random_bytes(100 * KiB, 4);
  for (const auto& tile : Stream(std::span(source), {.to = place_})) {
    EXPECT_TRUE(same_bytes(tile, source));
    EXPECT_EQ(Buffer::region_of(tile).value_or(Region{}).place, &buffer_.place());
  }
  expect_durable({}, source.size());

  Cache cache(place_, 1 * MiB, {.copy = true});
  const Entry entry = cache.access(std::span(source));
  EXPECT_TRUE(same_bytes(entry.wait(), source));
  EXPECT_EQ(&entry.place(), &buffer_.place());
  expect_durable({}, source.size());
}

TEST_P(Durable, OwnStoresNeedPersist) {
  buffer_.data()[5000] = std::byte{1};
  EXPECT_FALSE(same_bytes(medium_, buffer_.span()));
  persist(part(5000, 1));
  expect_durable({}, 1);

  Bytes ordinary(100);
  const auto refused = [](std::span<const std::byte> bytes) {
    return fails(ErrorKind::invalid_argument, "persistent memory", [&] { persist(bytes); });
  };
  EXPECT_TRUE(refused(ordinary));
  EXPECT_TRUE(refused({buffer_.data() + 1, kSize}));
  copy(std::span(ordinary), part(0, 100), {.engine = "cpu"}).wait();
  EXPECT_EQ(flushed_, 0U);
}

INSTANTIATE_TEST_SUITE_P(Granularities, Durable, ::testing::Values("cache_line", "page"));

TEST(DurableOnDisk, TheTicketWaitsForTheDiskAndReportsItsFailure) {
  const PretendGranularity pretend("page");
  const TempDir dir;
  const Buffer buffer("pmem:" + dir.path().string(), 100);
  Event flushing, go_on;
  const OnFlush failing([&](std::span<const std::byte>) {
    flushing.set();
    go_on.wait();
    return EIO;
  });
  const Ticket ticket = fill(buffer.region(), std::byte{1});
  flushing.wait();
  EXPECT_FALSE(ticket.done());
  go_on.set();
  EXPECT_TRUE(fails(ErrorKind::io, "cannot make bytes durable at pmem:", [&] { ticket.wait(); }));
}

}  // namespace
}  // namespace memferry::testing
