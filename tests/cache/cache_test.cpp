#include <sys/resource.h>

#include <deque>
#include <latch>
#include <shared_mutex>
#include <thread>

#include "cache/tiers.hpp"
#include "memferry/memory/file.hpp"

namespace memferry::testing {
namespace {

// Above detail::kBackgroundCopyLimit, so that an engine copies it.
constexpr std::uint64_t kBlock = 128 * KiB;

CacheOptions copying(Mover* mover = nullptr) { return {.copy = true, .mover = mover}; }

std::span<std::byte> block(const Buffer& source, std::uint64_t number, std::uint64_t size = kBlock) {
  return source.span().subspan(number * size, size);
}

bool is_copy_of(const Entry& entry, std::span<const std::byte> source) {
  return entry.wait().data() != source.data() && same_bytes(entry.wait(), source);
}

std::string reason(const Entry& entry) { return entry.why_not_copied().value_or(Error::invalid("")).what(); }

class Gated : public ::testing::Test {
 protected:
  std::shared_ptr<Gate> gate = std::make_shared<Gate>();
  Mover mover{{gate}};
  Buffer source = buffer_of(Tiers::far(), random_bytes(16 * kBlock, 1));
  std::optional<Cache> closable{std::in_place, "tier:near", 4 * kBlock, copying(&mover)};
  Cache& cache = *closable;  // NOLINT(bugprone-unchecked-optional-access)
};

TEST_F(Gated, NowGivesTheSourceUntilTheCopyEnds) {
  const Entry entry = cache.access(block(source, 0));
  EXPECT_FALSE(entry.done());
  EXPECT_FALSE(entry.prepare(Clock::now()));
  EXPECT_EQ(entry.wait(deadline_after(0.001)).data(), source.data());
  EXPECT_FALSE(entry.copy());
  EXPECT_EQ(entry.now().data(), source.data());
  EXPECT_EQ(entry.place().name, "tier:far");
  gate->open();
  EXPECT_TRUE(entry.done() && is_copy_of(entry, block(source, 0)));
  EXPECT_EQ(entry.place().name, "tier:near");
  EXPECT_EQ(entry.wait_for_copy().address(), entry.now().data());
  EXPECT_EQ(cache.stats().late, 1U);
  EXPECT_EQ(cache.stats().bytes_copied, kBlock);
}

TEST_F(Gated, ManyThreadsCauseOneCopyAndNeedNotTheFirst) {
  std::thread([&] { (void)cache.access(block(source, 0)); }).join();
  std::latch asked(4);
  std::vector<std::jthread> threads;
  for (const std::uint64_t from : {0, 0, 100, 4096}) {
    threads.emplace_back([&, from] {
      const Entry entry = cache.access(block(source, 0).subspan(from));
      asked.count_down();
      EXPECT_TRUE(is_copy_of(entry, block(source, 0).subspan(from)));
    });
  }
  asked.wait();
  gate->open();
  threads.clear();
  EXPECT_EQ(gate->batches(), 1U);
  EXPECT_EQ(cache.stats().hits, 4U);
  EXPECT_EQ(cache.stats().misses, 1U);
}

TEST_F(Gated, PeekStartsNothing) {
  EXPECT_FALSE(cache.peek(block(source, 0)));
  EXPECT_EQ(gate->batches(), 0U);
  (void)cache.access(block(source, 0));
  EXPECT_TRUE(cache.peek(block(source, 0).subspan(5, 5)));
  EXPECT_FALSE(cache.peek(source.span().subspan(1, kBlock)));
}

TEST_F(Gated, AFailedCopyGivesTheSourceAndIsTriedAgain) {
  const Entry entry = cache.access(block(source, 0));
  gate->open(Error(ErrorKind::io, "the link broke"));
  EXPECT_EQ(entry.wait().data(), source.data());
  EXPECT_TRUE(fails(ErrorKind::io, "link broke", [&] { (void)entry.wait_for_copy(); }));
  const Entry again = cache.access(block(source, 0));
  gate->open();
  EXPECT_TRUE(is_copy_of(again, block(source, 0)));
  EXPECT_EQ(cache.stats().failed, 1U);
}

TEST_F(Gated, InvalidatingDropsEveryOverlapEvenInFlight) {
  const Entry ready = cache.access(block(source, 0)), apart = cache.access(block(source, 2));
  gate->open();
  const auto old_view = ready.now();
  const Bytes old_bytes(old_view.begin(), old_view.end());
  const Entry in_flight = cache.access(source.span().subspan(kBlock / 2, kBlock));
  source.data()[kBlock - 1] ^= std::byte{1};
  cache.invalidate(source.span().subspan(kBlock - 1, 1));
  EXPECT_TRUE(in_flight.done());
  EXPECT_EQ(in_flight.now().data(), source.data() + kBlock / 2);
  EXPECT_EQ(ready.now().data(), source.data());
  EXPECT_NE(reason(ready).find("invalidated"), std::string::npos);
  EXPECT_TRUE(same_bytes(old_view, old_bytes));
  EXPECT_TRUE(is_copy_of(apart, block(source, 2)));
  EXPECT_EQ(cache.stats().blocks, 1U);
  EXPECT_EQ(cache.stats().failed, 0U);
}

TEST_F(Gated, InvalidatingReachesABlockThatALargerOneReplaced) {
  const Entry small = cache.access(block(source, 1));
  (void)cache.access(block(source, 0, 2 * kBlock));
  gate->open();
  ASSERT_TRUE(is_copy_of(small, block(source, 1)));
  cache.invalidate(block(source, 1));
  EXPECT_EQ(small.now().data(), block(source, 1).data());
}

TEST_F(Gated, BlocksInUseOrInFlightAreNotEvicted) {
  const Entry held = cache.access(block(source, 0));
  gate->open();
  for (const int number : {1, 2, 3}) (void)cache.access(block(source, number));
  const Entry refused = cache.access(block(source, 4));
  EXPECT_EQ(refused.wait().data(), block(source, 4).data());
  EXPECT_NE(reason(refused).find("no room"), std::string::npos);
  gate->open();
  EXPECT_EQ(cache.access(block(source, 1, 4 * kBlock)).wait().data(), block(source, 4).data());
  EXPECT_EQ(cache.stats().evictions, 0U);
  (void)cache.access(block(source, 2, 3 * kBlock));
  gate->open();
  EXPECT_EQ(cache.stats().evictions, 3U);
  EXPECT_EQ(cache.stats().no_room, 2U);
  cache.flush();
  EXPECT_EQ(cache.stats().bytes_held, kBlock);
  EXPECT_TRUE(is_copy_of(held, block(source, 0)));
}

TEST_F(Gated, EntriesOutliveTheCache) {
  const Bytes bytes(source.span().begin(), source.span().end());
  const Entry ready = cache.access(block(source, 0));
  gate->open();
  const Entry in_flight = cache.access(block(source, 1));
  closable.reset();
  source = {};
  EXPECT_EQ(ready.place().name, "tier:near");
  EXPECT_TRUE(same_bytes(ready.wait(), std::span(bytes).first(kBlock)));
  EXPECT_EQ(in_flight.place().name, "tier:far");
  EXPECT_TRUE(same_bytes(in_flight.wait(), std::span(bytes).subspan(kBlock, kBlock)));
}

TEST_F(Gated, AForkedChildStartsAfresh) {
  const Entry in_flight = cache.access(block(source, 0));
  EXPECT_TRUE(holds_in_child([&] {
    const auto part = block(source, 0).first(100);
    return in_flight.wait().data() == source.data() && is_copy_of(cache.access(part), part) &&
           cache.stats().misses == 1;
  }));
}

TEST(Cache, AWaiterStartsTheCopyOfAThreadThatStalled) {
  const Buffer source = buffer_of(Tiers::far(), random_bytes(kBlock, 1));
  Event stalled, resume;
  CacheOptions options = copying();
  options.allocator = [&](const Place& place, std::uint64_t size) {
    if (!stalled.is_set()) stalled.set(), resume.wait();
    return Buffer(place, size);
  };
  Cache cache("tier:near", MiB, options);
  const std::jthread first([&] { EXPECT_TRUE(is_copy_of(cache.access(source), source.span())); });
  stalled.wait();
  EXPECT_TRUE(is_copy_of(cache.access(source), source.span()));
  resume.set();
  EXPECT_EQ(cache.stats().bytes_copied, kBlock);
}

TEST(Cache, CopiesOnlyToFasterMemory) {
  const Bytes bytes = random_bytes(1000, 1);
  const Buffer slow = buffer_of(Tiers::far(), bytes), fast = buffer_of(Tiers::near(), bytes);
  Cache up("tier:near", MiB), down("tier:far", MiB), same("local", MiB);
  EXPECT_NE(up.explain(slow.region()).find("copy from tier:far to tier:near"), std::string::npos);
  EXPECT_TRUE(is_copy_of(up.access(slow), slow.span()));
  EXPECT_EQ(up.access(fast).wait().data(), fast.data());
  EXPECT_EQ(down.access(fast).wait().data(), fast.data());
  EXPECT_NE(down.explain(fast.region()).find("read in place"), std::string::npos);
  if (Machine::current().places().size() == 1) {
    EXPECT_EQ(same.access(bytes).wait().data(), bytes.data());
    EXPECT_EQ(same.stats().stood_back, 1U);
  }
}

TEST(Cache, AFreedBufferNeverShowsThroughItsAddress) {
  Cache cache("local", 2 * kBlock, copying());
  for (int round = 0; round < 20; ++round) {
    const Buffer source = buffer_of(find_place("local"), random_bytes(kBlock, round));
    const Entry entry = round % 3 == 0 ? cache.access(source) : cache.access(source.span());
    ASSERT_TRUE(is_copy_of(entry, source.span())) << round;
  }
}

TEST(Cache, AForkedChildKnowsTheBuffersThatItInherits) {
  Buffer source = buffer_of(find_place("local"), random_bytes(1000, 1));
  EXPECT_TRUE(holds_in_child([&] {
    Cache cache("local", MiB, copying());
    (void)cache.access(source.span());
    source = {};
    const Buffer next = buffer_of(find_place("local"), random_bytes(1000, 2));
    return is_copy_of(cache.access(next.span()), next.span());
  }));
}

TEST(Cache, KeepsTheOwnerThatItIsGiven) {
  const Buffer pool("local", MiB);
  auto lease = std::make_shared<int>();
  const std::weak_ptr watch = lease;
  Cache cache("local", MiB, copying());
  (void)cache.access(Region::of(pool.span().first(100), std::move(lease)));
  EXPECT_FALSE(watch.expired());
}

TEST(Cache, MemoryThatGainedAnOwnerIsCopiedAgain) {
  Cache cache("local", MiB, copying());
  const auto reused = std::make_shared<Bytes>(100);
  (void)cache.access(*reused).wait();
  std::ranges::fill(*reused, std::byte{3});
  EXPECT_TRUE(is_copy_of(cache.access(Region::of(std::span(*reused), reused)), *reused));
}

TEST(Cache, CountsEveryHitAndKeepsAlignment) {
  Cache cache("local", MiB, copying());
  std::vector<double> column(1000, 1.5);
  (void)cache.access(std::as_bytes(std::span(column)).subspan(3)).wait();
  for (int i = 0; i < 100'000; ++i) {
    const auto values = cache.access(std::span(column).subspan(1 + i % 7)).now<double>();
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(values.data()) % alignof(double), 0U);
    ASSERT_EQ(values.size(), 999U - i % 7);
  }
  cache.clear();
  EXPECT_EQ(cache.stats().hits, 100'000U);
  EXPECT_EQ(cache.stats().bytes_held, 0U);
}

TEST(Cache, RefusesOrYieldsOnBadInput) {
  EXPECT_TRUE(fails(ErrorKind::unavailable, "dram", [] { const Cache cache("darm", MiB); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "capacity", [] { const Cache cache("fast", 0); }));
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "cgroup",
                    [] { const Cache cache("fast", Machine::current().memory() + 1); }));
  Cache cache("local", kBlock, copying());
  const Bytes large(kBlock + 1);
  EXPECT_EQ(cache.access(large).wait().data(), large.data());
  EXPECT_NE(reason(cache.access(large)).find("cache holds 131072"), std::string::npos);
  EXPECT_TRUE(cache.access(std::span(large).first(0)).wait().empty());
  cache.invalidate(std::span(large).first(0));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "no place", [&] { (void)cache.access(Region{}); }));
}

