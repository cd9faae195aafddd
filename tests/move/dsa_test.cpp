#include <hwloc.h>
#include <linux/idxd.h>

#include <future>

#include "move/conformance.hpp"
#include "move/dsa/spread.hpp"
#include "move/dsa/waiting.hpp"
#include "move/dsa_host.hpp"
#include "move/parts.hpp"
#include "topology/text.hpp"

namespace memferry::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::Values;
using Counts = DsaDevice::Counts;

Subject on_model(const std::vector<DsaSetup>& setups) {
  const auto make = [setups] {
    struct Both {
      explicit Both(const std::vector<DsaSetup>& devices) : host(devices) {}
      DsaHost host;
      std::shared_ptr<Engine> engine = host.engine();
    };
    const auto both = std::make_shared<Both>(setups);
    return std::shared_ptr<Engine>(both, both->engine.get());
  };
  return {make, host_site()};
}

// The suite is slow under ThreadSanitizer, and the last subject has a queue of each kind.
#ifndef __SANITIZE_THREAD__
INSTANTIATE_TEST_SUITE_P(DsaShared, Conformance, Values(on_model({DsaSetup{}})));
INSTANTIATE_TEST_SUITE_P(DsaDedicated, Conformance,
                         Values(on_model({{.dedicated = true, .size = 4, .max_transfer = 64 * KiB}})));
INSTANTIATE_TEST_SUITE_P(DsaByWrite, Conformance,
                         Values(on_model({{.may_map = false, .write_takes_batches = false}})));
#endif
INSTANTIATE_TEST_SUITE_P(DsaSeveralWithFaults, Conformance,
                         Values(on_model({{.max_batch = 4, .trouble = 0.2},
                                          {.dedicated = true, .size = 2, .fills = false, .trouble = 0.2},
                                          {.max_transfer = 256 * KiB, .may_map = false, .trouble = 0.2}})));

::testing::AssertionResult says(const std::optional<std::string>& text, std::string_view words) {
  if (text && text->find(words) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "'" << words << "' is not in: " << text.value_or("(nothing)");
}

// A source, and a destination that a copy should make equal to it.
struct Pair {
  explicit Pair(std::size_t size) : src(random_bytes(size, size)), dst(size) {}

  Ticket copy(Mover& mover, const Hints& hints = {}) {
    return mover.copy(in_pieces(src.size()), {.hints = hints});
  }

  std::vector<Transfer> in_pieces(std::size_t size) {
    std::vector<Transfer> pieces;
    for (std::size_t at = 0; at < src.size(); at += size) {
      pieces.push_back(
          {Region::of(std::span(dst).subspan(at, size)), Region::of(std::span(src).subspan(at, size))});
    }
    std::ranges::reverse(pieces);  // Or the Mover would join them again.
    return pieces;
  }
  [[nodiscard]] ::testing::AssertionResult copied() const { return same_bytes(dst, src); }

  Bytes src, dst;
};

// Pages that nothing has touched.
Region fresh_pages(std::size_t size, int protection = PROT_READ | PROT_WRITE) {
  void* pages = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(pages, size, MADV_NOHUGEPAGE);
  return Region::of(std::span(static_cast<std::byte*>(pages), size),
                    std::shared_ptr<void>(pages, [size](void* start) { munmap(start, size); }));
}

DsaDevice::Verdict on_every(Wire::Opcode opcode, std::uint8_t status) {
  return [=](const Wire& wire) { return wire.opcode() == opcode ? status : DsaDevice::kRun; };
}

// The paths of this process's threads that drive a queue.
std::vector<std::filesystem::path> feeder_threads() {
  std::vector<std::filesystem::path> found;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    if (topology::read_text(task.path() / "comm") == "memferry dsa\n") found.push_back(task.path());
  }
  return found;
}

// The model itself.

