#include "move/dsa/dsa_engine.hpp"

#include <algorithm>
#include <tuple>

#include "move/dsa/feeder.hpp"
#include "move/dsa/spread.hpp"
#include "move/dsa/waiting.hpp"
#include "move/parts.hpp"

namespace memferry {
namespace dsa {
namespace {

// The driver's usual limit. A queue with a lower one cuts its pieces again.
constexpr std::uint64_t kPieceSize = 2 * MiB;

// Devices may write to only a few ways of the last-level cache, so more would evict itself.
constexpr std::uint64_t kIntoCacheUpTo = 2 * MiB;

// Mostly the waking of two threads: the feeder, and then whoever waits.
constexpr double kLatency = 20e-6;

class DsaEngine final : public Engine {
 public:
  DsaEngine(const DsaEngineOptions& options, PortalWriter& writer, const Machine& machine)
      : machine_(machine) {
    Survey found = survey(options);
    problems_ = std::move(found.problems);
    // One queue can keep its device busy.
    for (const std::vector<QueueInfo>& queues : found.devices) {
      for (const QueueInfo& queue : queues) {
        try {
          feeders_.push_back(std::make_unique<Feeder>(queue, options, writer));
          break;
        } catch (const Error& error) {
          problems_.push_back({queue.name, error.what()});
        }
      }
    }
  }

  ~DsaEngine() override {
    for (auto& feeder : feeders_) {
      if (inherited()) {
        std::ignore = feeder.release();  // Its thread, file and pages stayed with the parent.
      } else {
        feeder->stop();  // All stop before any goes, since one may still be handing work to another.
      }
    }
  }

  [[nodiscard]] std::string_view name() const noexcept override { return "dsa"; }

  [[nodiscard]] std::string description() const override {
    std::vector<Problem> lines;
    for (const Feeder* feeder : able_to(Operation::copy)) {
      const QueueInfo& info = feeder->queue().info();
      lines.push_back({info.name + (info.node ? " (node " + std::to_string(*info.node) + ")" : ""),
                       feeder->queue().description()});
    }
    if (lines.empty()) return "Intel Data Streaming Accelerator";
    const std::string unusable = problems();
    return to_text(lines) + (unusable.empty() ? "" : ". Not in use: " + unusable);
  }

  [[nodiscard]] std::optional<std::string> why_unavailable() const override {
    if (count_able_to(Operation::copy) != 0) return std::nullopt;
    return problems();
  }

  // An overlapping move that failed halfway could not be taken over, and strides would need a descriptor a
  // row.
  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    return dst.addressable && src.addressable && count_able_to(operation) != 0;
  }

  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return kPieceSize; }

  [[nodiscard]] std::optional<Speed> nominal_speed() const noexcept override {
    const std::size_t devices = std::clamp<std::size_t>(count_able_to(Operation::copy), 1, 2);
    return Speed{kDeviceBandwidth * static_cast<double>(devices), kLatency};
  }

  void submit(Batch batch, Completion done) override {
    if (batch.transfers.empty()) return done({});
    const std::vector<Feeder*> able = able_to(batch.operation);
    if (able.empty()) {
      const std::string reason = why_unavailable().value_or("no queue offers this operation");
      return done({std::move(batch.transfers),
                   Error(ErrorKind::unavailable, "the dsa engine cannot run: " + reason)});
    }
    if (!batch.hints.into_cpu_cache)
      batch.hints.into_cpu_cache = detail::bytes_of(batch.transfers) <= kIntoCacheUpTo;
    std::vector<Node> nodes(able.size());
    std::ranges::transform(able, nodes.begin(), [](const Feeder* one) { return one->queue().info().node; });
    const std::vector<std::size_t> chosen = choose_devices(batch, nodes, machine_, turn_++);
    auto shares = share_out(std::exchange(batch.transfers, {}), chosen.size());
    const Completion part_done = detail::join(shares.size(), std::move(done));
    for (std::size_t i = 0; i < shares.size(); ++i)
      start(*able[chosen[i]], batch, std::move(shares[i]), part_done);
  }

 private:
  // Other shares may be under way, so it is too late to throw.
  void start(Feeder& feeder, const Batch& settings, std::vector<Transfer> transfers,
             const Completion& done) noexcept {
    Batch share = settings;
    share.transfers = std::move(transfers);
    feeder.submit(std::move(share), [this, &feeder, rest = settings, done](Outcome outcome) mutable {
      const bool others_take_over = feeder.queue().retired() != nullptr && count_able_to(rest.operation) != 0;
      if (!others_take_over) return done(std::move(outcome));
      rest.transfers = std::move(outcome.left);
      submit(std::move(rest), done);
    });
  }

  [[nodiscard]] bool inherited() const noexcept { return forks_ != detail::fork_count(); }

  [[nodiscard]] bool can(const Feeder& feeder, Operation operation) const noexcept {
    const Queue& queue = feeder.queue();
    return !inherited() && queue.retired() == nullptr &&
           (operation == Operation::copy || (operation == Operation::fill && queue.info().fills));
  }

  [[nodiscard]] std::size_t count_able_to(Operation operation) const noexcept {
    return std::ranges::count_if(feeders_, [&](const auto& feeder) { return can(*feeder, operation); });
  }

  [[nodiscard]] std::vector<Feeder*> able_to(Operation operation) const {
    std::vector<Feeder*> able;
    for (const auto& feeder : feeders_) {
      if (can(*feeder, operation)) able.push_back(feeder.get());
    }
    return able;
  }

  [[nodiscard]] std::string problems() const {
    if (inherited() && !feeders_.empty())
      return "its queues stayed with the parent process; make a new engine";
    std::vector<Problem> all = problems_;
    for (const auto& feeder : feeders_) {
      if (const std::string* why = feeder->queue().retired())
        all.push_back({feeder->queue().info().name, *why});
    }
    return to_text(all);
  }

  const Machine& machine_;
  const std::uint32_t forks_ = detail::fork_count();
  std::vector<Problem> problems_;
  std::atomic<std::size_t> turn_{0};
  std::vector<std::unique_ptr<Feeder>> feeders_;
};

}  // namespace

std::shared_ptr<Engine> make_engine(const DsaEngineOptions& options, PortalWriter& writer,
                                    const Machine& machine) {
  if (options.patience.count() <= 0 || options.patience > std::chrono::hours(24)) {
    throw Error::invalid("the dsa engine's patience must lie between a millisecond and a day");
  }
  return std::make_shared<DsaEngine>(options, writer, machine);
}

}  // namespace dsa

std::shared_ptr<Engine> make_dsa_engine(const DsaEngineOptions& options) {
  return dsa::make_engine(options, dsa::PortalWriter::system(), Machine::current());
}

}  // namespace memferry
