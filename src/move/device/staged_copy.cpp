#include "move/device/staged_copy.hpp"

#include <algorithm>
#include <cstring>
#include <thread>

#include "move/device/allocation.hpp"
#include "move/device/parts.hpp"
#include "move/device/watcher.hpp"

namespace memferry::device {
namespace {

// The link idles until an upload's first stage is full, and while a download's last is drained. One thread
// takes five times as long over a stage as PCIe 5 does, so stages are small at that end and grow by a share
// of the bytes in between, slowly enough that eight threads stay ahead of the link.
constexpr std::uint64_t kFirstStage = 256 * KiB, kGrowthShare = 32;

// A direct read or write needs memory that is aligned as its offset in the file is.
constexpr std::uint64_t kFileAlignment = 4 * KiB;

// From this size the bytes would push everything else out of the CPU's cache.
constexpr std::uint64_t kBypassCacheFrom = 8 * MiB;

// CUDA blocks on memory that it has not pinned, and OpenCL does not, so between the two the stages are
// CUDA's.
StageRing& ring_for(const Ends& ends) {
  const bool at_source =
      !ends.dst || (ends.src && ends.src->api() == Api::cuda && ends.dst->api() != Api::cuda);
  return at_source ? ends.src->parts().downloads : ends.dst->parts().uploads;
}

// Rows that are gathered from many places in the host still cross the link in one command.
void append(std::vector<Transfer>& transfers, const Transfer& next) {
  const auto continues = [](const Region& first, const Region& second) {
    return first.handle == second.handle && first.offset + first.size == second.offset;
  };
  if (transfers.empty() || !continues(transfers.back().dst, next.dst) ||
      !continues(transfers.back().src, next.src)) {
    return transfers.push_back(next);
  }
  transfers.back().src.size = transfers.back().dst.size += next.dst.size;
}

class StagedCopy final : public StageRing::Client, public std::enable_shared_from_this<StagedCopy> {
 public:
  StagedCopy(Ends ends, Batch work, detail::Router& host, Done done)
      : ends_(std::move(ends)),
        work_(std::move(work)),
        host_(host),
        done_(std::move(done)),
        ring_(ring_for(ends_)),
        from_(ends_.src ? &ends_.src->queue(Lane::download) : nullptr),
        to_(ends_.dst ? &ends_.dst->queue(Lane::upload) : nullptr) {
    for (const Transfer& transfer : work_.transfers) total_ += transfer.dst.size;
    const Transfer& first = work_.transfers.front();
    if (first.src.place->kind == "file") file_end_ = &Transfer::src;
    if (first.dst.place->kind == "file") file_end_ = &Transfer::dst;
    // Behind other copies, the link is busy anyway.
    ramps_ = (first.src.place->addressable || first.dst.place->addressable) && ring_.idle();
    if (!work_.hints.into_cpu_cache || to_ != nullptr) work_.hints.into_cpu_cache = total_ < kBypassCacheFrom;
  }

  void start() {
    starter_ = std::this_thread::get_id();
    ring_.enrol(shared_from_this(), total_ <= kSmallCopy);
    starter_ = std::thread::id();
  }

  std::uint64_t wish() override {
    const std::uint64_t left = total_ - claimed_;
    if (left == 0 || failed_ || work_.stop.stop_requested() || exiting()) return 0;
    if (file_end_ != nullptr) return left + kFileAlignment * (work_.transfers.size() - next_);
    if (!ramps_) return left;
    return std::min(left, kFirstStage + (to_ != nullptr ? claimed_ : left) / kGrowthShare);
  }

  [[nodiscard]] std::uint64_t budget() const noexcept override {
    const Transfer& first = work_.transfers.front();
    return Allocation::of(to_ != nullptr ? first.dst : first.src).staging_budget;
  }

