// What the holder of a replica does with it: take messages, call the kernel, and end it.
#include "flow/graph/replica.hpp"
#include "flow/graph/run.hpp"
#include "memferry/base/trace.hpp"

namespace memferry {

void detail::Body::fail() noexcept { replica->fail(); }

namespace flow {

bool Replica::may_borrow() const noexcept { return piece.may_borrow.load(std::memory_order_relaxed); }

bool Replica::must_leave() const noexcept {
  return run.is_stopping() || turned_away_ || (is_borrowed() && !may_borrow());
}

Replica::Progress Replica::drain(std::uint64_t& budget) {
  backlog_ = true;
  if (!begun_ && !must_leave()) begin();
  Progress progress = Progress::more;
  while (budget != 0 && !must_leave() && (progress = step()) == Progress::more) --budget;
  if (run.is_stopping()) return Progress::over;
  if (turned_away_) progress = Progress::over;
  if (progress == Progress::over) end();
  if (progress != Progress::starved) return progress;
  for (const Inlet& inlet : inlets) {
    for (Lane* lane : inlet.lanes) {
      if (!lane->roomy) lane->report();
    }
  }
  backlog_ = std::ranges::any_of(inlets, &Inlet::has_backlog);
  return progress;
}

Replica::Progress Replica::step() {
  if (inlets.empty()) return Progress::over;
  if (collects_) return collect();
  bool complete = true;
  for (Inlet& inlet : inlets) {
    if (inlet.fetch()) continue;
    if (inlet.exhausted) return Progress::over;
    complete = false;
  }
  if (!complete) return Progress::starved;
  fire_on_trays();
  return Progress::more;
}

void Replica::fire_on_trays() {
  if (inlets.size() == 1) {
    fire(inlets[0].tray.front());
    return inlets[0].tray.drop_front();
  }
  for (std::size_t port = 0; port < inlets.size(); ++port) messages_[port] = inlets[port].tray.front();
  fire(messages_.get());
  for (Inlet& inlet : inlets) inlet.tray.drop_front();
}

// Passes on what one replica sent for one message, and then listens to the next, as the dealer dealt.
Replica::Progress Replica::collect() {
  Inlet& tags = inlets.back();
  const auto next_turn = [&] { turn_ = (turn_ + 1) % tags.lanes.size(); };
  for (std::size_t ended = 0; ended < tags.lanes.size(); ++ended, next_turn()) {
    const bool last_look = tags.lanes[turn_]->closed.load();
    if (!tags.lanes[turn_]->pop(tags.tray)) {
      if (last_look) continue;
      return Progress::starved;
    }
    const Tag tag = *static_cast<Tag*>(tags.tray.front());
    tags.tray.clear();
    if (tag == kFired) {
      next_turn();
    } else {
      Inlet& data = inlets[tag];
      data.lanes[turn_]->pop(data.tray);
      ports[tag]->push(data.tray.front());
      data.tray.clear();
    }
    return Progress::more;
  }
  return Progress::over;
}

void Replica::fire(void* input) {
  if (plain_) [[likely]] {
    return body_->fire(*body_, input);
  }
  fire_with_extras(input);
}

[[gnu::noinline]] void Replica::fire_with_extras(void* input) {
  if (node.role == Plan::Role::dealer) {
    if (ports.size() == 1) return ports[0]->push(input);
    for (std::size_t port = 0; port < ports.size(); ++port) ports[port]->push(messages_[port]);
    return;
  }
  begin_span();
  body_->fire(*body_, input);
  end_span();
  if (node.tagged) ports.back()->push_tag(kFired);
}

void Replica::begin() {
  begun_ = true;
  try {
    begin_span();
    body_->at_start();
    if (node.definition->has_start) end_span();
  } catch (...) {
    return fail();
  }
  if (node.tagged) ports.back()->push_tag(kFired);
  if (inlets.empty()) fire(nullptr);
}

void Replica::end() {
  if (body_ && !turned_away_) {
    try {
      begin_span();
      body_->at_end();
      end_span();
    } catch (...) {
      fail();
    }
  }
  if (run.is_stopping()) return;
  for (const auto& port : ports) port->close();
  state_.store(kEnded);
  for (Inlet& inlet : inlets) {
    inlet.tray.clear();
    for (Lane* lane : inlet.lanes) {
      if (lane->producer_waits.load()) run.ring(lane->room_bell);
    }
  }
  run.note_end(*this);
}

bool Replica::may_send() {
  if (run.is_stopping()) throw Error(ErrorKind::cancelled, "the graph has stopped");
  if (!unwanted.load()) return true;
  turned_away_ = true;
  // So that its holder does not just let it go, but ends it.
  state_.store(kNews);
  if (!body_) return false;
  throw Error(ErrorKind::cancelled, "all consumers of " + in_quotes(node.name) + " have ended");
}

[[gnu::noinline]] void Replica::fail() noexcept {
  if (!turned_away_) run.fail(std::current_exception());
}

void Replica::begin_span() noexcept {
  if (run.tracing) span_began_ = run.executor.now();
}

// A push ends a span, so none holds time of another kernel. What follows the last push is seldom work.
void Replica::end_span() {
  if (!run.tracing || !body_) return;
  const Deadline now = run.executor.now();
  if (now - span_began_ < std::chrono::microseconds(1)) return;
  trace::record(node.replicas == 1 ? node.name : node.name + " #" + std::to_string(index), node.name,
                span_began_, now);
}

}  // namespace flow
}  // namespace memferry
