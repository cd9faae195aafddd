// What graphs compute.
#include <map>
#include <set>

#include "flow/graph_support.hpp"
#include "memferry/cache/stream.hpp"
#include "memferry/memory/file.hpp"

namespace memferry::testing {
namespace {

int negated(int number) { return -number; }

TEST(Graph, RunsPlainLambdas) {
  int next = 0;
  long sum = 0;
  auto source = [&]() -> std::optional<int> { return next < 1000 ? std::optional(next++) : std::nullopt; };
  auto filter = [](int number) {
    return number % 2 == 1 ? std::optional(std::to_string(number)) : std::nullopt;
  };
  auto sink = [&](const std::string& text) { sum += std::stoi(text); };
  Graph g;
  g += source >> filter * 4 >> sink;
  g.run();
  EXPECT_EQ(sum, 500 * 500);
}

TEST(Graph, KeepsTheOrderAlongAChainTooLongForOneStack) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    auto chain = numbers(10) >> pass_on() >> negated;
    for (int stage = 0; stage < 60; ++stage) chain = chain >> pass_on();
    Graph g;
    g += chain >> negated >> collect_into(seen);
    g.run(options);
    EXPECT_EQ(seen, numbers(10));
  });
}

TEST(Graph, SplitsBroadcastsZipsAndMerges) {
  in_every_way([](const RunOptions& options) {
    Numbers sums, all;
    Kernel split(
        [](int number, Out<int>& even, Out<int>& odd) { (number % 2 == 0 ? even : odd).push(number); });
    const auto add = add_two();
    Graph g;
    g += count_to(100) >> split;
    g += split.output<0>() >> add.input<0>();
    g += split.output<1>() >> add.input<1>();
    g += add >> broadcast(collect_into(sums), broadcast(pass_on(), negated) >> collect_into(all));
    g.run(options);
    Numbers expected = numbers(50), both;
    for (int& sum : expected) both.insert(both.end(), {sum = sum * 4 + 1, -sum});
    EXPECT_EQ(sums, expected);
    EXPECT_EQ(sorted(all), sorted(both));
  });
}

TEST(Graph, AMergeKeepsEachProducersOrder) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    Graph g;
    g += merge(
             count_to(100), count_to(100) >> [](int number) { return ~number; }) >>
         collect_into(seen);
    g.run(options);
    Numbers first, second;
    for (const int number : seen) number >= 0 ? first.push_back(number) : second.push_back(~number);
    EXPECT_EQ(first, numbers(100));
    EXPECT_EQ(second, numbers(100));
  });
}

TEST(Graph, AKeyStaysWithOneReplicaWhoseStateIsSentAtTheEnd) {
  using Groups = std::map<int, Numbers>;
  in_every_way([](const RunOptions& options) {
    const auto gather = stateful(
        Groups(), [](Groups& groups, int number) { groups[number % 16].push_back(number); },
        [](Groups& groups) { return std::move(groups); });
    std::vector<Groups> parts;
    Graph g;
    g += count_to(160) >> (gather * 3).by_key([](int number) { return number % 16; }) >>
         [&](Groups groups) { parts.push_back(std::move(groups)); };
    g.run(options);
    ASSERT_EQ(parts.size(), 3);
    EXPECT_EQ(parts[0].size() + parts[1].size() + parts[2].size(), 16);
    for (const Groups& groups : parts) {
      EXPECT_FALSE(groups.empty());
      for (const auto& [key, group] : groups)
        EXPECT_TRUE(group.size() == 10 && std::ranges::is_sorted(group));
    }
  });
}

TEST(Graph, OrderedReplicasSendWhatOneWould) {
  const auto repeat = [](int number, Out<int>& copies, Out<int>& tens) {
    if (number % 23 == 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
    for (int copy = 0; copy < (number == 5 ? 30 : number % 3); ++copy) copies.push(number);
    if (number % 10 == 0) tens.push(number);
  };
  const auto run = [&](int replicas, const RunOptions& options) {
    std::pair<Numbers, Numbers> seen;
    const auto kernel = (repeat * replicas).ordered();
    Graph g;
    g += count_to(60) >> kernel.output<0>() >> collect_into(seen.first);
    g += kernel.output<1>() >> collect_into(seen.second);
    g.run(options);
    return seen;
  };
  const auto expected = run(1, {});
  ASSERT_EQ(expected.second.size(), 6);
  in_every_way([&](const RunOptions& options) { EXPECT_EQ(run(4, options), expected); });
}

TEST(Graph, ReplicasWithTwoInputsGetMatchingPairs) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    const auto add = add_two() * 3;
    Graph g;
    g += count_to(50) >> add.input<0>() >> collect_into(seen);
    g += count_to(50) >> negated >> add.input<1>();
    g.run(options);
    EXPECT_EQ(seen, Numbers(50, 0));
  });
}