TEST(DsaModel, RejectsWhatTheHardwareRejects) {
  DsaDevice device({.max_transfer = 4096, .max_batch = 4, .cache_control = false});
  alignas(64) std::array<std::uint8_t, 64> record{}, member_record{};
  Pair pair(8192);
  const auto address = [](const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); };
  const auto plain = [&](std::uint8_t opcode) {
    return Wire().set(4, 3, 0xc).set(7, 1, opcode).set(8, 8, address(&record));
  };
  const auto move = [&] {
    return plain(3)
        .set(16, 8, address(pair.src.data()))
        .set(24, 8, address(pair.dst.data()))
        .set(32, 4, 4096);
  };
  std::array<Wire, 2> list;
  const auto batch = [&] { return plain(1).set(16, 8, address(&list)).set(32, 4, 2); };
  const auto status_of = [&](const Wire& wire) {
    record[0] = member_record[0] = 0;
    device.take(wire);
    device.drain();
    return record[0];
  };
  EXPECT_EQ(status_of(move()), DSA_COMP_SUCCESS);
  EXPECT_TRUE(device.take_violations().empty());

  const std::vector<std::pair<Wire, int>> cases{
      {plain(0x7f), DSA_COMP_BAD_OPCODE},
      {move().set(4, 3, 0xc | IDXD_OP_FLAG_FENCE), DSA_COMP_INVALID_FLAGS},
      {move().set(4, 3, 0xc | IDXD_OP_FLAG_BOF), DSA_COMP_INVALID_FLAGS},
      {move().set(4, 3, 0xc | IDXD_OP_FLAG_CC), DSA_COMP_INVALID_FLAGS},
      {move().set(63, 1, 1), DSA_COMP_NOZERO_RESERVE},
      {plain(0).set(32, 4, 1), DSA_COMP_NOZERO_RESERVE},
      {batch().set(24, 8, 64), DSA_COMP_NOZERO_RESERVE},
      {move().set(32, 4, 0), DSA_COMP_XFER_ERANGE},
      {move().set(32, 4, 4097), DSA_COMP_XFER_ERANGE},
      {batch().set(32, 4, 1), DSA_COMP_DESC_CNT_ERANGE},
      {batch().set(32, 4, 5), DSA_COMP_DESC_CNT_ERANGE},
      {move().set(24, 8, address(&pair.src[4095])), DSA_COMP_OVERLAP_BUFFERS},
      {batch().set(16, 8, address(&list) + 32), DSA_COMP_DESCLIST_ALIGN},
      {move().set(8, 8, address(&record[16])), DSA_COMP_NONE},
  };
  for (const auto& [wire, status] : cases) {
    EXPECT_EQ(status_of(wire), status);
    EXPECT_EQ(device.take_violations().size(), 1U) << status;
  }
  list = {Wire(), batch().set(8, 8, address(&member_record))};
  EXPECT_EQ(status_of(batch()), DSA_COMP_BATCH_FAIL);
  EXPECT_EQ(member_record[0], DSA_COMP_BAD_OPCODE);
  EXPECT_EQ(device.take_violations().size(), 1U);

  DsaDevice dedicated({.dedicated = true, .size = 1});
  dedicated.stall(true);
  EXPECT_TRUE(dedicated.take({}));
  EXPECT_FALSE(dedicated.take({}));
  EXPECT_EQ(dedicated.take_violations(), std::vector<std::string>{"a dedicated queue overflow"});
}

// Discovery.

TEST(DsaDiscovery, WithoutADeviceTheNextEngineCopiesAndTheNameIsAnError) {
  Mover mover({make_dsa_engine({.sysfs = TempDir().path()}), make_cpu_engine()});
  Pair pair(3 * MiB);
  EXPECT_TRUE(fails(ErrorKind::unavailable, "the dsa engine cannot run here: no DSA device in",
                    [&] { (void)mover.copy(pair.in_pieces(MiB), {"dsa"}); }));
  pair.copy(mover).wait();
  EXPECT_TRUE(pair.copied());
}

TEST(DsaDiscovery, SaysWhyAQueueIsUnusableAndHowToMendIt) {
  using Attributes = std::vector<std::pair<std::string, std::string>>;
  const std::vector<std::pair<Attributes, std::string>> cases{
      {{{"dsa0/state", "disabled"}}, "dsa0: disabled; configure a work queue"},
      {{{"dsa0/state", "halted"}}, "dsa0: halted"},
      {{{"dsa0/state", "disabled"}, {"dsa0/pasid_enabled", "0"}}, "intel_iommu=on,sm_on"},
      {{{"wq0.0/state", "disabled"}}, "dsa0: no work queue is enabled; run accel-config"},
      {{{"wq0.0/type", "kernel"}}, "wq0.0: it belongs to the kernel; configure it with --type=user"},
      {{{"wq0.0/size", "many"}}, "--wq-size"},
      {{{"wq0.0/max_transfer_size", "0"}}, "--max-transfer-size"},
      {{{"wq0.0/op_config", "ffffffff,fffffff7"}}, "--op-config"},
      {{{"wq0.0/mode", "dedicated"}, {"wq0.0/name", "dpdk_0"}}, "dedicated to another program"},
  };
  for (const auto& [attributes, reason] : cases) {
    DsaHost host({DsaSetup{}});
    for (const auto& [name, value] : attributes) host.set(name, value);
    EXPECT_TRUE(says(host.engine()->why_unavailable(), reason));
    EXPECT_EQ(host[0].counts().taken, 0U);
  }
}

