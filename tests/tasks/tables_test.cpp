#include <shared_mutex>
#include <thread>
#include <unordered_map>

#include "memferry/tasks/hash_table.hpp"
#include "memferry/tasks/replicated.hpp"
#include "memferry/tasks/scheduler.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace {

void on_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int number = 0; number < count; ++number) threads.emplace_back(work, number);
}

// Few hashes make long runs of slots, which wrap around the end of their array.
struct FewHashes {
  std::size_t operator()(int key) const { return key % modulus; }
  int modulus;
};

TEST(HashTable, AgreesWithAPlainMap) {
  for (const int modulus : {1, 7, 300, 1 << 30}) {
    HashTable<int, std::string, FewHashes> table({.places = {"local", "big"}}, {modulus});
    std::unordered_map<int, std::string> plain;
    std::mt19937 random(modulus);
    for (int step = 0; step < 12'000; ++step) {
      const int key = static_cast<int>(random() % (modulus < 300 ? 90 : 3000));
      const std::string value(random() % 40, static_cast<char>('a' + step % 26));
      const auto append = [](std::string& text) { text += '+'; };
      const bool was_there = plain.contains(key);
      ASSERT_EQ(table.find(key), was_there ? std::optional(plain[key]) : std::nullopt);
      switch (random() % 6) {
        case 0:
          ASSERT_EQ(table.insert(key, value), plain.emplace(key, value).second);
          break;
        case 1:
          ASSERT_EQ(table.insert_or_assign(key, value), plain.insert_or_assign(key, value).second);
          break;
        case 2:
          ASSERT_EQ(table.insert_or_update(key, append), !was_there);
          append(plain[key]);
          break;
        case 3:
          ASSERT_EQ(table.update(key, append), was_there);
          if (was_there) append(plain[key]);
          break;
        default:
          ASSERT_EQ(table.erase(key), plain.erase(key) != 0);
      }
      if (step == 9000) table.reserve(20'000);
    }
    Mutex mutex;
    std::unordered_map<int, std::string> seen;
    std::as_const(table).for_each([&](int key, const std::string& value) {
      const std::lock_guard lock(mutex);
      EXPECT_TRUE(seen.emplace(key, value).second);
    });
    EXPECT_TRUE(seen == plain);
    EXPECT_EQ(table.size(), plain.size());
    table.clear();
    EXPECT_EQ(table.size(), 0U);
    EXPECT_TRUE(!table.contains(plain.begin()->first) && table.insert(plain.begin()->first));
  }
}

TEST(HashTable, ThreadsLoseNothingWhileItGrows) {
  constexpr int kThreads = 4, kEach = 6000, kShared = 5;
  HashTable<std::int64_t, std::int64_t> table;
  std::atomic<int> firsts = 0;
  on_threads(kThreads, [&](int thread) {
    for (int i = 0; i < kEach; ++i) {
      const int own = (i + 1) * kThreads + thread;
      firsts += table.insert_or_update(-(i % kShared), [](std::int64_t& count) { ++count; });
      EXPECT_TRUE(table.insert(own, 3 * own));
      // This one is another thread's, which may or may not be there.
      EXPECT_EQ(table.find(own ^ 1).value_or(3 * (own ^ 1)), 3 * (own ^ 1));
      EXPECT_TRUE(i % 2 == 0 || table.erase(own - kThreads));
      if (i % 2000 != 1999) continue;
      std::atomic<int> shared = 0;
      table.for_each([&](std::int64_t key, std::int64_t&) { shared += key <= 0; });
      EXPECT_EQ(shared, kShared);
    }
  });
  EXPECT_EQ(firsts, kShared);
  EXPECT_EQ(table.size(), kShared + kThreads * kEach / 2);
  for (int key = 0; key < kShared; ++key) EXPECT_EQ(table.find(-key), kThreads * kEach / kShared);
}

// Keys that come in the order of their slots pile up at one end of a smaller array, in quadratic time.
TEST(HashTable, TwoTablesShareTheirShardsButNotTheirOrder) {
  constexpr int kKeys = 10'000;
  std::array<std::vector<int>, 2> orders;
  std::array<std::vector<const Place*>, 2> places;
  Scheduler one_worker({.workers = 1});
  for (const int number : {0, 1}) {
    HashTable<int, int> table;
    for (int key = 0; key < kKeys; ++key) {
      table.insert(key, 0);
      places[number].push_back(&table.place_of(key));
    }
    // A generic function that writes must compile, too.
    const auto note = [&](const auto& key, auto& value) { orders[number].push_back(value = key); };
    one_worker.spawn([&] { table.for_each(note); }).get();
  }
  EXPECT_TRUE(places[0] == places[1]);
  std::vector<int> follower(kKeys);
  for (int i = 1; i < kKeys; ++i) follower[orders[0][i - 1]] = orders[0][i];
  int alike = 0;
  for (int i = 1; i < kKeys; ++i) alike += follower[orders[1][i - 1]] == orders[1][i];
  EXPECT_LT(alike, kKeys / 10);
}

// Hashing, comparing and copying it each throw when their turn comes.
struct Moody {
  explicit Moody(int given) : number(given) {}
  Moody(const Moody& other) : number(other.use()) {}
  Moody(Moody&&) noexcept = default;
  bool operator==(const Moody& other) const { return use() == other.number; }

  [[nodiscard]] int use() const {
    if (uses_left-- == 0) throw Error::invalid("key");
    return number;
  }

  int number;
  static inline int uses_left = -1;
};

TEST(HashTable, AKeyThatThrowsChangesNothing) {
  const auto hash = [](const Moody& key) -> std::size_t { return key.use() / 2; };
  HashTable<Moody, std::string, decltype(hash)> table;
  std::unordered_map<int, std::string> plain;
  std::mt19937 random(1);
  for (int step = 0; step < 4000; ++step) {
    const Moody key(static_cast<int>(random() % 3000));
    const std::string value(30, static_cast<char>(step));
    Moody::uses_left = static_cast<int>(random() % 6);
    try {
      if (step % 4 == 0) {
        table.erase(key);
        plain.erase(key.number);
      } else {
        table.insert_or_assign(key, value);
        plain[key.number] = value;
      }
    } catch (const Error&) {
      ASSERT_EQ(table.size(), plain.size());
    }
  }
  Moody::uses_left = -1;
  EXPECT_EQ(table.size(), plain.size());
  for (const auto& [number, value] : plain) ASSERT_EQ(table.find(Moody(number)), value);
}

// It cannot move, is more than usually aligned, and counts its instances.
struct alignas(256) Anchored {
  explicit Anchored(bool fail = false) {
    if (fail) throw Error::invalid("refused");
    ++alive;
  }
  Anchored(const Anchored&) = delete;
  ~Anchored() { --alive; }

  const Anchored* self = this;
  static inline int alive = 0;
};

TEST(HashTable, HoldsValuesThatCannotMoveAndSurvivesExceptions) {
  {
    HashTable<std::string, Anchored> table;
    for (int i = 0; i < 2000; ++i) {
      EXPECT_TRUE(
          fails(ErrorKind::invalid_argument, "refused", [&] { table.insert(std::to_string(i), true); }));
      ASSERT_TRUE(table.insert(std::to_string(i)));
    }
    EXPECT_FALSE(table.insert("7", true)) << "no value is made for a key that is there";
    const auto refuse = [](auto&&...) { throw Error::invalid("callback"); };
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "callback", [&] { table.update("7", refuse); }));
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "callback", [&] { table.for_each(refuse); }));
    EXPECT_TRUE(table.erase(std::string_view("7")));
    EXPECT_EQ(Anchored::alive, 1999);
    table.for_each([](const std::string&, Anchored& value) {
      EXPECT_TRUE(value.self == &value && reinterpret_cast<std::uintptr_t>(&value) % 256 == 0);
    });
  }
  EXPECT_EQ(Anchored::alive, 0);
}

