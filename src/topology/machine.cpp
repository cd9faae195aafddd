#include "memferry/topology/machine.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iterator>
#include <mutex>

#include "base/fork_gate.hpp"
#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "topology/choice.hpp"
#include "topology/hardware.hpp"
#include "topology/kinds.hpp"
#include "topology/limits.hpp"

namespace memferry {
namespace {

using namespace topology;

constexpr std::uint64_t kUsualCacheSize = 16 * MiB;

// Not PerProcess: the buffers that a child inherits point at its parent's places.
std::atomic<const Machine*> current_machine{nullptr};
std::mutex loading;

// A fork in the middle of a load would leave hwloc's own lock held in the child.
[[maybe_unused]] const int kForkBetweenLoads =
    lock_across_fork([] { loading.lock(); }, [] { loading.unlock(); }, [] { loading.unlock(); });

Place to_place(const Node& node, Kind kind, const Cpus& usable_cpus, std::uint64_t memory_limit) {
  Place place{
      .name = std::string(name_of(kind)) + ":" + std::to_string(node.number),
      .kind = std::string(name_of(kind)),
      .addressable = true,
      .capacity = std::min(node.size, memory_limit),
      .node = node.number,
      .bandwidth = node.bandwidth,
      .latency_ns = node.latency_ns,
  };
  std::ranges::set_intersection(node.near, usable_cpus, std::back_inserter(place.cpus));
  return place;
}

Error no_such_place(std::string_view name, std::span<const Place> places) {
  std::string message =
      "this machine has no place '" + std::string(name) + "' that the process may use; choose ";
  for (const Place& place : places) message += place.name + ", ";
  message += "local, fast or big";
  const bool may_be_misjudged = places.size() > 1 && kind_named(name.substr(0, name.find(':')));
  if (may_be_misjudged) message += ", or correct a node's kind with MEMFERRY_NODE_KINDS";
  return {ErrorKind::unavailable, message};
}

}  // namespace

struct Machine::State {
  explicit State(const MachineDescription& description);

  Hardware hardware;
  Limits limits;
  std::vector<Place> places;
  std::vector<Choices> choices;  // By CPU number.
  std::uint64_t memory = 0;
  unsigned threads = 0;
};

Machine::State::State(const MachineDescription& description)
    : hardware(discover(description)), limits(description.root) {
  const auto overrides = parse_node_kinds(description.node_kinds, hardware);
  const std::uint64_t memory_limit = limits.memory();
  std::vector<Candidate> candidates;
  places.reserve(hardware.nodes.size());  // The candidates point into it.
  for (const Node& node : hardware.nodes) {
    if (!node.allowed || node.size == 0) continue;
    const bool overridden = overrides.contains(node.number);
    const Kind kind = overridden ? overrides.at(node.number) : judge_kind(node, hardware);
    places.push_back(to_place(node, kind, hardware.usable_cpus, memory_limit));
    candidates.push_back({&places.back(), &node, kind, overridden});
    memory = std::min(memory + node.size, memory_limit);
  }
  if (places.empty()) {
    throw Error(ErrorKind::unavailable,
                "found no memory that this process may use; check cpuset.mems, and that /sys is mounted");
  }
  threads = static_cast<unsigned>(std::min<std::uint64_t>(hardware.usable_cpus.size(), limits.cpus()));

  // Every CPU gets an answer, since a thread may later move to one that is not usable now.
  choices.assign(hardware.cpus.back() + 1, choose_for(hardware.usable_cpus.front(), candidates, hardware));
  for (const unsigned cpu : hardware.cpus) choices[cpu] = choose_for(cpu, candidates, hardware);
}

const Machine& Machine::current() {
  if (const Machine* machine = current_machine.load(std::memory_order_acquire)) return *machine;
  const std::lock_guard lock(loading);
  if (current_machine.load() == nullptr) {
    const char* node_kinds = std::getenv("MEMFERRY_NODE_KINDS");
    current_machine = new Machine({.root = "/", .node_kinds = node_kinds == nullptr ? "" : node_kinds});
  }
  return *current_machine;
}

Machine::Machine(const MachineDescription& description) : state_(std::make_unique<State>(description)) {}

Machine::~Machine() = default;

std::span<const Place> Machine::places() const noexcept { return state_->places; }

const Place& Machine::find(std::string_view name, std::optional<unsigned> cpu) const {
  const unsigned asker = cpu ? *cpu : static_cast<unsigned>(sched_getcpu());
  const Choices& choices = state_->choices[asker < state_->choices.size() ? asker : cpus().front()];
  if (name == "local") return *choices.local;
  if (name == "fast") return *choices.fast;
  if (name == "big") return *choices.big;
  if (const auto kind = kind_named(name)) {
    if (const Place* nearest = choices.nearest[static_cast<int>(*kind)]) return *nearest;
  }
  for (const Place& place : places()) {
    if (place.name == name) return place;
  }
  throw no_such_place(name, places());
}

std::optional<std::uint64_t> Machine::distance(const Place& from, const Place& to) const {
  if (!from.node || !to.node) return std::nullopt;
  return state_->hardware.distance(*from.node, *to.node);
}

std::span<const unsigned> Machine::cpus() const noexcept { return state_->hardware.usable_cpus; }

unsigned Machine::threads() const noexcept { return state_->threads; }

std::uint64_t Machine::memory() const noexcept { return state_->memory; }

std::uint64_t Machine::available_memory() const {
  return std::min(memory(), state_->limits.available_memory());
}

std::uint64_t Machine::cache_size() const noexcept {
  return state_->hardware.cache_size.value_or(kUsualCacheSize);
}

}  // namespace memferry
