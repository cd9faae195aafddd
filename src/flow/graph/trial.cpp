#include "flow/graph/trial.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace memferry::flow {
namespace {

using std::chrono::microseconds;
using std::chrono::nanoseconds;

// Messages that start this briskly are timed on one core first, before any queue has been filled.
constexpr std::uint64_t kOpeningMessages = 64;
constexpr microseconds kBriskOpening{500};

// After a change, workers wake or queues drain before a rate means anything.
constexpr microseconds kToSettle{50}, kToSpread{300}, kToDrain{2000};

// A rate is taken over an *epoch*, which is longer where messages are few, since they may come in bursts.
constexpr microseconds kShortEpoch{300}, kLongEpoch{500};
constexpr std::uint64_t kManyMessages = 700;

// Spreading takes cores from others, so it must be faster by this factor.
constexpr double kPriceOfCores = 1.05;

// No one try shows a larger ratio, since it may have lost its core for a while.
constexpr double kMostRatio = 3;

// The time between tries doubles while they agree. It is longer again where the two ways differ much.
constexpr nanoseconds kLeastBetweenTries = microseconds(2000), kMostBetweenTries = microseconds(100'000);

}  // namespace

bool Trial::observe(Deadline now, std::uint64_t done, bool queues_move) noexcept {
  if (began_ == Deadline()) began_ = now;
  const nanoseconds elapsed = now - began_;
  const std::uint64_t count = done - done_before_;
  const microseconds to_settle = !one_core_ ? kToSpread : queues_move ? kToDrain : kToSettle;
  const microseconds epoch = count < kManyMessages ? kLongEpoch : kShortEpoch;
  if (phase_ == Phase::opening ? done < kOpeningMessages
                               : elapsed < (phase_ == Phase::timing ? epoch : to_settle))
    return false;
  began_ = now;
  done_before_ = done;
  const Phase ended = std::exchange(phase_, Phase::timing);
  if (ended == Phase::opening) return elapsed < kBriskOpening && change();
  // Counting the message in hand keeps a rate above 0.
  const double rate = static_cast<double>(count + 1) / static_cast<double>(elapsed.count());
  // The opening was misleading.
  if (one_core_ && !lead_ && step_ == Step::keeping && rate < least_rate_ / 2) return change();
  return ended == Phase::timing && judge(now, rate);
}

bool Trial::judge(Deadline now, double rate) noexcept {
  if (step_ == Step::checking) return conclude(now, rate);
  if (step_ == Step::trying) {
    tried_rate_ = rate;
    step_ = Step::checking;
    return change();
  }
  kept_rate_ = kept_rate_ == 0 ? rate : (kept_rate_ + rate) / 2;
  if (!one_core_ && kept_rate_ < least_rate_) return false;
  if (kept_rate_ < least_rate_ / 2) return change();
  if (now < next_try_ && kept_rate_ > alarming_rate_) return false;
  step_ = Step::trying;
  kept_rate_ = rate;
  return change();
}

bool Trial::conclude(Deadline now, double rate) noexcept {
  step_ = Step::keeping;
  kept_rate_ = (kept_rate_ + rate) / 2;
  const auto [one, spread] =
      one_core_ ? std::pair(kept_rate_, tried_rate_) : std::pair(tried_rate_, kept_rate_);
  const double shown = std::log(std::clamp(spread / one / kPriceOfCores, 1 / kMostRatio, kMostRatio));
  lead_ = (lead_.value_or(shown) + shown) / 2;
  const bool agrees = (shown < 0) == one_core_, changes = (*lead_ < 0) != one_core_;
  if (changes) kept_rate_ = tried_rate_;

  const double margin = std::exp(std::abs(*lead_));
  patience_ =
      agrees ? std::clamp(patience_ * 2, kLeastBetweenTries * 2, kMostBetweenTries) : kLeastBetweenTries;
  next_try_ = now + std::chrono::duration_cast<Clock::duration>(patience_ *
                                                                (agrees || changes ? margin * margin : 1));
  // Such a fall means that the load or the machine has changed.
  alarming_rate_ = kept_rate_ / margin / 2;
  return changes && change();
}

bool Trial::change() noexcept {
  one_core_ = !one_core_;
  phase_ = Phase::settling;
  return true;
}

}  // namespace memferry::flow
