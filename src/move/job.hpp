#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <vector>

#include "base/process.hpp"
#include "memferry/base/error.hpp"
#include "memferry/base/park.hpp"

namespace memferry::detail {

using Result = std::optional<Error>;
using Done = std::function<void(const Result&)>;

/// The state behind a Ticket.
class Job {
 public:
  /// A null owner marks an end that the caller lends.
  explicit Job(std::vector<std::shared_ptr<const void>> owners);

  /// Lets go of the ends, wakes the waiters and runs the callbacks. Call it once.
  void finish(const Result& result);

  void on_done(Done callback);

  /// Whether it has ended by `deadline`.
  [[nodiscard]] bool settle(Deadline deadline) const { return orphaned() || ended_.wait(deadline); }

  /// Requires that it has ended.
  [[nodiscard]] Result result() const;

  /// In a forked child, the threads that would end it are gone.
  [[nodiscard]] bool orphaned() const noexcept { return forks_ != fork_count() && !ended_.is_set(); }

  [[nodiscard]] bool borrows() const noexcept { return borrows_; }
  [[nodiscard]] std::stop_source& stop() noexcept { return stop_; }

 private:
  std::vector<std::shared_ptr<const void>> owners_;
  bool borrows_;
  std::uint32_t forks_ = fork_count();
  std::stop_source stop_;
  Result result_;  // Written before ended_ is set.
  Event ended_;
  std::mutex mutex_;
  std::vector<Done> callbacks_;  // Guarded by mutex_.
};

}  // namespace memferry::detail