TEST(DsaDiscovery, SaysWhyAQueueDoesNotWork) {
  DsaHost host({{}, {.may_map = false}, {}, {}, {}});
  host.options.patience = 5ms;
  std::filesystem::remove(host.options.device_folder / "wq0.0");
  host.write_error = EINVAL;
  host[2].judge(on_every(Wire::kNoop, DsaDevice::kLose));
  host[3].judge(on_every(Wire::kNoop, DsaDevice::kLose));
  host[4].judge(on_every(Wire::kNoop, DSA_COMP_PRIV_BAD));
  const auto why = host.engine()->why_unavailable();
  EXPECT_TRUE(says(why, "wq0.0: cannot open its file"));
  EXPECT_TRUE(says(why, "CAP_SYS_RAWIO"));
  EXPECT_TRUE(says(why, "wq2.0, wq3.0: it did not answer a no-op"));
  EXPECT_TRUE(says(why, "wq4.0: a no-op ended with status 0x1d"));
}

TEST(DsaDiscovery, DescribesTheQueuesInUseAndTheOthers) {
  DsaHost host({{}, {.node = -1, .dedicated = true, .max_batch = 1}, {.fills = false, .may_map = false}, {}});
  host.set("dsa3/state", "disabled");
  host.set("dsa0/pasid_enabled", "0");
  // A better queue that cannot be opened, and a compression device's.
  for (const std::string queue : {"wq0.1", "wq7.0"}) {
    std::filesystem::copy(host.options.sysfs / "wq1.0", host.options.sysfs / queue);
  }
  host.set("iax7/state", "enabled");
  const auto engine = host.engine();
  EXPECT_EQ(engine->why_unavailable(), std::nullopt);
  for (const char* words : {"wq0.0 (node 0): shared, by ENQCMD, batches of 32, transfers of 2 MiB",
                            "wq1.0: dedicated, by MOVDIR64B, no batches", "by write()", "no fills",
                            "Not in use: dsa3: disabled", "wq0.1: cannot open"}) {
    EXPECT_TRUE(says(engine->description(), words));
  }
  EXPECT_FALSE(says(engine->description(), "wq7.0"));
  EXPECT_GT(engine->nominal_speed().value_or(Speed{}).bandwidth, dsa::kDeviceBandwidth);
}

TEST(DsaDiscovery, ReadsAnOldKernelsAttributes) {
  DsaHost host({DsaSetup{}});
  host.set("dsa0/op_cap", "0x1003f03ef 0x0 0x0 0x0");
  std::filesystem::remove(host.options.sysfs / "wq0.0/max_batch_size");
  std::filesystem::remove(host.options.sysfs / "wq0.0/max_transfer_size");
  EXPECT_TRUE(says(host.engine()->description(), "batches of 32, transfers of 2 MiB, no fills"));
}

TEST(DsaDiscovery, KeepsToTheListedQueues) {
  DsaHost host({{}, {.dedicated = true}});
  host.set("wq1.0/name", "app");
  host.options.queues = "wq1.0,wq9.9";
  EXPECT_TRUE(says(host.engine()->description(), "MOVDIR64B"));
  EXPECT_TRUE(says(host.engine()->description(), "wq9.9: no DSA device has this queue"));
  host.options.queues = "";
  setenv("MEMFERRY_DSA_QUEUES", "none", 1);
  EXPECT_TRUE(says(host.engine()->why_unavailable(), "switched off"));
  unsetenv("MEMFERRY_DSA_QUEUES");
  EXPECT_EQ(host[0].counts().taken, 0U);
}

TEST(DsaDiscovery, RefusesASenselessPatience) {
  for (const auto patience : {0ms, -1ms, std::chrono::milliseconds::max()}) {
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "patience",
                      [&] { (void)make_dsa_engine({.patience = patience}); }));
  }
}

// Submitting.

TEST(DsaQueue, BatchesSmallTransfersAndCutsLargeOnes) {
  DsaHost host({{.max_transfer = MiB, .max_batch = 8}});
  Mover mover({host.engine()});
  Pair small(17 * KiB), large(4 * MiB);
  mover.copy(small.in_pieces(KiB)).wait();
  EXPECT_EQ(host[0].counts().taken, 1 + 3U);  // The no-op, two batches, and a lone transfer.
  large.copy(mover).wait();
  EXPECT_EQ(host[0].counts().taken, 1 + 3 + 4U);
  EXPECT_EQ(host[0].counts().batches, 2U);
  EXPECT_TRUE(small.copied() && large.copied());
}

