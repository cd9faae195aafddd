// The driver on a card that fails. One thread runs both, and time passes only as the driver sleeps.
#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core.h"
#include "simulator.hpp"

namespace {

namespace sim = memferry::card_sim;

class CardDriver : public testing::Test, public mfcard, sim::Host {
 public:
  static CardDriver& of(mfcard* card) { return *static_cast<CardDriver*>(card); }

  std::vector<std::byte> memory = std::vector<std::byte>(3 * sim::kPageBytes);
  std::unique_ptr<sim::Simulator> hardware{memferry_card_simulator(*this, {.storage = memory})};
  u64 interrupts = 0, sleeps = 0, slept_microseconds = 0;
  bool unplugged = false, cut_off = false;
  std::string complaint;

  std::function<void()> on_sleep = [this] {
    for (const u64 seen = interrupts; !unplugged && interrupts == seen && hardware->run(16);) {
    }
  };

 protected:
  CardDriver() : mfcard{.function_count = MFC_FUNCTIONS, .window_pages = 512} {}

  void SetUp() override {
    ASSERT_EQ(mfcard_silence(this), 0);
    ASSERT_EQ(mfcard_start(this, false), 0);
    ASSERT_EQ(mfcard_open(this, &session_), 0);
  }

  void TearDown() override {
    mfcard_close(&session_);
    mfcard_stop(this);
  }

  int ask(unsigned long code, mfcard_request request) { return mfcard_serve(&session_, code, &request); }
  int allocate() { return ask(MFCARD_ALLOCATE, {.memory = {.size = 1}}); }
  int publish() { return ask(MFCARD_PUBLISH, {.name = {.name = "kept"}}); }

  mfcard_function& open_ring() {
    EXPECT_EQ(ask(MFCARD_OPEN_RING, {.ring = {.entries = 64}}), 0);
    return *session_.functions;
  }

  void expect_broken(const char* words) {
    EXPECT_EQ(complaint, words);
    EXPECT_TRUE(cut_off);
    EXPECT_EQ(allocate(), -EIO);
  }

  int directory_reads_left = -1;  // Of its first line, before one fails.

 private:
  bool read(std::uint64_t address, std::span<std::byte> bytes) override {
    if (cut_off || (address == directory.bus_address && directory_reads_left-- == 0)) return false;
    std::memcpy(bytes.data(), reinterpret_cast<void*>(address), bytes.size());
    return true;
  }

  void write(std::uint64_t address, std::span<const std::byte> bytes) override {
    if (!cut_off) std::memcpy(reinterpret_cast<void*>(address), bytes.data(), bytes.size());
  }

  void interrupt(unsigned /*function*/) override { ++interrupts; }

  mfcard_session session_{};
};

TEST_F(CardDriver, AWaiterSleepsOnceForManyCopies) {
  ASSERT_EQ(allocate(), 0);
  const mfcard_function& ring = open_ring();
  std::fill_n(static_cast<mfc_descriptor*>(ring.ring.data), 64,
              mfc_descriptor{.opcode = MFC_OP_FILL, .length = 4096});
  hardware->write(ring.number * MFC_WINDOW_BYTES + MFC_REG_DOORBELL, 64);
  sleeps = 0;
  EXPECT_EQ(ask(MFCARD_WAIT, {.wait = {ring.number, 40}}), 0);
  EXPECT_EQ(sleeps, 1U);
}

TEST_F(CardDriver, ANeighboursInterruptsDoNotMakeItGiveUp) {
  sleeps = 0;
  on_sleep = [this] { interrupts += sleeps > 20; };
  EXPECT_EQ(allocate(), 0);
  EXPECT_EQ(complaint, "");
}

TEST_F(CardDriver, GivesUpOnItsOwnCopyAfterThirtySeconds) {
  unplugged = true;
  slept_microseconds = 0;
  EXPECT_EQ(allocate(), -EIO);
  EXPECT_EQ(slept_microseconds / 1'000'000, 30U);
  expect_broken("a copy did not end");
}

TEST_F(CardDriver, AWaiterLearnsThatTheCardIsGone) {
  const u32 number = open_ring().number;
  unplugged = true;
  EXPECT_EQ(ask(MFCARD_WAIT, {.wait = {number, 1}}), -EIO);
  expect_broken("a fence did not end");
}

TEST_F(CardDriver, HandsOutNoFrameThatAHalfWrittenDirectoryNames) {
  ASSERT_EQ(allocate(), 0);
  directory_reads_left = 1;
  EXPECT_EQ(publish(), -EIO);
  ASSERT_NE(memmem(memory.data(), 100, "kept", 4), nullptr);
  expect_broken("its directory of names cannot be written");
}

TEST_F(CardDriver, ANameThatFoundNoRoomCanBeTriedAgain) {
  ASSERT_EQ(allocate(), 0);
  std::vector<char> name_and_note(MFCARD_DIRECTORY_BYTES);
  mfcard_block filler{.name = name_and_note.data(), .note_size = MFCARD_DIRECTORY_BYTES - 70};
  names = &filler;
  EXPECT_EQ(publish(), -ENOSPC);
  names = nullptr;
  EXPECT_EQ(publish(), 0);
}

}  // namespace

u64 mfcard_read(mfcard* card, u32 offset) {
  return CardDriver::of(card).unplugged ? ~0ULL : CardDriver::of(card).hardware->read(offset);
}

void mfcard_write(mfcard* card, u32 offset, u64 value) {
  if (!CardDriver::of(card).unplugged) CardDriver::of(card).hardware->write(offset, value);
}

int mfcard_sleep(mfcard* card, u64 /*seen*/, u32 microseconds, bool /*interruptible*/) {
  ++CardDriver::of(card).sleeps;
  CardDriver::of(card).slept_microseconds += microseconds;
  CardDriver::of(card).on_sleep();
  return 0;
}

int mfcard_alloc_dma(mfcard* /*card*/, mfcard_dma* dma, size_t size) {
  const size_t whole = round_up(size, MFC_HOST_PAGE_BYTES);
  void* data = std::memset(std::aligned_alloc(MFC_HOST_PAGE_BYTES, whole), 0, whole);
  *dma = {data, reinterpret_cast<std::uintptr_t>(data), size};
  return 0;
}

void mfcard_free_dma(mfcard* /*card*/, mfcard_dma* dma) { std::free(dma->data); }
void mfcard_cut_off(mfcard* card) { CardDriver::of(card).cut_off = true; }
void mfcard_complain(mfcard* card, const char* message) { CardDriver::of(card).complaint = message; }
u64 mfcard_interrupts(mfcard* card) { return CardDriver::of(card).interrupts; }
int mfcard_pin_pages(mfcard_session* /*session*/, mfcard_pinned* /*pinned*/, u64 /*at*/) { return -EFAULT; }
void mfcard_unpin_pages(mfcard_session* /*session*/, mfcard_pinned* /*pinned*/) {}
bool mfcard_caller_is_dying() { return false; }
u32 mfcard_caller_uid() { return 0; }
u32 mfcard_caller_gid() { return 0; }
bool mfcard_caller_in_group(u32 /*gid*/) { return false; }
bool mfcard_caller_is_privileged() { return false; }
