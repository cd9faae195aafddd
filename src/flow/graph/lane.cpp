#include "flow/graph/lane.hpp"

#include "flow/graph/run.hpp"

namespace memferry::flow {
namespace {

// Replicas run on each other's stack only within a band of depths this wide.
constexpr std::size_t kDeepestNest = 48;

// A soft window settles where a full lane stalls its producer for a time between these.
constexpr auto kShortStall = std::chrono::microseconds(250), kLongStall = std::chrono::microseconds(2000);

constexpr std::uint64_t kLargestBatch = 256;

std::size_t band_of(const Replica& replica) {
  return (replica.node.depth + (replica.node.cycle ? replica.index : 0)) / kDeepestNest;
}

}  // namespace

Lane::Lane(Replica& from, Replica& to, Bell& room, const Plan& plan, const Plan::Edge& of)
    : producer(from),
      consumer(to),
      inlet(to.inlets[of.input]),
      edge(of),
      nestable(band_of(from) == band_of(to)),
      in_cycle(plan.in_cycle(of)),
      type(*to.node.inputs[of.input]),
      room_bell(room) {
  const detail::Definition& definition = *to.node.definition;
  const auto given = to.node.role == Plan::Role::collector ? std::nullopt : definition.capacity;
  capacity = given ? definition.grow_to.value_or(*given) : kDefaultCapacity;
  // Most lanes never hold much, and fresh memory is slow to touch.
  initial = given ? *given : std::clamp<std::uint64_t>(2 * KiB / type.size, kLeastWindow, capacity);
  // Where paths part and meet again, or form a cycle, a short window could stop the graph.
  soft = !given && !in_cycle && !(to.node.definition->inputs.size() > 1 && from.node.after_fork);
  roomy = !given && !soft;
  set_window(soft ? kLeastWindow : capacity);
  inlet.lanes.push_back(this);
  inlet.turn = inlet.lanes.size() == 1 ? Inlet::kEndlessTurn : 0;
  inlet.open_lanes.fetch_add(1);
}

void Lane::set_window(std::uint64_t messages) noexcept {
  window = messages;
  batch.store(std::clamp<std::uint64_t>(window / 2, 1, kLargestBatch), std::memory_order_relaxed);
}

std::uint64_t Lane::better_window(Duration time, bool slept) const noexcept {
  // If the consumer ran dry, the time went on waking the producer.
  if (time < kShortStall || (slept && taken.load(std::memory_order_relaxed) == sent)) {
    return std::min(window * 2, capacity);
  }
  return time > kLongStall ? std::max(window / 2, kLeastWindow) : window;
}

bool Lane::close() noexcept {
  if (closed.exchange(true)) return false;
  inlet.open_lanes.fetch_sub(1);
  return true;
}

[[gnu::noinline]] bool Lane::pop_from_link(Tray& into) {
  Link* from = link.load(std::memory_order_acquire);
  if (from == nullptr || !into.pop_from(*from)) return false;
  progress.store(++consumed, std::memory_order_relaxed);
  if (consumed - taken.load(std::memory_order_relaxed) >= batch.load(std::memory_order_relaxed)) report();
  return true;
}

void Lane::report() noexcept {
  if (taken.load(std::memory_order_relaxed) == consumed) return;
  taken.store(consumed);
  if (producer_waits.load()) producer.run.ring(room_bell);
}

std::unique_ptr<Link> Lane::make_link() const {
  return producer.run.allocator.make_link({type, capacity, initial, producer.core, consumer.core});
}

[[gnu::noinline]] Link* Lane::open() {
  Link* made = make_link().release();
  link.store(made, std::memory_order_release);
  return made;
}

void Lane::enlarge() {
  initial = capacity *= 2;
  std::unique_ptr<Link> larger = make_link();
  for (Tray tray(type); tray.pop_from(*link.load()); tray.clear()) larger->push(tray.front());
  delete link.exchange(larger.release());
  set_window(capacity);
}

[[gnu::noinline]] bool Inlet::has_queued() const noexcept {
  return std::ranges::any_of(lanes, [](const Lane* lane) { return lane->pushed.load() > lane->consumed; });
}

bool Inlet::has_backlog() const noexcept {
  return !tray.is_empty() && (open_lanes.load() == 0 || has_queued());
}

[[gnu::noinline]] bool Inlet::fetch_from_any() {
  const bool last_look = open_lanes.load(std::memory_order_acquire) == 0;
  // A lane whose turn is not over was found empty just now.
  const std::size_t looks = lanes.size() - (turn != 0 && !last_look ? 1 : 0);
  for (std::size_t look = 0, at = current; look < looks; ++look) {
    if (++at == lanes.size()) at = 0;
    if (!lanes[at]->pop(tray)) continue;
    current = at;
    turn = lanes.size() == 1 ? kEndlessTurn : kTurn;
    return true;
  }
  exhausted = last_look;
  return false;
}

}  // namespace memferry::flow
