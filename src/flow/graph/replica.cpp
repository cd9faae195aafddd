// Who holds a replica, and what its worker does. firing.cpp has what a holder does with it.
#include "flow/graph/replica.hpp"

#include "base/spin.hpp"
#include "flow/graph/run.hpp"

namespace memferry::flow {
namespace {

constexpr auto kSlice = std::chrono::microseconds(500);

// A worker reads the clock about this often.
constexpr auto kBurstTime = std::chrono::microseconds(50);
constexpr std::uint64_t kLongestBurst = 256;

// The messages that a borrower runs for others before it returns to its own work.
constexpr std::uint64_t kBorrowersShare = 64;

// Each look at a line takes it from the producer, so a lingering worker spaces its looks.
constexpr Duration kBetweenLooks{500};
constexpr int kLooks = 6, kPollingLooks = 64;

// On x86, an atomic exchange is a full fence already.
void fence_after_exchange() noexcept {
#if defined(__x86_64__)
  std::atomic_signal_fence(std::memory_order_seq_cst);
#else
  full_fence();
#endif
}

// An executor drops work that it has no stack for, and the run must hear of that.
struct Summons {
  explicit Summons(Run& to) noexcept : run(to) {}
  Summons(const Summons&) = delete;
  ~Summons() {
    if (answered) return;
    run.fail(std::make_exception_ptr(
        Error(ErrorKind::out_of_memory, "no stack can be had for another kernel; use fewer")));
    run.count_out();
  }
  Run& run;
  bool answered = false;
};

}  // namespace

Replica::Replica(Run& in, const Plan::Node& of, unsigned number, unsigned on_core)
    : run(in), node(of), index(number), core(on_core), slice_began_(in.executor.now()) {
  if (node.role == Plan::Role::kernel) {
    body_ = node.definition->make_body(index + 1 == node.replicas);
    body_->replica = this;
  }
  for (const MessageType* type : node.inputs) {
    messages_.push_back(inlets.emplace_back(std::make_unique<Inlet>(*type))->slot.data());
  }
  for (unsigned port = 0; port < node.outputs.size(); ++port) {
    const bool in_body = body_ && port < node.definition->outputs.size();
    ports.push_back(
        std::make_unique<Port>(*this, in_body ? body_->outlet(port) : extra_outlets_.emplace_back(), port));
  }
  collects_ = node.role == Plan::Role::collector;
  plain_ = body_ && !node.tagged && !run.tracing;
  begun_ = !body_ || (!inlets.empty() && !node.definition->has_start);
  state_ = begun_ ? kIdle : kReady;
}

void Replica::launch() {
  if (body_ && (inlets.empty() || node.definition->has_start)) summon_worker();
}

bool Replica::claim(std::uint32_t from, bool borrowed) noexcept {
  if (state_.load(std::memory_order_relaxed) != from ||
      !state_.compare_exchange_strong(from, kRunning, std::memory_order_acquire)) {
    return false;
  }
  // Nobody announces anything to a replica that is ready.
  if (from == kReady) fence_after_exchange();
  borrowed_ = borrowed;
  return true;
}

bool Replica::try_release() noexcept {
  std::uint32_t held = kRunning;
  if (state_.load(std::memory_order_relaxed) == held && state_.compare_exchange_strong(held, kIdle))
    return true;
  state_.exchange(kRunning);
  fence_after_exchange();
  return false;
}

// A producer writes a message and then reads the state; a holder writes the state, fences, and then looks
// for messages. A producer that changes the state has published its message by that, and needs no fence.
void Replica::announce(bool follow) {
  for (bool fenced = false;;) {
    std::uint32_t state = state_.load(std::memory_order_relaxed);
    if (state == kNews || state == kEnded || (state == kReady && !follow)) {
      if (std::exchange(fenced, true)) return;
      full_fence();
    } else if (state != kRunning && follow) {
      if (claim(state, true)) return settle(kBorrowersShare);
    } else if (state_.compare_exchange_weak(state, state == kIdle ? kReady : kNews)) {
      if (state == kIdle) summon_worker();
      return;
    }
  }
}

// While it is idle, a lane is empty unless its inlet's slot is full, so no message is overtaken.
bool Replica::take_directly(Lane& lane, void* message) {
  if (collects_ || !claim(kIdle, true)) return false;
  if (inlets.size() == 1) {
    fire(message);
    give_back();
    return true;
  }
  if (lane.inlet.slot.is_full()) {
    // It lacks another input, so there is nothing to announce.
    const bool fits = lane.has_room();
    if (fits) lane.push(message);
    give_back();
    return fits;
  }
  lane.inlet.slot.move_from(message);
  const bool complete = std::ranges::all_of(inlets, [](const auto& inlet) { return inlet->slot.is_full(); });
  complete ? settle(kBorrowersShare) : give_back();
  return true;
}

bool Replica::help(std::uint64_t count) {
  if (!claim(kReady, true)) return false;
  settle(count + 1);
  return true;
}

bool Replica::lend_to(detail::Outlet& outlet) noexcept {
  if (!plain_ || inlets.size() != 1 || inlets[0]->lanes.size() != 1 || !claim(kIdle, true)) return false;
  outlet.fire = body_->fire;
  outlet.consumer = body_.get();
  return true;
}

void Replica::give_back() {
  if (!try_release()) settle(kBorrowersShare);
}

// A borrower leaves the replica idle, or else to its worker.
void Replica::settle(std::uint64_t budget) {
  while (true) {
    const Progress progress = drain(budget);
    if (progress == Progress::over) return;
    if (progress == Progress::more) break;
    if (try_release()) return;
  }
  state_.exchange(kReady);
  summon_worker();
}

void Replica::summon_worker() {
  if (!run.ring(work_bell_)) return;
  const auto summons = std::make_shared<Summons>(run);
  const auto answer = [this, summons] {
    summons->answered = true;
    work();
  };
  try {
    worker_ = run.executor.start(answer, core);
  } catch (...) {
    run.fail(std::current_exception());
  }
}

void Replica::dismiss_worker() noexcept {
  if (worker_) run.ring(work_bell_);
}

void Replica::work() noexcept {
  try {
    while (!run.is_stopping()) {
      if (claim(kReady, false)) serve();
      if (has_ended()) break;
      run.sleep(work_bell_);
    }
  } catch (...) {
    run.fail(std::current_exception());
  }
  run.count_out();
}

void Replica::serve() {
  Deadline began = slice_began_ = run.executor.now();
  while (true) {
    const Duration stalled_before = stalled;
    std::uint64_t left = burst_;
    const Progress progress = drain(left);
    if (progress == Progress::over) return;
    const Deadline now = run.executor.now();
    if (const auto fired = static_cast<Duration::rep>(burst_ - left); fired != 0) {
      const Duration each = std::max((now - began - (stalled - stalled_before)) / fired, Duration(1));
      // Producers read that line, so a small change is not worth writing.
      const Duration::rep known = cost_.load(std::memory_order_relaxed);
      if (std::abs(each.count() - known) > known / 4) cost_.store(each.count(), std::memory_order_relaxed);
      burst_ = std::clamp<std::uint64_t>(kBurstTime / each, 1, std::min(burst_ * 2, kLongestBurst));
    }
    began = now;
    if (progress == Progress::starved) {
      const bool lingered = linger();
      if (try_release()) return;
      if (lingered) began = run.executor.now();
    }
    if (now - slice_began_ < kSlice) continue;
    // While it waits for its next turn, a producer may help.
    state_.exchange(kReady);
    run.executor.end_slice();
    if (!claim(kReady, false)) return;
    began = slice_began_ = run.executor.now();
  }
}

// Waits a little for news, which costs less than a sleep and a wake. Returns whether it waited.
bool Replica::linger() {
  const auto has_news = [this] { return state_.load(std::memory_order_relaxed) == kNews; };
  if (!run.helps) {
    if (has_news()) return false;
    for (int look = 0; look < kPollingLooks && !has_news(); ++look) run.executor.yield();
    return true;
  }
  const bool expects_more = std::ranges::any_of(inlets, [](const auto& inlet) {
    return inlet->lanes[inlet->current]->streams.load(std::memory_order_relaxed);
  });
  if (!expects_more || node.cycle) return false;
  int look = 0;
  do run.executor.pause(kBetweenLooks);
  while (!has_news() && ++look < kLooks);
  return true;
}

std::optional<Duration> Replica::cost() const noexcept {
  const Duration::rep cost = cost_.load(std::memory_order_relaxed);
  return cost < 0 ? std::nullopt : std::optional(Duration(cost));
}

void Replica::sleep_until_room() { run.sleep(room_bell_); }
void Replica::ring_for_room() noexcept { run.ring(room_bell_); }

// For a kernel that goes on pushing in one call. Others end their slices between messages, or their lender
// does.
void Replica::end_slice_if_due(Deadline now) {
  if (now - slice_began_ < kSlice * (inlets.empty() ? 1 : borrowed_ ? 40 : 4)) return;
  run.executor.end_slice();
  slice_began_ = run.executor.now();
  stalled += slice_began_ - now;
}

}  // namespace memferry::flow
