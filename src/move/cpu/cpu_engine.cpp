#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "base/condition.hpp"
#include "base/process.hpp"
#include "memferry/base/park.hpp"
#include "memferry/base/profile.hpp"
#include "memferry/base/size.hpp"
#include "memferry/move/engine.hpp"
#include "memferry/topology/machine.hpp"
#include "memory/pages.hpp"
#include "move/cpu/affinity.hpp"
#include "move/cpu/kernels.hpp"

namespace memferry {
namespace {

// Small enough to share out evenly and to stop soon; large enough to hide the lock.
constexpr std::uint64_t kPieceSize = 2 * MiB;

// Typical of recent servers.
constexpr double kBandwidthOfAThread = 8e9, kWakeUpSeconds = 20e-6;

// Returns false if it was stopped. The pieces go in the order that reads each byte before overwriting it.
bool move_overlapping(const Transfer& transfer, const std::stop_token& stop) {
  std::byte* dst = transfer.dst.address();
  const std::byte* src = transfer.src.address();
  const std::uint64_t total = transfer.dst.size;
  for (std::uint64_t moved = 0; moved < total; moved += kPieceSize) {
    if (stop.stop_requested()) return false;
    const std::uint64_t size = std::min(kPieceSize, total - moved);
    const std::uint64_t at = dst > src ? total - moved - size : moved;
    std::memmove(dst + at, src + at, size);
  }
  return true;
}

bool perform(const Batch& batch, const Transfer& transfer, bool bypass_cache) {
  const auto& [dst, src] = transfer;
  // The fence after non-temporal stores outweighs a short copy.
  bypass_cache = bypass_cache && dst.size >= 4 * KiB;
  if (batch.operation == Operation::move) return move_overlapping(transfer, batch.stop);
  if (batch.stop.stop_requested()) return false;
  if (batch.operation == Operation::strided) {
    copy_strided(*batch.layout, static_cast<std::byte*>(dst.handle), static_cast<std::byte*>(src.handle),
                 {dst.offset, dst.size});
  } else if (batch.operation == Operation::prefault) {
    // If that fails, the copy takes the faults.
    (void)populate_for_writing({dst.address(), dst.size});
  } else if (batch.operation == Operation::fill && bypass_cache) {
    fill_non_temporal(dst.address(), batch.fill, dst.size);
  } else if (batch.operation == Operation::fill) {
    std::memset(dst.address(), static_cast<int>(batch.fill), dst.size);
  } else if (bypass_cache) {
    copy_non_temporal(dst.address(), src.address(), dst.size);
  } else {
    std::memcpy(dst.address(), src.address(), dst.size);
  }
  return true;
}

class CpuEngine final : public Engine {
 public:
  explicit CpuEngine(CpuEngineOptions options) : options_(options) {
    const Machine& machine = Machine::current();
    const Profile& profile = Profile::stored();
    if (options_.threads == 0) {
      const auto wanted = static_cast<unsigned>(std::min(profile.get("cpu.threads", kMostThreads), 1024.0));
      options_.threads = std::clamp(wanted, 1U, machine.threads());
    }
    if (options_.non_temporal_from == 0) {
      // From here on, source and destination together fill the cache.
      const double fills_cache = static_cast<double>(machine.cache_size()) / 2;
      options_.non_temporal_from =
          static_cast<std::uint64_t>(profile.get("cpu.non_temporal_from", fills_cache));
    }
  }

  ~CpuEngine() override {
    std::unique_lock lock(mutex_);
    closing_ = true;
    lock.unlock();
    work_arrived_.notify();
    for (std::thread& thread : threads_) thread.join();
  }

  [[nodiscard]] std::string_view name() const noexcept override { return "cpu"; }

  [[nodiscard]] std::string description() const override {
    return std::to_string(options_.threads) + " threads; non-temporal " + non_temporal_instruction_set() +
           " stores from " + format_size(options_.non_temporal_from);
  }

  [[nodiscard]] bool serves(Operation /*operation*/, const Place& dst,
                            const Place& src) const noexcept override {
    return dst.addressable && src.addressable;
  }

  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return kPieceSize; }

