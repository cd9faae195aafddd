#include <algorithm>

#include "memferry/base/error.hpp"
#include "memferry/base/trace.hpp"
#include "message_queue.hpp"

namespace memferry::vlink {
namespace {

using sim::Chip;
using sim::QueueKind;
using Home = QueueKind::Home;

constexpr std::array<QueueKind, 10> kQueueKinds{{
    {"lock-free", sim::make_lock_free, SIZE_MAX, Home::memory},
    {"locked", sim::make_locked, SIZE_MAX, Home::memory},
    {"channel", sim::make_own_channel, kLineBytes, Home::memory},
    {"caf", sim::make_caf, 8, Home::caf},
    {"virtual-link", sim::make_virtual_link, kPayloadBytes, Home::router},
    {"ideal", sim::make_virtual_link, kPayloadBytes, Home::ideal_router},
    {"spamer-zero-delay", sim::make_virtual_link, kPayloadBytes, Home::router, Predictor::zero_delay},
    {"spamer-adaptive", sim::make_virtual_link, kPayloadBytes, Home::router, Predictor::adaptive},
    {"spamer-tuned", sim::make_virtual_link, kPayloadBytes, Home::router, Predictor::tuned},
    {"spamer-paced", sim::make_virtual_link, kPayloadBytes, Home::router, Predictor::paced},
}};

std::shared_ptr<Chip> make_chip(std::string_view queue, const Config& config) {
  std::string names;
  for (const QueueKind& kind : kQueueKinds) {
    names.append(names.empty() ? "" : ", ").append(kind.name);
    if (kind.name != queue) continue;
    sim::Parameters parameters = sim::Parameters::of(config);
    parameters.router.predictor = kind.predictor.value_or(Predictor::zero_delay);
    return std::make_shared<Chip>(kind, parameters);
  }
  throw Error::invalid("the model has no queue " + sim::in_quotes(queue) + "; it has " + names);
}

class ModelWorker final : public Executor::Worker {
 public:
  ModelWorker(Model& model, sim::Thread& thread) noexcept : model_(model), thread_(thread) {}
  ModelWorker(const ModelWorker&) = delete;

  // Its graph is over, so nobody wants what it has not sent.
  ~ModelWorker() override {
    thread_.drop_chores();
    thread_.tell(thread_.chip.now());
    while (thread_.has_ended == 0) model_.park(thread_.has_ended, 0);
  }

 private:
  Model& model_;
  sim::Thread& thread_;
};

}  // namespace

Chip::Chip(const QueueKind& of_queues, const Parameters& given)
    : kind(of_queues),
      parameters(given),
      noise(given.noise.seed),
      memory(parameters, stats, [this](unsigned core, LineNumber line) { cores.line_changed(core, line); }),
      cores(*this),
      system(*this, kind.home == Home::ideal_router) {}

sim::Thread& Chip::caller() const {
  Thread& self = Thread::caller();
  if (&self.chip != this) throw Error::invalid("that belongs to another model");
  return self;
}

void Chip::record(std::string_view track, std::string_view name, Cycle begin, Cycle end,
                  std::size_t bytes) const {
  trace::record(track, name, time_of(begin), time_of(end), bytes);
}

std::span<const std::string_view> Model::queue_kinds() noexcept {
  static constexpr auto kNames = [] {
    std::array<std::string_view, kQueueKinds.size()> names;
    std::ranges::transform(kQueueKinds, names.begin(), &QueueKind::name);
    return names;
  }();
  return kNames;
}

Model::Model(std::string_view queue, const Config& config)
    : chip_(make_chip(queue, config)), allocator_(sim::make_link_allocator(chip_)) {}

Model::~Model() {
  chip_->cores.fail(std::make_exception_ptr(Error(ErrorKind::cancelled, "the model was destroyed")));
  chip_->cores.run_all();
}

void Model::spawn(const ThreadOptions& options, std::function<void()> work) {
  chip_->cores.spawn(options, std::move(work));
}

void Model::run() {
  if (const std::exception_ptr failure = chip_->cores.run_all()) std::rethrow_exception(failure);
}

Stats Model::stats() const {
  Stats stats = chip_->stats;
  stats.cycles = chip_->now();
  stats.seconds = static_cast<double>(stats.cycles) / 1e6 / static_cast<double>(chip_->parameters.megahertz);
  return stats;
}

void Model::prepare(const GraphShape& shape) {
  if (sim::Thread::running() != chip_->own_thread())
    throw Error::invalid("a thread of a model cannot run another");
  std::size_t links = 0;
  for (const GraphShape::Edge& edge : shape.edges) {
    links += std::size_t{shape.kernels[edge.from].replicas} * shape.kernels[edge.to].replicas;
  }
  if (chip_->kind.home == Home::router) chip_->system.reserve(links);
}

std::unique_ptr<Executor::Worker> Model::start(std::function<void()> work, unsigned core) {
  core %= cores();
  const ThreadOptions options{.name = "worker on core " + std::to_string(core), .core = core};
  return std::make_unique<ModelWorker>(*this, chip_->cores.spawn(options, std::move(work)));
}

unsigned Model::cores() const noexcept { return chip_->parameters.cores; }

void Model::park(const ParkWord& word, std::uint32_t expected) {
  sim::Thread* self = chip_->own_thread();
  if (self == nullptr) return chip_->cores.run_while(word, expected);
  self->parked_on = &word;
  self->wait({}, [&] { return word.load() != expected; });
  self->parked_on = nullptr;
}

// Another host thread wakes only the caller of Graph::run, who watches its word anyway.
void Model::wake(const ParkWord& word) noexcept {
  if (chip_->cores.is_host_thread()) chip_->cores.wake(word, chip_->now());
}

void Model::pause(std::chrono::nanoseconds time) noexcept {
  if (sim::Thread* self = chip_->own_thread())
    self->compute(time.count() * chip_->parameters.megahertz / 1000);
}

Deadline Model::now() const noexcept { return chip_->time_of(chip_->now()); }

void spend(std::uint64_t cycles) {
  constexpr std::uint64_t kLongest = std::uint64_t{1} << 40;
  if (sim::Thread::running() == nullptr) return;
  if (cycles > kLongest)
    throw Error::invalid("spend takes at most 2^40 cycles, not " + std::to_string(cycles));
  sim::Thread& self = sim::Thread::caller();
  self.compute(cycles);
  self.sync();
}

void detail::touch(std::span<const std::byte> array, std::size_t offset, std::size_t bytes, bool writes) {
  if (offset > array.size() || bytes > array.size() - offset) {
    throw Error::invalid(std::to_string(bytes) + " bytes from " + std::to_string(offset) +
                         " are not within an array of " + std::to_string(array.size()));
  }
  if (sim::Thread::running() == nullptr || bytes == 0) return;
  sim::Thread& self = sim::Thread::caller();
  Chip::Array& known = self.chip.arrays[array.data()];
  if (known.bytes < array.size()) known = {self.chip.memory.allocate(array.size(), false), array.size()};
  writes ? self.store(known.address + offset, bytes) : self.load(known.address + offset, bytes);
}

}  // namespace memferry::vlink