  std::function<void()> claim(const StageRing::Stage& stage) override {
    auto trip = std::make_shared<Trip>(Trip{shared_from_this(), stage});
    for (std::uint64_t used = 0; next_ < work_.transfers.size();) {
      const Transfer& transfer = work_.transfers[next_];
      if (file_end_ != nullptr && transfer.dst.size > kSmallCopy) {
        used += ((transfer.*file_end_).offset + taken_ - used) % kFileAlignment;
      }
      if (used >= stage.bytes.size) break;
      const std::uint64_t size = std::min(stage.bytes.size - used, transfer.dst.size - taken_);
      append(trip->in, {stage.bytes.borrow(used, size), transfer.src.borrow(taken_, size)});
      append(trip->out, {transfer.dst.borrow(taken_, size), stage.bytes.borrow(used, size)});
      used += size;
      claimed_ += size;
      taken_ = (taken_ + size) % transfer.dst.size;
      if (taken_ == 0) ++next_;
    }
    ++pending_;
    return [this, trip] { fill(trip); };
  }

  void dismiss(const Result& error) override {
    settle(error || claimed_ == total_ ? error : detail::cancelled_error());
  }

 private:
  // One stage's way from the source to the destination.
  struct Trip {
    std::shared_ptr<StagedCopy> copy;
    StageRing::Stage stage;
    std::vector<Transfer> in, out;
  };

  void fill(const std::shared_ptr<Trip>& trip) {
    const Done next = [this, trip](const Result& result) { result ? arrive(*trip, result) : drain(trip); };
    if (from_ == nullptr) return on_host(std::move(trip->in), next);
    const auto enqueue = [&] {
      for (const auto& [stage, src] : trip->in) from_->download(stage.address(), src);
    };
    run_on(*from_, enqueue, next, eager());
  }

  void drain(const std::shared_ptr<Trip>& trip) {
    // Pieces from all over the host that lie together on the device cross as one.
    if (to_ != nullptr && !trip->out.empty()) detail::join_neighbours(trip->out);
    const Done next = [this, trip](const Result& result) { arrive(*trip, result); };
    if (to_ == nullptr) return on_host(std::move(trip->out), next);
    const auto enqueue = [&] {
      for (const auto& [dst, stage] : trip->out) to_->upload(dst, stage.address());
    };
    run_on(*to_, enqueue, next, eager());
  }

  // Its caller holds the trip, and so this copy and its devices.
  void arrive(const Trip& trip, const Result& result) {
    ring_.give_back(trip.stage);
    settle(result);
    ring_.serve();
  }

  void on_host(std::vector<Transfer> transfers, const Done& then) {
    if (total_ > kSmallCopy || file_end_ != nullptr || !transfers.front().src.place->addressable) {
      return host_.run({.transfers = std::move(transfers), .hints = work_.hints}, host_.choose({}), then);
    }
    for (const auto& [dst, src] : transfers) std::memcpy(dst.address(), src.address(), dst.size);
    then(std::nullopt);
  }

  // Only the call that started this copy may spin for it, or stages would finish inside one another without
  // end.
  [[nodiscard]] bool eager() const noexcept {
    return total_ <= kSmallCopy && !work_.hints.background && starter_ == std::this_thread::get_id();
  }

  void settle(const Result& result) {
    if (result && !failed_.exchange(true)) error_ = result;
    if (--pending_ == 0) std::exchange(done_, nullptr)(error_);
  }

  const Ends ends_;
  Batch work_;
  detail::Router& host_;
  Done done_;
  StageRing& ring_;
  Queue *const from_, *const to_;
  std::uint64_t total_ = 0;
  Region Transfer::*file_end_ = nullptr;
  bool ramps_ = false;

  // Guarded by the ring's lock.
  std::size_t next_ = 0;
  std::uint64_t taken_ = 0;  // Of transfer next_.
  std::uint64_t claimed_ = 0;

  std::atomic<std::size_t> pending_{1};  // Trips under way, and one until it is dismissed.
  std::atomic<std::thread::id> starter_;
  std::atomic<bool> failed_{false};
  Result error_;  // Written by whoever sets failed_.
};

}  // namespace

void copy_staged(const Ends& ends, Batch work, detail::Router& host, Done done) {
  std::make_shared<StagedCopy>(ends, std::move(work), host, std::move(done))->start();
}

}  // namespace memferry::device
