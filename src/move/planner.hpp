#pragma once

#include <bitset>
#include <map>
#include <mutex>
#include <span>

#include "memferry/base/park.hpp"
#include "memferry/move/planner.hpp"
#include "move/meter.hpp"

namespace memferry::detail {

/// Which of a Mover's engines some work may use.
using EngineSet = std::bitset<64>;

/// One engine between two places.
struct EngineLink {
  std::size_t engine;
  const Place* dst;
  const Place* src;
  auto operator<=>(const EngineLink&) const = default;
};

/// As in "1.5 GB/s".
[[nodiscard]] std::string gigabytes(double bandwidth);

/// memferry/move/planner.hpp says what it knows. Any thread may call any member.
class Planner {
 public:
  Planner(std::span<const std::shared_ptr<Engine>> engines, Profile profile);

  /// Of `able`, which is not empty, the engine for `bytes`. With `why`, it says why there.
  [[nodiscard]] std::size_t pick(EngineSet able, const Place& dst, const Place& src, std::uint64_t bytes,
                                 std::string* why = nullptr) const;

  /// `wishes`, with what they leave open filled in.
  [[nodiscard]] Hints complete(const EngineLink& link, std::uint64_t bytes, Hints wishes) const;

  [[nodiscard]] std::optional<Speed> speed(const EngineLink& link) const;

  /// For a copy by `link` that the calling thread would then read.
  [[nodiscard]] Advice advise(const EngineLink& link) const;

  /// A batch began, and later ended with `bytes` done. Those of one link may overlap.
  void began(const EngineLink& link, Deadline now);
  void ended(const EngineLink& link, std::uint64_t bytes, Deadline now);

 private:
  struct Knowledge {
    std::optional<Speed> expected;
    bool measured = false;
    unsigned threads = 0;
    Split split = Split::automatic;

    double seen_bandwidth = 0;
    Deadline seen_at{};
    Meter meter;

    [[nodiscard]] bool seen_lately() const;
    [[nodiscard]] std::optional<Speed> speed() const;
  };

  [[nodiscard]] Knowledge& about(const EngineLink& link) const;  // Requires mutex_.
  [[nodiscard]] Knowledge recall(const EngineLink& link) const;

  const std::span<const std::shared_ptr<Engine>> engines_;
  const Profile profile_;
  mutable std::mutex mutex_;
  mutable std::map<EngineLink, Knowledge> links_;  // Guarded by mutex_.
};

}  // namespace memferry::detail
