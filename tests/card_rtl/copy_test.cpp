// Directed cases for one or two functions.
#include <gtest/gtest.h>

#include "testbench.hpp"

namespace memferry::card_sim {
namespace {

constexpr std::uint64_t kHostBytes = 256 << 10;

class CardRtl : public testing::Test {
 protected:
  Testbench bench{{.link = kPcie, .memory = kOptane, .stall_percent = 10}, kHostBytes, 2};
  Simulator& card = *bench.card;
  Testbench::Function& first = bench.start_open(1);

  static bool same(const Bytes& one, std::size_t at, const Bytes& other, std::size_t other_at,
                   std::size_t size) {
    return std::memcmp(&one[at], &other[other_at], size) == 0;
  }

  void expect_working(Testbench::Function& function) {
    EXPECT_EQ(bench.execute(function, descriptor(MFC_OP_TO_CARD, 5, 9, 5000)), MFC_STATUS_OK);
    EXPECT_TRUE(same(bench.memory, 5, bench.host, 9, 5000));
  }

  void settle() {
    bench.run_until([&] { return !card.run(0); });
  }
};

TEST(CardRtlAlignment, EveryPairOfOffsetsCopiesExactly) {
  Testbench bench({}, kHostBytes, (1 << 20) / kPageBytes + 1);
  auto& function = bench.start_open(511);
  Bytes expected = bench.memory;
  for (unsigned pair = 0; pair < 64 * 64; ++pair) {
    const std::size_t to = pair * 256 + pair % 64, from = pair % 1000 * 192 + pair / 64,
                      size = 1 + pair % 131;
    bench.submit(function, descriptor(MFC_OP_TO_CARD, to, from, size));
    std::memcpy(&expected[to], &bench.host[from], size);
  }
  bench.drain(function);
  EXPECT_TRUE(bench.memory == expected);
}

TEST_F(CardRtl, EveryWindowTellsTheGeometry) {
  EXPECT_EQ(card.read(MFC_REG_ID), MFC_MAGIC);
  const std::uint64_t geometry = card.read(511 * MFC_WINDOW_BYTES + MFC_REG_GEOMETRY);
  EXPECT_EQ(1ULL << MFC_GET(GEOMETRY_PAGE_BITS, geometry), kPageBytes);
  EXPECT_EQ(1ULL << MFC_GET(GEOMETRY_VIRTUAL_BITS, geometry), kSpaceBytes);
  EXPECT_EQ(1ULL << MFC_GET(GEOMETRY_PHYSICAL_BITS, geometry), kMemoryBytes);
  EXPECT_EQ(card.read(MFC_WINDOW_BYTES + MFC_REG_RUNNING), 1U);
  EXPECT_EQ(card.read(MFC_REG_RUNNING), 0U);
}

TEST_F(CardRtl, MovesOverlapInBothDirectionsAndAcrossPages) {
  Bytes expected = bench.memory;
  for (const int distance : {0, 1, -1, 63, -64, 65, -4095, 4096, 4097, -5000}) {
    const std::size_t from = kPageBytes - 6001, to = from + distance;
    bench.submit(first, descriptor(MFC_OP_MOVE, to, from, 13'000));
    std::memmove(&expected[to], &expected[from], 13'000);
  }
  bench.drain(first);
  EXPECT_TRUE(bench.memory == expected);
}

TEST_F(CardRtl, ABadDescriptorFaultsAloneAndChangesNothing) {
  constexpr std::uint64_t kTop = ~std::uint64_t{0}, kWidest = std::uint64_t{1} << MFC_ADDRESS_BITS;
  bench.map_card(1, 2, 0, kNone);
  bench.map_card(1, 3, 0, kRead);
  bench.map_card(1, 4, 0, kWrite);
  bench.map_card(1, 5, kMemoryBytes / kPageBytes, kBoth);     // No such frame.
  bench.map_card(1, 2 + kSpaceBytes / kPageBytes, 0, kBoth);  // No such page.
  bench.map_host(first, 10, 0, kRead);
  bench.map_host(first, 11, 0, kWrite);
  mfc_descriptor reserved = descriptor(MFC_OP_FILL, 0, 0, 8);
  reserved.reserved = 0x8000;
  const std::pair<mfc_descriptor, unsigned> cases[] = {
      {descriptor(0, 0, 0, 8), MFC_STATUS_BAD_DESCRIPTOR},
      {descriptor(0x80 | MFC_OP_FILL, 0, 0, 8), MFC_STATUS_BAD_DESCRIPTOR},
      {reserved, MFC_STATUS_BAD_DESCRIPTOR},
      {descriptor(MFC_OP_TO_CARD, 0, 0, 0), MFC_STATUS_BAD_RANGE},
      {descriptor(MFC_OP_TO_CARD, kTop - 3, 0, 8), MFC_STATUS_BAD_RANGE},
      {descriptor(MFC_OP_TO_CARD, 0, kWidest, 8), MFC_STATUS_BAD_RANGE},
      {descriptor(MFC_OP_FROM_CARD, kWidest - 4, 0, 8), MFC_STATUS_BAD_RANGE},
      {descriptor(MFC_OP_MOVE, 0, kSpaceBytes - 4, 8), MFC_STATUS_BAD_RANGE},
      {descriptor(MFC_OP_FILL, 8, 0, kTop - 3), MFC_STATUS_BAD_RANGE},
      {descriptor(MFC_OP_FILL, 0, 0, 4 * kWidest + 8), MFC_STATUS_BAD_RANGE},
      {descriptor(MFC_OP_FILL, 2 * kPageBytes, 0, kSpaceBytes - 2 * kPageBytes), MFC_STATUS_CARD_FAULT},
      {descriptor(MFC_OP_TO_CARD, 3 * kPageBytes, 0, 8), MFC_STATUS_CARD_FAULT},
      {descriptor(MFC_OP_FROM_CARD, 0, 4 * kPageBytes, 8), MFC_STATUS_CARD_FAULT},
      {descriptor(MFC_OP_MOVE, 0, 5 * kPageBytes, 8), MFC_STATUS_CARD_FAULT},
      {descriptor(MFC_OP_FROM_CARD, 10 * kHostPage, 0, 8), MFC_STATUS_HOST_FAULT},
      {descriptor(MFC_OP_TO_CARD, 0, 11 * kHostPage, 8), MFC_STATUS_HOST_FAULT},
      {descriptor(MFC_OP_FROM_CARD, kHostBytes, 0, 8), MFC_STATUS_HOST_FAULT},
      {descriptor(MFC_OP_TO_CARD, 0, kWidest - 8, 8), MFC_STATUS_HOST_FAULT},
  };
  const Bytes host = bench.host, memory = bench.memory;
  for (const auto& [work, status] : cases) EXPECT_EQ(bench.execute(first, work), status) << first.submitted;
  EXPECT_TRUE(bench.host == host && bench.memory == memory);
  expect_working(first);
}

TEST_F(CardRtl, ThePieceAfterAFaultyOneCarriesNoEarlierCopysBytes) {
  expect_working(first);
  bench.map_host(first, 0, 0, kNone);
  EXPECT_EQ(bench.execute(first, descriptor(MFC_OP_FROM_CARD, 0, 9001, 5000)), MFC_STATUS_HOST_FAULT);
  EXPECT_TRUE(same(bench.host, kHostPage, bench.memory, 9001 + kHostPage, 5000 - kHostPage));
}

TEST_F(CardRtl, ADoorbellPastTheRingOrBackwardHaltsOnlyItsFunction) {
  for (const std::uint32_t jump : {65U, ~0U, 1U << 31}) {
    auto& wild = bench.start_open(2);
    expect_working(wild);
    bench.write_register(wild, MFC_REG_DOORBELL, wild.submitted + jump);
    expect_working(first);
    bench.submit(wild, descriptor(MFC_OP_FILL, 0, 0, 8));
    bench.submit(wild, descriptor(MFC_OP_FILL, 0, 0, 8));
    settle();
    EXPECT_EQ(wild.statuses, (std::vector<unsigned>{MFC_STATUS_OK, MFC_STATUS_BAD_DOORBELL}));
    EXPECT_EQ(wild.interrupts, 1U);
    bench.stop(wild);
  }
}

TEST_F(CardRtl, BusErrorsCompleteAndPassOnNoBytes) {
  bench.map_card(1, 2, 2, kBoth);  // Past the memory that is fitted.
  expect_working(first);
  EXPECT_EQ(bench.execute(first, descriptor(MFC_OP_FILL, 2 * kPageBytes, 0, 9000)), MFC_STATUS_BUS_ERROR);
  EXPECT_EQ(bench.execute(first, descriptor(MFC_OP_FROM_CARD, 0, 0, 64)), MFC_STATUS_OK);
  EXPECT_EQ(bench.execute(first, descriptor(MFC_OP_FROM_CARD, 0, 2 * kPageBytes + 3, 200)),
            MFC_STATUS_BUS_ERROR);
  EXPECT_TRUE(same(bench.host, 0, Bytes(200), 0, 200));
  for (const int kind : {0, 1, 2}) {
    const std::uint64_t lines[] = {Testbench::kHostBase + 640, first.table,
                                   first.ring + 32 * first.submitted};
    bench.unreadable = lines[kind] / kBeatBytes * kBeatBytes;
    EXPECT_EQ(bench.execute(first, descriptor(MFC_OP_TO_CARD, 0, 0, 60'000)), MFC_STATUS_BUS_ERROR) << kind;
  }
  bench.unreadable = 0;
  expect_working(first);
}

TEST_F(CardRtl, InterruptsComeWhenAskedForAndAfterTheCompletion) {
  mfc_descriptor work = descriptor(MFC_OP_FILL, 0, 0, 100);
  const auto interrupts_after = [&] {
    bench.on_completion = [before = first.interrupts](auto& function) {
      EXPECT_EQ(function.interrupts, before);
    };
    bench.submit(first, work);
    settle();
    return first.interrupts;
  };
  EXPECT_EQ(interrupts_after(), 0U);
  bench.write_register(first, MFC_REG_ARM, 1);
  EXPECT_EQ(interrupts_after(), 1U);
  EXPECT_EQ(interrupts_after(), 1U);
  bench.write_register(first, MFC_REG_ARM, first.submitted + 3);
  EXPECT_EQ(interrupts_after(), 1U);
  work.interrupt = 1;
  EXPECT_EQ(interrupts_after(), 2U);
  work.interrupt = 0;
  EXPECT_EQ(interrupts_after(), 3U);
  EXPECT_EQ(interrupts_after(), 3U);
  bench.write_register(first, MFC_REG_ARM, -5);  // From before the count wrapped.
  EXPECT_EQ(interrupts_after(), 4U);
}

TEST(CardRtlSleepers, OneWhoArmsInAnyCycleSeesTheCompletionOrIsWoken) {
  Testbench bench({.link = {.write_ns = 40}}, 0, 1);
  auto& function = bench.start_open(1);
  unsigned slept = 0, saw = 0;
  for (unsigned delay = 0; delay < 80; ++delay) {
    bench.submit(function, descriptor(MFC_OP_FILL, 0, 0, 8));
    bench.card->run(delay);
    const unsigned before = function.interrupts;
    bench.write_register(function, MFC_REG_ARM, function.submitted);
    bench.card->read(function.id * MFC_WINDOW_BYTES + MFC_REG_RUNNING);
    const bool sleeps = function.outstanding() != 0;
    ++(sleeps ? slept : saw);
    bench.card->run(1000);
    EXPECT_TRUE(!sleeps || function.interrupts == before + 1) << delay;
  }
  EXPECT_TRUE(slept != 0 && saw != 0);
}

TEST_F(CardRtl, AStoppedFunctionLeavesALongFillAndStartsAfresh) {
  auto& doomed = bench.start_open(2);
  for (int count = 0; count < 40; ++count)
    bench.submit(doomed, descriptor(MFC_OP_FILL, kPageBytes, 0, kPageBytes));
  expect_working(first);
  bench.stop(doomed);
  const Bytes memory = bench.memory;
  bench.write_register(doomed, MFC_REG_DOORBELL, 41);
  EXPECT_FALSE(card.run(100));
  EXPECT_TRUE(bench.memory == memory && doomed.statuses.empty());
  EXPECT_TRUE(same(memory, kPageBytes, Bytes(4096), 0, 4096));
  EXPECT_FALSE(same(memory, 2 * kPageBytes - 8, Bytes(8), 0, 8));
  expect_working(bench.start_open(2));
}

TEST_F(CardRtl, NothingReachesAWithdrawnPageAfterAFence) {
  for (const bool on_host : {true, false}) {
    bench.submit(first, on_host ? descriptor(MFC_OP_FROM_CARD, 0, 0, kHostBytes)
                                : descriptor(MFC_OP_FILL, 0, 0, kPageBytes));
    card.run(1000);
    for (std::size_t page = 0; page < first.host_pages; ++page) bench.map_host(first, page, page, kNone);
    bench.map_card(1, 0, 0, on_host ? kBoth : kNone);
    bench.fence();
    const Bytes host = bench.host, memory = bench.memory;
    bench.drain(first);
    EXPECT_EQ(first.statuses.back(), on_host ? MFC_STATUS_HOST_FAULT : MFC_STATUS_CARD_FAULT);
    EXPECT_TRUE(bench.host == host && bench.memory == memory);
  }
}

TEST(CardRtlFence, ADescriptorOnItsWayDoesNotRunForTheFunctionsNextOwner) {
  Testbench bench({.link = {.read_ns = 4000}}, 0, 1);
  const Bytes memory = bench.memory;
  auto& before = bench.start_open(1);
  bench.submit(before, descriptor(MFC_OP_FILL, 0, 0, 64));
  bench.card->run(20);
  bench.stop(before);
  const auto& after = bench.start_open(1);
  EXPECT_FALSE(bench.card->run(5000));
  EXPECT_TRUE(bench.memory == memory && after.statuses.empty());
}

// The copy's turns end in the middle of a host page.
TEST(CardRtlFence, AHostEntryIsNotKeptAcrossOneInAnyCycle) {
  Testbench bench({}, 4 * kHostPage, 1);
  auto& function = bench.start_open(1);
  for (unsigned delay = 0; delay < 60; ++delay) {
    for (unsigned page = 0; page < 4; ++page) bench.map_host(function, page, page, kBoth);
    bench.on_data = nullptr;
    bench.submit(function, descriptor(MFC_OP_FROM_CARD, kHostPage / 2, 0, 3 * kHostPage));
    bench.card->run(delay);
    for (unsigned page = 0; page < 4; ++page) bench.map_host(function, page, page, kNone);
    bench.fence();
    bench.on_data = [&](std::size_t at, std::size_t /*bytes*/) { ADD_FAILURE() << delay << ": " << at; };
    bench.drain(function);
  }
}

TEST_F(CardRtl, ThePhysicalFunctionScrubsAFrameForItsNextOwner) {
  bench.map_card(0, 0, 1, kWrite);
  EXPECT_EQ(bench.execute(bench.start(0, 0, 0, 0), descriptor(MFC_OP_FILL, 0, 0, kPageBytes)), MFC_STATUS_OK);
  EXPECT_TRUE(same(bench.memory, kPageBytes, Bytes(kPageBytes), 0, kPageBytes));
}

TEST_F(CardRtl, OnlyWholeWritesOfThePhysicalFunctionConfigure) {
  bench.map_card(1, 2, 0, kNone);
  const std::uint64_t entry = MFC_PUT(MMU_SPACE, 1) | MFC_PUT(MMU_PAGE, 2) | kBoth;
  bench.write_register(first, MFC_REG_MMU, entry);
  card.write(MFC_REG_MMU, entry, 7);
  bench.write_register(first, MFC_REG_STOP, 1);
  bench.write_register(first, MFC_REG_START, 2);
  card.write(MFC_REG_START, MFC_PUT(START_FUNCTION, 2) | MFC_PUT(START_RING_ORDER, MFC_MAX_RING_ORDER + 1));
  card.write(MFC_REG_START, MFC_PUT(START_FUNCTION, 1));
  EXPECT_EQ(card.read(2 * MFC_WINDOW_BYTES + MFC_REG_RUNNING), 0U);
  EXPECT_EQ(bench.execute(first, descriptor(MFC_OP_FILL, 2 * kPageBytes, 0, 8)), MFC_STATUS_CARD_FAULT);
  expect_working(first);
}

TEST(CardRtlFunctions, AllOfThemRunAtOnceInSpacesOfTheirOwn) {
  Testbench bench({.link = kPcie}, 0, 2);
  Bytes expected = bench.memory;
  for (unsigned id = 0; id < MFC_FUNCTIONS; ++id) {
    bench.map_card(id ^ 0x155, 7, id % 2, kWrite);
    auto& function = bench.start(id, id ^ 0x155, 1, 0);
    for (unsigned part = 0; part < 2; ++part) {
      const std::size_t at = (id * 2 + part) * 1024;
      bench.queue(function,
                  descriptor(MFC_OP_FILL, 7 * kPageBytes + at, id % 256 * 0x0101010101010101U, 1000));
      std::memset(&expected[id % 2 * kPageBytes + at], static_cast<int>(id), 1000);
    }
  }
  for (unsigned id = 0; id < MFC_FUNCTIONS; ++id)
    bench.card->write(id * MFC_WINDOW_BYTES + MFC_REG_DOORBELL, 2);
  EXPECT_FALSE(bench.card->run(100'000));
  EXPECT_TRUE(bench.memory == expected);
}

}  // namespace
}  // namespace memferry::card_sim
