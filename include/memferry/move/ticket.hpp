#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "memferry/base/error.hpp"
#include "memferry/base/park.hpp"

namespace memferry {

class Ticket;

namespace detail {
class Job;
Ticket ticket_of(std::shared_ptr<Job> job) noexcept;

/// Ends when all of `tickets` have, with the first error among them: an `after` for several things.
Ticket when_all(std::span<const Ticket* const> tickets);
}  // namespace detail

/// A copy under way. It keeps both ends alive, and may be dropped: the copy goes on. If an end has no
/// owner, such as a raw span, dropping the ticket waits, as std::jthread does.
/// Any thread may call the const members.
class [[nodiscard]] Ticket {
 public:
  /// A ticket that is already done.
  Ticket() noexcept = default;
  Ticket(Ticket&&) noexcept = default;
  Ticket& operator=(Ticket other) noexcept {
    job_.swap(other.job_);
    return *this;
  }
  ~Ticket() {
    if (job_) release();
  }

  /// Another ticket for the same copy.
  [[nodiscard]] Ticket share() const noexcept { return Ticket(job_); }

  /// Whether the copy has ended, well or not.
  [[nodiscard]] bool done() const noexcept { return !job_ || settle(Deadline{}); }

  /// Sleeps until the copy ends, and throws its error if it has one. After that nothing touches either
  /// end. After an error the destination's bytes are unspecified. Returns false if `deadline` came first.
  bool wait(Deadline deadline = kNever) const { return !job_ || wait_slowly(deadline); }

  /// Asks the copy to stop, and returns at once. If it stops early, wait() throws ErrorKind::cancelled.
  void cancel() const noexcept;

  /// Calls `callback` once the copy has ended, with its error if any: here if it has, else on an engine's
  /// thread, where it must neither block nor throw.
  void on_done(std::function<void(const std::optional<Error>&)> callback) const;

 private:
  friend class Migration;
  friend class Mover;
  friend Ticket detail::ticket_of(std::shared_ptr<detail::Job> job) noexcept;
  explicit Ticket(std::shared_ptr<detail::Job> job) noexcept : job_(std::move(job)) {}

  [[nodiscard]] bool settle(Deadline deadline) const noexcept;
  bool wait_slowly(Deadline deadline) const;
  void release() noexcept;

  std::shared_ptr<detail::Job> job_;
};

}  // namespace memferry
