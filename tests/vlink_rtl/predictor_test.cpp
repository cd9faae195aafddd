// The waits expected here are worked out from the predictors' rules, not taken from a run.
#include <gtest/gtest.h>

#include <utility>

#include "routers.hpp"

namespace memferry::vlink {
namespace {

/// One registered consumer, for which a line is always ready.
class Backlog {
 public:
  explicit Backlog(const RouterSettings& settings) : routers_(settings) {
    routers_.send({Op::open});
    for (unsigned i = 0; i < 20; ++i) routers_.send(push_of(0, i));
    routers_.send({.op = Op::enrol, .ring_lines = 1});
    routers_.await_injection();
  }

  /// Each answers the injection under way, and gives the wait that was predicted for the next.
  unsigned reject() { return answer(false); }
  unsigned accept() { return answer(true); }

  /// Accepts `interval` cycles after the last acceptance.
  unsigned accept_after(unsigned interval) {
    idle_until(interval);
    return accept();
  }

  /// Rejects so that the next prediction finds `elapsed` cycles gone since the last acceptance.
  unsigned reject_at(unsigned elapsed) {
    idle_until(elapsed - kLag);
    return reject();
  }

  /// The prediction is made in stage 2, this many cycles after the outcome.
  static constexpr unsigned kLag = 2;

 private:
  [[nodiscard]] std::uint64_t now() const { return routers_.twin().cycle(); }

  void idle_until(unsigned elapsed) {
    EXPECT_LE(now(), accepted_at_ + elapsed);
    while (now() < accepted_at_ + elapsed) routers_.step();
  }

  unsigned answer(bool accepted) {
    const std::uint64_t start = now();
    if (accepted) accepted_at_ = start;
    routers_.reply(0, accepted);
    EXPECT_TRUE(routers_.await_injection(5000));
    // An injection takes 5 cycles, and a timer's trip through the pipeline 2 more.
    const auto extra = static_cast<unsigned>(now() - 1 - start - 5);
    return extra == 0 ? 0 : extra - 2;
  }

  Routers routers_;
  std::uint64_t accepted_at_ = 0;
};

TEST(VlinkRtlPredictor, ZeroDelayNeverWaits) {
  Backlog link({.predictor = Predictor::zero_delay});
  for (unsigned i = 0; i < 3; ++i) EXPECT_EQ(link.reject() + link.reject() + link.accept(), 0);
}

TEST(VlinkRtlPredictor, AdaptiveDoublesAndHalves) {
  Backlog link({.predictor = Predictor::adaptive, .max_delay = 24});
  for (const unsigned wait : {1, 2, 4, 8, 16, 24, 24}) EXPECT_EQ(link.reject(), wait);
  for (const unsigned wait : {12, 6, 3, 1, 0, 0}) EXPECT_EQ(link.accept(), wait);
}

TEST(VlinkRtlPredictor, TunedScansAroundTheLastIntervalAndThenDoubles) {
  Backlog link({.predictor = Predictor::tuned});
  // Until beta pushes have succeeded, only a failure waits, for delta.
  EXPECT_EQ(link.reject(), 32);
  EXPECT_EQ(link.accept(), 0);
  EXPECT_EQ(link.reject(), 32);

  // After an interval of 400 it aims at 400 - tau, or by chance at half of that.
  unsigned aim = link.accept_after(400) + Backlog::kLag;
  for (unsigned i = 0; i < 10 && aim != 176; ++i) aim = link.accept_after(400) + Backlog::kLag;
  EXPECT_EQ(aim, 176);
  for (unsigned i = 0; i < 8 && aim != 352; ++i) aim = link.accept_after(400) + Backlog::kLag;
  EXPECT_EQ(aim, 352);

  // The tries are delta apart, of which 8 cycles pass on the way, until 544 is past 400 + zeta.
  for (unsigned i = 0; i < 6; ++i) EXPECT_EQ(link.reject(), 32 - 8);
  EXPECT_EQ(link.reject(), 544 - 8);
}

TEST(VlinkRtlPredictor, PacedSlowsAfterFailuresAndHastensAfterSuccesses) {
  Backlog link({.predictor = Predictor::paced});
  EXPECT_EQ(link.accept(), 0);
  EXPECT_EQ(link.reject(), 72);
  EXPECT_EQ(link.accept(), 0);
  // From the second retried line in a row, the pace doubles and gains a step, up to the interval.
  for (const unsigned pace : {16, 48, 112, 240, 400}) {
    EXPECT_EQ(link.reject(), 72);
    EXPECT_EQ(link.accept_after(400) + Backlog::kLag, pace);
  }
  for (const unsigned pace : {349, 305, 266}) EXPECT_EQ(link.accept() + Backlog::kLag, pace);
  EXPECT_EQ(link.accept_after(2 * 266 + 72) + Backlog::kLag, 232);
  EXPECT_EQ(link.accept_after(2 * 232 + 73), 0);
}

TEST(VlinkRtlPredictor, PacedWaitsForASixteenthOfALongStall) {
  Backlog link({.predictor = Predictor::paced});
  link.accept();
  EXPECT_EQ(link.reject_at(1100), 72);
  EXPECT_EQ(link.reject_at(1600), 100);
  // Elapsed time stops at 16 bits, rather than starting again.
  EXPECT_EQ(link.reject_at(66'000), 0xffff / 16);
}

/// The time for 300 lines and the pushes that failed, with a consumer that needs `service` cycles for each.
std::pair<std::uint64_t, std::uint64_t> feed(Predictor predictor, unsigned service) {
  constexpr unsigned kRing = 4, kLines = 300, kRoundTrip = 28;
  Router router({.predictor = predictor});
  router.step({Packet{Op::open}});
  router.step({Packet{.op = Op::enrol, .ring_lines = kRing}});
  std::uint64_t reply_at = 0, busy_until = 0;
  unsigned filled = 0, taken = 0;
  bool accepted = false;
  while (taken < kLines) {
    const std::uint64_t now = router.cycle();
    if (filled > taken && now >= busy_until) ++taken, busy_until = now + service;
    RouterInputs inputs{Packet{Op::push}};
    if (now == reply_at) inputs.outcome = Outcome{0, accepted};
    if (!router.step(inputs).injection) continue;
    accepted = filled - taken < kRing;
    filled += accepted;
    reply_at = now + kRoundTrip;
  }
  return {router.cycle(), router.counters().speculation_rejected};
}

TEST(VlinkTwin, PacedKeepsASteadyConsumerAsBusyAsZeroDelayWithUnderHalfTheFailures) {
  for (const unsigned service : {20, 50, 80, 200, 1000}) {
    const auto [eager_cycles, eager_failures] = feed(Predictor::zero_delay, service);
    const auto [cycles, failures] = feed(Predictor::paced, service);
    EXPECT_EQ(cycles, eager_cycles) << service;
    EXPECT_LE(2 * failures, eager_failures) << service;
  }
}

}  // namespace
}  // namespace memferry::vlink
