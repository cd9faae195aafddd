#include "flow/graph/run.hpp"

#include "memferry/base/trace.hpp"

namespace memferry::flow {
namespace {

// No trial is made of messages that take longer. In a cycle, they may have to wait for a core to wake.
constexpr Duration kLongestOnTrial{800}, kLongestOnTrialInCycle{1'000'000};

std::vector<Partitioner::Share> checked_shares(const Partitioner& partitioner, const Plan& plan,
                                               const GraphShape& shape, unsigned cores) {
  std::vector<Partitioner::Share> shares = partitioner.partition(shape, cores);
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

void Piece::change_way() noexcept {
  way.store(trial->one_core() ? Schedule::Trial::one_core : Schedule::Trial::spread,
            std::memory_order_relaxed);
  alert_ports();
}

void Piece::alert_ports() const noexcept {
  for (Port* port : ports) port->alert();
}

Run::Run(const Blueprint& blueprint, const RunOptions& options, Executor& on)
    : executor(on),
      schedule(options.schedule != nullptr ? *options.schedule : on.schedule()),
      allocator(options.allocator != nullptr ? *options.allocator : on.allocator()),
      helps(schedule.helps()),
      tracing(trace::enabled()),
      plan_(blueprint),
      pieces_(plan_.pieces) {
  const Partitioner& partitioner =
      options.partitioner != nullptr ? *options.partitioner : Partitioner::standard();
  const GraphShape shape = plan_.shape();
  const auto shares = checked_shares(partitioner, plan_, shape, executor.cores());
  executor.prepare(shape);
  make_scopes();
  for (const Plan::Node& node : plan_.nodes) {
    node.definition->used = true;
    Piece& piece = pieces_[node.piece];
    const std::span scopes(scopes_of_[by_node_.size()]);
    const Partitioner::Share& share = shares[by_node_.size()];
    auto& replicas = by_node_.emplace_back();
    for (unsigned index = 0; index < node.replicas; ++index) {
      replicas.push_back(std::make_unique<Replica>(*this, node, index, share.cores[index], piece, scopes));
      replicas_.push_back(replicas.back().get());
      for (const auto& port : replicas.back()->ports) piece.ports.push_back(port.get());
    }
    running_.push_back(node.replicas);
  }
  between_reviews = std::chrono::microseconds(std::clamp<std::size_t>(30 * plan_.edges.size(), 100, 2000));
  for (const Plan::Edge& edge : plan_.edges) connect(edge, shares[edge.from].group == shares[edge.to].group);
  set_up_trials();
}

Run::~Run() = default;

void Run::make_scopes() {
  std::vector<std::vector<std::size_t>> all = plan_.scopes();
  scopes_ = std::vector<Scope>(all.size());
  scopes_of_.resize(plan_.nodes.size());
  for (std::size_t at = 0; at < all.size(); ++at) {
    scopes_[at].nodes = std::move(all[at]);
    for (const std::size_t node : scopes_[at].nodes) scopes_of_[node].push_back(&scopes_[at]);
    // The supervisor may set a lesser scope going at any time, so it never leaves that piece's crew.
    if (at >= pieces_.size()) piece_of(scopes_[at]).crew.fetch_add(1);
  }
}

// Where one replica sets a whole piece going, the pace of its first port is the pace of the piece.
void Run::set_up_trials() {
  std::vector<std::vector<const Replica*>> origins(pieces_.size());
  for (const Replica* replica : replicas_) {
    if (replica->node.starts_by_itself()) origins[replica->node.piece].push_back(replica);
  }
  for (const auto& of_piece : origins) {
    if (of_piece.size() != 1 || of_piece[0]->ports.empty()) continue;
    Piece& piece = of_piece[0]->piece;
    piece.timed = of_piece[0]->ports[0].get();
    piece.trial.emplace(of_piece[0]->node.cycle ? kLongestOnTrialInCycle : kLongestOnTrial);
    piece.change_way();
  }
}

void Run::connect(const Plan::Edge& edge, bool grouped) {
  const Plan::Node &from = plan_.nodes[edge.from], &to = plan_.nodes[edge.to];
  const Schedule::Edge facts{.producers = from.replicas,
                             .consumers = to.replicas,
                             .on_demand = to.on_demand,
                             .grouped = grouped,
                             .in_cycle = plan_.in_cycle(edge)};
  for (const auto& producer : by_node_[edge.from]) {
    std::vector<Lane*> lanes;
    Bell& room = room_bells_.emplace_back(Bell::kAwake, scopes_of_[edge.to]);
    for (const auto& consumer : by_node_[edge.to]) {
      lanes_.push_back(std::make_unique<Lane>(*producer, *consumer, room, plan_, edge));
      lanes.push_back(lanes_.back().get());
      for (Scope* scope : room.scopes) scope->lanes.push_back(lanes.back());
    }
    producer->ports[edge.output]->branches.emplace_back(*producer, edge, facts, std::move(lanes));
  }
}

std::exception_ptr Run::supervise() noexcept {
  try {
    for (Replica* replica : replicas_) replica->launch();
    for (Piece& piece : pieces_) piece.crew.fetch_sub(1);
    attend_until_end();
  } catch (...) {
    fail(std::current_exception());
  }
  if (is_stopping()) wait_for_stop();
  stopping_.store(true);
  for (Replica* replica : replicas_) replica->dismiss_worker();
  for (Replica* replica : replicas_) replica->join_worker();
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Run::attend_until_end() {
  while (true) {
    const std::uint32_t calls = calls_.load();
    for (Scope& scope : scopes_) {
      while (!scope.has_ended && scope.awake.load() == 0 && !is_stopping()) {
        piece_of(scope).crew.fetch_add(1);
        move_on_from_rest(scope);
        piece_of(scope).crew.fetch_sub(1);
      }
    }
    if (is_stopping() || std::ranges::all_of(scopes_, &Scope::has_ended)) return;
    park_on(executor, calls_, calls);
  }
}

// Gets every producer out of its push.
void Run::wait_for_stop() {
  for (Bell& bell : room_bells_) ring(bell);
  for (const Scope& scope : scopes_) {
    for (std::uint32_t calls = calls_.load(); scope.awake.load() != 0; calls = calls_.load()) {
      park_on(executor, calls_, calls);
    }
  }
}

void Run::call_supervisor() noexcept {
  calls_.fetch_add(1);
  wake_on(executor, calls_);
}

void Run::fail(std::exception_ptr failure) noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (is_stopping()) return;
    failure_ = std::move(failure);
    stopping_.store(true);
  }
  for (const Piece& piece : pieces_) piece.alert_ports();
  call_supervisor();
}

void Run::sleep(Bell& bell) {
  std::uint32_t awake = Bell::kAwake;
  if (bell.word.compare_exchange_strong(awake, Bell::kAsleep)) {
    count_out(bell);
    while (bell.word.load() == Bell::kAsleep) park_on(executor, bell.word, Bell::kAsleep);
  }
  bell.word.exchange(Bell::kAwake);
}

// The sleeper is counted in before it can run, so the count never falls to 0 too soon.
bool Run::ring(Bell& bell) noexcept {
  if (bell.crew != nullptr) bell.crew->fetch_add(1);
  for (Scope* scope : bell.scopes) scope->awake.fetch_add(1);
  const std::uint32_t before = bell.word.exchange(Bell::kRung);
  if (before == Bell::kAsleep) {
    wake_on(executor, bell.word);
  } else if (before != Bell::kUnborn) {
    count_out(bell);
  }
  return before == Bell::kUnborn;
}

void Run::count_out(const Bell& bell) noexcept {
  if (bell.crew != nullptr) bell.crew->fetch_sub(1);
  bool rests = false;
  for (Scope* scope : bell.scopes) rests |= scope->awake.fetch_sub(1) == 1;
  if (rests) call_supervisor();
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