TEST(Cache, APolicyThatThrowsLeavesItWhole) {
  const Bytes source = random_bytes(1000, 1);
  int broken = 0;
  const auto check = [&](int policy) {
    if (broken == policy) throw std::logic_error("a bug");
  };
  Cache cache("local", MiB,
              {.copy = true,
               .placement = [&](const Region&) { return check(0), &Tiers::near(); },
               .copier = [&](const Region& dst, const Region& src) { return check(1), copy(dst, src); },
               .allocator =
                   [&](const Place& place, std::uint64_t size) {
                     if (broken == 4) throw Error(ErrorKind::out_of_memory, "the pool is empty");
                     return check(2), Buffer(place, broken == 3 ? size - 1 : size);
                   }});
  for (; broken < 3; ++broken) EXPECT_THROW((void)cache.access(source), std::logic_error);
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "allocator", [&] { (void)cache.access(source); }));
  ++broken;
  EXPECT_EQ(reason(cache.access(source)), "the pool is empty");
  EXPECT_EQ(cache.stats().bytes_held, 0U);
  ++broken;
  EXPECT_TRUE(is_copy_of(cache.access(source), source));
  EXPECT_EQ(cache.access(source).place().name, "tier:near");
}

TEST(Cache, PlacesHaveTheirOwnBlocksAndShareTheCapacity) {
  const Buffer source = buffer_of(find_place("local"), random_bytes(8 * kBlock, 1));
  const Place* wanted = &Tiers::near();
  Cache cache("local", 4 * kBlock, {.copy = true, .placement = [&](const Region&) { return wanted; }});
  const auto touch = [&](int number) {
    return is_copy_of(cache.access(block(source, number)), block(source, number));
  };
  for (const int number : {0, 1, 2, 3}) EXPECT_TRUE(touch(number));
  wanted = &Tiers::far();
  EXPECT_FALSE(cache.peek(block(source, 0)));
  for (const int number : {0, 1}) EXPECT_TRUE(touch(number));
  EXPECT_TRUE(cache.peek(block(source, 0)) && cache.peek(block(source, 1)));
  EXPECT_EQ(cache.stats().bytes_held, 4 * kBlock);
  cache.invalidate(source);
  EXPECT_EQ(cache.stats().blocks, 0U);
  wanted = nullptr;
  EXPECT_EQ(cache.access(source).wait().data(), source.data());
}

