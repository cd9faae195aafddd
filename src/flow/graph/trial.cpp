#include "flow/graph/trial.hpp"

#include <algorithm>
#include <utility>

namespace memferry::flow {
namespace {

using std::chrono::microseconds;
using std::chrono::nanoseconds;

// Messages that start this briskly are timed on one core first, before any queue has been filled.
constexpr std::uint64_t kOpeningMessages = 64;
constexpr microseconds kBriskOpening{500};

// After a change, workers wake or queues drain before a rate means anything.
constexpr microseconds kToSettle{50}, kToSpread{200}, kToDrain{2000};

// A rate is taken over an *epoch*, which is longer where messages are few, since they may come in bursts.
constexpr microseconds kShortEpoch{200}, kLongEpoch{500};
constexpr std::uint64_t kManyMessages = 700;

// A try that is behind, but has this share of the rate to beat, gets further epochs.
constexpr double kClose = 0.75;
constexpr unsigned kChances = 3;

// The time between tries doubles while they fail. It is longer again where the two ways differ much.
constexpr nanoseconds kLeastBetweenTries = microseconds(4000), kMostBetweenTries = microseconds(200'000);
constexpr double kMostMargin = 10;

}  // namespace

bool Trial::observe(Deadline now, std::uint64_t done, bool queues_move) noexcept {
  if (began_ == Deadline()) began_ = now;
  const nanoseconds elapsed = now - began_;
  const std::uint64_t count = done - done_before_;
  const microseconds to_settle = !one_core_ ? kToSpread : queues_move ? kToDrain : kToSettle;
  const microseconds epoch = count < kManyMessages ? kLongEpoch : kShortEpoch;
  if (phase_ == Phase::opening ? done < kOpeningMessages : elapsed < (phase_ == Phase::timing ? epoch : to_settle))
    return false;
  began_ = now;
  done_before_ = done;
  const Phase ended = std::exchange(phase_, Phase::timing);
  if (ended == Phase::opening) return elapsed < kBriskOpening && change();
  const double rate = static_cast<double>(count) / static_cast<double>(elapsed.count());
  // The opening was misleading.
  if (one_core_ && other_rate_ == 0 && rate < least_rate_ / 2) return change();
  return ended == Phase::timing && judge(now, rate);
}

bool Trial::judge(Deadline now, double rate) noexcept {
  if (chances_ != 0) return conclude(now, rate);
  rate_ = rate_ == 0 ? rate : (rate_ * 3 + rate) / 4;
  if (!one_core_ && rate_ < least_rate_) return false;
  // A fall means that the load or the machine has changed, or that the last try was disturbed.
  if (now < next_try_ && rate_ > other_rate_ * 0.9) return false;
  chances_ = kChances;
  return change();
}

bool Trial::conclude(Deadline now, double rate) noexcept {
  rate_ = rate;
  const bool lost = rate_ < other_rate_;
  if (--chances_ != 0 && lost && rate_ > other_rate_ * kClose) return false;
  chances_ = 0;
  patience_ = std::clamp(lost ? patience_ * 2 : nanoseconds(), kLeastBetweenTries, kMostBetweenTries);
  const auto [slower, faster] = std::minmax(rate_, other_rate_);
  const double margin = faster < slower * kMostMargin ? faster / slower : kMostMargin;
  next_try_ = now + std::chrono::duration_cast<Clock::duration>(patience_ * margin);
  return lost && change();
}

bool Trial::change() noexcept {
  one_core_ = !one_core_;
  phase_ = Phase::settling;
  std::swap(rate_, other_rate_);
  return true;
}

}  // namespace memferry::flow