TEST(Graph, AZipEndsWithItsShortestInputAndStopsAnEndlessSource) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    const auto add = add_two();
    Graph g;
    g += count_to(INT32_MAX) >> pass_on() >> add.input<0>();
    g += Numbers{10, 20, 30} >> add.input<1>() >> collect_into(seen);
    g.run(options);
    EXPECT_EQ(seen, (Numbers{10, 21, 32}));
  });
}

TEST(Graph, ASourceBehindACycleIsStoppedOnlyIfNoSinkIsLeft) {
  const auto endless = [](Out<int>& out) {
    while (true) out.push(1);
  };
  in_every_way([&](const RunOptions& options) {
    Numbers seen;
    int laps = 0;
    const auto add = add_two();
    const Kernel loop(
        [](int number, Out<int>& again, Out<int>& out) { (number < 0 ? again : out).push(number); });
    const Kernel closed([&](int number, Out<int>& again) {
      if (++laps, number % 2 == 1) again.push(0);
    });
    Graph g;
    g += endless >> loop.output<0>() >> loop.output<1>() >> add.input<0>();
    g += Numbers{10, 20} >> add.input<1>() >> collect_into(seen);
    g += count_to(100) >> closed.capacity(1, 256) >> closed;
    g.run(options);
    EXPECT_EQ(seen, (Numbers{11, 21}));
    EXPECT_EQ(laps, 150);
  });
}

// Counts the steps of Collatz's sequence.
struct Collatz {
  void operator()(int number, Out<int>& again, Out<int>& /*total*/) {
    if (number == 1) return;
    ++steps;
    again.push(number % 2 == 0 ? number / 2 : 3 * number + 1);
  }
  void at_end(Out<int>& /*again*/, Out<int>& total) const { total.push(steps); }
  int steps = 0;
};

TEST(Graph, ACycleEndsOnceItIsEmptyAndThenThoseAfterIt) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    const Kernel first{Collatz()}, second{Collatz()};
    Graph g;
    g += Numbers{27, 6, 1, 7} >> first.output<0>() >> pass_on() * 2 >> first;
    g += first.output<1>() >> second.output<0>() >> second;
    g += second.output<1>() >> collect_into(seen);
    g.run(options);
    // 111 + 8 + 0 + 16 steps make 135, which takes 41.
    EXPECT_EQ(seen, Numbers{41});
  });
}

struct RunningSum {
  void at_start(Out<int>& back, Out<int>& /*sums*/) const { back.push(0); }
  void operator()(int number, int sum, Out<int>& back, Out<int>& sums) const {
    back.push(sum + number);
    sums.push(sum + number);
  }
};

TEST(Graph, AFeedbackEdgeCarriesStateFromAtStart) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    const Kernel sum{RunningSum()};
    Graph g;
    g += count_to(5) >> sum.input<0>();
    g += sum.output<0>() >> sum.input<1>();
    g += sum.output<1>() >> collect_into(seen);
    g.run(options);
    EXPECT_EQ(seen, (Numbers{0, 1, 3, 6, 10}));
  });
}

// Following `pass` would leave the source stuck beneath it, with room still in the queue between them.
TEST(Graph, NoScheduleDeadlocksAGraphWhoseQueuesSuffice) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    const Kernel source([](Out<int>& first, Out<int>& second) {
      for (int number = 0; number < 30; ++number) first.push(number);
      for (int number = 0; number < 30; ++number) second.push(-number);
    });
    const auto add = add_two().capacity(2);
    Graph g;
    g += source.output<0>() >> pass_on().capacity(30) >> add.input<0>() >> collect_into(seen);
    g += source.output<1>() >> add.input<1>();
    g.run(options);
    EXPECT_EQ(seen, Numbers(30, 0));
  });
}

TEST(Graph, FileToKernelsToFile) {
  const TempDir folder;
  const Bytes bytes = random_bytes(1 * MiB + 5, 1);
  const auto file = File::open(folder.write("in", bytes));
  std::ofstream out(folder.path() / "out", std::ios::binary);
  const auto invert = [](const Tile<std::byte>& tile) {
    Bytes inverted(tile.begin(), tile.end());
    for (std::byte& byte : inverted) byte = ~byte;
    return inverted;
  };
  Graph g;
  g += Stream(file->mapped(), {.tile = 50'000}) >> (invert * 3).ordered() >>
       [&](const Bytes& part) { out.write(reinterpret_cast<const char*>(part.data()), std::ssize(part)); };
  g.run();
  out.close();
  Bytes written = read_file(folder.path() / "out");
  for (std::byte& byte : written) byte = ~byte;
  EXPECT_TRUE(same_bytes(written, bytes));

  Graph writing;
  writing += Stream(std::span(written), {.write_back = true}) >> [](const Tile<std::byte>&) {};
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "write_back", [&] { writing.run(); }));
}

struct Polynomial {
  double operator()(double x) const { return x; }
  friend int operator*(Polynomial, double) { return 7; }
};

TEST(Graph, LeavesOtherTypesOperatorsAlone) { EXPECT_EQ(Polynomial() * 4, 7); }

}  // namespace
}  // namespace memferry::testing
