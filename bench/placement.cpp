// The three programs of examples/placement, beside the same code under OpenMP with no placement.
#include <cmath>
#include <numeric>

#include "../examples/placement/compression.hpp"
#include "../examples/placement/spread.hpp"
#include "../examples/placement/tree_lookups.hpp"
#include "../examples/placement/word_histogram.hpp"
#include "harness.hpp"

namespace {

using example::BPlusTree;

// Of the pages that tasks read, those that the kernel has on another node than the task's CPU.
class RemotePages {
 public:
  void note(std::span<const std::byte> read) {
    const mf::Place& local = mf::Machine::current().find("local");
    for (const auto& [place, bytes] : mf::where(read)) (place == local.name ? local_ : remote_) += bytes;
  }

  [[nodiscard]] double percent() const {
    return 100.0 * static_cast<double>(remote_) / static_cast<double>(local_ + remote_);
  }

 private:
  std::atomic<std::uint64_t> local_ = 0, remote_ = 0;
};

// `run` returns a checksum. The pass that notes pages is not timed.
struct Contender {
  std::string who;
  std::function<std::uint64_t(RemotePages*)> run;
};

void race(const std::string& name, std::uint64_t rounds, std::uint64_t expected,
          const std::vector<Contender>& contenders) {
  std::vector<std::function<void()>> turns;
  std::vector<RemotePages> remote(contenders.size());
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    const Contender& one = contenders[i];
    bench::require(one.run(&remote[i]) == expected, name + ": " + one.who + " gives a wrong answer");
    turns.emplace_back([&] {
      // The last contender's threads spin for a while.
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      bench::print_times(name, one.who, bench::timed([&] { bench::keep(one.run(nullptr)); }));
    });
  }
  bench::take_turns(rounds, turns);
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    bench::print_sample(name, contenders[i].who, "% remote", remote[i].percent());
  }
}

template <class Part>
std::uint64_t sum_with_openmp(std::size_t count, const Part& part) {
  std::uint64_t sum = 0;
  const unsigned threads = mf::Machine::current().threads();
#pragma omp parallel for schedule(dynamic) reduction(+ : sum) num_threads(threads)
  for (std::size_t i = 0; i < count; ++i) sum += part(i);
  return sum;
}

// Made-up words, whose frequencies fall with their rank as in Zipf's law.
std::vector<std::string> make_texts(std::uint64_t count, std::uint64_t size) {
  std::mt19937_64 random(1);
  std::vector<std::string> words(50'000), texts(count);
  for (std::string& word : words) {
    word.resize(2 + random() % 8);
    for (char& letter : word) letter = static_cast<char>('a' + random() % 26);
  }
  std::uniform_real_distribution<double> log_rank(0, std::log(words.size()));
  for (std::string& text : texts) {
    while (text.size() < size)
      (text += words[static_cast<std::size_t>(std::exp(log_rank(random))) - 1]) += ' ';
  }
  return texts;
}

// `work(text, allocator)` returns a checksum.
template <class Work>
void race_on_texts(const std::string& name, const std::vector<std::string>& texts, std::uint64_t rounds,
                   const Work& work) {
  example::Spread spread;
  std::uint64_t expected = 0;
  for (const std::string& text : texts) {
    spread.add(text);
    expected += work(text, std::allocator<char>());
  }
  const auto noting = [&](RemotePages* pages) {
    return [&work, pages](std::string_view text, const auto& allocator) {
      if (pages != nullptr) pages->note(std::as_bytes(std::span(text)));
      return work(text, allocator);
    };
  };
  const auto placed = [&](RemotePages* pages) {
    const std::vector<std::uint64_t> sums = spread.map(noting(pages));
    return std::reduce(sums.begin(), sums.end());
  };
  const auto unplaced = [&](RemotePages* pages) {
    return sum_with_openmp(texts.size(),
                           [&](std::size_t i) { return noting(pages)(texts[i], std::allocator<char>()); });
  };
  race(name, rounds, expected, {{"memferry", placed}, {"OpenMP", unplaced}});
}

void race_lookups(std::uint64_t count, std::uint64_t rounds) {
  std::mt19937_64 random(2);
  std::vector<std::uint64_t> keys(count), wanted(count / 4);
  for (std::size_t row = 0; row < count; ++row) keys[row] = row * 0x9e3779b97f4a7c15;
  std::uint64_t expected = 0;
  for (std::uint64_t& key : wanted) {
    const std::uint64_t row = random() % count;
    key = keys[row];
    expected += row;
  }
  const BPlusTree plain(keys), on_one_node(plain, &mf::Arena::at("local"));
  const mf::Replicated<BPlusTree> replicated(plain);

  // A lookup may end in any leaf, so a sample of the tree stands for it.
  const auto noted = [](auto tree, RemotePages* pages) {
    for (std::size_t i = 0; pages != nullptr && i < 8; ++i) {
      pages->note(tree->bytes().subspan(tree->bytes().size() / 8 * i, 1));
    }
    return tree;
  };
  const auto with_tasks = [&](auto index) {
    return [&, index](RemotePages* pages) {
      return example::sum_rows_in_parallel([&] { return noted(index(), pages); }, wanted);
    };
  };
  const auto unplaced = [&](RemotePages* pages) {
    constexpr std::size_t kBatch = example::kKeysInABatch;
    return sum_with_openmp((wanted.size() + kBatch - 1) / kBatch, [&](std::size_t i) {
      const std::span rest = std::span(wanted).subspan(i * kBatch);
      return example::sum_rows(*noted(&plain, pages), rest.first(std::min(kBatch, rest.size())));
    });
  };
  race("B+ tree lookups", rounds, expected,
       {{"memferry", with_tasks([&] { return replicated.read(); })},
        {"memferry, one index", with_tasks([&] { return &on_one_node; })},
        {"OpenMP", unplaced}});
}

void measure(const bench::Arguments& arguments) {
  const std::uint64_t rounds = arguments.number("rounds");
  race_on_texts("word histogram", make_texts(arguments.number("books"), arguments.number("book")), rounds,
                [](std::string_view book, const auto& allocator) {
                  std::uint64_t sum = 0;
                  for (const auto& [word, count] : example::count_words(book, allocator)) {
                    sum += word.size() * count * count;
                  }
                  return sum;
                });
  race_on_texts("compression", make_texts(arguments.number("pieces"), arguments.number("piece")), rounds,
                [](std::string_view piece, const auto& allocator) -> std::uint64_t {
                  const auto packed = example::compress_piece(piece, allocator);
                  return adler32_z(1, reinterpret_cast<const Bytef*>(packed.data()), packed.size());
                });
  race_lookups(arguments.number("keys"), rounds);
}

}  // namespace

int main(int count, char** words) { return bench::run(count, words, measure); }
