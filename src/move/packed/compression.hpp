#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "memferry/move/planner.hpp"
#include "move/packed/contest.hpp"
#include "move/packed/crossing.hpp"

namespace memferry::packed {

/// A Router's compressed hops: between a device and either host memory or a packed place.
/// Any thread may call any member.
class Compression {
 public:
  explicit Compression(ContestRules rules) : rules_(std::move(rules)) {}

  /// Whether run() should have `work`, which is between two places, since some of it may go compressed.
  [[nodiscard]] bool takes(const Batch& work) const;

  /// Calls `done` once, unless it throws.
  void run(Batch work, Plainly plainly, detail::Done done);

  /// Adds to `plan` whether such a copy would be compressed, and why. `src` may have no handle.
  void explain(Plan& plan, const Place& dst, const Region& src, const Hints& hints);

 private:
  class Copy;

  struct Hop {
    Hop(const ContestRules& rules, double ceiling) : contest(rules, ceiling) {}

    Contest contest;
    std::shared_ptr<const std::atomic<bool>> kernel_built;  // Null until the first trial is due.
  };

  [[nodiscard]] std::string_view why_never(const Place& dst, const Region& src, const Hints& hints) const;
  [[nodiscard]] Hop& hop(const Place& dst, const Place& src);  // Requires mutex_.

  const ContestRules rules_;
  std::mutex mutex_;
  std::map<std::pair<const Place*, const Place*>, Hop> hops_;  // Guarded by mutex_, as each is.
};

}  // namespace memferry::packed
