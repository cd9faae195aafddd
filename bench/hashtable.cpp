// HashTable beside oneTBB's concurrent_hash_map. Times are for one operation, with all threads together.
#ifdef MEMFERRY_BENCH_TBB
#include <tbb/concurrent_hash_map.h>
#endif

#include "harness.hpp"
#include "team.hpp"

namespace {

template <class Key>
struct Ours {
  bool insert(const Key& key, std::uint64_t value) { return table.insert(key, value); }
  [[nodiscard]] std::uint64_t find(const Key& key) const { return table.find(key).value_or(0); }
  void settle() {}

  mf::HashTable<Key, std::uint64_t> table;
};

#ifdef MEMFERRY_BENCH_TBB
template <class Key>
struct Tbb {
  using Table = tbb::concurrent_hash_map<Key, std::uint64_t>;

  bool insert(const Key& key, std::uint64_t value) { return table.emplace(key, value); }

  [[nodiscard]] std::uint64_t find(const Key& key) const {
    typename Table::const_accessor found;
    return table.find(found, key) ? found->second : 0;
  }

  // It rehashes lazily, and its finds should not pay for that.
  void settle() { table.rehash(); }

  Table table;
};
#endif

template <class Key>
struct Keys {
  std::string name;
  std::vector<Key> inserted, sought;  // The same keys, in two orders.
};

template <class Key, class Make>
Keys<Key> make_keys(const std::string& name, std::uint64_t count, const Make& make) {
  std::mt19937_64 random(1);
  Keys<Key> keys{name};
  std::vector<std::uint64_t> numbers(count);
  std::ranges::generate(numbers, std::ref(random));
  std::ranges::transform(numbers, std::back_inserter(keys.inserted), make);
  std::ranges::shuffle(numbers, random);
  std::ranges::transform(numbers, std::back_inserter(keys.sought), make);
  return keys;
}

// Fills an empty table, which grows as it goes, and then finds every key.
template <class Table, class Key>
void fill_and_search(const char* who, const Keys<Key>& keys, bench::Team& team, bool print) {
  const std::uint64_t count = keys.inserted.size();
  const auto phase = [&](const std::string& what, std::uint64_t expected, const auto& step) {
    std::atomic<std::uint64_t> total = 0;
    const bench::Times times = bench::timed([&] {
      team.run([&](unsigned member) {
        const mf::Rows share = bench::even_share(member, team.size(), count);
        std::uint64_t sum = 0;
        for (std::uint64_t i = share.start; i < share.stop; ++i) sum += step(i);
        total += sum;
      });
    });
    const std::string name = what + " " + keys.name + ", " + std::to_string(team.size()) +
                             (team.size() == 1 ? " thread" : " threads");
    bench::require(total == expected, name + ": " + who + " gives a wrong answer");
    if (print) bench::print_times(name, who, times, count);
  };
  Table table;
  phase("insert", count, [&](std::uint64_t i) { return table.insert(keys.inserted[i], i + 1); });
  table.settle();
  phase("find", count * (count + 1) / 2, [&](std::uint64_t i) { return table.find(keys.sought[i]); });
}

template <class Key>
void race(const Keys<Key>& keys, const bench::Arguments& arguments) {
  for (const std::uint64_t threads : arguments.numbers("threads")) {
    bench::Team team(threads);
    bool checked = false;
    const std::vector<std::function<void()>> turns{
        [&] { fill_and_search<Ours<Key>>("memferry", keys, team, checked); },
#ifdef MEMFERRY_BENCH_TBB
        [&] { fill_and_search<Tbb<Key>>("oneTBB", keys, team, checked); },
#endif
    };
    bench::take_turns(1, turns);
    checked = true;
    bench::take_turns(arguments.number("rounds"), turns);
  }
}

void measure(const bench::Arguments& arguments) {
  // From 13 to 24 characters, so some fit inside a std::string and some do not.
  const auto text_of = [](std::uint64_t number) {
    std::string text(13 + number % 12, '_');
    for (std::size_t i = 0; i < 13; ++i, number >>= 5) text[i] = static_cast<char>('@' + number % 32);
    return text;
  };
  for (const std::uint64_t count : arguments.numbers("keys")) {
    race(make_keys<std::uint64_t>(std::to_string(count) + " integers", count, std::identity()), arguments);
    race(make_keys<std::string>(std::to_string(count) + " strings", count, text_of), arguments);
  }
}

}  // namespace

int main(int count, char** words) { return bench::run(count, words, measure); }
