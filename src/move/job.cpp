#include "move/job.hpp"

#include <algorithm>
#include <deque>

#include "memferry/move/ticket.hpp"
#include "move/parts.hpp"

namespace memferry {
namespace detail {
namespace {

// A failure runs down a chain of tickets from callback to callback. Queued, it needs no stack.
void run_in_turn(std::vector<Done> callbacks, const Result& result) {
  using Call = std::pair<Done, Result>;
  thread_local std::deque<Call>* running = nullptr;
  if (callbacks.empty()) return;
  const KeepThread for_running;
  std::deque<Call> own;
  const bool outermost = running == nullptr;
  if (outermost) running = &own;
  for (Done& callback : callbacks) running->emplace_back(std::move(callback), result);
  if (!outermost) return;
  for (; !own.empty(); own.pop_front()) own.front().first(own.front().second);
  running = nullptr;
}

}  // namespace

Ticket ticket_of(std::shared_ptr<Job> job) noexcept { return Ticket(std::move(job)); }

Ticket when_all(std::span<const Ticket* const> tickets) {
  if (tickets.size() < 2) return tickets.empty() ? Ticket() : tickets[0]->share();
  auto job = std::make_shared<Job>(std::vector<std::shared_ptr<const void>>());
  const Done each = join(tickets.size(), Done([job](const Result& result) { job->finish(result); }));
  for (const Ticket* ticket : tickets) ticket->on_done(each);
  return ticket_of(std::move(job));
}

Job::Job(std::vector<std::shared_ptr<const void>> owners)
    : owners_(std::move(owners)), borrows_(std::ranges::any_of(owners_, std::logical_not{})) {}

void Job::finish(const Result& result) {
  owners_.clear();
  result_ = result;
  std::unique_lock lock(mutex_);
  ended_.set();
  std::vector<Done> callbacks = std::move(callbacks_);
  lock.unlock();
  run_in_turn(std::move(callbacks), result);
}

void Job::on_done(Done callback) {
  if (forks_ == fork_count()) {
    const std::lock_guard lock(mutex_);
    if (!ended_.is_set()) return callbacks_.push_back(std::move(callback));
  }
  callback(result());
}

Result Job::result() const {
  if (!orphaned()) return result_;
  return Error(ErrorKind::cancelled,
               "this copy began before a fork, and goes on only in the parent; start it again");
}

}  // namespace detail

bool Ticket::settle(Deadline deadline) const noexcept { return job_->settle(deadline); }

bool Ticket::wait_slowly(Deadline deadline) const {
  if (!settle(deadline)) return false;
  if (const auto error = job_->result()) throw Error(*error);
  return true;
}

void Ticket::cancel() const noexcept {
  if (!done()) job_->stop().request_stop();
}

void Ticket::on_done(std::function<void(const std::optional<Error>&)> callback) const {
  if (!job_) return callback(std::nullopt);
  job_->on_done(std::move(callback));
}

void Ticket::release() noexcept {
  if (job_->borrows()) (void)settle(kNever);
}

}  // namespace memferry