  [[nodiscard]] std::optional<Speed> nominal_speed() const noexcept override {
    return Speed{kBandwidthOfAThread * options_.threads, kWakeUpSeconds};
  }

  [[nodiscard]] bool takes_cores() const noexcept override { return true; }

  void submit(Batch batch, Completion done) override {
    std::uint64_t bytes = 0;
    for (const Transfer& transfer : batch.transfers) bytes += transfer.dst.size;
    const unsigned threads = batch.hints.threads == 0
                                 ? options_.threads
                                 : std::min(batch.hints.threads, Machine::current().threads());
    const auto useful_threads =
        std::min<std::uint64_t>({threads, batch.transfers.size(), bytes / kPieceSize + 1});
    const bool bypass_cache = !batch.hints.into_cpu_cache.value_or(bytes < options_.non_temporal_from);
    auto work = std::make_shared<Work>(Work{std::move(batch), std::move(done), bypass_cache, threads});
    std::unique_lock lock(mutex_);
    start_threads(threads);
    queue_.push_back(std::move(work));
    lock.unlock();
    work_arrived_.notify(static_cast<int>(useful_threads));
  }

 private:
  struct Work {
    Batch batch;
    Completion done;
    bool bypass_cache;
    unsigned threads;                       // The most that may copy for all batches with this same limit.
    std::size_t claimed = 0, finished = 0;  // Transfers; guarded by mutex_, as is outcome.
    Outcome outcome{};
  };

  void start_threads(unsigned count) {
    try {
      while (threads_.size() < count)
        threads_.push_back(start_thread("memferry cpu", [this, number = threads_.size()] { serve(number); }));
    } catch (const Error&) {
      if (threads_.empty()) throw;
    }
  }

  using Queue = std::deque<std::shared_ptr<Work>>;

  // The oldest batch that may have another thread. Requires mutex_.
  Queue::iterator next_work() {
    return std::ranges::find_if(queue_,
                                [&](const auto& work) { return busy_[work->threads] < work->threads; });
  }

  // A piece's worth of a batch. Requires mutex_.
  std::span<const Transfer> claim(const Queue::iterator& queued) {
    Work& work = **queued;
    const auto& transfers = work.batch.transfers;
    const std::size_t first = work.claimed;
    for (std::uint64_t bytes = 0; bytes < kPieceSize / 2 && work.claimed < transfers.size();) {
      bytes += transfers[work.claimed++].dst.size;
    }
    if (work.claimed == transfers.size()) queue_.erase(queued);
    return std::span(transfers).subspan(first, work.claimed - first);
  }

  void serve(std::size_t number) {
    std::optional<unsigned> near;
    std::unique_lock lock(mutex_);
    while (true) {
      work_arrived_.wait(lock, [&] { return closing_ || next_work() != queue_.end(); });
      const auto queued = next_work();
      if (queued == queue_.end()) return;
      std::shared_ptr<Work> work = *queued;
      const auto mine = claim(queued);
      ++busy_[work->threads];
      lock.unlock();
      const auto& nodes = work->batch.hints.nodes;
      const auto node = nodes.empty() ? std::nullopt : std::optional(nodes[number % nodes.size()]);
      if (std::exchange(near, node) != node) run_near(node);
      const auto stopped_at = std::ranges::find_if_not(
          mine, [&](const Transfer& transfer) { return perform(work->batch, transfer, work->bypass_cache); });
      lock.lock();
      --busy_[work->threads];
      work->outcome.left.insert(work->outcome.left.end(), stopped_at, mine.end());
      work->finished += mine.size();
      if (work->finished < work->batch.transfers.size()) continue;
      lock.unlock();
      std::exchange(work->done, nullptr)(std::move(work->outcome));
      work.reset();
      lock.lock();
    }
  }

  CpuEngineOptions options_;
  std::mutex mutex_;  // Guards the rest.
  Condition work_arrived_;
  Queue queue_;
  std::map<unsigned, unsigned> busy_;  // Threads now copying, by Work::threads.
  std::vector<std::thread> threads_;
  bool closing_ = false;
};

}  // namespace

std::shared_ptr<Engine> make_cpu_engine(CpuEngineOptions options) {
  return std::make_shared<CpuEngine>(options);
}

}  // namespace memferry
