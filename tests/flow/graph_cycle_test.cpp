// How cycles end, whatever else the graph is doing.
#include "flow/graph_support.hpp"

namespace memferry::testing {
namespace {

// Sends each number back less one, and the count of its laps at the end.
auto count_down() {
  const auto step = [](int& laps, int left, Out<int>& again, Out<int>& /*total*/) {
    if (++laps, left != 0) again.push(left - 1);
  };
  return stateful(0, step, [](int& laps, Out<int>& /*again*/, Out<int>& total) { total.push(laps); });
}

// A source that never rests until `done`.
auto busy_until(const std::atomic<bool>& done) {
  return Kernel([&done] { return done ? std::nullopt : std::optional(-1); });
}

TEST(GraphCycle, EndsWhileOthersAreBusy) {
  in_every_way([](const RunOptions& options) {
    std::atomic<bool> done{false};
    Numbers totals;
    const auto loop = count_down();
    const Kernel sink([&](int number) {
      if (number < 0) return;
      totals.push_back(number);
      done = true;
    });
    Graph g;
    g += Numbers{3, 5} >> loop.output<0>() >> loop.output<1>() >> sink;
    g += busy_until(done) >> sink;
    g += busy_until(done) >> [](int) {};
    g.run(options);
    EXPECT_EQ(totals, Numbers{10});
  });
}

TEST(GraphCycle, ADeadlockIsFoundWhileOthersAreBusyAndNamesNoneOfThem) {
  in_every_way([](const RunOptions& options) {
    const std::atomic<bool> never{false};
    const auto add = add_two("add");
    const Kernel sink([](int) {});
    Graph g;
    g += count_to(5) >> add.input<0>() >> broadcast(add.input<1>(), sink);
    g += busy_until(never) >> sink;
    EXPECT_TRUE(fails(ErrorKind::invalid_argument,
                      R"(deadlocked: "add" waits for a message from "add"; give)", [&] { g.run(options); }));
  });
}

// The paths part, and one brings nothing until the other has brought 8.
TEST(GraphCycle, WherePathsMeetOthersDelayNeitherRoomNorADeadlock) {
  const auto run = [](int capacity, const RunOptions& options) {
    std::atomic<bool> done{false};
    const Kernel part([](int, Out<int>& early, Out<int>& late) {
      for (int number = 0; number < 16; ++number) (number < 8 ? early : late).push(1);
    });
    const auto add = add_two("add").capacity(capacity);
    const Kernel sink(
        [&done, total = 0](int number) mutable { done = (total += std::max(number, 0)) == 16; });
    Graph g;
    g += count_to(1) >> part.output<0>() >> pass_on().capacity(capacity) >> add.input<0>() >> sink;
    g += part.output<1>() >> add.input<1>();
    g += busy_until(done) >> sink;
    g.run(options);
  };
  in_every_way([&](const RunOptions& options) { run(4, options); });
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, R"(waits for room in its queue to "add")",
                    [&] { run(1, {.schedule = &Schedule::polling()}); }));
}

TEST(GraphCycle, OneThatNothingFeedsIsRefusedBeforeAnythingRuns) {
  Numbers seen;
  const auto ping = pass_on("ping");
  Graph g;
  g += count_to(3) >> collect_into(seen);
  g += ping >> pass_on() >> ping;
  EXPECT_TRUE(
      fails(ErrorKind::invalid_argument, R"(nothing feeds the cycle through "ping")", [&] { g.run(); }));
  EXPECT_TRUE(seen.empty());
}

TEST(GraphCycle, OneThatWaitsForItsConsumerIsNotDeadlocked) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    const Kernel loop([](int left, Out<int>& again, Out<int>& out) {
      out.push(left);
      if (left != 0) again.push(left - 1);
    });
    const Kernel slow([&](int number) {
      this_task::sleep_for(std::chrono::microseconds(200));
      seen.push_back(number);
    });
    Graph g;
    g += Numbers{5} >> loop.output<0>() >> loop.output<1>() >> slow.capacity(1);
    g.run(options);
    EXPECT_EQ(seen, (Numbers{5, 4, 3, 2, 1, 0}));
  });
}

struct Counter {
  static void at_start(Out<int>& again) { again.push(0); }
  void operator()(int number, Out<int>& again) const { again.push(number + 1); }
};

TEST(GraphCycle, OneThatFeedsItselfIsStoppedWithItsLastConsumer) {
  in_every_way([](const RunOptions& options) {
    for (const int replicas : {1, 2}) {
      Numbers seen;
      const Kernel counter{Counter()};
      const auto add = add_two().capacity(2);
      Graph g;
      g += counter >> broadcast((pass_on() * replicas).ordered() >> counter, add.input<0>());
      g += Numbers{10, 20, 30} >> add.input<1>() >> collect_into(seen);
      g.run(options);
      EXPECT_EQ(seen, (Numbers{10, 21, 32}));
    }
  });
}

TEST(GraphCycle, OrderedReplicasThatFeedThemselvesAreStoppedToo) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    const auto same = (pass_on() * 2).ordered();
    const auto add = add_two().capacity(2);
    Graph g;
    g += Numbers{1} >> same >> broadcast(same, add.input<0>());
    g += Numbers{10, 20} >> add.input<1>() >> collect_into(seen);
    g.run(options);
    EXPECT_EQ(seen, (Numbers{11, 21}));
  });
}

TEST(GraphCycle, AMessageThatGoesRoundForEverLetsOthersIn) {
  in_every_way([](const RunOptions& options) {
    Event circling;
    const auto stop_later = [&](Out<int>& out) {
      out.push(0);
      circling.wait();
      out.push(-1);
    };
    const Kernel loop([&, stopped = false](int number, Out<int>& again) mutable {
      if (number == 200) circling.set();
      stopped = stopped || number < 0;
      if (!stopped) again.push(std::min(number + 1, 201));
    });
    Graph g;
    g += stop_later >> loop >> loop;
    g.run(options);
    EXPECT_GE(g.stats()[1].messages, 200);
  });
}

// Each firing sends a burst back, which fills the tray and goes on into the queue.
TEST(GraphCycle, KeepsTheOrderOfWhatGoesRoundAndDestroysIt) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    const Kernel breed([&, next = 1](const Counted& message, Out<Counted>& again) mutable {
      seen.push_back(message.value());
      for (int more = message.value() % 8 == 0 ? 8 : 0; more > 0 && next < 100; --more)
        again.push(Counted(next++));
    });
    Graph g;
    g += count_to(1) >> [](int number) { return Counted(number); } >> breed >> breed;
    g.run(options);
    EXPECT_EQ(seen, numbers(100));
    EXPECT_EQ(Counted::alive, 0);
  });
}

}  // namespace
}  // namespace memferry::testing
