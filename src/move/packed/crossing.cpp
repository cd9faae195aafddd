#include "move/packed/crossing.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "memferry/base/trace.hpp"
#include "move/packed/bytes.hpp"
#include "move/packed/legs.hpp"
#include "move/router.hpp"

namespace memferry::packed {
namespace {

// One leg is prepared, one crosses and two are in the kernel. Chunks that the host only moves go in long
// legs, since a GPU needs thousands at once. The others are bound by the host, and take its memory.
constexpr std::size_t kLegs = 4;
constexpr std::uint64_t kLeastLeg = 1 * MiB, kLegOfReadyChunks = 32 * MiB, kLegOfOthers = 8 * MiB;
constexpr std::uint64_t kMostChunksInALeg = 4096;

class Crossing : public std::enable_shared_from_this<Crossing> {
 public:
  Crossing(Batch work, Plainly plainly, Crossed ended)
      : work_(std::move(work)), plainly_(std::move(plainly)), ended_(std::move(ended)) {
    std::ranges::reverse(work_.transfers);
    const auto& [dst, src] = work_.transfers.front();
    const bool ready = src.place == &packed_place() || dst.place == &packed_place();
    leg_size_ = std::clamp(round_up(detail::bytes_of(work_.transfers) / kLegs, kLeastLeg), kLeastLeg,
                           ready ? kLegOfReadyChunks : kLegOfOthers);
  }

  void start() {
    for (std::size_t i = 0; i < kLegs; ++i) next(nullptr, std::nullopt);
  }

 private:
  // Requires mutex_.
  Transfer take() {
    const auto& [dst, src] = work_.transfers.back();
    // The device's chunks count from the leg's start, and must be the destination's.
    if (const std::uint64_t into = dst.offset % kDefaultChunkSize; into != 0 && is_packed(*dst.place)) {
      return take_bytes(work_.transfers, std::min(kDefaultChunkSize - into, dst.size)).front();
    }
    const std::uint64_t chunk = is_packed(*src.place) ? PackedBytes::of(src).chunk_size() : 1;
    const std::uint64_t size =
        chunk == 1 ? leg_size_
                   : std::min(round_up(leg_size_, chunk), kMostChunksInALeg * chunk) - src.offset % chunk;
    return take_bytes(work_.transfers, std::min(size, src.size)).front();
  }

  void next(const Leg* last, const Result& result) {
    std::unique_lock lock(mutex_);
    if (last != nullptr && result) outcome_.left.push_back(last->transfer);
    if (last != nullptr && !result) {
      plain_ += last->transfer.dst.size;
      crossed_ += last->crossed;
    }
    if (!outcome_.error) outcome_.error = work_.stop.stop_requested() ? detail::cancelled_error() : result;
    shrinks_ = shrinks_ && static_cast<double>(crossed_) <= kShrinks * static_cast<double>(plain_);
    const bool in_vain = !shrinks_ && !work_.hints.compress.value_or(false);
    if (outcome_.error || in_vain || work_.transfers.empty()) {
      if (--legs_ != 0) return;
      lock.unlock();
      outcome_.left.insert(outcome_.left.end(), work_.transfers.rbegin(), work_.transfers.rend());
      if (outcome_.left.empty()) outcome_.error.reset();
      return std::exchange(ended_, nullptr)(std::move(outcome_), shrinks_);
    }
    const auto leg = std::make_shared<Leg>(Leg{take(), nullptr, errand_, work_.hints.threads});
    lock.unlock();
    send(leg);
  }

  void send(const std::shared_ptr<Leg>& leg) {
    const Done arrived = [self = shared_from_this(), leg, began = Clock::now()](const Result& result) {
      if (const auto& [dst, src] = leg->transfer; trace::enabled()) {
        trace::record("copy: 842", src.place->name + " to " + dst.place->name, began, Clock::now(), dst.size);
      }
      self->next(leg.get(), result);
    };
    const Result refusal = attempt([&] {
      const auto& [dst, src] = leg->transfer;
      leg->device = device::device_of(is_device(*dst.place) ? dst : src);
      leg->cross = [this](std::vector<Transfer> transfers, const Done& then) {
        plainly_({.transfers = std::move(transfers), .stop = work_.stop, .hints = work_.hints}, then);
      };
      (is_packed(*src.place)   ? send_packed
       : is_device(*dst.place) ? encode_and_send
                               : receive_encoded)(leg, arrived);
    });
    if (refusal) arrived(refusal);
  }

  const Errand errand_;
  Batch work_;  // Its transfers are those not yet taken, the first at the back, and are guarded by mutex_.
  const Plainly plainly_;
  Crossed ended_;
  std::uint64_t leg_size_ = 0;

  std::mutex mutex_;  // Guards the rest.
  std::size_t legs_ = kLegs;
  std::uint64_t plain_ = 0, crossed_ = 0;
  bool shrinks_ = true;
  Outcome outcome_;
};

}  // namespace

void cross_compressed(Batch work, Plainly plainly, Crossed crossed) {
  std::make_shared<Crossing>(std::move(work), std::move(plainly), std::move(crossed))->start();
}

std::vector<Transfer> take_bytes(std::vector<Transfer>& stack, std::uint64_t most) {
  std::vector<Transfer> taken;
  while (most != 0 && !stack.empty()) {
    auto& [dst, src] = stack.back();
    const std::uint64_t size = std::min(most, dst.size), rest = dst.size - size;
    taken.push_back({dst.borrow(0, size), src.borrow(0, size)});
    stack.back() = {dst.borrow(size, rest), src.borrow(size, rest)};
    if (rest == 0) stack.pop_back();
    most -= size;
  }
  return taken;
}

}  // namespace memferry::packed
