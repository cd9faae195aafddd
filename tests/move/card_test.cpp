// The card engine and the driver's portable part, over the RTL in this process.
#include <fcntl.h>
#include <sys/mman.h>

#include <thread>

#include "move/conformance.hpp"
#include "support/cards.hpp"

namespace memferry::testing {
namespace {

const Place& simulated_card() { return find_place("card:sim"); }

// Through a queue, which shares only the ring's code with the engine.
Site card_site() {
  return {[](const Bytes& bytes) {
            const Buffer there(simulated_card(), bytes.size()),
                pinned = pinned_buffer(there.place(), bytes.size());
            std::ranges::copy(bytes, pinned.data());
            CardQueue queue(there.place(), 2);
            queue.wait(queue.copy(there.region(), pinned.region()));
            return there.region();
          },
          [](const Region& region) {
            const Buffer pinned = pinned_buffer(*region.place, region.size);
            CardQueue queue(*region.place, 2);
            queue.wait(queue.copy(pinned.region(), region));
            return Bytes(pinned.data(), pinned.data() + pinned.size());
          }};
}

std::shared_ptr<Engine> engine_with_a_card() {
  (void)simulated_card();
  return make_card_engine();
}

INSTANTIATE_TEST_SUITE_P(Card, Conformance,
                         ::testing::Values(Subject{engine_with_a_card, card_site(), nullptr,
                                                   std::getenv("CARD_FULL_SIZE") != nullptr ? 1U : 16U}));

TEST(Card, SaysWhatIsMissing) {
  EXPECT_TRUE(
      fails(ErrorKind::unavailable, "no /dev/mfcard77; fit a card", [] { (void)Buffer("card:77", 1); }));
  EXPECT_TRUE(fails(ErrorKind::unavailable, "write card:N", [] { (void)find_place("card:simulator"); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "not a card", [] { CardQueue(find_place("local")); }));
  const Buffer one(simulated_card(), 1);
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "254 MiB free", [] { (void)Buffer("card:sim", 255 * MiB); }));
}

TEST(Card, KeepsBuffersByName) { expect_names_on_card(simulated_card()); }

TEST(Card, AQueueKeepsOrderAndPushesBack) { expect_queue_to_keep_order(simulated_card()); }

// The conformance suite's copies are within one piece here.
TEST(Card, CopiesMoreThanItPinsAtOnce) {
  const Bytes bytes = random_bytes(4 * MiB + 70'001, 1);
  EXPECT_TRUE(same_bytes(bytes_on_card(card_holding(simulated_card(), bytes)), bytes));
}

TEST(Card, SmallBuffersSharePagesAndNeverOverlap) {
  const Place& card = simulated_card();
  const std::uint64_t free = free_on(card);
  std::mt19937_64 random(1);
  std::vector<Buffer> live(20);
  for (int round = 0; round < 2000; ++round) {
    Buffer& replaced = live[random() % live.size()];
    const Buffer fresh(card, 1 + random() % 30'000);
    for (const Buffer& other : live) {
      const Region &one = fresh.region(), &two = other.region();
      ASSERT_TRUE(one.offset >= two.offset + two.size || two.offset >= one.offset + one.size);
    }
    replaced = fresh;
  }
  EXPECT_EQ(free_on(card), free - MiB);
  live.resize(1);
  live[0] = Buffer(card, 1);
  live.clear();
  EXPECT_EQ(free_on(card), free);
}

TEST(Card, ASmallBufferDoesNotKeepALargeOnesPages) {
  const Place& card = simulated_card();
  const std::uint64_t free = free_on(card);
  Buffer large(card, MiB + 1);
  const Buffer small(card, 1);
  large = {};
  EXPECT_EQ(free_on(card), free - MiB);
}

TEST(Card, AQueueRefusesWhatItCannotDoAndGoesOnAfterAFault) {
  const Place& card = simulated_card();
  const Buffer there(card, 100), plain("local", 100);
  Buffer pinned = pinned_buffer(card, 100);
  CardQueue queue(card);
  const auto refuses = [&](const char* words, const Region& dst, const Region& src) {
    return fails(ErrorKind::invalid_argument, words, [&] { queue.copy(dst, src); });
  };
  EXPECT_TRUE(refuses("pinned_buffer", there.region(), plain.region()));
  EXPECT_TRUE(refuses("needs one end at card:sim", pinned.region(), pinned.region()));
  EXPECT_TRUE(refuses("must match", there.region().slice(0, 5), pinned.region()));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "no copy 1", [&] { queue.wait(1); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "power of two", [&] { CardQueue(card, 3); }));
  EXPECT_EQ(queue.copy(there.region().slice(0, 0), pinned.region().slice(0, 0)), 0U);

  queue.copy(there.region().borrow(100 * MiB, 100), pinned.region());
  const std::uint64_t good = queue.copy(there.region(), pinned.region());
  EXPECT_TRUE(fails(ErrorKind::io, "freed or read-only", [&] { queue.wait(good); }));
  queue.wait(good);

  const std::uint64_t first_bad = queue.fill(there.region().borrow(100 * MiB, 100), {});
  const std::uint64_t second_bad = queue.fill(there.region().borrow(100 * MiB, 100), {});
  while (!queue.done(second_bad)) std::this_thread::yield();
  for (const std::uint64_t bad : {first_bad, second_bad}) {
    EXPECT_TRUE(fails(ErrorKind::io, "freed or read-only", [&] { queue.wait(bad); })) << bad;
  }
  queue.wait();

  const Region stale = pinned.region().borrow(0, 100);
  pinned = {};
  EXPECT_TRUE(refuses("pinned_buffer", there.region(), stale));
}

TEST(Card, MemoryThatIsGoneFailsOnlyItsOwnCopy) {
  const Bytes bytes = random_bytes(64 * KiB, 1);
  const Region there = card_holding(simulated_card(), bytes);
  const pmem::Descriptor empty(memfd_create("empty", MFD_CLOEXEC));
  auto* beyond = static_cast<std::byte*>(mmap(nullptr, there.size, PROT_READ, MAP_SHARED, empty.get(), 0));
  EXPECT_TRUE(fails(ErrorKind::io, "cannot give host memory",
                    [&] { copy(there, Region::of(std::span(beyond, there.size))).wait(); }));
  munmap(beyond, there.size);
  EXPECT_TRUE(same_bytes(bytes_on_card(there), bytes));
}

// Each start of a card is in a child, since a process keeps its own running.
#ifndef __SANITIZE_THREAD__
class CardInAFile : public ::testing::Test {
 protected:
  static constexpr off_t kSecondCopy = 128 * KiB;

  CardInAFile() { std::filesystem::resize_file(path_, 256 * MiB); }

  void put(off_t offset, std::span<const std::byte> bytes) const {
    ASSERT_EQ(pwrite(file_.get(), bytes.data(), bytes.size(), offset), std::ssize(bytes));
  }

  [[nodiscard]] Bytes get(off_t offset, std::size_t size) const {
    Bytes bytes(size);
    EXPECT_EQ(pread(file_.get(), bytes.data(), size, offset), std::ssize(bytes));
    return bytes;
  }

  [[nodiscard]] static Bytes changed(Bytes directory, std::size_t at, int value) {
    directory[at] = std::byte(value);
    std::uint64_t sum = 0xcbf29ce484222325;
    for (std::size_t i = 0; i + 8 < directory.size(); ++i)
      sum = (sum ^ std::uint64_t(directory[i])) * 0x100000001b3;
    std::memcpy(&directory[directory.size() - 8], &sum, 8);
    return directory;
  }

  void expect_refused(const Bytes& first, const Bytes& second, const char* words) const {
    put(0, first);
    put(kSecondCopy, second);
    EXPECT_TRUE(fails(ErrorKind::unavailable, words, [&] { (void)find_place(place_); }));
    EXPECT_TRUE(same_bytes(get(0, first.size()), first));
  }

  const TempDir folder_;
  const std::filesystem::path path_ = folder_.write("card", "");
  const pmem::Descriptor file_{open(path_.c_str(), O_RDWR | O_CLOEXEC)};
  const std::string place_ = "card:sim:" + path_.string();

  // "log" has 1 MiB + 5 bytes in frames 3 and 1, and the note "sample"; "zero" has none, in frame 2.
  const Bytes sample_ = read_file(TESTS_DIR "/move/data/card-directory-v1.bin");
};

TEST_F(CardInAFile, KeepsNamesAndScrubsTheRest) {
  const Bytes bytes = random_bytes(5000, 1);
  in_new_process([&] {
    (void)PersistentStore(place_).create("kept", bytes.size(), copied_from(bytes, "note"));
    const Region unnamed = card_holding(find_place(place_), bytes);
    EXPECT_TRUE(holds_in_child([&] {
      return fails(ErrorKind::unavailable, "another process", [&] { (void)find_place(place_); }) &&
             fails(ErrorKind::invalid_argument, "before a fork", [&] { (void)bytes_on_card(unnamed); });
    }));
  });
  ASSERT_TRUE(same_bytes(get(2 * MiB, bytes.size()), bytes));
  in_new_process([&] {
    const NamedBuffer kept = PersistentStore(place_).open("kept");
    EXPECT_EQ(kept.note(), "note");
    EXPECT_TRUE(same_bytes(bytes_on_card(kept.region()), bytes));
    EXPECT_TRUE(same_bytes(bytes_on_card(Buffer(place_, bytes.size()).region()), Bytes(bytes.size())));
  });
}

TEST_F(CardInAFile, ReadsVersionOneFromEitherCopyAndMendsTheOther) {
  const Bytes tail = random_bytes(5, 1), torn(sample_.begin(), sample_.begin() + 40);
  put(1 * MiB, tail);
  for (const off_t whole : {off_t{0}, kSecondCopy}) {
    put(kSecondCopy - whole, Bytes(sample_.size()));
    put(kSecondCopy - whole, torn);
    put(whole, sample_);
    in_new_process([&] {
      const PersistentStore store(place_);
      EXPECT_EQ(store.list(), (Sizes{{"log", MiB + 5}, {"zero", 0}}));
      EXPECT_EQ(store.open("log").note(), "sample");
      EXPECT_TRUE(same_bytes(bytes_on_card(store.open("log").region().slice(MiB, 5)), tail));
      EXPECT_TRUE(same_bytes(get(kSecondCopy - whole, sample_.size()), sample_));
      if (whole == 0) return;
      (void)store.create("passing", 1);
      store.remove("passing");
      EXPECT_TRUE(same_bytes(get(0, sample_.size()), sample_));
    });
  }
}

TEST_F(CardInAFile, LeavesADirectoryThatItCannotTrust) {
  constexpr std::size_t kVersion = 8, kPageSize = 18, kPages = 40, kFirstFrame = 59;
  Bytes torn = sample_;
  torn[30] ^= std::byte{1};
  expect_refused(torn, torn, "damaged");
  expect_refused(changed(sample_, kVersion, 2), sample_, "later version");
  expect_refused(changed(sample_, kPageSize, 0x20), sample_, "another size of page");
  expect_refused(changed(sample_, kPages, 200), sample_, "damaged");
  for (const int frame : {0, 2}) expect_refused(changed(sample_, kFirstFrame, frame), sample_, "damaged");
  expect_refused(random_bytes(100, 1), Bytes(sample_.size()), "not a card's memory");
  const std::string other = "card:sim:" + folder_.write("notes", "not a card").string();
  EXPECT_TRUE(fails(ErrorKind::unavailable, "not a card's memory", [&] { (void)find_place(other); }));
}
#endif

}  // namespace
}  // namespace memferry::testing