TEST(DsaQueue, NeverOverfillsADedicatedQueue) {
  for (const bool may_map : {true, false}) {
    DsaHost host({{.dedicated = true, .size = 5, .max_batch = 1, .may_map = may_map}});
    Mover mover({host.engine()});
    Pair pair(200 * KiB);
    host[0].stall(true);
    const Ticket ticket = mover.copy(pair.in_pieces(KiB));
    host[0].await([](const Counts& counts) { return counts.taken >= 1 + 5; });
    host[0].stall(false);
    ticket.wait();
    EXPECT_TRUE(pair.copied());
    EXPECT_EQ(host[0].counts().refused, 0U);
    EXPECT_GT(host[0].counts().overtaken, 0U);
  }
}

TEST(DsaQueue, RetriesWhileASharedQueueIsFull) {
  for (const bool may_map : {true, false}) {
    DsaHost host({{.may_map = may_map}});
    host[0].crowd(true);
    Mover mover({host.engine()});
    Pair pair(3 * MiB);
    const Ticket ticket = pair.copy(mover);
    host[0].await([](const Counts& counts) { return counts.refused > 40; });
    host[0].crowd(false);
    ticket.wait();
    EXPECT_TRUE(pair.copied());
  }
}

TEST(DsaQueue, GivesUpOnAQueueThatStaysFullButComesBackToIt) {
  DsaHost host({DsaSetup{}});
  host.options.patience = 5ms;
  Mover mover({host.engine()});
  Pair pair(MiB);
  host[0].crowd(true);
  EXPECT_TRUE(fails(ErrorKind::io, "wq0.0 stayed full", [&] { pair.copy(mover).wait(); }));
  host[0].crowd(false);
  pair.copy(mover).wait();
  EXPECT_TRUE(pair.copied());
}

TEST(DsaQueue, WritesWithShortCountsAndLearnsThatBatchesAreRefused) {
  DsaHost host({{.may_map = false, .write_takes_batches = false, .trouble = 0.2}});
  Mover mover({host.engine()});
  EXPECT_TRUE(says(mover.engines()[0]->description(), "by write(), batches of 32"));
  Pair pair(300 * KiB);
  mover.copy(pair.in_pieces(KiB)).wait();
  EXPECT_TRUE(pair.copied());
  EXPECT_EQ(host[0].counts().bytes, pair.src.size());
  EXPECT_GT(host.short_counts, 0);
  EXPECT_TRUE(says(mover.engines()[0]->description(), "by write(), no batches"));
  host.write_error = ENXIO;
  EXPECT_TRUE(fails(ErrorKind::io, "write() failed", [&] { pair.copy(mover).wait(); }));
}

TEST(DsaQueue, WritesWhereTheCpuLacksTheInstructions) {
  DsaHost host({{}, {.dedicated = true}});
  host.has_instructions = false;
  Mover mover({host.engine()});
  Pair pair(MiB);
  pair.copy(mover, {.split = Split::all}).wait();
  EXPECT_TRUE(pair.copied());
}

// With no seam at all: the device file is a pipe, which takes the real write(2).
TEST(DsaQueue, RunsThroughThePublicInterfaceAndTheRealSystemCalls) {
  DsaHost host({{.dedicated = true, .trouble = 0.2}});
  const auto path = host.options.device_folder / "wq0.0";
  std::filesystem::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  const std::jthread driver([&] {
    const int pipe = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    for (Wire wire; read(pipe, wire.bytes.data(), 64) == 64;) host[0].take(wire);
    close(pipe);
  });
  Mover mover({make_dsa_engine(host.options)});
  Pair pair(4 * MiB);
  mover.copy(pair.in_pieces(4 * KiB)).wait();
  EXPECT_TRUE(pair.copied());
}

TEST(DsaQueue, WritesIntoTheCpuCacheAsHintedWhereTheDeviceCan) {
  const auto cached = [](bool able, std::size_t size, std::optional<bool> hint) {
    DsaHost host({{.cache_control = able}});
    Mover mover({host.engine()});
    Pair(size).copy(mover, {.into_cpu_cache = hint}).wait();
    return host[0].counts().bytes_into_cache;
  };
  EXPECT_EQ(cached(true, KiB, std::nullopt), KiB);
  EXPECT_EQ(cached(true, 3 * MiB, std::nullopt), 0U);
  EXPECT_EQ(cached(true, KiB, false), 0U);
  EXPECT_EQ(cached(true, 3 * MiB, true), 3 * MiB);
  EXPECT_EQ(cached(false, KiB, true), 0U);
}

