#include "flow/graph/port.hpp"

#include "flow/graph/run.hpp"

namespace memferry {

void detail::Outlet::send(void* message) { port->send(message); }

namespace flow {
namespace {

constexpr std::uint64_t kLongestStride = 1024, kStrideAfterChange = 32;
constexpr Duration kDwarfsAReview{3000};

}  // namespace

Port::Port(Replica& owner, detail::Outlet& outlet, unsigned number) noexcept
    : owner_(owner),
      outlet_(outlet),
      number_(number),
      tagged_(owner.node.tagged && number + 1 < owner.node.outputs.size()),
      jitter_(static_cast<std::uint32_t>(owner.node.depth * 2654435761U + number)) {
  outlet.port = this;
}

void Port::send(void* message) {
  try {
    if (outlet_.sent < review_at_.load(std::memory_order_relaxed) && fused_ == nullptr) [[likely]] {
      only_ != nullptr ? static_cast<void>(only_->deliver(message)) : deliver(message, false);
    } else {
      review(message);
    }
  } catch (...) {
    // The kernel that pushed may catch this, and the graph must stop all the same.
    owner_.fail();
    throw;
  }
}

// One frame for each hop, since a CPU foresees only a few dozen returns.
[[gnu::flatten]] void Port::follow(detail::Callee& usual, void* message) {
  auto& lane = static_cast<Lane&>(usual);
  try {
    if (!lane.consumer.take_directly(lane, message)) lane.producer.ports[lane.edge.output]->route(message);
  } catch (...) {
    lane.producer.fail();
    throw;
  }
}

[[gnu::noinline]] void Port::route(void* message) {
  only_->route(message);
  outlet_.callee = only_->usual();
}

void Port::deliver(void* message, bool timed) {
  for (Branch& branch : branches) {
    void* sent = message;
    if (&branch != &branches.back()) {
      if (!copy_) copy_.emplace(branch.lanes[0]->type);
      copy_->copy_from(message, branch.edge.copy);
      sent = copy_->front();
    }
    if (timed) [[unlikely]] {
      deliver_and_time(branch, sent);
    } else {
      branch.deliver(sent);
    }
    if (sent != message) copy_->clear();
  }
  if (tagged_) owner_.ports.back()->push_tag(number_);
}

// A sample counts neither the reading of the clock, nor at all if much of it went on later ports' reviews.
void Port::deliver_and_time(Branch& branch, void* message) {
  const Executor& executor = owner_.run.executor;
  owner_.reviews_above = 0;
  const Deadline before = executor.now(), began = executor.now();
  if (!branch.deliver(message)) return;
  const Duration time = std::max(executor.now() - began - (began - before), Duration(1));
  if (time > kDwarfsAReview * owner_.reviews_above) branch.sample(time);
}

[[gnu::noinline]] void Port::review(void* message) {
  Run& run = owner_.run;
  unfuse();
  // A message that is turned away was not sent.
  --outlet_.sent;
  if (!owner_.may_send()) return;
  ++outlet_.sent;
  owner_.end_span();
  owner_.count_review();

  const Deadline now = run.executor.now();
  const auto count = static_cast<Duration::rep>(outlet_.sent - sent_at_review_);
  const Duration worked = now - reviewed_ - (owner_.stalled - stalled_at_review_);
  const Duration period = sent_at_review_ == 0 ? Duration(1) : std::max(worked / count, Duration(1));
  sent_at_review_ = outlet_.sent;
  reviewed_ = now;
  stalled_at_review_ = owner_.stalled;
  Trial* trial = owner_.piece.trial_at(*this);
  if (trial != nullptr) report_to(*trial, now);
  for (Branch& branch : branches) branch.decide(period);
  deliver(message, true);
  owner_.end_slice_if_due(run.executor.now());

  const Duration between = trial != nullptr ? Trial::kBetweenReports : run.between_reviews;
  stride_ = std::clamp<std::uint64_t>(between / period, 1, std::min(stride_ * 2, kLongestStride));
  // The ports of a chain must not review the same message, or each would time the others' reviews.
  jitter_ = jitter_ * 1664525 + 1013904223;
  const std::uint64_t next = run.tracing ? 0 : outlet_.sent + stride_ - (jitter_ >> 16) % (stride_ / 2 + 1);
  review_at_.store(next);
  if (branches.size() == 1 && !tagged_) only_ = branches.data();
  if (only_ != nullptr && only_->usual() != nullptr) {
    outlet_.call = follow;
    outlet_.callee = only_->usual();
    fused_ = only_->fuse(outlet_);
    outlet_.fused_until.store(next);
  }
  if (run.is_stopping() || owner_.unwanted.load()) alert();
  owner_.begin_span();
}

void Port::report_to(Trial& trial, Deadline now) {
  std::uint64_t queued = 0, taken = 0;
  for (const Lane* lane : branches[0].lanes) {
    // Feedback holds the port to the pace of the rest.
    if (lane->in_cycle) break;
    queued += lane->sent;
    taken += lane->progress.load(std::memory_order_relaxed);
  }
  if (!trial.observe(now, outlet_.sent - queued + taken, taken != std::exchange(taken_at_review_, taken)))
    return;
  stride_ = std::min(stride_, kStrideAfterChange);
  owner_.piece.change_way();
}

void Port::alert() noexcept {
  review_at_.store(0);
  outlet_.fused_until.store(0);
}

void Port::unfuse() {
  outlet_.fused_until.store(0, std::memory_order_relaxed);
  if (fused_ != nullptr) std::exchange(fused_, nullptr)->give_back();
}

void Port::close() {
  unfuse();
  for (Branch& branch : branches) branch.close();
}

}  // namespace flow
}  // namespace memferry
