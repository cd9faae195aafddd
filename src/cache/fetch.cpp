#include "memferry/cache/detail/fetch.hpp"

#include <algorithm>
#include <numeric>

#include "cache/read_geometry.hpp"
#include "memferry/move/mover.hpp"
#include "memory/pages.hpp"

namespace memferry::detail {

// From this length, the speed of the kernel's read-ahead outweighs what it reads past the end.
constexpr std::uint64_t kReadAheadFrom = 1 * MiB;

void require_visible(const Place& place) {
  if (place.addressable) return;
  throw Error::invalid("a query cannot use a cache at " + place.name +
                       ", which the CPU cannot see; make the cache at a place such as \"fast\"");
}

Fetch::Fetch(File& file, std::vector<Extent> extents, Route cold)
    : file_(file.shared_from_this()), extents_(std::move(extents)), cold_(cold), parts_(extents_.size()) {
  require_extents();
  std::vector<std::size_t> all(extents_.size());
  std::iota(all.begin(), all.end(), 0);
  ticket_ = start(all);
}

Fetch::Fetch(File& file, std::vector<Extent> extents, Route cold, Cache& cache, std::span<const Block> blocks)
    : file_(file.shared_from_this()), extents_(std::move(extents)), cold_(cold), parts_(extents_.size()) {
  require_extents();
  require_visible(cache.place());
  const auto holds = [&](const Block& block, const Extent& extent) {
    return block.range.offset <= extent.offset &&
           extent.end() <= file.region(block.range).offset + block.range.size;
  };
  if (!std::ranges::equal(blocks, extents_, holds))
    throw Error::invalid("each extent needs a block around it");
  std::vector<std::size_t> refused;
  for (std::size_t i = 0; i < extents_.size(); ++i) {
    const Region source = file.region(blocks[i].range);
    std::optional<Entry> entry = blocks[i].may_add ? cache.access(source) : cache.peek(source);
    if (!entry || (entry->done() && !entry->copy())) {
      refused.push_back(i);
    } else {
      parts_[i].route = Route::cache;
      asked_.push_back({i, extents_[i].offset - blocks[i].range.offset, *std::move(entry)});
    }
  }
  ticket_ = start(refused);
}

void Fetch::require_extents() const {
  if (cold_ != Route::direct && cold_ != Route::page_cache) {
    throw Error::invalid("cold bytes come directly or through the page cache");
  }
  std::uint64_t end = 0;
  // region() refuses an extent whose end would wrap.
  for (const Extent& extent : extents_) end = std::max(end, file_->region(extent).offset + extent.size);
  file_->require_size(end);
}

Ticket Fetch::start(const std::vector<std::size_t>& which) {
  const auto mapped = [&](std::size_t i) { return extents_[i].end() <= file_->mapped().size(); };
  const auto resident = [&](std::size_t i) { return file_->resident(extents_[i]); };
  if (!std::ranges::all_of(which, mapped)) return read_direct(which);
  const Route route = std::ranges::all_of(which, resident) ? Route::resident : cold_;
  if (route == Route::direct) return read_direct(which);
  for (const std::size_t i : which) {
    parts_[i] = {route, file_->mapped().subspan(extents_[i].offset, extents_[i].size),
                 file_->mapping_owner()};
  }
  return {};
}

Ticket Fetch::read_direct(const std::vector<std::size_t>& which) {
  constexpr std::uint64_t kLine = 64;  // Keeps each part as aligned in memory as it is in the file.
  std::vector<Extent> reads;
  std::vector<std::uint64_t> positions;
  std::uint64_t total = 0;
  for (const std::size_t i : which) {
    const bool padded = extents_[i].size >= kPadFrom;
    const std::uint64_t alignment = padded ? std::max(kLine, direct_alignment(*file_)) : kLine;
    reads.push_back(padded ? widened(*file_, extents_[i]) : extents_[i]);
    positions.push_back(round_up(total, alignment) + reads.back().offset % alignment);
    total = positions.back() + reads.back().size;
  }
  const Buffer buffer("local", total);
  std::vector<Transfer> transfers;
  for (std::size_t n = 0; n < which.size(); ++n) {
    const Extent& extent = extents_[which[n]];
    transfers.push_back({buffer.region().slice(positions[n], reads[n].size), file_->region(reads[n])});
    const auto bytes = buffer.span().subspan(positions[n] + extent.offset - reads[n].offset, extent.size);
    parts_[which[n]] = {Route::direct, bytes, buffer.region().owner};
  }
  return Mover::shared().copy(std::move(transfers));
}

bool Fetch::done() const noexcept {
  return ticket_.done() && std::ranges::all_of(asked_, [](const Asked& asked) { return asked.entry.done(); });
}

bool Fetch::wait(Deadline deadline) {
  for (const Asked& asked : asked_) {
    if (!asked.entry.prepare(deadline)) return false;
  }
  if (!copies_taken_) take_copies();
  if (!ticket_.wait(deadline) || !second_try_.wait(deadline)) return false;
  map_pages();
  return true;
}

// An entry with no copy would give the cold mapping, which is slow and may end in SIGBUS.
void Fetch::take_copies() {
  std::vector<std::size_t> lost;
  for (const Asked& asked : asked_) {
    const std::optional<Region> copy = asked.entry.copy();
    if (!copy) {
      lost.push_back(asked.part);
      continue;
    }
    require_visible(*copy->place);
    const std::span bytes(copy->address() + asked.offset_in_block, extents_[asked.part].size);
    parts_[asked.part] = {Route::cache, bytes, copy->owner};
  }
  second_try_ = start(lost);
  copies_taken_ = true;
}

void Fetch::map_pages() const {
  // The short ones are only started, so that they are under way during the long ones.
  for (const bool is_long : {false, true}) {
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      if (parts_[i].route != Route::page_cache || (extents_[i].size >= kReadAheadFrom) != is_long) continue;
      is_long ? file_->read_into_page_cache(extents_[i]) : file_->warm(extents_[i]);
    }
  }
  // Mapping the pages here turns what would be SIGBUS in the consumer into an error.
  std::uint64_t end = 0;
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    if (parts_[i].route != Route::page_cache && parts_[i].route != Route::resident) continue;
    end = std::max(end, extents_[i].end());
    const int code = parts_[i].bytes.empty() ? 0 : populate_for_reading(parts_[i].bytes);
    if (code == 0 || code == EINVAL) continue;
    file_->require_size(extents_[i].end());
    throw Error::system(code == EFAULT ? EIO : code, "cannot read " + file_->name());
  }
  // The last page of a file that was cut short still maps, with zeros.
  if (end != 0) file_->require_size(end);
}

}  // namespace memferry::detail