class Files : public ::testing::Test {
 protected:
  const TempDir dir;
  const Bytes bytes = random_bytes(5 * MiB + 77, 1);
  const std::filesystem::path path = dir.write("data", bytes);
  const Mapped mapped{path};
  Cache cache{"local", 32 * MiB};
};

TEST_F(Files, AColdFileIsCopiedPastThePageCacheAndKnownByAnyName) {
  EXPECT_TRUE(same_bytes(cache.access(mapped.bytes().subspan(13)).wait(), std::span(bytes).subspan(13)));
  EXPECT_LT(mapped.resident_bytes(), 64 * KiB);
  const Mapped other(path);
  EXPECT_TRUE(
      same_bytes(cache.access(other.bytes().subspan(99, 500)).now(), std::span(bytes).subspan(99, 500)));
  EXPECT_TRUE(same_bytes(cache.access(File::open(path)->region({MiB, MiB})).now(),
                         std::span(bytes).subspan(MiB, MiB)));
  EXPECT_EQ(cache.stats().misses, 1U);
  EXPECT_EQ(cache.stats().hits, 2U);
  cache.invalidate(other.bytes().last(1));
  EXPECT_FALSE(cache.peek(mapped.bytes().subspan(13)));
}

TEST_F(Files, AResidentFileIsNotCopied) {
  (void)read_file(path);
  EXPECT_EQ(cache.access(mapped.bytes()).wait().data(), mapped.bytes().data());
  EXPECT_EQ(cache.stats().stood_back, 1U);
}

