// What the supervisor does when no kernel can go on, though some have not ended.
// Each step looks and changes first and rings last, since a ring ends the rest.
#include <set>

#include "flow/graph/run.hpp"

namespace memferry::flow {
namespace {

// A kernel that sends more than this in one call, with nobody taking any, counts as deadlocked.
constexpr std::uint64_t kMostEnlarged = 1 << 22;

constexpr std::size_t kMostWaitsShown = 12;

}  // namespace

void Run::move_on_from_rest() {
  const std::vector<Replica*> freed = make_room();
  for (Replica* producer : freed) producer->ring_for_room();
  if (freed.empty() && !end_a_cycle()) throw deadlock();
}

// Undoes each economy of the runtime that can block a producer, so that only the graph's own limits do.
std::vector<Replica*> Run::make_room() {
  std::vector<Lane*> full;
  for (const auto& lane : lanes_) {
    lane->taken = lane->consumed;
    if (lane->producer_waits) full.push_back(lane.get());
  }
  std::vector<Replica*> freed;
  const auto free_where = [&](auto made_room) {
    for (Lane* lane : full) {
      if (made_room(*lane)) freed.push_back(&lane->producer);
    }
    return !freed.empty();
  };
  const auto widen = [](Lane& lane) {
    if (!std::exchange(lane.soft, false)) return false;
    lane.set_window(lane.capacity);
    return true;
  };
  // A borrowed producer also blocks those beneath it on the stack, who would else have gone on.
  const auto unstack = [this](Lane& lane) {
    if (!lane.producer.is_borrowed() || lane.capacity >= kMostEnlarged) return false;
    may_borrow = false;
    lane.enlarge();
    return true;
  };
  if (free_where([](Lane& lane) { return lane.has_room(); }) || free_where(widen)) return freed;
  if (free_where(unstack)) {
    for (Replica* replica : replicas_) {
      for (const auto& port : replica->ports) port->alert();
    }
  }
  return freed;
}

bool Run::has_drained(std::size_t cycle) const {
  return std::ranges::all_of(lanes_, [cycle](const auto& lane) {
    const bool from_inside = lane->producer.node.cycle == cycle;
    if (from_inside && lane->producer_waits) return false;
    if (lane->consumer.node.cycle != cycle || lane->consumer.has_ended()) return true;
    return lane->sent == lane->consumed && !lane->inlet.slot.is_full() && (from_inside || lane->closed);
  });
}

// Closes the feedback edges into the first kernel still running in a cycle that has drained.
bool Run::end_a_cycle() {
  for (std::size_t at = 0; at < plan_.nodes.size(); ++at) {
    const std::optional<std::size_t> cycle = plan_.nodes[at].cycle;
    if (!cycle || std::ranges::all_of(by_node_[at], &Replica::has_ended)) continue;
    if (!has_drained(*cycle)) {
      while (at + 1 < plan_.nodes.size() && plan_.nodes[at + 1].cycle == cycle) ++at;
      continue;
    }
    bool closed_any = false;
    for (const auto& lane : lanes_) {
      if (lane->edge.to == at && lane->edge.is_feedback() && lane->close()) closed_any = true;
    }
    if (!closed_any) continue;
    for (const auto& replica : by_node_[at]) replica->announce(false);
    return true;
  }
  return false;
}

Error Run::deadlock() const {
  // Those in a cycle come first, since the others only wait for them.
  std::set<std::pair<bool, std::string>> waits;
  std::set<const Replica*> blocked;
  const auto note = [&](const Replica& waiter, const std::string& what, const Replica& other) {
    if (&waiter.node != &other.node && waiter.node.definition == other.node.definition) return;
    waits.emplace(!waiter.node.cycle, in_quotes(waiter.node.name) + what + in_quotes(other.node.name));
  };
  for (const auto& lane : lanes_) {
    if (!lane->producer_waits) continue;
    blocked.insert(&lane->producer);
    note(lane->producer, " waits for room in its queue to ", lane->consumer);
  }
  for (const auto& lane : lanes_) {
    const Replica& consumer = lane->consumer;
    if (blocked.contains(&consumer) || consumer.has_ended() || lane->closed || lane->inlet.slot.is_full())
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
