#include "move/device/stage_ring.hpp"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

namespace memferry::device {
namespace {

constexpr std::uint64_t kUnit = StageRing::kChunk / 64;

// A stage that had to be cut shorter than this is not worth its calls to the driver.
constexpr std::uint64_t kLeastUnits = 256 * KiB / kUnit;

// The longest run of free units, but at most `most`.
Extent free_run(std::uint64_t taken, std::uint64_t most) {
  Extent best;
  for (std::uint64_t at = 0; at < 64 && best.size < most;) {
    const auto run = std::min<std::uint64_t>({64 - at, most, 0U + std::countr_zero(taken >> at)});
    if (run > best.size) best = {at, run};
    at += run + 1;
  }
  return best;
}

}  // namespace

StageRing::StageRing(std::function<Region(std::uint64_t)> pin, std::uint64_t limit)
    : pin_(std::move(pin)), limit_(limit) {}

void StageRing::enrol(std::shared_ptr<Client> client, bool urgent) {
  std::unique_lock lock(mutex_);
  urgent ? clients_.push_front(std::move(client)) : clients_.push_back(std::move(client));
  lock.unlock();
  serve();
}

void StageRing::give_back(const Stage& stage) noexcept {
  const std::lock_guard lock(mutex_);
  chunks_[stage.chunk].taken &= ~stage.units;
  if (--lent_ == 0) refused_ = false;
}

std::optional<StageRing::Stage> StageRing::cut(std::uint64_t wish) {
  const std::uint64_t wanted = round_up(std::min(wish, kChunk), kUnit) / kUnit;
  Extent best;
  std::size_t chunk = 0;
  for (std::size_t i = 0; i < chunks_.size() && best.size < wanted; ++i) {
    const Extent run = free_run(chunks_[i].taken, wanted);
    if (run.size > best.size) std::tie(best, chunk) = std::pair(run, i);
  }
  if (best.size < std::min(wanted, kLeastUnits)) return std::nullopt;
  const std::uint64_t units = ~std::uint64_t{0} >> (64 - best.size) << best.offset;
  chunks_[chunk].taken |= units;
  ++lent_;
  return Stage{chunks_[chunk].bytes.borrow(best.offset * kUnit, best.size * kUnit), chunk, units};
}

bool StageRing::may_grow_for(const Client& client) const noexcept {
  const std::uint64_t most_chunks = std::max<std::uint64_t>(1, std::min(limit_, client.budget()) / kChunk);
  return !growing_ && !refused_ && chunks_.size() < most_chunks;
}

Result StageRing::grow(std::unique_lock<std::mutex>& lock) {
  growing_ = true;
  lock.unlock();
  Result error;
  Region bytes;
  try {
    bytes = pin_(kChunk);
  } catch (const Error& refusal) {
    error = refusal;
  }
  lock.lock();
  growing_ = false;
  if (!error) chunks_.push_back({std::move(bytes)});
  refused_ = error && lent_ != 0;
  return error;
}

void StageRing::serve() noexcept {
  std::unique_lock lock(mutex_);
  while (!clients_.empty()) {
    std::shared_ptr<Client> client = clients_.front();
    std::function<void()> start;
    Result error;
    if (const std::uint64_t wish = client->wish(); wish == 0) {
      // It was stopped while it waited.
    } else if (const std::optional<Stage> stage = cut(wish)) {
      start = client->claim(*stage);
    } else if (!may_grow_for(*client)) {
      return;
    } else {
      client.reset();
      error = grow(lock);
      // With any chunk at all, the copies are only slower.
      if (!error || !chunks_.empty() || clients_.empty()) continue;
      client = clients_.front();
    }
    const bool leaves = !start || client->wish() == 0;
    if (leaves) clients_.pop_front();
    lock.unlock();
    if (leaves) client->dismiss(error);
    if (start) std::exchange(start, nullptr)();
    client.reset();
    lock.lock();
  }
}

bool StageRing::idle() const {
  const std::lock_guard lock(mutex_);
  return lent_ == 0;
}

void StageRing::trim() {
  std::vector<Chunk> unpinned;
  const std::lock_guard lock(mutex_);
  if (lent_ == 0) unpinned.swap(chunks_);
}

}  // namespace memferry::device
