#include "flow/graph/port.hpp"

#include "flow/graph/run.hpp"

namespace memferry {

void detail::Outlet::send(void* message) { port->send(message); }

namespace flow {
namespace {

constexpr std::uint64_t kLongestStride = 1024;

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

void Port::deliver(void* message, bool timed) {
  for (Branch& branch : branches) {
    void* sent = message;
    if (&branch != &branches.back()) {
      if (!copy_) copy_.emplace(branch.lanes[0]->type);
      copy_->copy_from(message, branch.edge.copy);
      sent = copy_->data();
    }
    if (timed) [[unlikely]] {
      const Deadline began = owner_.run.executor.now();
      if (branch.deliver(sent)) branch.sample(owner_.run.executor.now() - began);
    } else {
      branch.deliver(sent);
    }
    if (sent != message) copy_->clear();
  }
  if (tagged_) owner_.ports.back()->push_tag(number_);
}

[[gnu::noinline]] void Port::review(void* message) {
  Run& run = owner_.run;
  unfuse();
  // A message that is turned away was not sent.
  --outlet_.sent;
  owner_.check_wanted();
  ++outlet_.sent;
  owner_.end_span();

  const Deadline now = run.executor.now();
  const auto count = static_cast<Duration::rep>(outlet_.sent - sent_at_review_);
  const Duration worked = now - reviewed_ - (owner_.stalled - stalled_at_review_);
  const Duration period = sent_at_review_ == 0 ? Duration(1) : std::max(worked / count, Duration(1));
  sent_at_review_ = outlet_.sent;
  reviewed_ = now;
  stalled_at_review_ = owner_.stalled;
  for (Branch& branch : branches) branch.decide(period);
  deliver(message, true);
  owner_.end_slice_if_due(run.executor.now());

  stride_ = std::clamp<std::uint64_t>(run.between_reviews / period, 1, std::min(stride_ * 2, kLongestStride));
  // The ports of a chain must not review the same message, or each would time the others' reviews.
  jitter_ = jitter_ * 1664525 + 1013904223;
  const std::uint64_t next = run.tracing ? 0 : outlet_.sent + stride_ - (jitter_ >> 16) % (stride_ / 2 + 1);
  if (branches.size() == 1 && !tagged_) {
    only_ = branches.data();
    fused_ = only_->fuse(outlet_);
  }
  review_at_.store(next);
  if (fused_ != nullptr) outlet_.fused_until.store(next);
  if (run.is_stopping() || owner_.unwanted.load()) alert();
  owner_.begin_span();
}

void Port::alert() noexcept {
  review_at_.store(0);
  outlet_.fused_until.store(0);
}

void Port::unfuse() {
  if (fused_ == nullptr) return;
  outlet_.fused_until.store(0, std::memory_order_relaxed);
  std::exchange(fused_, nullptr)->give_back();
}

void Port::close() {
  unfuse();
  for (Branch& branch : branches) branch.close();
}

}  // namespace flow
}  // namespace memferry
