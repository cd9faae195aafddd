// Graphs that are refused, fail, are cancelled or deadlock.
#include "flow/graph_support.hpp"

namespace memferry::testing {
namespace {

::testing::AssertionResult refuses(std::string_view words, const detail::Wiring& wiring,
                                   const RunOptions& options = {}) {
  Graph g;
  g += wiring;
  return fails(ErrorKind::invalid_argument, words, [&] { g.run(options); });
}

TEST(GraphFailure, AnImpossibleGraphIsRefusedBeforeAnythingRuns) {
  Numbers seen;
  const auto with = [&](const auto& middle) { return (count_to(3) >> middle >> collect_into(seen)).wiring; };
  EXPECT_TRUE(refuses("output 0 of \"kernel 2\" is not connected", (count_to(3) >> pass_on()).wiring));
  EXPECT_TRUE(refuses("input 1 of \"add\" is not connected", with(add_two("add").input<0>())));
  EXPECT_TRUE(refuses("\"p\" cannot have a capacity of 0", with(pass_on("p").capacity(0))));
  EXPECT_TRUE(refuses("capacity of -1", with(pass_on().capacity(-1))));
  EXPECT_TRUE(refuses("cannot grow its queues to 4", with(pass_on().capacity(8, 4))));
  EXPECT_TRUE(refuses("cannot have -2 replicas", with(pass_on() * -2)));
  EXPECT_TRUE(refuses("both ordered and split", with((pass_on() * 2).ordered().by_key(std::identity()))));
  EXPECT_TRUE(refuses("cannot be copied", with([only = Counted(1)](int) { return only.value(); } * 2)));
  EXPECT_TRUE(refuses("is a source", (count_to(3).capacity(4) >> collect_into(seen)).wiring));

  const auto source = count_to(3);
  Graph twice;
  twice += source >> collect_into(seen);
  twice += source >> collect_into(seen);
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "broadcast()", [&] { twice.run(); }));
  EXPECT_TRUE(seen.empty());
}

TEST(GraphFailure, ARefusedGraphCanBeMendedAndRunsOnce) {
  Numbers seen;
  const auto middle = pass_on();
  Graph g;
  g += count_to(3) >> middle;
  EXPECT_THROW(g.run(), Error);
  g += middle >> collect_into(seen);
  g.run();
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "already run", [&] { g.run(); }));
  EXPECT_EQ(seen, numbers(3));
  Graph().run();
}

TEST(GraphFailure, AKernelThatThrowsStopsTheRestAndEachMessageIsDestroyedOnce) {
  // Even a producer that swallows what its push throws cannot hide the failure.
  const auto endless = [](Out<Counted>& out) {
    try {
      for (int number = 0;; ++number) out.push(Counted(number));
    } catch (const std::exception& error) {
      EXPECT_STREQ(error.what(), "the graph has stopped");
    }
  };
  const auto fussy = [](Counted message) {
    if (message.value() == 70) throw std::range_error("70");
    return message;
  };
  in_every_way([&](const RunOptions& options) {
    for (const int replicas : {0, 3}) {
      bool ended = false;
      Graph g;
      g += endless >> (fussy * replicas).ordered() >>
           stateful(
               0, [](int&, const Counted&) {}, [&](int&) { ended = true; });
      EXPECT_THROW(g.run(options), std::range_error);
      EXPECT_EQ(Counted::alive, 0);
      EXPECT_FALSE(ended);
    }
  });
}

TEST(GraphFailure, AKeyOrAnEndThatThrowsIsRethrown) {
  in_every_way([](const RunOptions& options) {
    Numbers seen;
    Graph by_key, at_end;
    by_key += count_to(9) >> (pass_on() * 2).by_key([](int) -> int { throw 1; }) >> collect_into(seen);
    EXPECT_THROW(by_key.run(options), int);
    at_end += count_to(9) >> stateful(
                                 0, [](int&, int) {}, [](int&) { throw 1; });
    EXPECT_THROW(at_end.run(options), int);
  });
}

TEST(GraphFailure, CancellingStopsAnEndlessGraph) {
  in_every_way([](const RunOptions& options) {
    Event under_way;
    Graph g;
    g += count_to(INT32_MAX) >> pass_on() * 2 >> [&](int number) {
      if (number > 50) under_way.set();
    };
    const std::jthread canceller([&] {
      under_way.wait();
      g.cancel();
    });
    EXPECT_TRUE(fails(ErrorKind::cancelled, "was cancelled", [&] { g.run(options); }));
    EXPECT_GT(g.stats()[0].messages, 50);
  });
}

TEST(GraphFailure, AGraphThatWasCancelledEarlierRunsNothing) {
  Numbers seen;
  Graph g;
  g += count_to(3) >> collect_into(seen);
  g.cancel();
  EXPECT_TRUE(fails(ErrorKind::cancelled, "was cancelled", [&] { g.run(); }));
  EXPECT_TRUE(seen.empty());
}

TEST(GraphFailure, ADeadlockedCycleIsReportedByName) {
  in_every_way([](const RunOptions& options) {
    const auto add = add_two("add");
    EXPECT_TRUE(
        refuses("\"add\" waits for a message from \"echo\"; \"echo\" waits for a message from \"add\"",
                (count_to(5) >> add.input<0>() >> pass_on("echo") >> add.input<1>()).wiring, options));

    const auto breed = Kernel(
                           [](int number, Out<int>& out) {
                             out.push(number);
                             out.push(number);
                           },
                           "breed")
                           .capacity(4);
    EXPECT_TRUE(
        refuses("\"breed\" waits for room in its queue to \"echo\"; \"echo\" waits for room in its "
                "queue to \"breed\"",
                (count_to(1) >> breed >> pass_on("echo").capacity(4) >> breed).wiring, options));
  });
}

TEST(GraphFailure, AMessageIntoACycleThatHasEndedIsAnError) {
  const auto late = stateful(
      0, [](int&, int) {}, [](int&) { return 1; }, "late");
  EXPECT_TRUE(refuses("after their cycle had ended", (count_to(1) >> late >> late).wiring));
}

TEST(GraphFailure, WorkThatTheExecutorDropsFailsTheRun) {
  struct Full final : ThreadExecutor {
    std::unique_ptr<Worker> start(std::function<void()> work, unsigned core) override {
      return ThreadExecutor::start(
          started++ < 2 ? std::move(work) : [] {}, core);
    }
    std::atomic<int> started{0};
  } executor;
  Numbers seen;
  Graph g;
  g += count_to(100) >> pass_on() >> collect_into(seen);
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "no stack", [&] { g.run(executor); }));
}

}  // namespace
}  // namespace memferry::testing
