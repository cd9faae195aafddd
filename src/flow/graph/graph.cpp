#include "memferry/flow/graph.hpp"

#include "flow/graph/run.hpp"

namespace memferry {

struct Graph::State {
  [[nodiscard]] std::vector<EdgeStats> blank_stats() const {
    std::vector<EdgeStats> edges;
    edges.reserve(blueprint.wires.size());
    for (const auto& wire : blueprint.wires)
      edges.push_back({blueprint.name(wire.from), blueprint.name(wire.to)});
    return edges;
  }

  void set_run(flow::Run* current) {
    const std::lock_guard lock(mutex);
    run = current;
    stop_if_cancelled();
  }

  void stop_if_cancelled() const noexcept {
    if (cancelled && run != nullptr) run->fail(cancellation);
  }

  flow::Blueprint blueprint;
  std::vector<EdgeStats> stats;
  const std::exception_ptr cancellation =
      std::make_exception_ptr(Error(ErrorKind::cancelled, "the graph was cancelled"));

  std::mutex mutex;
  flow::Run* run = nullptr;  // Guarded by mutex.
  bool cancelled = false;    // Guarded by mutex.
};

Graph::Graph() : state_(std::make_unique<State>()) {}
Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

Graph& Graph::operator+=(const detail::Wiring& wiring) {
  state_->blueprint.add(wiring);
  return *this;
}

void Graph::run(const RunOptions& options) {
  std::optional<TaskExecutor> tasks;
  flow::Run run(state_->blueprint, options,
                options.executor != nullptr ? *options.executor : tasks.emplace());
  std::vector<EdgeStats> stats = state_->blank_stats();
  state_->set_run(&run);
  const std::exception_ptr failure = run.supervise();
  state_->set_run(nullptr);
  run.add_stats(stats);
  state_->stats = std::move(stats);
  if (failure) std::rethrow_exception(failure);
}

void Graph::cancel() noexcept {
  const std::lock_guard lock(state_->mutex);
  state_->cancelled = true;
  state_->stop_if_cancelled();
}

std::vector<EdgeStats> Graph::stats() const {
  return state_->stats.empty() ? state_->blank_stats() : state_->stats;
}

std::string Graph::dot() const { return state_->blueprint.dot(state_->stats); }

}  // namespace memferry
