#include "cache/block.hpp"

#include <utility>

#include "cache/shard.hpp"
#include "memory/pages.hpp"
#include "move/packed/store.hpp"

namespace memferry::detail {
namespace {

// A thread that has not started its copy by then has lost its core, or is stuck in the allocator.
// Faulting in memory, even slowly, takes under 4 ns a byte.
Clock::duration patience_for(std::uint64_t bytes) {
  return std::chrono::milliseconds(20) + std::chrono::nanoseconds(4 * bytes);
}

// Faulting up to here costs the caller less than handing it to another thread costs the copy.
constexpr std::uint64_t kPrefaultInline = kHugePage;

Buffer allocate(const CacheOptions& options, const Place& place, std::uint64_t size) {
  if (!options.allocator)
    return {place, size, {.prefault = size <= kPrefaultInline || options.copier != nullptr}};
  Buffer buffer = options.allocator(place, size);
  if (buffer.size() < size || !buffer.region().writable) {
    throw Error::invalid("the cache's allocator was asked for " + std::to_string(size) +
                         " writable bytes and gave " +
                         std::to_string(buffer.region().writable ? buffer.size() : 0));
  }
  return buffer;
}

Error policy_failed() { return Error::invalid("a policy of the cache threw an exception"); }

}  // namespace

void Block::open(Contents contents, Region read) {
  life_ = std::make_unique<Life>(std::move(contents), std::move(read));
  const Key& key = life_->contents.key;
  const bool in_memory = key.space == Key::kAddresses;
  address.store(key.begin, std::memory_order_relaxed);
  addresses[0].store(in_memory ? key.size() : 0, std::memory_order_relaxed);
  addresses[1].store(in_memory && life_->contents.owner ? key.size() : 0, std::memory_order_relaxed);
  forks = fork_count();
  ready_bytes.store(nullptr, std::memory_order_relaxed);
  phase_.store(Phase::starting, std::memory_order_relaxed);
  references_.open();
}

bool Block::leave_start(Phase next) noexcept {
  Phase expected = Phase::starting;
  return phase_.compare_exchange_strong(expected, next);
}

bool Block::packs() const noexcept { return contents().shard->packs(); }

void Block::start() {
  Life& life = *life_;
  Shard& shard = *life.contents.shard;
  Buffer buffer;
  try {
    const auto allowance = [this, &shard](std::uint64_t bytes) { shard.grow(*this, bytes); };
    buffer = packs() ? packed::Store::buffer(life.contents.memory, allowance)
                     : allocate(shard.options(), shard.place(), life.contents.memory);
  } catch (const Error& error) {
    if (leave_start(Phase::dropped)) end(error);
    if (error.kind() == ErrorKind::out_of_memory || !shard.options().allocator) return;
    throw;
  } catch (...) {
    if (leave_start(Phase::dropped)) end(policy_failed());
    throw;
  }
  if (!leave_start(Phase::copying)) return;
  life.buffer = std::move(buffer);
  bytes_ = life.buffer.data() == nullptr ? nullptr : life.buffer.data() + life.contents.lead;
  try {
    life.ticket = begin_copy();
  } catch (const Error& error) {
    end(error);
    if (!shard.options().copier) return;
    throw;
  } catch (...) {
    end(policy_failed());
    throw;
  }
  // Of this thread and one that drops the block now, at least one sees the other and cancels.
  life.has_ticket = true;
  if (phase_ == Phase::dropped) cancel_tickets();
  // It needs no reference, since the block stays listed until it has ended.
  life.ticket.on_done([this](const std::optional<Error>& error) { end(error); });
}

Ticket Block::begin_copy() {
  Life& life = *life_;
  const CacheOptions& options = life.contents.shard->options();
  const Region dst = life.buffer.region().slice(life.contents.read_at, life.read.size);
  if (options.copier) return options.copier(dst, life.read);
  Mover& mover = life.contents.shard->mover();
  CopyOptions copying{.hints = life.contents.hints};
  const bool fresh =
      dst.size > kPrefaultInline && dst.place->addressable && !page_in_memory(dst.address() + dst.size - 1);
  if (!fresh) return mover.copy(dst, life.read, copying);
  life.faulting = mover.prefault(dst, copying);
  copying.after = &life.faulting;
  return mover.copy(dst, life.read, copying);
}

void Block::end(std::optional<Error> error) noexcept {
  Life& life = *life_;
  if (const File* file = File::of(life.read);
      !error && file != nullptr && file->version() != life.contents.version) {
    error = Error(ErrorKind::io, file->name() + " changed while it was being copied");
  }
  life.read = {};
  if (packs()) {
    // An entry may hold this block for long, and part of a copy is of no use to it.
    if (error) life.buffer = {};
    life.contents.shard->shrink(*this, error ? 0 : packed::Store::of(life.buffer.region()).memory());
  }
  life.contents.shard->end_copy(*this, std::move(error));
}

bool Block::publish(std::optional<Error>& error) noexcept {
  // A block that is about to be dropped is hidden first, under this same lock.
  if (!error && references_.findable()) ready_bytes.store(bytes_, std::memory_order_release);
  Phase expected = Phase::copying;
  const bool wanted = phase_.compare_exchange_strong(expected, error ? Phase::dropped : Phase::ready);
  if (error && !wanted && error->kind() == ErrorKind::cancelled) error.reset();
  life_->error = error;
  life_->ended.set();
  return wanted && !error;
}

void Block::cancel_tickets() noexcept {
  life_->faulting.cancel();
  life_->ticket.cancel();
}

void Block::stop_copy(Phase before) noexcept {
  if (before == Phase::starting) end(Error(ErrorKind::cancelled, ""));
  if (before == Phase::copying && life_->has_ticket) cancel_tickets();
}

void Block::drop() noexcept {
  ready_bytes.store(nullptr, std::memory_order_release);
  stop_copy(phase_.exchange(Phase::dropped));
}

void Block::drop_if_copying() noexcept {
  Phase before = phase_;
  while (before != Phase::ready && !phase_.compare_exchange_weak(before, Phase::dropped)) {
  }
  stop_copy(before);
}

bool Block::settle(Deadline deadline) {
  if (inherited()) return true;
  if (phase_ == Phase::starting) {
    const Deadline patience_ends = life_->opened + patience_for(contents().memory);
    // Only once, since each try takes the block's memory again.
    if (deadline > patience_ends && !life_->ended.wait(patience_ends) && phase_ == Phase::starting &&
        !life_->rescued.exchange(true)) {
      try {
        start();
      } catch (const std::exception&) {
        // The block has ended, or another thread is copying it, and a waiter asked only for bytes.
      }
    }
  }
  return life_->ended.wait(deadline);
}

Error Block::why_dropped() const {
  if (inherited())
    return {ErrorKind::cancelled, "this entry was made before a fork; access its source again"};
  return life_->error.value_or(
      Error(ErrorKind::cancelled, "its range was invalidated, or its cache closed, before it was read"));
}

void Block::note_wanted() noexcept {
  if (!ended() && phase_ != Phase::ready && !life_->late.exchange(true)) life_->contents.shard->count_late();
}

void Pin::emptied(BlockHead& head, const Count::Word& count) noexcept {
  auto& block = static_cast<Block&>(head);
  Count::Word& trunk = block.references_.trunk();
  if (&count == &trunk || trunk.fetch_sub(1, std::memory_order_acq_rel) == 1) block.close();
}

void Block::close() noexcept {
  if (inherited()) return;
  // The shard may go with its last block.
  const std::shared_ptr<Shard> shard = life_->contents.shard;
  const std::uint64_t charge = life_->contents.charge;
  life_.reset();
  shard->reuse(*this, charge);
}

}  // namespace memferry::detail
