#include "move/packed/contest.hpp"

#include "move/planner.hpp"

namespace memferry::packed {
namespace {

// Compressing takes cores, or the device, from the program, so a draw is not enough.
constexpr double kMargin = 1.1;

constexpr int kWorkPerLostTrial = 20;

// A trial lasts as long as the leader would take for this share of its patience, so that pipelines fill.
constexpr int kTrialsPerPatience = 25;

}  // namespace

bool Contest::worth_a_trial() const noexcept { return leader_ || ceiling_ > kMargin * ways_[0].bandwidth; }

std::uint64_t Contest::bytes_in(Clock::duration time) const noexcept {
  const double bytes = bandwidth() * std::chrono::duration<double>(time).count();
  return std::max(rules_.least_sample, round_down(static_cast<std::uint64_t>(std::min(bytes, 1e18)), MiB));
}

Contest::Turn Contest::begin(std::uint64_t left, bool ready) {
  if (ready && trial_is_due()) {
    trial_ = true;
    ways_[!leader_].meter.discard();
  }
  Turn turn{.compressed = leader_ != trial_, .began = rules_.now()};
  const std::uint64_t most = bytes_in(trial_ ? rules_.patience / kTrialsPerPatience : rules_.patience);
  turn.bytes = worth_a_trial() ? std::min(left, most) : left;
  ways_[turn.compressed].meter.began(turn.began);
  return turn;
}

void Contest::finish(const Turn& turn) {
  Way& way = ways_[turn.compressed];
  const bool leads = turn.compressed == leader_;
  const std::uint64_t enough = leads ? rules_.least_sample : bytes_in(rules_.patience / kTrialsPerPatience);
  const auto sample = way.meter.ended(turn.bytes, rules_.now(), enough);
  // A turn from before the lead changed has shared the link with the other way.
  if (!sample || (!leads && !trial_)) return;
  way.bandwidth = leads && way.bandwidth > 0 ? (way.bandwidth + sample->bandwidth) / 2 : sample->bandwidth;
  if (turn.compressed) forfeited_.clear();
  const bool faster = ways_[1].bandwidth > kMargin * ways_[0].bandwidth;
  if (!leads) return settle(faster, faster == leader_ ? sample->busy : Clock::duration{});
  led_ += sample->busy;
  if (leader_ && !faster) settle(false, {});
}

void Contest::abandon(const Turn& turn) {
  (void)ways_[turn.compressed].meter.ended(0, rules_.now(), 0);
  ways_[turn.compressed].meter.discard();
}

void Contest::forfeit(const Turn& turn, std::string reason) {
  abandon(turn);
  forfeited_ = std::move(reason);
  settle(false, rules_.now() - turn.began);
}

void Contest::settle(bool leader, Clock::duration lost) {
  leader_ = leader;
  trial_ = false;
  led_ = {};
  wait_ = std::max(rules_.patience, kWorkPerLostTrial * lost);
}

std::string Contest::why() const {
  using detail::gigabytes;
  const double plain = ways_[0].bandwidth, compressed = ways_[1].bandwidth;
  if (!forfeited_.empty()) return forfeited_ + "; it will be tried again";
  if (!worth_a_trial()) {
    return "the link's " + gigabytes(plain) + " is too near the " + gigabytes(ceiling_) +
           " that the cores could reach with 842";
  }
  if (compressed == 0)
    return "compressing has not been tried, as it will be once the link has been busy a while";
  return gigabytes(compressed) + " compressed and " + gigabytes(plain) + " plain, as seen";
}

}  // namespace memferry::packed
