#include <thread>

#include "memferry/flow/graph.hpp"
#include "model_support.hpp"

namespace {

namespace mf = memferry;

auto numbers_below(int end) {
  return [end](mf::Out<int>& out) {
    for (int number = 0; number < end; ++number) out.push(number);
  };
}

vl::Stats run_ordered_texts(std::string_view kind, const vl::Config& config,
                            const mf::Schedule* schedule = nullptr) {
  vl::Model model(kind, config);
  std::string all, expected;
  const auto text_of = [](int number) {
    return vl::spend(number % 7 * 50), std::string(20, 'x') + std::to_string(number);
  };
  mf::Graph graph;
  graph += numbers_below(40) >> (mf::Kernel(text_of) * 3).ordered() >>
           [&](const std::string& text) { all += text; };
  graph.run({.executor = &model, .schedule = schedule});
  for (int number = 0; number < 40; ++number) expected += text_of(number);
  EXPECT_EQ(all, expected) << kind;
  return model.stats();
}

TEST(GraphOnModel, RunsUnchangedOnEveryQueueAndAlwaysAlike) {
  for (const std::string_view kind : vl::Model::queue_kinds()) {
    const vl::Stats stats = run_ordered_texts(kind, few_cores(8));
    EXPECT_EQ(stats.messages, 40 * 6) << "four edges, and two tags for each";
    EXPECT_TRUE(run_ordered_texts(kind, few_cores(8)) == stats) << kind;
    run_ordered_texts(
        kind,
        few_cores(2).set("noise.preempt", 50).set("noise.evict", 50).set("os.switch", 20).set("os.spin", 0));
  }
}

TEST(GraphOnModel, RunsUnderEverySchedule) {
  for (const mf::Schedule* schedule :
       {&mf::Schedule::one_shot(), &mf::Schedule::mixed(), &mf::Schedule::adaptive()}) {
    for (const char* kind : {"channel", "virtual-link", "spamer-paced"})
      run_ordered_texts(kind, few_cores(8), schedule);
  }
}

TEST(GraphOnModel, ReplicasShareTheWork) {
  const auto cycles_with = [](int replicas) {
    vl::Model model("virtual-link", few_cores(8));
    mf::Graph graph;
    graph += numbers_below(40) >> [](int) { vl::spend(20'000); } * replicas;
    graph.run(model);
    return model.stats().cycles;
  };
  EXPECT_NEAR(cycles_with(1), 800'000, 10'000);
  EXPECT_NEAR(cycles_with(4), 200'000, 25'000);
}

// It sends more at once than the device holds, and takes nothing meanwhile.
struct Burst {
  static void at_start(mf::Out<int>& out) { numbers_below(150)(out); }
  void operator()(int number, mf::Out<int>& /*out*/) const { *sum += number; }
  int* sum;
};

TEST(GraphOnModel, ALinkHoldsItsCapacityHoweverSmallTheDevice) {
  for (const char* kind : {"virtual-link", "spamer-tuned", "caf"}) {
    vl::Model model(kind, few_cores(2).set("router.producer_entries", 2));
    for (int again = 0; again < 2; ++again) {
      int sum = 0;
      const mf::Kernel master(Burst{&sum});
      mf::Graph graph;
      graph += master >> [](int number) { return number + 1; } >> master;
      graph.run(model);
      EXPECT_EQ(sum, 150 * 151 / 2);
    }
  }
}

TEST(GraphOnModel, FailuresReachTheCallerAndLeaveTheModelUsable) {
  vl::Model model("spamer-zero-delay", few_cores(4).set("router.links", 3));
  const auto run = [&](const auto& chain) {
    mf::Graph graph;
    graph += chain;
    graph.run(model);
  };
  const auto sink = [](int number) {
    vl::spend(200), number == 100 ? throw std::range_error("mine") : void();
  };
  EXPECT_THROW(run(numbers_below(INT32_MAX) >> sink), std::range_error);
  EXPECT_TRUE(fails_with("4 queues do not fit the routing device, which has room for 3; raise router.links",
                         [&] { run(numbers_below(9) >> sink * 4); }));
  int sum = 0;
  const mf::Kernel master = mf::Kernel(Burst{&sum}, "master").capacity(2);
  EXPECT_TRUE(fails_with("\"master\" waits for room in its queue to \"echo\"", [&] {
    run(master >> mf::Kernel([](int number) { return number; }, "echo").capacity(2) >> master);
  }));
  const std::uint64_t before = model.stats().messages;
  run(numbers_below(9) >> sink * 3);
  EXPECT_EQ(model.stats().messages - before, 9);
}

TEST(GraphOnModel, AnotherHostThreadCanCancel) {
  vl::Model model("lock-free", few_cores(2));
  mf::Graph graph;
  std::jthread canceller;
  graph += numbers_below(INT32_MAX) >> [&](int number) {
    if (number == 10) canceller = std::jthread([&] { graph.cancel(); });
  };
  EXPECT_TRUE(fails_with("cancelled", [&] { graph.run(model); }));
}

}  // namespace