TEST(HashTable, GivesItsArenaToWhatTakesOneAndFreesItAll) {
  Arena& arena = Arena::at("local");
  const std::uint64_t before = arena.stats().used;
  {
    HashTable<std::pmr::string, std::pmr::vector<int>> table({.places = {arena.places()[0]->name}});
    for (int i = 0; i < 3000; ++i) table.insert(std::string(40, 'k') + std::to_string(i), 10, i);
    EXPECT_EQ(table.find(std::string(40, 'k') + "77"), std::pmr::vector<int>(10, 77));
    EXPECT_EQ(&table.place_of("absent"), arena.places()[0]);
    table.for_each([&](const std::pmr::string& key, const std::pmr::vector<int>& value) {
      EXPECT_TRUE(key.get_allocator().resource() == &arena && value.get_allocator().resource() == &arena);
    });
  }
  EXPECT_EQ(arena.stats().used, before);
  EXPECT_TRUE(fails(ErrorKind::unavailable, "choose", [] { HashTable<int, int>({.places = {"hbm:99"}}); }));
}

TEST(SharedLock, ATaskThatWaitsForItFreesItsWorker) {
  Scheduler scheduler({.workers = 1});
  detail::SharedLock lock;
  std::string order;
  Event go_on;
  const auto read = [&](char name) {
    const std::shared_lock reading(lock);
    go_on.wait();
    order += name;
  };
  const auto write = [&] {
    const std::lock_guard writing(lock);
    order += 'w';
  };
  // With one worker, a task has begun to wait once a later one has run.
  const auto start = [&](const std::function<void()>& work) {
    Event begun;
    Future<void> future = scheduler.spawn([&begun, work] {
      begun.set();
      work();
    });
    begun.wait();
    scheduler.spawn([] {}).get();
    return future;
  };
  {
    const std::array futures{start([&] { read('a'); }), start(write), start([&] { read('b'); })};
    go_on.set();
  }
  EXPECT_EQ(order, "awb") << "a waiting writer keeps new readers out";
}