TEST_F(Files, AChangeIsNoticedHoweverSoonItComes) {
  Cache always("local", 32 * MiB, copying());
  const auto file = File::open(path, File::Access::read_write);
  for (std::uint8_t value = 0; value < 10; ++value) {
    ASSERT_EQ(pwrite(file->descriptor(), &value, 1, 5), 1);
    const Entry entry =
        value % 3 == 0 ? always.access(file->region({0, 100})) : always.access(mapped.bytes().first(100));
    EXPECT_EQ(entry.wait()[5], std::byte{value});
    EXPECT_FALSE(entry.why_not_copied());
  }
  EXPECT_EQ(always.stats().blocks, 1U);
  EXPECT_EQ(always.stats().hits, 0U);
}

TEST_F(Files, AWriteUnderWayIsNotTakenForTheFile) {
  Cache always("local", 32 * MiB, copying());
  const Bytes ones(64 * MiB, std::byte{1});
  std::filesystem::resize_file(path, ones.size());
  const auto file = File::open(path, File::Access::read_write);
  const Region tail = file->region({ones.size() - 100, 100});
  // A direct read would wait for the writer by itself.
  ASSERT_EQ(pwrite(file->descriptor(), "", 1, static_cast<off_t>(tail.offset)), 1);
  {
    const auto stamp = std::filesystem::last_write_time(path) - std::chrono::hours(1);
    std::filesystem::last_write_time(path, stamp);
    const std::jthread writer(
        [&] { EXPECT_EQ(pwrite(file->descriptor(), ones.data(), ones.size(), 0), ones.size()); });
    while (std::filesystem::last_write_time(path) == stamp) std::this_thread::yield();
    (void)always.access(tail).wait();
  }
  EXPECT_EQ(always.access(tail).wait()[0], std::byte{1});
}

