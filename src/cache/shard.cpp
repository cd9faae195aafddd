#include "cache/shard.hpp"

#include "memferry/topology/machine.hpp"

namespace memferry::detail {
namespace {

// Accesses of a range within this time are a prefetch and its uses.
constexpr auto kOneNeed = std::chrono::milliseconds(100);

Key whole_space_of(const Key& key) noexcept { return {key.space, 0, UINT64_MAX}; }

}  // namespace

void Shard::guess_next_time(const Key& key, Block& block) {
  if (key.space == Key::kAddresses) lookaside_.remember(key.begin, block, eviction_.count());
}

Pin Shard::find(const Key& key) {
  const std::lock_guard lock(mutex_);
  Block* block = index_.containing(key);
  if (block == nullptr) return {};
  guess_next_time(key, *block);
  block->references().count_hit();
  return block->retain();
}

bool Shard::has(const Key& key) {
  const std::lock_guard lock(mutex_);
  return index_.containing(key) != nullptr;
}

Shard::Pace& Shard::pace_from(const Place& from) {
  if (const auto known = paces_.find(&from); known != paces_.end()) return known->second;
  Pace pace{mover().advise(place_, from)};
  // Where loads from the source would stall, the copy is not in question, and engines set their own pace.
  if ((pace.advice.prefetch || options().copy) && from.addressable && place_.addressable) {
    pace.pacer.emplace(pace.advice, Pacer::Limits{!options().copy, Machine::current().threads(), true});
  }
  return paces_.emplace(&from, std::move(pace)).first->second;
}

Shard::Decision Shard::decide(const Place& from, const Key& key) {
  const std::lock_guard lock(mutex_);
  Pace& pace = pace_from(from);
  if (!pace.pacer) {
    if (pace.advice.prefetch || options().copy) return {0};
    ++stats_.stood_back;
    return {};
  }
  // What would have been a hit is no progress, or standing back would look the faster for its repeats.
  const Deadline now = Clock::now();
  const auto passed_over = passed_over_.when(key);
  // A range that is wanted again later pays for its copy then, which no trial could show.
  if (passed_over && now - *passed_over > kOneNeed)
    return {pace.pacer->threads().value_or(pace.advice.copy_threads)};
  if (!passed_over) {
    pace.pacer->observe(key.size(), now);
    if (pace.pacer->threads()) return {pace.pacer->threads()};
    passed_over_.add(key, now, room());
  }
  ++stats_.stood_back;
  return {std::nullopt, true};
}

std::string Shard::explain(const Place& from) {
  const std::lock_guard lock(mutex_);
  const Pace& pace = pace_from(from);
  const bool copies = pace.pacer ? pace.pacer->threads().has_value() : pace.advice.prefetch || options().copy;
  const std::string finding = pace.pacer ? pace.pacer->finding() : "";
  return (copies ? "copy from " + from.name + " to " + place_.name : "read in place") + ": " +
         (options().copy ? "the cache was made to copy always" : pace.advice.why) +
         (finding.empty() ? "" : "; " + finding);
}

std::uint64_t Shard::room() const noexcept {
  const std::uint64_t free = commons_->capacity - commons_->taken.load(std::memory_order_relaxed);
  return &place_ == &host_place() ? held() + free : std::min(held() + free, place_.capacity);
}

bool Shard::take(std::uint64_t bytes) noexcept {
  if (held() + bytes > room()) return false;
  std::uint64_t taken = commons_->taken.load(std::memory_order_relaxed);
  do {
    if (bytes > commons_->capacity - taken) return false;
  } while (!commons_->taken.compare_exchange_weak(taken, taken + bytes, std::memory_order_relaxed));
  held_.fetch_add(bytes, std::memory_order_relaxed);
  return true;
}

void Shard::give_back(std::uint64_t bytes) noexcept {
  held_.fetch_sub(bytes, std::memory_order_relaxed);
  commons_->taken.fetch_sub(bytes, std::memory_order_relaxed);
}

Pin Shard::unlist(Block& block) noexcept {
  block.references().hide();
  index_.erase(block.contents().key, &block);
  eviction_.remove(block);
  return block.adopt();
}

bool Shard::evict_one(std::vector<Pin>& victims) {
  victims.reserve(std::bit_ceil(victims.size() + 1));
  Block* victim = eviction_.choose_victim();
  if (victim == nullptr) return false;
  victims.push_back(unlist(*victim));
  // Its room is wanted now, and its memory goes as soon as the lock does.
  victim->standing().charged = false;
  give_back(victim->contents().charge);
  ++stats_.evictions;
  return true;
}

bool Shard::take_evicting(std::uint64_t bytes, std::vector<Pin>& victims) {
  // Evicting would be in vain if the blocks in use leave too little.
  if (!eviction_.could_free(held() + bytes - std::min(held() + bytes, room()))) return false;
  while (!take(bytes)) {
    if (!evict_one(victims)) return false;
  }
  return true;
}

void Shard::grow(Block& block, std::uint64_t charge) {
  std::vector<Pin> victims;
  const std::lock_guard lock(mutex_);
  if (charge <= block.contents().charge) return;
  if (!take_evicting(charge - block.contents().charge, victims)) {
    throw Error(ErrorKind::out_of_memory, "it takes over " + format_size(block.contents().charge) +
                                              " packed, and the cache has no more room");
  }
  eviction_.recharge(block, charge);
}

void Shard::shrink(Block& block, std::uint64_t charge) noexcept {
  const std::lock_guard lock(mutex_);
  if (charge >= block.contents().charge) return;
  give_back(block.contents().charge - charge);
  eviction_.recharge(block, charge);
}

Shard::Admission Shard::add(const Block::Contents& contents, const Region& read, Pin& added) {
  std::vector<Pin> victims;
  const std::lock_guard lock(mutex_);
  if (index_.containing(contents.key) != nullptr) return Admission::already_there;
  if (!take_evicting(contents.charge, victims)) return Admission::no_room;
  if (unused_.empty()) {
    unused_.reserve(std::bit_ceil(blocks_.size() + 1));
    const std::size_t column = blocks_.size() % Count::kStride;
    if (column == 0) reference_tables_.emplace_back();
    unused_.push_back(&blocks_.emplace_back(&reference_tables_.back().words[column]));
  }
  Block& block = *unused_.back();
  block.open(contents, read);
  unused_.pop_back();
  eviction_.add(block, room());
  // A block that the new one contains is of no more use.
  for (Block* other : index_.insert(contents.key, &block)) {
    if (other->hide_if_unused()) victims.push_back(unlist(*other));
  }
  guess_next_time(contents.key, block);
  ++stats_.misses;
  added = block.adopt();
  return Admission::added;
}

void Shard::shed(std::uint64_t bytes) {
  std::vector<Pin> victims;
  const std::lock_guard lock(mutex_);
  for (const std::uint64_t before = held(); before - held() < bytes && evict_one(victims);) {
  }
}

// The blocks stay listed until their copies end, so that another thread which invalidates them waits too.
template <class Choose, class Stop>
void Shard::withdraw(Choose choose, Stop stop) {
  std::vector<Pin> chosen, unlisted;
  std::unique_lock lock(mutex_);
  const std::vector<Block*> blocks = choose();
  chosen.reserve(blocks.size());
  unlisted.reserve(blocks.size());
  for (Block* block : blocks) {
    block->references().hide();
    index_.retire(block->contents().key, block);
    chosen.push_back(block->retain());
  }
  lock.unlock();
  for (const Pin& block : chosen) stop(*block);
  for (const Pin& block : chosen) block->settle(kNever);
  lock.lock();
  for (auto block = chosen.rbegin(); block != chosen.rend(); ++block) {
    if ((*block)->standing().listed) unlisted.push_back(unlist(**block));
  }
}

void Shard::invalidate(const std::vector<Key>& keys) {
  const auto choose = [&] {
    if (keys.empty()) {
      eviction_.forget_history();
      passed_over_ = {};
      return eviction_.blocks();
    }
    std::vector<Block*> blocks;
    for (const Key& key : keys) std::ranges::copy(index_.overlapping(key), std::back_inserter(blocks));
    return blocks;
  };
  withdraw(choose, std::mem_fn(&Block::drop));
}

void Shard::discard(Block& block) {
  false_hits_.fetch_add(1, std::memory_order_relaxed);
  const auto choose = [&] {
    std::vector<Block*> blocks;
    if (block.contents().version) blocks = index_.overlapping(whole_space_of(block.contents().key));
    std::erase_if(blocks, [&](const Block* other) {
      return other == &block || other->contents().version != block.contents().version;
    });
    if (block.standing().listed) blocks.push_back(&block);
    return blocks;
  };
  withdraw(choose, std::mem_fn(&Block::drop));
}

void Shard::close() {
  withdraw([&] { return eviction_.blocks(); }, std::mem_fn(&Block::drop_if_copying));
}

void Shard::flush() {
  std::vector<Pin> unlisted;
  const std::lock_guard lock(mutex_);
  unlisted.reserve(eviction_.count());
  for (Block* block : eviction_.blocks()) {
    if (block->hide_if_unused()) unlisted.push_back(unlist(*block));
  }
}

void Shard::end_copy(Block& block, std::optional<Error> error) noexcept {
  Pin unlisted;
  const std::lock_guard lock(mutex_);
  if (block.publish(error)) stats_.bytes_copied += block.contents().key.size();
  if (!error) return;
  ++(error->kind() == ErrorKind::out_of_memory ? stats_.no_room : stats_.failed);
  // The next access may have better luck.
  if (block.standing().listed) unlisted = unlist(block);
}

void Shard::reuse(Block& block, std::uint64_t charge) noexcept {
  const std::lock_guard lock(mutex_);
  stats_.hits += block.references().take_hits();
  if (block.standing().charged) give_back(charge);
  unused_.push_back(&block);
}

void Shard::add_to(CacheStats& stats) {
  const std::lock_guard lock(mutex_);
  stats.hits += stats_.hits - false_hits_;
  for (const Block& block : blocks_) stats.hits += block.hits();
  stats.misses += stats_.misses;
  stats.stood_back += stats_.stood_back;
  stats.no_room += stats_.no_room + no_room_;
  stats.late += late_;
  stats.failed += stats_.failed;
  stats.evictions += stats_.evictions;
  stats.blocks += eviction_.count();
  stats.bytes_held += held();
  stats.bytes_copied += stats_.bytes_copied;
}

}  // namespace memferry::detail
