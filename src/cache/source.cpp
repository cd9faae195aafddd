#include "cache/source.hpp"

#include <unistd.h>

#include "base/coarse_clock.hpp"
#include "cache/read_geometry.hpp"
#include "memferry/base/error.hpp"
#include "memferry/base/park.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/memory/where.hpp"
#include "memferry/move/card.hpp"
#include "memferry/move/device.hpp"
#include "memory/mapping.hpp"
#include "memory/pages.hpp"

namespace memferry::detail {

Key Key::of(const Region& region) noexcept {
  if (region.place->addressable) {
    const auto address = reinterpret_cast<std::uintptr_t>(region.address());
    return {kAddresses, address, address + region.size};
  }
  // No pointer has the top bit, so a file's space is never a device's.
  const File* file = File::of(region);
  const Space space = file != nullptr ? Space(file->device() | 1ULL << 63, file->inode())
                                      : Space(reinterpret_cast<std::uintptr_t>(region.place),
                                              reinterpret_cast<std::uintptr_t>(region.handle));
  return {space, region.offset, region.offset + region.size};
}

Source::Source(const Region& asked) : region(asked) {
  if (!asked.place->addressable) {
    if (File::of(asked) == nullptr) return;
    in_file = asked;
    file()->require_size(asked.offset + asked.size);
    if (asked.offset + asked.size <= file()->mapped().size())
      visible = file()->mapped().data() + asked.offset;
    return;
  }
  visible = asked.address();
  if (asked.place != &host_place() && asked.owner) return;
  const std::span bytes(visible, asked.size);
  if (std::optional<Region> buffer = Buffer::region_of(bytes)) {
    if (!region.owner) region.owner = buffer->owner;
    if (buffer->place->addressable) region.place = buffer->place;
    if (File::of(*buffer) != nullptr) in_file = std::move(buffer);
  } else if (const auto mapping = FileMapping::find(bytes); mapping && mapping->file_holds(bytes)) {
    mapping->file().require_size(mapping->extent_of(bytes).end());
    in_file = mapping->file().region(mapping->extent_of(bytes));
    may_leave_file = !mapping->shared();
  }
}

Source::Layout Source::lay_out(const Place& to) const {
  constexpr std::uint64_t kLine = 64, kAnyType = alignof(std::max_align_t);
  Region read = in_file.value_or(region);
  // Staging aligns the reads for a device, and kernels want the bytes at the start of their buffer.
  if (detail::is_device_or_card(to)) return {std::move(read), 0, 0};
  const std::uint64_t position = key().begin;
  std::uint64_t alignment = kLine;
  if (in_file && read.size >= kPadFrom) {
    const Extent whole_sectors = widened(*file(), {read.offset, read.size});
    read.offset = whole_sectors.offset;
    read.size = whole_sectors.size;
    alignment = std::max(kLine, direct_alignment(*file()));
  } else if (!in_file && Buffer::footprint(read.size + position % kLine) > Buffer::footprint(read.size)) {
    // A round size from malloc should not spill into the next size of buffer.
    alignment = kAnyType;
  }
  const std::uint64_t start = Key::of(read).begin;
  return {std::move(read), start % alignment, start % alignment + position - start};
}

const Place& Source::place() const {
  if (in_file && (visible == nullptr || !file()->resident({in_file->offset, in_file->size}))) {
    return *in_file->place;
  }
  if (!in_file) return place_of(region);
  const std::span bytes(visible, region.size);
  // The kernel names the node only of a page that this process has mapped.
  for (std::size_t i = 0; only_node() == nullptr && i < 3; ++i) {
    (void)populate_for_reading(bytes.subspan(std::min(i * bytes.size() / 2, bytes.size() - 1), 1));
  }
  return place_of(bytes);
}

std::vector<Key> keys_overlapping(const Region& range) {
  std::vector<Key> keys{Key::of(range)};
  if (!range.place->addressable || range.place != &host_place()) return keys;
  const std::span bytes(range.address(), range.size);
  try {
    if (const auto buffer = Buffer::region_of(bytes)) {
      if (!buffer->place->addressable) keys.push_back(Key::of(*buffer));
    } else if (const auto mapping = FileMapping::find(bytes)) {
      keys.push_back(Key::of(mapping->file().region(mapping->extent_of(bytes))));
    }
  } catch (const Error&) {
    keys.clear();
  }
  return keys;
}

std::optional<File::Version> settled_version(const File& file) {
  // The kernel's clock ticks at least a hundred times a second.
  constexpr auto kLongestTick = std::chrono::milliseconds(10);
  // By its ticks, since a virtual CPU that has lost its turn holds them up while the fine clock runs on.
  const auto limit = coarse_now() + 2 * kLongestTick;
  const ParkWord nothing{0};
  while (true) {
    const bool last_try = coarse_now() >= limit;
    const auto version = file.version();
    // A write stamps the file as it begins. This seek fails, but first waits for the inode's lock.
    if (version) lseek(file.descriptor(), INT64_MAX, SEEK_DATA);
    if (version || last_try) return version;
    park(nothing, 0, Clock::now() + kLongestTick / 10);
  }
}

}  // namespace memferry::detail