TEST_F(Files, AFileCutShortIsAnErrorAndNoSignal) {
  const Entry entry = cache.access(mapped.bytes());
  (void)entry.wait();
  std::filesystem::resize_file(path, 10);
  EXPECT_TRUE(fails(ErrorKind::io, "cut short", [&] { (void)cache.access(mapped.bytes()); }));
  cache.clear();
  EXPECT_TRUE(fails(ErrorKind::io, "cut short", [&] { (void)entry.now(); }));
}

TEST_F(Files, ChangedPrivatePagesAreNotTakenFromTheFile) {
  const Mapped mine(path, MAP_PRIVATE);
  (void)cache.access(mapped.bytes()).wait();
  mine.bytes()[9] = ~bytes[9];
  EXPECT_EQ(cache.access(mine.bytes()).wait()[9], ~bytes[9]);
  EXPECT_EQ(cache.access(mapped.bytes()).wait()[9], bytes[9]);
}

TEST_F(Files, BlocksHoldNoDescriptorAndEntriesShareTwo) {
  const auto descriptors = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  };
  (void)cache.access(mapped.bytes().first(kBlock)).wait();
  const auto before = descriptors();
  for (std::uint64_t at = kBlock; at < 30 * kBlock; at += 2 * kBlock) {
    (void)cache.access(mapped.bytes().subspan(at, kBlock)).wait();
    (void)cache.access(File::open(path)->region({at + kBlock, kBlock})).wait();
  }
  EXPECT_EQ(cache.stats().blocks, 31U);
  EXPECT_EQ(descriptors(), before);
  const std::vector entries{cache.access(mapped.bytes().first(1)), cache.access(mapped.bytes().first(2))};
  EXPECT_LE(descriptors(), before + 2);
}

TEST_F(Files, AStoreToAPrivatePageDuringAnAccessIsNotLost) {
  const Mapped mine(path, MAP_PRIVATE);
  const auto part = mine.bytes().first(100);
  Cache* self = nullptr;
  bool stored = false;
  const auto store_once = [&](const Place& place, std::uint64_t size) {
    if (!std::exchange(stored, true))
      std::thread([&] { part[9] = ~bytes[9], self->invalidate(part); }).join();
    return Buffer(place, size);
  };
  Cache always("local", MiB, {.copy = true, .allocator = store_once});
  self = &always;
  for (int i = 0; i < 2; ++i) EXPECT_EQ(always.access(part).wait()[9], ~bytes[9]);
}

TEST_F(Files, InvalidatingWorksWithNoDescriptorToSpare) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UBSan needs descriptors to check a virtual call";
#endif
  EXPECT_TRUE(holds_in_child([&] {
    Cache always("local", MiB, copying());
    const Entry entry = always.access(mapped.bytes().first(100));
    const bool copied = is_copy_of(entry, mapped.bytes().first(100));
    const rlimit none{0, 0};
    setrlimit(RLIMIT_NOFILE, &none);
    always.invalidate(mapped.bytes().first(1));
    return copied && entry.now().data() == mapped.bytes().data();
  }));
}

TEST_F(Files, ACacheMayLieInAFile) {
  Cache on_disk("file:" + dir.path().string(), 32 * MiB);
  const Entry entry = on_disk.access(bytes);
  EXPECT_TRUE(is_copy_of(entry, bytes));
  EXPECT_NE(File::of(entry.wait_for_copy()), nullptr);
}

// The share of `trace` that hits a cache of 100 blocks, from `warm_up` accesses on.
// The last `held` entries are kept in use, as a prefetching loop would.
double hit_rate(const std::vector<int>& trace, std::size_t warm_up, std::size_t held = 0) {
  const Buffer source("local", 4096 * page_size());
  Cache cache("local", 100 * page_size(), copying());
  std::uint64_t before = 0;
  std::deque<Entry> in_use;
  for (std::size_t i = 0; i < trace.size(); ++i) {
    if (i == warm_up) before = cache.stats().hits;
    in_use.push_back(cache.access(block(source, trace[i], page_size())));
    if (in_use.size() > held) in_use.pop_front();
  }
  return static_cast<double>(cache.stats().hits - before) / static_cast<double>(trace.size() - warm_up);
}

