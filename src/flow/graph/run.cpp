#include "flow/graph/run.hpp"

#include "memferry/base/trace.hpp"

namespace memferry::flow {
namespace {

std::vector<Partitioner::Share> checked_shares(const Partitioner& partitioner, const Plan& plan,
                                               unsigned cores) {
  std::vector<Partitioner::Share> shares = partitioner.partition(plan.shape(), cores);
  const auto fits = [cores](const Partitioner::Share& share, const Plan::Node& node) {
    return share.cores.size() == node.replicas && std::ranges::max(share.cores) < cores;
  };
  if (!std::ranges::equal(shares, plan.nodes, fits)) {
    throw Error::invalid("the partitioner must give each replica of each kernel a core below " +
                         std::to_string(cores));
  }
  return shares;
}

}  // namespace

Run::Run(const Blueprint& blueprint, const RunOptions& options, Executor& on)
    : executor(on),
      schedule(options.schedule != nullptr ? *options.schedule : on.schedule()),
      allocator(options.allocator != nullptr ? *options.allocator : on.allocator()),
      helps(schedule.helps()),
      tracing(trace::enabled()),
      plan_(blueprint) {
  const Partitioner& partitioner =
      options.partitioner != nullptr ? *options.partitioner : Partitioner::standard();
  const auto shares = checked_shares(partitioner, plan_, executor.cores());
  for (const Plan::Node& node : plan_.nodes) {
    node.definition->used = true;
    const Partitioner::Share& share = shares[by_node_.size()];
    auto& replicas = by_node_.emplace_back();
    for (unsigned index = 0; index < node.replicas; ++index) {
      replicas.push_back(std::make_unique<Replica>(*this, node, index, share.cores[index]));
      replicas_.push_back(replicas.back().get());
    }
    running_.push_back(node.replicas);
  }
  between_reviews = std::chrono::microseconds(std::clamp<std::size_t>(30 * plan_.edges.size(), 100, 2000));
  for (const Plan::Edge& edge : plan_.edges) connect(edge, shares[edge.from].group == shares[edge.to].group);
}

Run::~Run() = default;

void Run::connect(const Plan::Edge& edge, bool grouped) {
  const Plan::Node &from = plan_.nodes[edge.from], &to = plan_.nodes[edge.to];
  const Schedule::Edge facts{.producers = from.replicas,
                             .consumers = to.replicas,
                             .on_demand = to.on_demand,
                             .grouped = grouped,
                             .in_cycle = plan_.in_cycle(edge)};
  for (const auto& producer : by_node_[edge.from]) {
    std::vector<Lane*> lanes;
    for (const auto& consumer : by_node_[edge.to]) {
      lanes_.push_back(
          std::make_unique<Lane>(*producer, *consumer, *consumer->inlets[edge.input], plan_, edge));
      lanes.push_back(lanes_.back().get());
    }
    producer->ports[edge.output]->branches.emplace_back(*producer, edge, facts, std::move(lanes));
  }
}

std::exception_ptr Run::supervise() noexcept {
  try {
    for (Replica* replica : replicas_) replica->launch();
    while (true) {
      wait_for_rest();
      if (is_stopping() || std::ranges::all_of(replicas_, &Replica::has_ended)) break;
      move_on_from_rest();
    }
  } catch (...) {
    fail(std::current_exception());
    wait_for_rest();
  }
  stopping_ = true;
  for (Replica* replica : replicas_) replica->dismiss_worker();
  for (Replica* replica : replicas_) replica->join_worker();
  const std::lock_guard lock(mutex_);
  return failure_;
}

// After a stop, it also gets every producer out of its push.
void Run::wait_for_rest() {
  for (bool roused = false;;) {
    const std::uint32_t calls = calls_.load();
    if (is_stopping() && !std::exchange(roused, true)) {
      for (Replica* replica : replicas_) replica->ring_for_room();
    }
    if (awake_.load() != 0) {
      executor.park(calls_, calls);
    } else if (roused || !is_stopping()) {
      return;
    }
  }
}

void Run::call_supervisor() noexcept {
  ++calls_;
  executor.wake(calls_);
}

void Run::fail(std::exception_ptr failure) noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (stopping_) return;
    failure_ = std::move(failure);
    stopping_ = true;
  }
  for (Replica* replica : replicas_) {
    for (const auto& port : replica->ports) port->alert();
  }
  call_supervisor();
}

void Run::sleep(Bell& bell) {
  std::uint32_t awake = Bell::kAwake;
  if (bell.word.compare_exchange_strong(awake, Bell::kAsleep)) {
    count_out();
    while (bell.word.load() == Bell::kAsleep) executor.park(bell.word, Bell::kAsleep);
  }
  bell.word.exchange(Bell::kAwake);
}

// The sleeper is counted in before it can run, so the count never falls to 0 too soon.
bool Run::ring(Bell& bell) noexcept {
  ++awake_;
  const std::uint32_t before = bell.word.exchange(Bell::kRung);
  if (before == Bell::kAsleep) {
    executor.wake(bell.word);
  } else if (before != Bell::kUnborn) {
    count_out();
  }
  return before == Bell::kUnborn;
}

void Run::count_out() noexcept {
  if (--awake_ == 0) call_supervisor();
}

void Run::note_end(Replica& replica) {
  const std::lock_guard lock(mutex_);
  const bool last = --running_[&replica.node - plan_.nodes.data()] == 0;
  // Only a kernel with several inputs can end before its producers.
  if (last && replica.node.inputs.size() > 1) turn_away_unwanted_sources();
}

// Marks the nodes from which a message can still reach a sink. A whole cycle with no way out is a sink too.
std::vector<bool> Run::still_wanted() const {
  const std::size_t count = plan_.nodes.size();
  const auto part_of = [this](std::size_t at) { return plan_.nodes[at].cycle.value_or(at); };
  std::vector<bool> is_sink(count, true), wanted(count);
  for (const Plan::Edge& edge : plan_.edges) {
    if (!plan_.in_cycle(edge) || running_[edge.from] == 0) is_sink[part_of(edge.from)] = false;
  }
  std::vector<std::size_t> pending;
  for (std::size_t at = 0; at < count; ++at) {
    if (is_sink[part_of(at)]) pending.push_back(at);
  }
  while (!pending.empty()) {
    const std::size_t at = pending.back();
    pending.pop_back();
    if (wanted[at] || running_[at] == 0) continue;
    wanted[at] = true;
    for (const std::size_t edge : plan_.nodes[at].edges_in) pending.push_back(plan_.edges[edge].from);
  }
  return wanted;
}

void Run::turn_away_unwanted_sources() {
  const std::vector<bool> wanted = still_wanted();
  for (std::size_t at = 0; at < wanted.size(); ++at) {
    if (wanted[at] || !plan_.nodes[at].inputs.empty()) continue;
    for (const auto& source : by_node_[at]) {
      source->unwanted = true;
      for (const auto& port : source->ports) port->alert();
    }
  }
}

void Run::add_stats(std::span<EdgeStats> stats) const {
  for (const Replica* replica : replicas_) {
    for (const auto& port : replica->ports) {
      for (const Branch& branch : port->branches) {
        if (!branch.edge.wire) continue;
        EdgeStats& sum = stats[*branch.edge.wire];
        sum.messages += port->sent();
        sum.blocked += branch.blocked;
        for (const Lane* lane : branch.lanes) sum.queued += lane->sent;
      }
    }
  }
}

}  // namespace memferry::flow
