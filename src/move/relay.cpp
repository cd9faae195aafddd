#include "move/relay.hpp"

#include <algorithm>

#include "memferry/base/size.hpp"
#include "memferry/memory/buffer.hpp"
#include "move/device/backend.hpp"

namespace memferry::detail {
namespace {

constexpr std::uint64_t kStageSize = 4 * MiB;
constexpr std::uint64_t kStages = 4;

class Relay : public std::enable_shared_from_this<Relay> {
 public:
  Relay(Router& router, Batch work, EngineSet allowed, Done done)
      : router_(router), work_(std::move(work)), allowed_(allowed), done_(std::move(done)) {}

  void start() {
    std::uint64_t total = 0;
    for (const Transfer& transfer : work_.transfers) total += transfer.dst.size;
    // Overlapping ends go one stage at a time, away from the bytes not yet read.
    const bool overlaps = work_.operation == Operation::move;
    backwards_ = overlaps && position_of(work_.transfers[0].dst) > position_of(work_.transfers[0].src);
    const Transfer& first = work_.transfers[0];
    const bool on_one_device = overlaps && is_device(*first.dst.place);
    const std::uint64_t stage_size = on_one_device ? kStages * kStageSize : kStageSize;
    std::vector<Buffer> stages(overlaps ? 1 : std::min(kStages, (total + kStageSize - 1) / kStageSize));
    for (Buffer& stage : stages) {
      stage = on_one_device ? device::device_of(first.dst)->allocate(std::min(total, stage_size))
                            : Buffer(host_place(), std::min(total, stage_size));
      if (work_.operation == Operation::fill) std::ranges::fill(stage.span(), work_.fill);
    }
    busy_stages_ = stages.size();
    for (const Buffer& stage : stages) carry(stage);
  }

 private:
  struct Hops {
    std::vector<Transfer> in, out;
  };

  // Takes as much of the work as `stage` holds. Requires mutex_.
  Hops take(const Region& stage) {
    Hops hops;
    for (std::uint64_t used = 0; !error_ && used < stage.size && next_ < work_.transfers.size();) {
      const Transfer& transfer = work_.transfers[next_];
      const std::uint64_t size = std::min(stage.size - used, transfer.dst.size - taken_);
      const std::uint64_t at = backwards_ ? transfer.dst.size - taken_ - size : taken_;
      if (work_.operation != Operation::fill) {
        hops.in.push_back({stage.borrow(used, size), transfer.src.borrow(at, size)});
      }
      hops.out.push_back({transfer.dst.borrow(at, size), stage.borrow(used, size)});
      used += size;
      taken_ = (taken_ + size) % transfer.dst.size;
      if (taken_ == 0) ++next_;
    }
    return hops;
  }

  void carry(const Buffer& stage, const Result& last = std::nullopt) {
    std::unique_lock lock(mutex_);
    if (!error_) error_ = last;
    Hops hops = take(stage.region());
    const bool all_done = hops.out.empty() && --busy_stages_ == 0;
    lock.unlock();
    if (all_done) done_(error_);
    if (hops.out.empty()) return;
    const Done again = [self = shared_from_this(), stage](const Result& result) {
      self->carry(stage, result);
    };
    hop(std::move(hops.in), [this, out = std::move(hops.out), again](const Result& result) {
      result ? again(result) : hop(out, again);
    });
  }

  void hop(std::vector<Transfer> transfers, const Done& then) {
    router_.run({.transfers = std::move(transfers), .stop = work_.stop, .hints = work_.hints}, allowed_,
                then);
  }

  Router& router_;
  const Batch work_;
  const EngineSet allowed_;
  const Done done_;
  bool backwards_ = false;

  std::mutex mutex_;  // Guards the rest.
  std::size_t next_ = 0;
  std::uint64_t taken_ = 0;  // Of transfer next_.
  std::size_t busy_stages_ = 0;
  Result error_;
};

}  // namespace

void relay(Router& router, Batch work, EngineSet allowed, const Done& done) {
  std::make_shared<Relay>(router, std::move(work), allowed, done)->start();
}

std::uint64_t position_of(const Region& region) noexcept {
  return region.place->addressable ? reinterpret_cast<std::uintptr_t>(region.address()) : region.offset;
}

}  // namespace memferry::detail