TEST(DsaQueue, LeavesToTheCpuWhatTheDeviceShouldNotDo) {
  DsaHost host({{.fills = false}});
  const auto engine = host.engine();
  EXPECT_TRUE(engine->serves(Operation::copy, host_place(), host_place()));
  EXPECT_FALSE(engine->serves(Operation::copy, host_place(), Place{.name = "gpu:0"}));
  for (const Operation operation : {Operation::fill, Operation::move, Operation::strided}) {
    EXPECT_FALSE(engine->serves(operation, host_place(), host_place()));
  }
}

// Faults and errors.

TEST(DsaFaults, MapsAbsentPagesWithOneFaultAnEnd) {
  DsaHost host({DsaSetup{}});
  Mover mover({host.engine()});
  const Region dst = fresh_pages(2 * MiB), src = fresh_pages(2 * MiB);
  std::memset(src.address(), 7, 100 * KiB);
  std::memset(dst.address(), 9, 300 * KiB);
  mover.copy({{dst, src}}).wait();
  EXPECT_TRUE(same_bytes(host_site().load(dst), host_site().load(src)));
  EXPECT_EQ(host[0].counts().read_faults, 1U);
  EXPECT_EQ(host[0].counts().write_faults, 1U);
  EXPECT_EQ(host[0].counts().bytes, 2 * MiB);
}

TEST(DsaFaults, ResumesWithoutMovingAByteTwice) {
  DsaHost host({{.max_batch = 3, .trouble = 0.3}});
  Mover mover({host.engine()});
  Pair pair(3'000'000);
  mover.copy(pair.in_pieces(5000)).wait();
  EXPECT_TRUE(pair.copied());
  const Counts counts = host[0].counts();
  EXPECT_EQ(counts.bytes, pair.src.size());
  EXPECT_GT(std::min({counts.read_faults, counts.write_faults, counts.list_faults}), 10U);
}

TEST(DsaFaults, BlocksOnFaultsOnlyIfAskedAndAllowed) {
  for (const auto& [asked, allowed] : {std::pair{true, true}, {true, false}, {false, true}}) {
    DsaHost host({{.block_on_fault = allowed}});
    host.options.block_on_fault = asked;
    Mover({host.engine()}).fill(fresh_pages(MiB), std::byte{1}, {"dsa"}).wait();
    EXPECT_EQ(host[0].counts().write_faults, asked && allowed ? 0U : 1U);
  }
}

TEST(DsaFaults, ReportsPagesThatCannotBeMapped) {
  DsaHost host({DsaSetup{}});
  Mover mover({host.engine()});
  const Region good = host_site().store(Bytes(MiB));
  EXPECT_TRUE(fails(ErrorKind::io, "destination that cannot be written", [&] {
    mover.copy({{fresh_pages(MiB, PROT_READ), good}}).wait();
  }));
  EXPECT_TRUE(fails(ErrorKind::io, "source that cannot be read", [&] {
    mover.copy({{good, fresh_pages(MiB, PROT_NONE)}}).wait();
  }));
  EXPECT_EQ(mover.engines()[0]->why_unavailable(), std::nullopt);
}

TEST(DsaFaults, EveryStatusEndsInTheRightBytesByTheNextEngine) {
  const std::set<int> harmless{DSA_COMP_PAGE_FAULT_NOBOF, DSA_COMP_PAGE_FAULT_IR, DSA_COMP_OVERLAP_BUFFERS,
                               DSA_COMP_TRANSLATION_FAIL};
  DsaHost host({DsaSetup{}});
  const auto cpu = make_cpu_engine();
  // On a lone descriptor, on a batch's members, and on the batch itself.
  for (const auto& [opcode, piece] :
       {std::pair{Wire::kMove, 4096}, {Wire::kMove, 1024}, {Wire::kBatch, 1024}}) {
    for (std::uint8_t status = 2; status <= 0x28; ++status) {
      host[0].judge(on_every(opcode, status));
      std::promise<Outcome> outcome;
      Mover mover({host.engine(), cpu});
      Pair pair(4096);
      const std::uint64_t taken = host[0].counts().taken;
      mover.engines()[0]->submit({.transfers = pair.in_pieces(piece)},
                                 [&](Outcome one) { outcome.set_value(std::move(one)); });
      const Outcome left = outcome.get_future().get();
      EXPECT_EQ(detail::bytes_of(left.left), 4096U);
      EXPECT_TRUE(left.error && says(left.error->what(), "DSA queue wq0.0"));
      EXPECT_GT(host[0].counts().taken, taken);
      const bool of_a_batch = opcode == Wire::kBatch && (status == 5 || status == 6);
      const bool out_of_place = opcode == Wire::kBatch && status == 3;
      EXPECT_EQ(!mover.engines()[0]->why_unavailable(),
                (harmless.contains(status) || of_a_batch) && !out_of_place)
          << int{status};
      mover.copy(pair.in_pieces(piece)).wait();
      EXPECT_TRUE(pair.copied()) << int{status};
    }
  }
}

