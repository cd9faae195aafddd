#include "cache/eviction.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace memferry::detail {
namespace {

// A prefetch and its use are two accesses of one need, so only a third shows reuse.
constexpr std::uint64_t kHitsThatShowReuse = 2;

// How long probation stays enlarged, in times that the whole cache could have been replaced.
constexpr std::uint64_t kTurnoversOfMemory = 32;

constexpr std::size_t kLeastGhosts = 1024, kGhostsPerBlock = 4, kLooksForUnproven = 256, kLooksPerMiss = 256;

std::uint64_t hash_of(const Key& key) noexcept {
  std::uint64_t hash = 0;
  for (const std::uint64_t word : {key.space.first, key.space.second, key.begin, key.end}) {
    hash = (std::rotl(hash, 29) ^ word) * 0x9E3779B97F4A7C15;
  }
  return hash;
}

}  // namespace

// Probation must hold the new block and those in use, or each new one would push a kept one out.
std::uint64_t Eviction::room_to_keep(std::uint64_t bytes, std::uint64_t room) const noexcept {
  return room - std::min(room, std::max(room / 10, busy_bytes_ + bytes));
}

bool Eviction::has_room_to_keep(std::uint64_t bytes, std::uint64_t room) const noexcept {
  return kept_bytes_ + bytes <= room_to_keep(bytes, room);
}

void Eviction::add(Block& block, std::uint64_t room) {
  // The looking must keep up with the new blocks, or old hits would pass for recent ones.
  if (spare_oldest_kept()) spare_oldest_kept();
  ++now_;
  if (now_ - busy_at_ > kTurnoversOfMemory * count()) {
    busy_bytes_ /= 2;
    busy_at_ = now_;
  }
  const std::uint64_t bytes = block.contents().charge;
  most_kept_bytes_ = room_to_keep(bytes, room);
  block.standing() = {true, false, true, probation_.insert(probation_.end(), &block), now_, 0};
  const auto ghost = ghosts_.find(hash_of(block.contents().key));
  const bool earned =
      ghost != ghosts_.end() && bytes <= most_kept_bytes_ && some_kept_idle_since(ghost->second);
  if (earned || has_room_to_keep(bytes, room)) keep(block);
}

void Eviction::keep(Block& block) noexcept {
  Block::Standing& standing = block.standing();
  standing.kept = true;
  standing.seen_at = now_;
  standing.seen_hits = block.hits();
  kept_.splice(kept_.end(), probation_, standing.position);
  kept_bytes_ += block.contents().charge;
  for (std::size_t spared = 0; kept_bytes_ > most_kept_bytes_;) {
    if (spared++ < kept_.size() && spare_oldest_kept()) continue;
    Block& oldest = *kept_.front();
    oldest.standing().kept = false;
    kept_bytes_ -= oldest.contents().charge;
    probation_.splice(probation_.begin(), kept_, kept_.begin());
  }
}

void Eviction::remove(Block& block) noexcept {
  Block::Standing& standing = block.standing();
  (standing.kept ? kept_ : probation_).erase(standing.position);
  if (standing.kept) kept_bytes_ -= block.contents().charge;
  standing.listed = false;
}

void Eviction::recharge(Block& block, std::uint64_t charge) noexcept {
  if (block.standing().listed && block.standing().kept) kept_bytes_ += charge - block.contents().charge;
  block.recharge(charge);
}

bool Eviction::spare_oldest_kept() noexcept {
  if (kept_.empty()) return false;
  Block& oldest = *kept_.front();
  Block::Standing& standing = oldest.standing();
  if (const std::uint64_t hits = oldest.hits(); std::exchange(standing.seen_hits, hits) == hits) return false;
  standing.seen_at = now_;
  kept_.splice(kept_.end(), kept_, kept_.begin());
  return true;
}

bool Eviction::some_kept_idle_since(std::uint64_t time) noexcept {
  while (!kept_.empty() && kept_.front()->standing().seen_at < time) {
    if (!spare_oldest_kept()) return true;
  }
  return false;
}

Block* Eviction::choose_victim() {
  for (std::size_t looks = probation_.size(); looks > 0 && !probation_.empty(); --looks) {
    Block& oldest = *probation_.front();
    const Block::Standing& standing = oldest.standing();
    const bool reused = oldest.hits() - standing.seen_hits >= kHitsThatShowReuse;
    if (reused && oldest.contents().charge <= most_kept_bytes_ && some_kept_idle_since(standing.seen_at)) {
      keep(oldest);
      ++looks;
    } else if (oldest.hide_if_unused()) {
      remember(oldest.contents().key, standing.seen_at);
      return &oldest;
    } else {
      probation_.splice(probation_.end(), probation_, probation_.begin());
    }
  }
  busy_bytes_ = 0;
  busy_at_ = now_;
  for (const Block* block : probation_) busy_bytes_ += block->contents().charge;
  // One that has not shown reuse is probably of the scan that needs the room, and the newest of those would
  // be wanted last by a loop.
  std::size_t tries = kLooksForUnproven;
  for (auto block = kept_.rbegin(); block != kept_.rend() && tries-- > 0; ++block) {
    if ((*block)->hits() < kHitsThatShowReuse && (*block)->hide_if_unused()) return *block;
  }
  for (std::size_t spared = 0; spared < kept_.size() && spare_oldest_kept();) ++spared;
  for (std::size_t looks = kept_.size(); looks > 0; --looks) {
    if (kept_.front()->hide_if_unused()) return kept_.front();
    kept_.front()->standing().seen_at = now_;
    kept_.splice(kept_.end(), kept_, kept_.begin());
  }
  return nullptr;
}

bool Eviction::could_free(std::uint64_t bytes) noexcept {
  looks_left_ = std::min(looks_left_, 4 * count()) + kLooksPerMiss;
  std::uint64_t unused = 0;
  for (const auto* blocks : {&probation_, &kept_}) {
    for (auto block = blocks->begin(); block != blocks->end() && unused < bytes; ++block) {
      if (looks_left_ == 0) return false;
      --looks_left_;
      if (!(*block)->in_use()) unused += (*block)->contents().charge;
    }
  }
  return unused >= bytes;
}

void Eviction::remember(const Key& key, std::uint64_t asked_at) {
  const auto [ghost, fresh] = ghosts_.insert_or_assign(hash_of(key), asked_at);
  if (fresh) ghost_order_.push_back(ghost->first);
  for (; ghosts_.size() > std::max(kLeastGhosts, kGhostsPerBlock * count()); ghost_order_.pop_front()) {
    ghosts_.erase(ghost_order_.front());
  }
}

void Eviction::forget_history() noexcept {
  ghosts_.clear();
  ghost_order_.clear();
}

std::vector<Block*> Eviction::blocks() const {
  std::vector<Block*> all(kept_.begin(), kept_.end());
  all.insert(all.end(), probation_.begin(), probation_.end());
  return all;
}

}  // namespace memferry::detail
