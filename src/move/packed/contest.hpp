#pragma once

#include <array>
#include <functional>
#include <string>

#include "memferry/base/size.hpp"
#include "move/meter.hpp"

namespace memferry::packed {

/// Only tests change these.
struct ContestRules {
  /// A sample of fewer bytes is mostly noise.
  std::uint64_t least_sample = 32 * MiB;

  /// The least time that the leader works between two trials.
  Clock::duration patience = std::chrono::milliseconds(500);

  /// Plain bytes a second that no thread exceeds. A faster link is never tried compressed.
  double encoding_ceiling = 1.5e9, decoding_ceiling = 3e9;

  /// Whether a device that is the host's own processor counts as lying across a link.
  bool cpu_devices_have_links = false;

  std::function<Deadline()> now = Clock::now;
};

/// Finds out whether one hop is faster plain or compressed, by timing the program's own copies.
///
/// Copies go in *turns*. The *leader* gets them, and is plain at first. Now and then the other way gets a
/// *trial*, so rarely that those which it loses take a twentieth of the time at most. It has no lock.
class Contest {
 public:
  /// The compressed way is not expected to exceed `ceiling` plain bytes a second.
  Contest(const ContestRules& rules, double ceiling)
      : rules_(rules), ceiling_(ceiling), wait_(rules.patience) {}

  struct Turn {
    bool compressed = false;
    std::uint64_t bytes = 0;
    Deadline began;
  };

  [[nodiscard]] bool trial_is_due() const noexcept { return !trial_ && led_ >= wait_ && worth_a_trial(); }

  /// How the next of `left` bytes go. Follow it with one of the three below.
  /// A trial that is due begins only if the compressed way is `ready`.
  [[nodiscard]] Turn begin(std::uint64_t left, bool ready);

  void finish(const Turn& turn);

  /// It was cancelled, or failed by no fault of its way.
  void abandon(const Turn& turn);

  /// A compressed turn found that it cannot go on, because `reason`.
  void forfeit(const Turn& turn, std::string reason);

  [[nodiscard]] bool compresses() const noexcept { return leader_; }

  /// Of the leader, in plain bytes a second; 0 if unknown.
  [[nodiscard]] double bandwidth() const noexcept { return ways_[leader_].bandwidth; }

  [[nodiscard]] std::string why() const;

 private:
  struct Way {
    detail::Meter meter;
    double bandwidth = 0;
  };

  [[nodiscard]] bool worth_a_trial() const noexcept;
  [[nodiscard]] std::uint64_t bytes_in(Clock::duration time) const noexcept;
  void settle(bool leader, Clock::duration lost);

  const ContestRules& rules_;
  const double ceiling_;
  std::array<Way, 2> ways_;  // Plain, then compressed.
  bool leader_ = false, trial_ = false;
  Clock::duration led_{}, wait_;  // How long the leader has worked since the last trial, and must.
  std::string forfeited_;
};

}  // namespace memferry::packed