TEST(DsaFaults, OtherDevicesTakeOverFromOneThatBreaks) {
  DsaHost host({{}, {}, {}});
  Mover mover({host.engine()});
  host[1].judge(on_every(Wire::kMove, DSA_COMP_HW_ERR1));
  Pair pair(9 * MiB);
  pair.copy(mover, {.split = Split::all}).wait();
  EXPECT_TRUE(pair.copied());
  EXPECT_TRUE(says(mover.engines()[0]->description(), "Not in use: wq1.0: it answered with status 0x20"));
}

TEST(DsaFaults, ALostRecordIsReportedOnlyOnceTheDeviceHasLetGo) {
  DsaHost host({DsaSetup{}});
  host.options.patience = 5ms;
  Mover mover({host.engine()});
  host[0].judge(on_every(Wire::kMove, DsaDevice::kLose));
  host[0].stall(true);
  Pair pair(4 * MiB);
  EXPECT_TRUE(fails(ErrorKind::io, "lost a completion record", [&] { pair.copy(mover).wait(); }));
  // The stalled device wrote these during the drain, and not after the error.
  EXPECT_TRUE(pair.copied());
  EXPECT_TRUE(says(mover.engines()[0]->why_unavailable(), "wq0.0: it lost"));
}

TEST(DsaFaults, ASlowQueueIsDrainedAndKept) {
  DsaHost host({{.dedicated = true, .size = 2}});
  host.options.patience = 5ms;
  host[0].stall(true);
  Mover mover({host.engine()});
  Pair pair(8 * MiB);
  pair.copy(mover).wait();
  EXPECT_TRUE(pair.copied());
  EXPECT_EQ(host[0].counts().drains, 1 + 2U);
  EXPECT_EQ(mover.engines()[0]->why_unavailable(), std::nullopt);
}

TEST(DsaFaults, ACancelledCopyWaitsForWhatTheDeviceHoldsAndStartsNoMore) {
  DsaHost host({{.dedicated = true, .size = 2}});
  Mover mover({host.engine()});
  host[0].stall(true);
  Pair pair(8 * MiB);
  const Ticket ticket = pair.copy(mover);
  host[0].await([](const Counts& counts) { return counts.taken == 1 + 2; });
  ticket.cancel();
  EXPECT_FALSE(ticket.wait(Clock::now() + 10ms));
  host[0].stall(false);
  EXPECT_TRUE(fails(ErrorKind::cancelled, "cancelled", [&] { ticket.wait(); }));
  EXPECT_EQ(host[0].counts().bytes, 4 * MiB);
}

// Several devices.

// Two sockets of two clusters. Nodes 0 to 3 are DDR and have a device each; 4 to 7 are the HBM beside them.
const Machine& xeon_max() {
  static const Machine machine(
      {.synthetic =
           "pack:2 group:2 [numa(memory=64GiB indexes=0,4,1,5,2,6,3,7)] [numa(memory=16GiB)] core:2 pu:1"});
  return machine;
}

// The MiB that each device copies in `rounds` copies of `size` bytes.
std::vector<std::uint64_t> shares(const std::vector<int>& nodes, const Machine& machine, unsigned to,
                                  unsigned from, const Hints& hints, std::size_t size = 4 * MiB,
                                  int rounds = 1) {
  std::vector<DsaSetup> setups;
  setups.reserve(nodes.size());
  for (const int node : nodes) setups.push_back({.node = node});
  DsaHost host(setups);
  Mover mover({host.engine(machine)});
  Pair pair(size);
  std::vector<Transfer> whole = pair.in_pieces(size);
  whole[0].dst.place = &machine.places()[to];
  whole[0].src.place = &machine.places()[from];
  for (int round = 0; round < rounds; ++round) mover.copy(whole, {.hints = hints}).wait();
  EXPECT_TRUE(pair.copied());
  std::vector<std::uint64_t> mebibytes(nodes.size());
  for (std::size_t i = 0; i < nodes.size(); ++i) mebibytes[i] = host[i].counts().bytes / MiB;
  return mebibytes;
}

