#include "memferry/cache/entry.hpp"

#include "cache/shard.hpp"

namespace memferry {

const std::byte* detail::Unpacked::bytes_of(const Region& copy, Mover& mover) {
  std::unique_lock lock(mutex_);
  if (plain_.size() != 0) return plain_.data();
  lock.unlock();
  const Buffer plain("local", copy.size);
  mover.copy(plain.region(), copy).wait();
  lock.lock();
  if (plain_.size() == 0) plain_ = plain;
  return plain_.data();
}

bool Entry::prepare(Deadline deadline) const {
  if (!block_ || block_->ready()) return true;
  block_->note_wanted();
  return block_->settle(deadline);
}

bool Entry::done() const noexcept { return !block_ || block_->ready() || block_->ended(); }

const std::byte* Entry::visible_bytes_slowly(Deadline deadline) const {
  if (!block_ && origin_ == nullptr) return nullptr;
  if (deadline != Deadline{}) prepare(deadline);
  if (block_ && block_->ready()) {
    if (block_->bytes() != nullptr) return block_->bytes() + offset_;
    if (origin_ != nullptr && origin_->unpacked) {
      const Region copy = block_->memory().borrow(block_->contents().lead + offset_, size_);
      return origin_->unpacked->bytes_of(copy, block_->contents().shard->mover());
    }
    throw Error::invalid("the CPU cannot see the copy at " + place().name + "; use wait_for_copy()");
  }
  if (block_) block_->note_wanted();
  if (origin_ == nullptr) return reinterpret_cast<const std::byte*>(block_.address() + offset_);
  // A load past the end of a file that was cut short would be SIGBUS.
  if (origin_->file) origin_->file->require_size(origin_->end_in_file);
  if (origin_->visible != nullptr) return origin_->visible;
  throw Error(ErrorKind::unavailable, "the CPU cannot see the source at " + origin_->place->name + ", and " +
                                          (done() ? std::string("there is no copy: ") +
                                                        why_not_copied().value_or(Error::invalid("")).what()
                                                  : "the copy is not ready; wait for it"));
}

std::optional<Region> Entry::copy() const {
  if (!block_) return std::nullopt;
  block_->note_wanted();
  if (!block_->ready()) return std::nullopt;
  Region region = block_->memory().borrow(block_->contents().lead + offset_, size_);
  region.writable = false;
  // Without the origin, which would hold a file open for as long as the copy is kept.
  const auto holder = std::make_shared<Entry>(*this);
  holder->origin_ = nullptr;
  region.owner = holder;
  return region;
}

Region Entry::wait_for_copy() const {
  prepare();
  if (auto region = copy()) return *std::move(region);
  // An invalidated block can be seen a moment before its end is.
  if (block_) block_->settle(kNever);
  throw why_not_copied().value_or(Error::invalid("an entry of no bytes has no copy"));
}

const Place& Entry::place() const {
  if (block_ && block_->ready()) return *block_->memory().place;
  if (origin_ != nullptr) return *origin_->place;
  return block_ ? *block_->contents().source_place : host_place();
}

std::optional<Error> Entry::why_not_copied() const {
  if (!block_) return origin_ != nullptr ? origin_->why_no_block : std::nullopt;
  if (!block_->ended() || block_->ready()) return std::nullopt;
  return block_->why_dropped();
}

}  // namespace memferry