using Numbers = std::pmr::vector<int>;

TEST(Replicated, ReadersSeeWholeValuesInOrder) {
  constexpr int kUpdates = 150;
  Replicated<Numbers> numbers(Numbers(100, 0), {.places = {"local", "local"}});
  on_threads(4, [&](int thread) {
    for (int i = 0; thread < 2 && i < kUpdates; ++i) {
      numbers.update([](Numbers& next) { next.assign(100, next[0] + 1); });
    }
    for (int last = 0; last != 2 * kUpdates; std::this_thread::yield()) {
      const auto local = numbers.read();
      ASSERT_GE(local->front(), last);
      last = local->front();
      ASSERT_EQ(std::ranges::count(*local, last), 100);
    }
  });
  EXPECT_EQ(numbers.read()->get_allocator().resource(), &Arena::at(*numbers.places()[0]));
}

TEST(Replicated, TasksThatChangeThreadsNeverSeeAnOlderValue) {
  constexpr int kWriters = 3, kUpdates = 60;
  Scheduler scheduler({.workers = 3});
  Replicated<Numbers> numbers(Numbers(1, 0));
  const auto update_and_read = [&] {
    for (int i = 0; i < kUpdates; ++i) {
      int written = 0;
      numbers.update([&](Numbers& next) {
        written = ++next[0];
        scheduler.spawn([] {}).get();
      });
      const auto before = numbers.read();
      scheduler.spawn([&] { EXPECT_GE(numbers.read()->front(), before->front()); }).get();
      EXPECT_GE(before->front(), written);
    }
  };
  std::array<Future<void>, kWriters> writers;
  for (Future<void>& writer : writers) writer = scheduler.spawn(update_and_read);
  for (Future<void>& writer : writers) writer.get();
  EXPECT_EQ(numbers.read()->front(), kWriters * kUpdates);
}

// It is copied well so many more times.
struct Fragile {
  explicit Fragile(int given) : value(std::make_shared<int>(given)) {}
  Fragile(const Fragile& other) : value(other.value) {
    if (copies_left-- == 0) throw Error::invalid("copy");
  }

  std::shared_ptr<int> value;
  static inline std::atomic<int> copies_left = -1;
};

TEST(Replicated, AFailedUpdateChangesNothingAndReadersKeepTheirValue) {
  std::shared_ptr<const Fragile> kept;
  std::weak_ptr<int> second;
  {
    Replicated<Fragile> replicated(Fragile(1), {.places = {"local", "local"}});
    const auto to_two = [](Fragile& next) { next.value = std::make_shared<int>(2); };
    for (const int copies : {0, 1, 2}) {
      Fragile::copies_left = copies;
      EXPECT_TRUE(fails(ErrorKind::invalid_argument, "copy", [&] { replicated.update(to_two); }));
      EXPECT_EQ(*replicated.read()->value, 1);
    }
    kept = replicated.read();
    replicated.update(to_two);
    second = replicated.read()->value;
    EXPECT_EQ(*replicated.read()->value, 2);
    replicated.assign(Fragile(3));
    EXPECT_TRUE(second.expired());
    EXPECT_EQ(*replicated.read()->value, 3);
  }
  EXPECT_EQ(*kept->value, 1);
}

}  // namespace
}  // namespace memferry::testing