void loop(std::vector<int>& trace, int first, int count, int passes, int touches = 1) {
  for (int i = 0; i < count * passes * touches; ++i) trace.push_back(first + i / touches % count);
}

TEST(Eviction, AScanLeavesTheWorkingSetEvenIfItTouchesEachBlockTwice) {
  std::vector<int> trace;
  loop(trace, 0, 60, 3);
  loop(trace, 1000, 3000, 1, 2);
  loop(trace, 0, 60, 1);
  EXPECT_EQ(hit_rate(trace, trace.size() - 60), 1.0);
  EXPECT_EQ(hit_rate(trace, trace.size() - 60, 50), 1.0);
}

TEST(Eviction, ALoopLargerThanTheCacheKeepsPartOfItself) {
  std::vector<int> trace;
  loop(trace, 0, 150, 10);
  EXPECT_GE(hit_rate(trace, 150), 0.59);
  EXPECT_GE(hit_rate(trace, 450, 30), 0.4);
}

TEST(Eviction, ANewWorkingSetTakesOver) {
  for (const int size : {5, 80}) {
    std::vector<int> trace;
    loop(trace, 0, 90, 50);
    loop(trace, 1000, size, 3);
    loop(trace, 2000, 200, 1);
    loop(trace, 1000, size, 1);
    EXPECT_GE(hit_rate(trace, trace.size() - size), size == 5 ? 1.0 : 0.95) << size;
  }
}

// The model is the source itself. A cell is changed only under its lock, and after an invalidation has
// stopped the copies that were reading it.
TEST(Cache, ManyThreadsNeverSeeAStaleOrTornByte) {
  constexpr std::uint64_t kCells = 16, kCell = 48 * KiB;
  const Buffer source = buffer_of(Tiers::far(), Bytes(kCells * kCell));
  std::array<std::shared_mutex, kCells> locks;
  const auto place_of_thread = [](const Region&) {
    return gettid() % 2 == 0 ? &Tiers::near() : &Tiers::far();
  };
  for (const bool two_places : {false, true}) {
    CacheOptions options = copying();
    if (two_places) options.placement = place_of_thread;
    Cache cache("tier:near", 10 * kCell, options);
    const auto work = [&](std::uint64_t seed) {
      std::mt19937_64 random(seed);
      std::vector<std::tuple<Entry, std::uint64_t, std::uint64_t>> kept(2);
      for (int step = 0; step < 1500; ++step) {
        const std::uint64_t action = random() % 100, first = random() % kCells;
        const std::uint64_t count = std::min(1 + random() % 3, kCells - first);
        if (action < 2) {
          action == 0 ? cache.clear() : cache.flush();
        } else if (action < 12) {
          const std::unique_lock lock(locks[first]);
          const auto cell = block(source, first, kCell);
          cache.invalidate(cell.subspan(random() % kCell, 1));
          set_all(cell, std::byte(random()));
        } else {
          auto& [entry, from, cells] = kept[random() % 2];
          const bool fresh = action < 90;
          if (fresh) from = first, cells = count;
          std::vector<std::shared_lock<std::shared_mutex>> held;
          for (std::uint64_t cell = from; cell < from + cells; ++cell) held.emplace_back(locks[cell]);
          const auto wanted = source.span().subspan(from * kCell, cells * kCell);
          if (fresh)
            entry = action < 25 ? cache.peek(wanted).value_or(cache.access(wanted)) : cache.access(wanted);
          ASSERT_TRUE(same_bytes(action % 2 == 0 ? entry.wait() : entry.now(), wanted)) << "seed " << seed;
          ASSERT_LE(cache.stats().bytes_held, (two_places ? 20 : 10) * kCell);
        }
      }
    };
    std::vector<std::jthread> threads;
    for (const std::uint64_t seed : {1, 2, 3, 4}) threads.emplace_back(work, seed);
    threads.clear();
    EXPECT_GT(cache.stats().hits, 100U);
    EXPECT_GT(cache.stats().evictions, 100U);
    cache.clear();
    EXPECT_EQ(cache.stats().bytes_held, 0U);
  }
}

}  // namespace
}  // namespace memferry::testing