using MiBs = std::vector<std::uint64_t>;

TEST(DsaSpread, FollowsTheHints) {
  const std::vector<int> nodes{0, 1, 2, 3};
  const Machine& machine = xeon_max();
  EXPECT_EQ(shares(nodes, machine, 7, 0, {.split = Split::push_pull}), (MiBs{2, 0, 0, 2}));
  EXPECT_EQ(shares(nodes, machine, 5, 1, {.split = Split::push_pull}), (MiBs{0, 4, 0, 0}));
  EXPECT_EQ(shares(nodes, machine, 7, 0, {.split = Split::all}), (MiBs{1, 1, 1, 1}));
  EXPECT_EQ(shares(nodes, machine, 7, 0, {.split = Split::round_robin}, 2 * MiB, 5), (MiBs{4, 2, 2, 2}));
  EXPECT_EQ(shares(nodes, machine, 7, 0, {.split = Split::all, .nodes = {1, 6, 2}}), (MiBs{0, 2, 2, 0}));
  EXPECT_EQ(shares(nodes, machine, 7, 0, {.nodes = {99}}), (MiBs{1, 1, 1, 1}));
}

TEST(DsaSpread, LeftToChooseItStaysNearTheEnds) {
  const Machine& machine = xeon_max();
  EXPECT_EQ(shares({0, 1, 2, 3}, machine, 6, 1, {}), (MiBs{0, 2, 2, 0}));
  EXPECT_EQ(shares({0, 0, 2, 2}, machine, 6, 2, {}), (MiBs{0, 0, 2, 2}));
  EXPECT_EQ(shares({0, 0, 2, 2}, machine, 6, 0, {}, MiB, 4), (MiBs{0, 0, 2, 2}));
  EXPECT_EQ(shares({-1, -1}, machine, 6, 0, {}), (MiBs{2, 2}));
}

TEST(DsaSpread, JudgesByFirmwaresDistances) {
  // Node 3 is a CXL expander on the second socket. Nodes 0 and 1 share the first.
  const std::string distances =
      R"(<distances2 type="NUMANode" nbobjs="4" kind="5" name="NUMALatency" indexing="os">)"
      R"(<indexes length="8">0 1 2 3 </indexes>)"
      R"(<u64values length="48">10 12 21 31 12 10 21 31 21 21 10 24 31 31 24 10 </u64values></distances2>)";
  hwloc_topology_t topology = nullptr;
  hwloc_topology_init(&topology);
  hwloc_topology_set_synthetic(topology, "pack:4 [numa(memory=64GiB)] core:2 pu:1");
  hwloc_topology_load(topology);
  char* text = nullptr;
  int length = 0;
  hwloc_topology_export_xmlbuffer(topology, &text, &length, 0);
  std::string xml = text;
  hwloc_free_xmlbuffer(topology, text);
  hwloc_topology_destroy(topology);
  const Machine machine({.xml = xml.insert(xml.rfind("</object>") + 9, distances)});
  EXPECT_EQ(shares({0, 1, 2}, machine, 0, 3, {}), (MiBs{2, 0, 2}));
  EXPECT_EQ(shares({0, 1, 2}, machine, 0, 0, {}), (MiBs{2, 2, 0}));
  EXPECT_EQ(shares({0, 1, 2}, machine, 3, 3, {}), (MiBs{0, 0, 4}));
}

TEST(DsaSpread, SharesHoldEachByteOnceAndInOrder) {
  std::mt19937_64 random(3);
  for (int round = 0; round < 300; ++round) {
    std::vector<Transfer> transfers(1 + random() % 9);
    std::uint64_t total = 0;
    for (auto& [dst, src] : transfers) {
      dst = {.offset = total, .size = 1 + random() % (1U << random() % 20)};
      src = {.offset = total + 5, .size = dst.size};
      total += dst.size;
    }
    const std::size_t count = 1 + random() % 8;
    const auto parts = dsa::share_out(transfers, count);
    ASSERT_LE(parts.size(), count);
    std::uint64_t at = 0;
    for (const auto& part : parts) {
      ASSERT_TRUE(!part.empty() && detail::bytes_of(part) <= total / count + 4 * KiB);
      for (const auto& [dst, src] : part) {
        ASSERT_TRUE(dst.offset == at && src.offset == at + 5 && dst.size == src.size && dst.size != 0);
        at += dst.size;
      }
    }
    ASSERT_EQ(at, total);
  }
}

