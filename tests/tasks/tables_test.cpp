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
  const std::uint64_t before = arena.statistics().used;
  {
    HashTable<std::pmr::string, std::pmr::vector<int>> table({.places = {arena.places()[0]->name}});
    for (int i = 0; i < 3000; ++i) table.insert(std::string(40, 'k') + std::to_string(i), 10, i);
    EXPECT_EQ(table.find(std::string(40, 'k') + "77"), std::pmr::vector<int>(10, 77));
    EXPECT_EQ(&table.place_of("absent"), arena.places()[0]);
    table.for_each([&](const std::pmr::string& key, const std::pmr::vector<int>& value) {
      EXPECT_TRUE(key.get_allocator().resource() == &arena && value.get_allocator().resource() == &arena);
    });
  }
  EXPECT_EQ(arena.statistics().used, before);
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
