// How many cores a graph takes: those that make it faster, and that no other process needs.
#include <csignal>

#include "flow/graph/core_share.hpp"
#include "flow/graph/trial.hpp"
#include "flow/graph_support.hpp"

namespace memferry::testing {
namespace {

using namespace std::chrono_literals;

// A piece of a graph, on a simulated clock.
struct OnTrial {
  // Returns the share of the steps that it spends on one core, at these rates in messages a microsecond.
  double run(double on_one_core, double spread, int steps = 10'000) {
    int steps_on_one = 0;
    for (int step = 0; step < steps; ++step, now += 100us) {
      trial.observe(now, done, false);
      steps_on_one += trial.one_core() ? 1 : 0;
      done += static_cast<std::uint64_t>(100 * (trial.one_core() ? on_one_core : spread));
    }
    return static_cast<double>(steps_on_one) / steps;
  }

  flow::Trial trial{500ns};
  Deadline now{1h};
  std::uint64_t done = 0;
};

TEST(GraphCores, ATrialKeepsToTheFasterWayAsThatChanges) {
  OnTrial piece;
  EXPECT_GT(piece.run(8, 5), 0.99);
  EXPECT_LT(piece.run(8, 15), 0.4);
  EXPECT_LT(piece.run(8, 15), 0.01);
  EXPECT_GT(piece.run(8, 3), 0.99);
  EXPECT_LT(piece.run(0.1, 0.2), 0.01);
}

TEST(GraphCores, ATrialIsNotFooledByMessagesThatGrowLighter) {
  OnTrial piece;
  for (const double pace : {2.0, 2.6, 3.4, 4.4, 5.7, 7.4}) piece.run(pace, pace * 0.7, 3);
  piece.run(8, 5.6, 20);
  EXPECT_GT(piece.run(8, 5.6, 30), 0.99);
}

TEST(GraphCores, SlowMessagesAreNotPutOnTrial) { EXPECT_EQ(OnTrial().run(0.01, 0.02), 0); }

TEST(GraphCores, TheScheduleIsToldOfTrials) {
  // Each reading of its clock takes a microsecond, so a run is the same on any machine.
  struct Ticking final : TaskExecutor {
    using TaskExecutor::TaskExecutor;
    Deadline now() const noexcept override { return Deadline(++readings * 1us); }
    mutable std::atomic<std::int64_t> readings{0};
  };
  struct Listener final : Schedule {
    bool follows(const Edge& edge) const noexcept override {
      return told.at(static_cast<int>(edge.trial)) = true;
    }
    bool helps() const noexcept override { return true; }
    mutable std::array<bool, 3> told{};
  } listener;
  Scheduler scheduler({.workers = 1});
  Ticking executor(scheduler);
  Graph g;
  g += count_to(200) >> [](int) {};
  g.run({.executor = &executor, .schedule = &listener});
  EXPECT_EQ(listener.told, (std::array{false, true, true}));

  Schedule::Edge edge{10ns, 1us, 1, 4, 8};
  EXPECT_FALSE(Schedule::adaptive().follows(edge));
  edge.trial = Schedule::Trial::one_core;
  EXPECT_TRUE(Schedule::adaptive().follows(edge));
}

// The clock and the waiting are both simulated, so the load on this machine plays no part.
TEST(GraphCores, TwoProcessesShareTheCoresAndOneTakesThemBack) {
  constexpr unsigned kCores = 16;
  std::array<flow::CoreShare, 2> shares;
  Deadline now{1h};
  // Returns the cores that each uses on average.
  const auto simulate = [&](std::size_t processes) {
    constexpr int kTicks = 500;
    std::array<double, 2> used{};
    for (int tick = 0; tick < kTicks; ++tick, now += 10ms) {
      const std::array threads{shares[0].allowed(kCores), processes == 2 ? shares[1].allowed(kCores) : 0};
      const double waited = std::max(0.0, 1 - double{kCores} / (threads[0] + threads[1]));
      for (std::size_t at = 0; at < processes; ++at) {
        for (unsigned thread = 0; thread < threads[at]; ++thread)
          shares[at].observe(now, waited, threads[0] + threads[1], kCores);
        used[at] += threads[at] / double{kTicks};
      }
    }
    return used;
  };
  const auto [one, other] = simulate(2);
  EXPECT_NEAR(one, other, 2);
  // No core is left idle, and no thread waits for more than a quarter of the time.
  EXPECT_GE(one + other, kCores);
  EXPECT_LE(one + other, kCores / 0.75);
  EXPECT_GT(simulate(1)[0], kCores - 1);
}

TEST(GraphCores, OneCrowdedThreadOfTwoGivesACoreUpAndAnIdleMachineReturnsIt) {
  flow::CoreShare share;
  Deadline now{1h};
  for (int tick = 0; tick < 3; ++tick, now += 10ms) {
    for (const double waited : {0.0, 0.5}) share.observe(now, waited, 3, 2);
  }
  share.observe(now, 0, 2, 2);
  EXPECT_EQ(share.allowed(2), 1);
  share.observe(now, 0, 1, 2);
  EXPECT_EQ(share.allowed(2), 2);
}

// Keeps every worker busy until `enough()`, which it asks between messages. False if a minute passes first.
bool work_until(TaskExecutor& executor, const std::function<bool()>& enough) {
  const Deadline limit = Clock::now() + 60s;
  const auto source = [&] { return enough() || Clock::now() > limit ? std::nullopt : std::optional(0); };
  const auto spin = [](int) {
    for (const Deadline until = Clock::now() + 100us; Clock::now() < until;) relax();
  };
  Graph g;
  g += source >> spin * Machine::current().threads();
  g.run(executor);
  return Clock::now() <= limit;
}

TEST(GraphCores, GivesCoresUpToARealProcessAndTakesThemBack) {
  const unsigned all = Machine::current().threads();
  if (all == 1 || all != Machine::current().cpus().size())
    GTEST_SKIP() << "needs two cores, and no CPU quota";
  if (!std::filesystem::exists("/proc/self/schedstat")) GTEST_SKIP() << "needs the scheduler's stats";
  const pid_t other = fork();
  ASSERT_GE(other, 0);
  TaskExecutor executor;
  if (other == 0) _exit(work_until(executor, [] { return false; }) ? 0 : 1);
  EXPECT_TRUE(work_until(executor, [&] { return executor.cores() < all; }));
  kill(other, SIGKILL);
  waitpid(other, nullptr, 0);
  EXPECT_TRUE(work_until(executor, [&] { return executor.cores() == all; }));
}

}  // namespace
}  // namespace memferry::testing
