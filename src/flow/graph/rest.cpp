// What the supervisor does when no kernel of a scope can go on.
// Each step looks and changes first and rings last, since a ring ends the rest.
#include <set>

#include "flow/graph/run.hpp"

namespace memferry::flow {
namespace {

// A kernel that sends more than this in one call, with nobody taking any, counts as deadlocked.
constexpr std::uint64_t kMostEnlarged = 1 << 22;

constexpr std::size_t kMostWaitsShown = 12;

}  // namespace

void Run::move_on_from_rest(Scope& scope) {
  scope.has_ended = std::ranges::all_of(
      scope.nodes, [this](std::size_t at) { return std::ranges::all_of(by_node_[at], &Replica::has_ended); });
  if (!scope.has_ended && !make_room(scope) && !end_a_cycle(scope)) throw deadlock(scope);
}

// Undoes each economy of the runtime that can block a producer, so that only the graph's own limits do.
bool Run::make_room(const Scope& scope) {
  std::vector<Lane*> full, freed;
  for (Lane* lane : scope.lanes) {
    lane->taken.store(lane->consumed, std::memory_order_relaxed);
    if (lane->producer_waits.load()) full.push_back(lane);
  }
  const auto free_where = [&](auto made_room) {
    for (Lane* lane : full) {
      if (made_room(*lane)) freed.push_back(lane);
    }
    return !freed.empty();
  };
  const auto widen = [](Lane& lane) {
    if (!std::exchange(lane.soft, false)) return false;
    lane.set_window(lane.capacity);
    return true;
  };
  // A borrowed producer also blocks those beneath it on the stack, who would else have gone on.
  const auto unstack = [](Lane& lane) {
    if (!lane.producer.is_borrowed() || lane.capacity >= kMostEnlarged) return false;
    lane.producer.piece.may_borrow.store(false);
    lane.enlarge();
    return true;
  };
  if (!free_where([](Lane& lane) { return lane.has_room(); }) && !free_where(widen) && free_where(unstack)) {
    freed[0]->producer.piece.alert_ports();
  }
  for (Lane* lane : freed) ring(lane->room_bell);
  return !freed.empty();
}

bool Run::has_drained(const Scope& scope, std::size_t cycle) {
  return std::ranges::all_of(scope.lanes, [cycle](const Lane* lane) {
    const bool from_inside = lane->producer.node.cycle == cycle;
    if (from_inside && lane->producer_waits.load()) return false;
    const Replica& consumer = lane->consumer;
    if (consumer.node.cycle != cycle || consumer.has_ended()) return true;
    // Where others have been turned away, a message may wait for one that will never come.
    const bool is_clear = (lane->is_empty() && lane->inlet.tray.is_empty()) || consumer.unwanted.load();
    return is_clear && (from_inside || lane->closed.load());
  });
}

// Closes the feedback edges into the first kernel still running in a cycle that has drained.
bool Run::end_a_cycle(const Scope& scope) {
  std::optional<std::size_t> undrained;
  for (const std::size_t at : scope.nodes) {
    const std::optional<std::size_t> cycle = plan_.nodes[at].cycle;
    if (!cycle || cycle == undrained || std::ranges::all_of(by_node_[at], &Replica::has_ended)) continue;
    if (!has_drained(scope, *cycle)) {
      undrained = cycle;
      continue;
    }
    bool closed_any = false;
    for (Lane* lane : scope.lanes) {
      if (lane->edge.to == at && lane->edge.is_feedback() && lane->close()) closed_any = true;
    }
    if (!closed_any) continue;
    for (const auto& replica : by_node_[at]) replica->announce(nullptr);
    return true;
  }
  return false;
}

Error Run::deadlock(const Scope& scope) {
  // Those in a cycle come first, since the others only wait for them.
  std::set<std::pair<bool, std::string>> waits;
  std::set<const Replica*> blocked;
  const auto note = [&](const Replica& waiter, const std::string& what, const Replica& other) {
    if (&waiter.node != &other.node && waiter.node.definition == other.node.definition) return;
    waits.emplace(!waiter.node.cycle, in_quotes(waiter.node.name) + what + in_quotes(other.node.name));
  };
  for (const Lane* lane : scope.lanes) {
    if (!lane->producer_waits.load()) continue;
    blocked.insert(&lane->producer);
    note(lane->producer, " waits for room in its queue to ", lane->consumer);
  }
  for (const Lane* lane : scope.lanes) {
    const Replica& consumer = lane->consumer;
    if (blocked.contains(&consumer) || consumer.has_ended() || lane->closed.load() ||
        !lane->inlet.tray.is_empty())
      continue;
    note(consumer, " waits for a message from ", lane->producer);
  }
  std::string text = "the graph is deadlocked: ";
  for (std::size_t shown = 0; const auto& wait : waits) {
    if (++shown > kMostWaitsShown) {
      text += std::to_string(waits.size() - kMostWaitsShown) + " more wait; ";
      break;
    }
    text += wait.second + "; ";
  }
  return Error::invalid(text + "give a full queue more capacity, or a cycle its first message with at_start");
}

}  // namespace memferry::flow
