// Seeded random graphs, against a plain count of what each sink must get.
#include <deque>
#include <map>

#include "flow/graph_support.hpp"

namespace memferry::testing {
namespace {

#ifdef __SANITIZE_THREAD__
constexpr int kMessages = 30, kRounds = 2;
#else
constexpr int kMessages = 400, kRounds = 4;
#endif

struct Token {
  std::shared_ptr<int> alive;  // Its count of owners shows a leak, or a second destruction.
  int origin, number, laps;
};

// Changes its mind at random, to reach every change between following and queueing.
struct Fickle final : Schedule {
  bool follows(const Edge& /*edge*/) const noexcept override {
    return (++asked * 2654435761U >> 20) % 3 != 0;
  }
  bool helps() const noexcept override { return true; }
  mutable std::atomic<std::uint32_t> asked{0};
};

class RandomGraph {
 public:
  RandomGraph(unsigned seed, bool failing) : random_(seed), fail_at_(failing ? pick(kMessages) : -1) {
    for (int origin = 0, sources = 1 + pick(3); origin < sources; ++origin) add_source(origin);
    for (int steps = 2 + pick(7); steps > 0; --steps) add_step();
    for (Loose& loose : loose_) add_sink(loose);
  }

  void run_and_check(const RunOptions& options) {
    if (fail_at_ >= 0) {
      EXPECT_THROW(graph_.run(options), std::range_error);
    } else {
      graph_.run(options);
      for (const Result& result : results_) EXPECT_EQ(result.got, result.expected);
    }
    EXPECT_EQ(alive_.use_count(), 1);
  }

 private:
  using Counts = std::map<int, int>;  // Of messages, by origin.

  // An output that is not joined yet.
  struct Loose {
    Chain<void, Token> chain;
    Counts counts;
    bool in_order;
  };
  struct Result {
    Counts expected, got;
  };

  int pick(int below) { return static_cast<int>(random_() % below); }

  template <class F>
  Kernel<F> sized(const Kernel<F>& kernel) {
    const int capacity = 1 + pick(8), kind = pick(3);
    return kind == 0 ? kernel : kernel.capacity(capacity, capacity * (kind == 1 ? 1 : 20));
  }

  static void extend(Loose& loose, const auto& next) { loose.chain = loose.chain >> next; }

  void add_source(int origin) {
    const Kernel source([this, origin](Out<Token>& out) {
      for (int number = 0; number < kMessages; ++number) out.push({alive_, origin, number, number % 3});
    });
    loose_.push_back({source.chain(), {{origin, kMessages}}, true});
  }

  void add_step() {
    Loose& loose = loose_[pick(static_cast<int>(loose_.size()))];
    const Kernel pass([yields = pick(4) == 0](Token token) {
      if (yields && token.number % 16 == 0) this_task::yield();
      return token;
    });
    switch (pick(7)) {
      case 0:
        loose.in_order = false;
        return extend(loose, sized(pass * (2 + pick(3))));
      case 1:
        return extend(loose, sized(pass * pick(4)).ordered());
      case 2:
        return extend(loose, sized(pass * pick(4)).by_key([](const Token& token) { return token.origin; }));
      case 3:
        return add_fork(loose, pass);
      case 4:
        return add_diamond(loose, pass);
      case 5:
        return add_loop(loose);
      default:
        return add_merge(loose);
    }
  }

  void add_fork(Loose& loose, const auto& pass) {
    const Kernel other([](Token token) { return token; });
    Loose second = loose;
    extend(loose, broadcast(sized(pass)));
    extend(second, broadcast(sized(other)));
    loose_.push_back(std::move(second));
  }

  void add_diamond(Loose& loose, const auto& pass) {
    const Kernel zip([](Token one, const Token& other) {
      EXPECT_TRUE(one.origin == other.origin && one.number == other.number);
      return one;
    });
    // One replica, so that both paths see the same order.
    extend(loose, Kernel([](Token token) { return token; }) >>
                      broadcast(sized(pass) >> zip.template input<0>(), zip.template input<1>()));
    sized(zip * pick(3)).ordered();
  }

  void add_loop(Loose& loose) {
    const Kernel loop([](Token token, Out<Token>& again, Out<Token>& out) {
      (token.laps-- > 0 ? again : out).push(std::move(token));
    });
    graph_ += loop.output<0>() >> loop;
    extend(loose, (loop * pick(3)).capacity(16, 1 << 20).output<1>());
    loose.in_order = false;
  }

  void add_merge(Loose& loose) {
    if (&loose == &loose_.back()) return;
    loose.chain = merge(loose.chain, loose_.back().chain) >> Kernel([](Token token) { return token; });
    loose.in_order = loose.in_order && loose_.back().in_order;
    for (const auto& [origin, count] : loose_.back().counts) {
      if (loose.counts[origin] != 0) loose.in_order = false;
      loose.counts[origin] += count;
    }
    loose_.pop_back();
  }

  void add_sink(const Loose& loose) {
    Result& result = results_.emplace_back(Result{loose.counts});
    const Kernel sink([&result, in_order = loose.in_order, fail_at = fail_at_](const Token& token) {
      if (token.number == fail_at) throw std::range_error("the chosen one");
      const int before = result.got[token.origin]++;
      if (in_order) {
        EXPECT_EQ(token.number, before);
      }
    });
    graph_ += loose.chain >> sized(sink * pick(2));
  }

  std::mt19937 random_;
  const int fail_at_;
  std::shared_ptr<int> alive_ = std::make_shared<int>();
  std::vector<Loose> loose_;
  std::deque<Result> results_;
  Graph graph_;
};

TEST(GraphStress, RandomGraphsLoseDoubleAndReorderNothing) {
  // Each of --gtest_repeat's rounds goes on to new seeds.
  static unsigned seed = 0;
  const Fickle fickle;
  for (int round = 0; round < kRounds; ++round) {
    in_every_way([&](RunOptions options) {
      SCOPED_TRACE("seed " + std::to_string(++seed));
      if (round % 2 == 1) options.schedule = &fickle;
      RandomGraph(seed, seed % 5 == 0).run_and_check(options);
    });
  }
}

}  // namespace
}  // namespace memferry::testing