// Waiting, fork and exit.

TEST(DsaWaiting, WatchesForMicrosecondsAndThenSleepsByTheBytes) {
  EXPECT_TRUE(dsa::pause_for(64 * KiB, 0us).watch);
  EXPECT_FALSE(dsa::pause_for(64 * KiB, 20us).watch);
  EXPECT_FALSE(dsa::pause_for(MiB, 0us).watch);
  EXPECT_NEAR(std::chrono::duration<double>(dsa::pause_for(30 * MiB, 0us).length).count(), 1.0 / 1024, 1e-6);
  int wakings = 0;
  for (Clock::duration silent = 0s; silent < 1s; ++wakings) silent += dsa::pause_for(KiB, silent).length;
  EXPECT_LT(wakings, 250);
}

TEST(DsaWaiting, StartsNoThreadUntilThereIsWorkAndNeverWakesWhenIdle) {
  DsaHost host({{}, {}});
  Mover mover({host.engine()});
  EXPECT_TRUE(feeder_threads().empty());
  Pair(MiB).copy(mover).wait();
  ASSERT_EQ(feeder_threads().size(), 1U);
  // It ends with the thread's counts of context switches.
  const auto status = [path = feeder_threads()[0] / "status"] { return topology::read_text(path); };
  const auto stays_asleep = [&] {
    const std::string before = status();
    std::this_thread::sleep_for(20ms);
    const std::string after = status();
    const auto switches = [](const std::string& text) { return text.substr(text.find("voluntary_ctxt")); };
    return says(after, "S (sleeping)") && switches(before) == switches(after);
  };
  int tries = 0;
  while (tries < 100 && !stays_asleep()) ++tries;
  EXPECT_LT(tries, 100);
}

TEST(DsaProcess, AChildLetsGoOfItsParentsQueuesAndMakesItsOwn) {
  DsaHost host({{.dedicated = true}});
  auto engine = host.engine();
  Mover mover({engine});
  Pair pair(4 * MiB);
  host[0].stall(true);
  const Ticket ticket = pair.copy(mover);
  host[0].await([](const Counts& counts) { return counts.taken == 1 + 2; });
  const auto holds_the_queue = [path = host.options.device_folder / "wq0.0"] {
    std::error_code gone;
    return std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/fd"), [&](const auto& file) {
      return std::filesystem::equivalent(file, path, gone);
    });
  };
  EXPECT_TRUE(holds_the_queue());
  EXPECT_TRUE(holds_in_child([&] {
    if (holds_the_queue() || !says(engine->why_unavailable(), "parent process")) return false;
#ifdef __SANITIZE_THREAD__
    return true;  // ThreadSanitizer cannot start a thread in the child of a process that has several.
#endif
    DsaHost own({DsaSetup{}});
    Mover fresh({engine, own.engine()});
    Pair again(MiB);
    again.copy(fresh).wait();
    return again.copied() && own[0].counts().bytes == MiB;
  }));
  host[0].stall(false);
  ticket.wait();
  EXPECT_TRUE(pair.copied());
}

TEST(DsaProcess, AChildMayDestroyAnInheritedEngine) {
  DsaHost host({DsaSetup{}});
  auto engine = host.engine();
  Mover({engine}).fill(fresh_pages(MiB), std::byte{1}, {"dsa"}).wait();
  EXPECT_TRUE(holds_in_child([&] {
    const std::weak_ptr<Engine> gone = std::exchange(engine, nullptr);
    return gone.expired();
  }));
}

TEST(DsaProcess, MayExitWithCopiesInFlight) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto leave_early = [] {
    // Never destroyed, like the shared Mover.
    static auto& host = *new DsaHost({DsaSetup{}});
    static auto& mover = *new Mover({host.engine()});
    std::filesystem::remove_all(host.options.sysfs.parent_path());
    host[0].stall(true);
    (void)mover.copy(fresh_pages(8 * MiB), fresh_pages(8 * MiB), {"dsa"});
    host[0].await([](const Counts& counts) { return counts.taken > 1; });
    std::exit(0);
  };
  EXPECT_EXIT(leave_early(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace memferry::testing
