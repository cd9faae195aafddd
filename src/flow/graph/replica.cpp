// Who holds a replica, and what its worker does. firing.cpp has what a holder does with it.
#include "flow/graph/replica.hpp"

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

// In a cycle, a producer may be a few messages ahead of a consumer that is beneath it on the stack.
constexpr std::uint8_t kTrayInCycle = 4;
constexpr std::size_t kLargestOnDeepTray = 256;

std::vector<Inlet> inlets_of(const Plan::Node& node) {
  std::vector<Inlet::Shape> shapes;
  for (const MessageType* type : node.inputs) {
    const bool deep = node.cycle && !node.definition->capacity && type->size <= kLargestOnDeepTray;
    shapes.push_back({*type, deep ? kTrayInCycle : std::uint8_t{1}});
  }
  return {shapes.begin(), shapes.end()};
}

// An executor drops work that it has no stack for, and the run must hear of that.
struct Summons {
  Summons(Run& to, const Bell& by) noexcept : run(to), bell(by) {}
  Summons(const Summons&) = delete;
  ~Summons() {
    if (answered) return;
    run.fail(std::make_exception_ptr(
        Error(ErrorKind::out_of_memory, "no stack can be had for another kernel; use fewer")));
    run.count_out(bell);
  }
  Run& run;
  const Bell& bell;
  bool answered = false;
};

}  // namespace

Replica::Replica(Run& in, const Plan::Node& of, unsigned number, unsigned on_core, Piece& part_of,
                 std::span<Scope* const> scopes)
    : run(in),
      node(of),
      index(number),
      core(on_core),
      piece(part_of),
      inlets(inlets_of(of)),
      state_(kIdle),
      messages_(new void*[inlets.size()]),
      crew_(piece.crew),
      work_bell_(Bell::kUnborn, scopes, &piece.crew),
      slice_began_(in.executor.now()) {
  if (node.role == Plan::Role::kernel) {
    body_ = node.definition->make_body(index + 1 == node.replicas);
    body_->replica = this;
  }
  for (unsigned port = 0; port < node.outputs.size(); ++port) {
    const bool in_body = body_ && port < node.definition->outputs.size();
    ports.push_back(
        std::make_unique<Port>(*this, in_body ? body_->outlet(port) : extra_outlets_.emplace_back(), port));
  }
  collects_ = node.role == Plan::Role::collector;
  plain_ = body_ && !node.tagged && !run.tracing;
  begun_ = !node.starts_by_itself();
  if (!begun_) state_.store(kReady, std::memory_order_relaxed);
}

void Replica::launch() {
  if (node.starts_by_itself()) summon_worker();
}

// The crew is read first, since one who is leaving it may still change the state.
bool Replica::change_state(State from, State to) noexcept {
  const bool alone = is_alone();
  if (state_.load(std::memory_order_relaxed) != from) return false;
  if (!alone) return state_.compare_exchange_strong(from, to);
  state_.store(to, std::memory_order_relaxed);
  return true;
}

bool Replica::claim(State from, Replica* borrower) noexcept {
  if (!change_state(from, kRunning)) return false;
  // Nobody announces anything to a replica that is ready.
  if (from == kReady) fence_after_exchange();
  beneath_ = borrower;
  return true;
}

bool Replica::try_release() noexcept {
  if (change_state(kRunning, kIdle)) return true;
  state_.exchange(kRunning);
  fence_after_exchange();
  return false;
}

// A producer writes a message and then reads the state; a holder writes the state, fences, and then looks
// for messages. A producer that changes the state has published its message by that, and needs no fence.
void Replica::announce(Replica* follower) {
  for (bool fenced = false;;) {
    State state = state_.load(std::memory_order_relaxed);
    if (state == kNews || state == kEnded || (state == kReady && follower == nullptr)) {
      if (std::exchange(fenced, true)) return;
      fence();
    } else if (state != kRunning && follower != nullptr) {
      if (claim(state, follower)) return settle(kBorrowersShare);
    } else if (state_.compare_exchange_weak(state, state == kIdle ? kReady : kNews)) {
      if (state == kIdle) summon_worker();
      return;
    }
  }
}

bool Replica::is_beneath(const Replica& other) const noexcept {
  const Replica* below = &other;
  while (below != nullptr && below != this) below = below->beneath_;
  return below != nullptr;
}

// Requires that the caller holds it. Refuses where the message would overtake one that is queued.
bool Replica::put_on_tray(Lane& lane, void* message) {
  if (lane.inlet.tray.is_full()) return false;
  if ((backlog_ || state_.load(std::memory_order_relaxed) == kNews) && lane.inlet.has_queued()) return false;
  lane.inlet.tray.move_from(message);
  return true;
}

// While it is idle, a lane is empty unless its inlet's tray has a message.
bool Replica::take_directly(Lane& lane, void* message) {
  if (collects_) return false;
  if (!claim(kIdle, &lane.producer)) {
    // Its holder looks at the trays when the kernel returns.
    return lane.in_cycle && is_beneath(lane.producer) && !lane.closed.load(std::memory_order_relaxed) &&
           put_on_tray(lane, message);
  }
  bool taken = true;
  if (inlets.size() == 1) {
    fire(message);
  } else if (!put_on_tray(lane, message)) {
    // It lacks another input, or will hear of a queued message, so there is nothing to announce.
    taken = lane.has_room();
    if (taken) lane.push(message);
    backlog_ = true;
  }
  give_back();
  return taken;
}

bool Replica::help(Lane& full) {
  if (!claim(kReady, &full.producer)) return false;
  settle(full.window + 1);
  return true;
}

bool Replica::lend_to(Replica& producer, detail::Outlet& outlet) noexcept {
  if (!plain_ || inlets.size() != 1 || inlets[0].lanes.size() != 1 || !claim(kIdle, &producer)) return false;
  outlet.call = body_->fire;
  outlet.callee = body_.get();
  return true;
}

bool Replica::has_every_input() const noexcept {
  for (const Inlet& inlet : inlets) {
    if (inlet.tray.is_empty()) return false;
  }
  return true;
}

void Replica::give_back() {
  for (std::uint64_t budget = kBorrowersShare; has_every_input(); --budget) {
    if (backlog_ || budget == 0 || must_leave()) return settle(budget);
    fire_on_trays();
  }
  if (!try_release()) settle(kBorrowersShare);
}

// A borrower leaves the replica idle, or else to its worker.
[[gnu::noinline]] void Replica::settle(std::uint64_t budget) {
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
  const auto summons = std::make_shared<Summons>(run, work_bell_);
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
      if (claim(kReady, nullptr)) serve();
      if (has_ended()) break;
      run.sleep(work_bell_);
    }
  } catch (...) {
    run.fail(std::current_exception());
  }
  run.count_out(work_bell_);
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
    if (!claim(kReady, nullptr)) return;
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
    return inlet.lanes[inlet.current]->streams.load(std::memory_order_relaxed);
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

void Replica::count_review() const noexcept {
  for (Replica* below = beneath_; below != nullptr; below = below->beneath_) ++below->reviews_above;
}

// For a kernel that goes on pushing in one call. Others end their slices between messages, or their lender
// does.
void Replica::end_slice_if_due(Deadline now) {
  if (now - slice_began_ < kSlice * (inlets.empty() ? 1 : is_borrowed() ? 40 : 4)) return;
  run.executor.end_slice();
  slice_began_ = run.executor.now();
  stalled += slice_began_ - now;
}

}  // namespace memferry::flow
