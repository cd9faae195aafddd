// The waits expected here are worked out from the predictors' rules, not taken from a run.
#include <gtest/gtest.h>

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
    EXPECT_LE(now(), accepted_at_ + interval);
    while (now() < accepted_at_ + interval) routers_.step();
    return accept();
  }

  /// The prediction is made in stage 2, this many cycles after the outcome.
  static constexpr unsigned kLag = 2;

 private:
  [[nodiscard]] std::uint64_t now() const { return routers_.twin().cycle(); }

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

}  // namespace
}  // namespace memferry::vlink
