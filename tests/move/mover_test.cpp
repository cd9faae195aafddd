#include <hwy/targets.h>
#include <sys/epoll.h>

#include <array>
#include <thread>
#include <utility>

#include "move/conformance.hpp"
#include "move/cpu/kernels.hpp"
#include "move/file/call_queue.hpp"
#include "support/files.hpp"
#include "support/forbid.hpp"

namespace memferry::testing {
namespace {

using Names = std::vector<std::string>;

TEST(Mover, CopiesSmallSpansInline) {
  std::array<int, 4> numbers{1, 2, 3, 4};
  EXPECT_TRUE(copy(std::span(numbers).last(3), std::span(numbers).first(3)).done());
  EXPECT_EQ(numbers, (std::array{1, 1, 2, 3}));
}

TEST(Mover, RefusesBadArgumentsAtOnce) {
  const Bytes source(10);
  Bytes small(9), fitting(10);
  const Region vault = vault_site().store(source);
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "has 9 bytes and the source 10",
                    [&] { (void)copy(small, source); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "read-only",
                    [&] { (void)copy(Region::of(std::span(source)), vault); }));
  EXPECT_TRUE(fails(ErrorKind::unavailable, "there are dsa, cpu, file",
                    [&] { (void)copy(fitting, source, {"cpi"}); }));
  EXPECT_TRUE(
      fails(ErrorKind::unavailable, "engine asked for", [&] { (void)copy(fitting, source, {"file"}); }));
  EXPECT_TRUE(fails(ErrorKind::unavailable, "from vault:0",
                    [&] { (void)copy(Region::of(std::span(fitting)), vault); }));
}

TEST(Mover, RelaysBetweenPlacesThatNoEngineJoins) {
  Mover mover({make_file_engine(), make_vault_engine()});
  const Bytes bytes = random_bytes(21 * MiB + 1, 1);
  const Region src = file_site(true).store(bytes), dst = vault_site().store(Bytes(bytes.size()));
  EXPECT_EQ(mover.plan(*dst.place, *src.place, GiB).engines, (Names{"file", "vault"}));
  mover.copy(dst, src).wait();
  EXPECT_TRUE(same_bytes(vault_site().load(dst), bytes));

  Mover broken({make_file_engine(), failing_after(9 * MiB, make_vault_engine())});
  EXPECT_TRUE(fails(ErrorKind::io, "stand-in broke", [&] { broken.copy(dst, src).wait(); }));
}

TEST(Mover, TakesOneBatchOverSeveralRoutes) {
  Mover mover({make_cpu_engine(), make_file_engine(), make_vault_engine()});
  const Bytes bytes = random_bytes(6000, 1);
  const std::array sources{host_site().store(bytes), file_site(true).store(bytes), vault_site().store(bytes)};
  const Buffer dst("local", 6000);
  std::vector<Transfer> batch;
  for (std::uint64_t at = 0; at < 6000; at += 500) {
    batch.push_back({dst.region().slice(at, 500), sources.at(at / 500 % 3).slice(at, 500)});
  }
  mover.copy(batch).wait();
  EXPECT_TRUE(same_bytes(dst.span(), bytes));
}

TEST(Ticket, KeepsBothEndsAliveUntilTheCopyEnds) {
  Event open;
  Mover mover({held_until(open, make_cpu_engine())});
  Region dst = host_site().store(Bytes(2 * MiB)), src = host_site().store(Bytes(2 * MiB));
  const std::weak_ptr dst_owner = dst.owner, src_owner = src.owner;
  const Ticket ticket = mover.copy(std::exchange(dst, {}), std::exchange(src, {}));
  EXPECT_FALSE(ticket.wait(Clock::now() + std::chrono::milliseconds(1)));
  EXPECT_FALSE(dst_owner.expired() || src_owner.expired());
  open.set();
  ticket.wait();
  EXPECT_TRUE(dst_owner.expired() && src_owner.expired());
}

TEST(Ticket, ForRawSpansWaitsWhenDropped) {
  const Bytes src = random_bytes(32 * MiB, 1);
  Bytes dst(src.size());
  (void)copy(dst, src);
  EXPECT_EQ(dst.back(), src.back());
  EXPECT_TRUE(same_bytes(dst, src));
}

TEST(Ticket, PassesAFailureDownALongChain) {
  Event open;
  Mover mover({held_until(open, make_cpu_engine())});
  const Buffer one("local", 8), other("local", 8);
  const Ticket first = mover.copy(one.region(), other.region(), {"cpu"});
  Ticket last = mover.copy(one.region(), other.region(), {.after = &first});
  for (int i = 0; i < 50'000; ++i) last = mover.copy(one.region(), other.region(), {.after = &last});
  first.cancel();
  open.set();
  EXPECT_TRUE(fails(ErrorKind::cancelled, "cancelled", [&] { last.wait(); }));
}

TEST(Ticket, FromBeforeAForkFailsInTheChildAndEndsInTheParent) {
  Event open;
  Mover mover({held_until(open, make_cpu_engine())});
  const Buffer one("local", 2 * MiB), other("local", 2 * MiB);
  const Ticket ticket = mover.copy(one.region(), other.region());
  EXPECT_TRUE(holds_in_child([&] { return fails(ErrorKind::cancelled, "fork", [&] { ticket.wait(); }); }));
  open.set();
  ticket.wait();
}

TEST(Mover, ReadsAndWritesColdMappingsPastThePageCache) {
  const TempDir dir;
  const Bytes bytes = random_bytes(16 * MiB, 1);
  const Mapped src(dir.write("src", bytes)), dst(dir.write("dst", Bytes(bytes.size())));
  Bytes middle(bytes.size());
  copy(middle, src.bytes()).wait();
  copy(dst.bytes(), middle).wait();
  EXPECT_EQ(src.resident_bytes() + dst.resident_bytes(), 0U);
  EXPECT_TRUE(same_bytes(dst.bytes(), bytes));
}

TEST(Mover, ReadsChangedPrivatePagesAsMemory) {
  const TempDir dir;
  Bytes bytes = random_bytes(16 * MiB, 1), copied(bytes.size());
  const Mapped src(dir.write("src", bytes), MAP_PRIVATE);
  src.bytes()[5] = bytes[5] = ~bytes[5];
  copy(copied, src.bytes()).wait();
  EXPECT_TRUE(same_bytes(copied, bytes));
}

// A random view of `storage`: axes permuted, stepped and reversed.
ArrayView random_view(Bytes& storage, const std::vector<std::uint64_t>& shape, std::uint64_t item_size,
                      std::mt19937_64& random) {
  ArrayView view{storage.data() + random() % 64, item_size, shape, std::vector<std::int64_t>(3), true};
  std::array<std::size_t, 3> axes{2, 1, 0};
  if (random() % 2 == 0) std::ranges::shuffle(axes, random);
  auto stride = static_cast<std::int64_t>(item_size);
  for (const std::size_t axis : axes) {
    if (random() % 4 == 0) stride *= 2;
    const bool reversed = random() % 5 == 0;
    view.strides[axis] = reversed ? -stride : stride;
    if (reversed) view.data += stride * (shape[axis] - 1);
    stride *= static_cast<std::int64_t>(shape[axis]);
  }
  if (random() % 3 == 0) {
    for (std::uint64_t row = 0; row < shape[0]; ++row) view.rows.push_back(row);
    std::ranges::shuffle(view.rows, random);
  }
  return view;
}

// Where the run along the last axis starts.
std::int64_t offset_of(const ArrayView& view, const Bytes& storage, std::uint64_t run) {
  const std::uint64_t row = run / view.shape[1];
  return view.data - storage.data() +
         static_cast<std::int64_t>(view.rows.empty() ? row : view.rows[row]) * view.strides[0] +
         static_cast<std::int64_t>(run % view.shape[1]) * view.strides[1];
}

TEST(Mover, StridedCopiesEqualAPlainLoop) {
  std::mt19937_64 random(3);
  for (int round = 0; round < 300; ++round) {
    // Every fiftieth is large enough to be split in the middle of a run.
    const std::vector<std::uint64_t> shape{round % 50 == 0 ? 2500 : 1 + random() % 9,
                                           round % 50 == 0 ? 7 : 1 + random() % 4,
                                           round % 50 == 0 ? 11 : 1 + random() % 6};
    const std::uint64_t item_size = round % 50 == 0 ? 13 : std::array{1, 2, 3, 4, 8, 16}.at(random() % 6);
    const std::uint64_t count = shape[0] * shape[1] * shape[2];
    Bytes from = random_bytes(8 * count * item_size + 64, round), apart(from.size());
    Bytes& to = round % 3 == 0 ? from : apart;
    const ArrayView dst = random_view(to, shape, item_size, random),
                    src = random_view(from, shape, item_size, random);
    Bytes expected = to;
    const std::int64_t length = static_cast<std::int64_t>(shape[2]), out_step = dst.strides[2],
                       in_step = src.strides[2];
    for (std::uint64_t run = 0; run < shape[0] * shape[1]; ++run) {
      std::byte* out = &expected[offset_of(dst, to, run)];
      const std::byte* in = &from[offset_of(src, from, run)];
      for (std::int64_t i = 0; i < length; ++i) std::memcpy(out + i * out_step, in + i * in_step, item_size);
    }
    Mover::shared().copy(dst, src, {round % 2 == 0 ? "cpu" : ""}).wait();
    ASSERT_TRUE(same_bytes(to, expected)) << "round " << round;
  }
}

TEST(CpuKernels, AreRightOnEveryInstructionSet) {
  const Bytes src = random_bytes(70'000, 1);
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (std::size_t size = 0; size < 60'000; size += size < 200 ? 1 : 4999) {
      Bytes got(size + 200), want = got;
      copy_non_temporal(&got[size % 67], &src[size % 61], size);
      std::memcpy(&want[size % 67], &src[size % 61], size);
      ASSERT_TRUE(same_bytes(got, want)) << hwy::TargetName(target);
      fill_non_temporal(&got[size % 71], std::byte{3}, size);
      std::memset(&want[size % 71], 3, size);
      ASSERT_TRUE(same_bytes(got, want)) << hwy::TargetName(target);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(FileEngine, MergesNeighbouringRanges) {
  const Region file = file_site(true).store(Bytes(4 * MiB)), memory = Buffer("local", MiB).region();
  std::vector<Transfer> batch{{memory.slice(0, 10), file.slice(3 * MiB, 10)}};
  for (std::uint64_t i = 100; i > 0; --i)
    batch.push_back({memory.slice(i * 100, 100), file.slice(i * 1000, 100)});
  EXPECT_EQ(file_engine::plan(batch).size(), 2U);
}

TEST(FileEngine, FencesADirectWriteWhereAFolioCouldReachIntoIt) {
  const Region file = file_site(true).store(Bytes(12 * MiB)), memory = Buffer("local", 10 * MiB).region();
  if (!File::of(file)->direct() || page_size() != 4 * KiB)
    GTEST_SKIP() << "it needs O_DIRECT and small pages";
  const auto direct_part = [&](std::uint64_t offset, std::uint64_t size) {
    std::vector<Transfer> pieces;
    for (std::uint64_t at = 0; at < size; at += MiB)
      pieces.push_back({file.slice(offset + at, MiB), memory.slice(at, MiB)});
    Extent direct;
    for (const file_engine::Call& call : file_engine::plan(pieces)) {
      if (call.direct)
        direct = {direct.size == 0 ? call.extent.offset : direct.offset, direct.size + call.extent.size};
    }
    return direct;
  };
  EXPECT_EQ(direct_part(MiB, 10 * MiB), (Extent{MiB + 4 * KiB, 10 * MiB - 8 * KiB}));
  EXPECT_EQ(direct_part(2 * MiB, 2 * MiB), (Extent{2 * MiB, 2 * MiB}));
  EXPECT_EQ(direct_part(MiB + 1, MiB), (Extent{MiB + 4 * KiB, MiB - 4 * KiB}));

  for (const bool cached : {false, true}) {
    file_engine::CallQueue queue;
    queue.push({.transfers = {{file.slice(2 * MiB, 2 * MiB), memory.slice(0, 2 * MiB)}}},
               [](const Outcome&) {});
    const int buffered = File::of(file)->descriptor();
    ASSERT_GE(pwrite(buffered, memory.address(), cached ? 4 * KiB : 0, 2 * MiB), 0);
    EXPECT_EQ(queue.try_pop()->arguments().descriptor == buffered, cached);
  }
}

TEST(FileEngine, ReportsAFileCutShort) {
  for (const bool io_uring : {true, false}) {
    for (const bool cold : {true, false}) {
      Mover mover({make_file_engine({io_uring})});
      const Region file = file_site(cold).store(Bytes(6 * MiB));
      ASSERT_EQ(ftruncate(File::of(file)->descriptor(), 6 * MiB - 1), 0);
      EXPECT_TRUE(fails(ErrorKind::io, "cut short",
                        [&] { mover.copy(Buffer("local", 6 * MiB).region(), file).wait(); }));
    }
  }
}

TEST(FileEngine, StartsWithoutInterruptingTheCallersSystemCalls) {
  const Region file = file_site(true).store(Bytes(MiB));
  Mover mover({make_file_engine()});
  mover.copy(Buffer("local", MiB).region(), file).wait();
  const int set = epoll_create1(0);
  epoll_event event{};
  EXPECT_EQ(epoll_wait(set, &event, 1, 100), 0);
  close(set);
}

TEST(FileEngine, SurvivesForksDuringReads) {
  const Bytes bytes = random_bytes(16 * MiB, 1);
  const Region file = file_site(true).store(bytes);
  for (int round = 0; round < 5; ++round) {
    const Buffer buffer("local", bytes.size());
    const Ticket ticket = copy(buffer.region(), file);
    EXPECT_TRUE(holds_in_child([] { return true; }));
    ticket.wait();
    EXPECT_TRUE(same_bytes(buffer.span(), bytes));
  }
}

TEST(FileEngine, UsesThreadsWhereIoUringIsForbidden) {
  const Bytes bytes = random_bytes(3 * MiB, 1);
  const Region file = file_site(true).store(bytes);
  for (const std::uint32_t system_call : {SYS_io_uring_setup, SYS_io_uring_enter}) {
    EXPECT_TRUE(holds_in_child([&] {
      if (!forbid(system_call) || !forbid(SYS_mbind) || !forbid(SYS_move_pages)) return false;
      const Buffer buffer("fast", bytes.size());
      copy(buffer.region(), file).wait();
      return same_bytes(buffer.span(), bytes) &&
             Mover::shared().engines()[2]->description().find("not permitted") != std::string::npos;
    }));
  }
}

}  // namespace
}  // namespace memferry::testing
