#include "memferry/cache/fetch.hpp"

#include <algorithm>

#include "cache/read_geometry.hpp"
#include "memferry/move/mover.hpp"
#include "memory/pages.hpp"

namespace memferry {

// From this length, the speed of the kernel's read-ahead outweighs what it reads past the end.
constexpr std::uint64_t kReadAheadFrom = 1 * MiB;

Fetch::Fetch(File& file, std::vector<Extent> extents, Route cold)
    : file_(file.shared_from_this()), extents_(std::move(extents)), route_(cold) {
  std::uint64_t end = 0;
  // region() refuses an extent whose end would wrap.
  for (const Extent& extent : extents_) end = std::max(end, file.region(extent).offset + extent.size);
  file.require_size(end);
  if (end > file.mapped().size()) {
    route_ = Route::direct;
  } else if (std::ranges::all_of(extents_, [&](const Extent& extent) { return file.resident(extent); })) {
    route_ = Route::resident;
  }
  if (route_ == Route::direct) {
    read_direct();
    return;
  }
  for (const Extent& extent : extents_) parts_.push_back(file.mapped().subspan(extent.offset, extent.size));
}

void Fetch::read_direct() {
  constexpr std::uint64_t kLine = 64;  // Keeps each part as aligned in memory as it is in the file.
  std::vector<Extent> reads;
  std::vector<std::uint64_t> positions;
  std::uint64_t total = 0;
  for (const Extent& extent : extents_) {
    const bool padded = extent.size >= kPadFrom;
    const std::uint64_t alignment = padded ? std::max(kLine, direct_alignment(*file_)) : kLine;
    reads.push_back(padded ? widened(*file_, extent) : extent);
    positions.push_back(round_up(total, alignment) + reads.back().offset % alignment);
    total = positions.back() + reads.back().size;
  }
  const Buffer buffer("local", total);
  buffer_ = buffer.region().owner;
  std::vector<Transfer> transfers;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    transfers.push_back({buffer.region().slice(positions[i], reads[i].size), file_->region(reads[i])});
    parts_.push_back(
        buffer.span().subspan(positions[i] + extents_[i].offset - reads[i].offset, extents_[i].size));
  }
  ticket_ = Mover::shared().copy(std::move(transfers));
}

bool Fetch::wait_until(Deadline deadline) const {
  if (route_ == Route::direct) return ticket_.wait_until(deadline);
  if (route_ == Route::page_cache) {
    // The short ones are only started, so that they are under way during the long ones.
    for (const Extent& extent : extents_) {
      if (extent.size < kReadAheadFrom) file_->warm(extent);
    }
    for (const Extent& extent : extents_) {
      if (extent.size >= kReadAheadFrom) file_->read_into_page_cache(extent);
    }
  }
  // Mapping the pages here turns what would be SIGBUS in the consumer into an error.
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const int code = parts_[i].empty() ? 0 : populate_for_reading(parts_[i]);
    if (code == 0 || code == EINVAL) continue;
    file_->require_size(extents_[i].end());
    throw Error::system(code == EFAULT ? EIO : code, "cannot read " + file_->name());
  }
  // The last page of a file that was cut short still maps, with zeros.
  if (!extents_.empty()) file_->require_size(std::ranges::max(extents_, {}, &Extent::end).end());
  return true;
}

}  // namespace memferry
