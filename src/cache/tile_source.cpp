#include "cache/tile_source.hpp"

#include <algorithm>
#include <numeric>

#include "cache/read_geometry.hpp"
#include "memferry/memory/where.hpp"
#include "memferry/move/card.hpp"
#include "memferry/move/device.hpp"
#include "memferry/move/mover.hpp"
#include "memferry/topology/machine.hpp"
#include "memory/pages.hpp"

namespace memferry {
namespace {

// What the Mover and the file engine keep for each run in flight.
constexpr std::uint64_t kBookkeepingPerRun = 384;

// A read of its own takes about as long as this many more bytes in another.
constexpr std::uint64_t kWorkPerRun = 16 * KiB;

std::span<const std::byte> run_in_source(const ArrayView& part, const ReadGeometry& geometry,
                                         std::uint64_t run) {
  return {part.data + geometry.runs.offsets_of(run).src - geometry.lead, geometry.runs.run};
}

// Packed, with the axes in the source's order, so that the copy has long runs.
std::vector<std::int64_t> packed_like(const ArrayView& part) {
  std::vector<std::size_t> axes(part.shape.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  if (part.rows.empty()) {
    std::ranges::stable_sort(axes, {}, [&](std::size_t axis) { return std::abs(part.strides[axis]); });
  }
  std::vector<std::int64_t> strides(axes.size());
  std::uint64_t stride = part.item_size;
  for (const std::size_t axis : axes) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= part.shape[axis];
  }
  return strides;
}

const Place* device_named(const std::string& name) {
  return !name.empty() && detail::is_device_or_card(find_place(name)) ? &find_place(name) : nullptr;
}

const Place& place_of_tiles(const std::string& name) {
  const Place& place = find_place(name.empty() || device_named(name) != nullptr ? "local" : name);
  if (!place.addressable)
    throw Error::invalid("tiles cannot go to " + place.name + "; name a place in memory, or a device");
  return place;
}

}  // namespace

ArrayView rows_of(const ArrayView& array, Rows rows) {
  ArrayView part{array.data, array.item_size, array.shape, array.strides, array.writable, array.owner};
  part.shape[0] = rows.count();
  if (!array.rows.empty()) {
    const auto numbers = std::span(array.rows).subspan(rows.start, rows.count());
    part.rows.assign(numbers.begin(), numbers.end());
  } else if (part.data != nullptr && part.size_bytes() != 0) {
    part.data += static_cast<std::int64_t>(rows.start) * array.strides[0];
  }
  return part;
}

TileSource::TileSource(ArrayView array, const StreamOptions& options, std::optional<PackedSource> packed)
    : array_(std::move(array)),
      device_(device_named(options.to)),
      place_(place_of_tiles(options.to)),
      mover_(options.mover != nullptr ? *options.mover : Mover::shared()),
      staging_budget_(options.budget == 0 ? UINT64_MAX : options.budget / (options.write_back ? 2 : 1)),
      place_is_binding_(!options.to.empty() && options.to != "fast" && device_ == nullptr),
      gathers_(std::holds_alternative<std::vector<std::uint64_t>>(options.order)),
      reorders_(!std::holds_alternative<std::monostate>(options.order)),
      packed_(std::move(packed)) {
  array_.writable = array_.writable && options.write_back;
  always_copies_ = options.copy || gathers_ || writes_back();
  if (packed_) return;
  mapping_ = FileMapping::find(array_.hull(), writes_back() ? File::Access::read_write : File::Access::read);
  const Place& home = place_when_resident();
  if (!options.to.empty() && device_ == nullptr) advice_ = mover_.advise(place_, home);
  must_copy_ = always_copies_ || (place_is_binding_ && &home != &place_);
  if (!mapping_) return;
  alignment_ = direct_alignment(mapping_->file());
  fits_page_cache_ = array_.hull().size() < Machine::current().available_memory() / 2;
}

const Place& TileSource::place_when_resident() const {
  const Place& found = place_of(array_.hull());
  // A file's pages have no node before they are mapped, and the page cache takes them from the reader's.
  return mapping_ && &found == &host_place() ? find_place("local") : found;
}

std::string TileSource::explain(std::optional<unsigned> threads) const {
  if (packed_ && packed_->on_card())
    return "tiles are copied from " + packed_->name() + " to " +
           (device_ != nullptr ? *device_ : place_).name;
  if (packed_)
    return "tiles are decoded from " + packed_->name() + " into " +
           (device_ != nullptr ? device_->name + ": " + packed_->explain_route(*device_) : place_.name);
  std::string text;
  if (device_ != nullptr) {
    text = "tiles are copied to " + device_->name + " through pinned buffers";
    return mapping_ ? text + ", into which cold ones are read from " + mapping_->file().name() : text;
  }
  if (mapping_) {
    text = "cold tiles are read from " + mapping_->file().name() + " into " + place_.name +
           " by the file engine; resident ones ";
  } else {
    text = "tiles ";
  }
  const bool copied = must_copy() || (may_copy() && threads);
  text += copied ? "are copied to " + place_.name : "are used where they lie";
  if (copied && threads.value_or(0) != 0)
    text += ", by " + std::to_string(threads.value_or(0)) + " of the cores";
  if (always_copies_) return text + ", as copy, write_back and gathered rows need";
  if (place_is_binding_) return text + ", since that place was named";
  return text + ": " + (advice_ ? advice_->why : "no place was named");
}

TileSource::Cost TileSource::cost(std::uint64_t row_count) const {
  const Cost on_host = cost_on_host(row_count);
  if (device_ == nullptr || on_host.memory == 0) return on_host;
  return cost_on_device(rows_of(array_, {0, row_count}), on_host);
}

TileSource::Cost TileSource::cost_on_host(std::uint64_t row_count) const {
  ArrayView part = rows_of(array_, {0, row_count});
  const std::uint64_t bytes = part.size_bytes();
  if (bytes == 0) return {};
  if (gathers_) part.rows = {0};  // Only their presence shapes the geometry.
  const std::uint64_t row_numbers = gathers_ ? 2 * sizeof(std::uint64_t) * row_count : 0;
  // A page's rounding is too little to refuse a small budget for.
  const auto footprint = [](std::uint64_t size) { return size < kPadFrom ? size : Buffer::footprint(size); };
  if (packed_) {
    return {footprint(bytes) + row_numbers + packed_->extra_memory(row_count, gathers_),
            packed_->work(row_count, gathers_)};
  }
  if (!mapping_) return {footprint(bytes) + row_numbers, bytes};
  const ReadGeometry geometry(part, alignment_);
  const std::uint64_t size = std::max(bytes, geometry.buffer_size);
  const std::uint64_t more_runs = geometry.runs.run_count() - 1;
  // The runs of a tile in Fortran order get longer, not more, with its rows: so aim for long ones.
  const std::uint64_t work = geometry.rows_share_runs && more_runs != 0
                                 ? std::min(size, 16 * geometry.runs.run)
                                 : size + more_runs * kWorkPerRun;
  return {footprint(size) + row_numbers + (size < kPadFrom ? 0 : more_runs * kBookkeepingPerRun), work};
}

bool TileSource::aliases(const TileSource& other) const {
  if (!mapping_ || !other.mapping_ || !mapping_->file().same_as(other.mapping_->file())) return false;
  const Extent own = mapping_->extent_of(array_.hull()),
               theirs = other.mapping_->extent_of(other.array_.hull());
  const bool one_mapping = other.mapping_->extent_of(array_.hull()) == own;
  return !one_mapping && own.offset < theirs.end() && theirs.offset < own.end();
}

void TileSource::require_in_file(const ArrayView& part) const {
  if (mapping_ && part.size_bytes() != 0)
    mapping_->file().require_size(mapping_->extent_of(part.hull()).end());
}

bool TileSource::should_read_file(const ArrayView& part, const ReadGeometry& geometry) const {
  const std::uint64_t count = geometry.runs.run_count();
  // Other tiles need the rest of these pages, so only the page cache avoids reading them many times.
  const bool shares_pages =
      geometry.runs.run < page_size() && (reorders_ || (count > 1 && geometry.rows_share_runs));
  if (shares_pages && fits_page_cache_) return false;
  for (std::uint64_t run = 0; !mapping_->shared() && run < count; ++run) {
    if (!mapping_->file_holds(run_in_source(part, geometry, run))) return false;
  }
  for (std::uint64_t run = 0; run < count; run += count / 8 + 1) {
    if (!mapping_->file().resident(mapping_->extent_of(run_in_source(part, geometry, run)))) return true;
  }
  // Unlike a load from the mapping, a read survives the file being cut short meanwhile.
  return always_copies_ && !gathers_ && geometry.runs.run >= page_size();
}

TileSource::Loaded TileSource::load(ArrayView part, std::optional<unsigned> threads,
                                    StreamStats& stats) const {
  if (device_ != nullptr) return load_to_device(std::move(part), threads.value_or(0), stats);
  return load_to_host(std::move(part), threads, stats);
}

TileSource::Loaded TileSource::load_to_host(ArrayView part, std::optional<unsigned> threads,
                                            StreamStats& stats) const {
  const std::uint64_t bytes = part.size_bytes();
  if (bytes == 0) {
    part.rows.clear();
    return {part, part, {}};
  }
  require_in_file(part);
  if (mapping_) {
    if (const ReadGeometry geometry(part, alignment_); should_read_file(part, geometry)) {
      stats.bytes_read += geometry.runs.run * geometry.runs.run_count();
      return read_file(std::move(part), geometry);
    }
  }
  const bool wanted_there = place_is_binding_ || (may_copy() && threads);
  if (!always_copies_ && (!wanted_there || &place_of(part.hull()) == &place_)) {
    stats.bytes_in_place += bytes;
    return {part, part, {}};
  }
  stats.bytes_copied += bytes;
  return copy_memory(std::move(part), threads.value_or(0));
}

TileSource::Loaded TileSource::decode(ArrayView part, Rows rows, StreamStats& stats) const {
  const std::uint64_t bytes = part.size_bytes();
  if (bytes == 0) return load(std::move(part), {}, stats);
  (packed_->on_card() ? stats.bytes_copied : stats.bytes_decoded) += bytes;
  if (device_ != nullptr && decodes_in_c_order(part)) {
    Loaded loaded = room_on_device(part);
    loaded.ticket = packed_->load(loaded.on_device, rows, part.rows);
    return loaded;
  }
  const Buffer buffer(place_, bytes);
  ArrayView tile{buffer.data(), part.item_size,       part.shape, packed_->strides_of_tile(rows.count()),
                 part.writable, buffer.region().owner};
  Ticket ticket = packed_->load(buffer.region(), rows, part.rows);
  Loaded on_host{std::move(part), std::move(tile), std::move(ticket)};
  return device_ != nullptr ? upload(std::move(on_host), 0) : std::move(on_host);
}

TileSource::Loaded TileSource::read_file(ArrayView part, const ReadGeometry& geometry) const {
  File& file = mapping_->file();
  const Buffer buffer(place_, geometry.buffer_size);
  const auto extent_of_run = [&](std::uint64_t run) {
    return mapping_->extent_of(run_in_source(part, geometry, run));
  };
  const std::uint64_t skew = geometry.skewed ? extent_of_run(0).offset % alignment_ : 0;
  std::vector<Transfer> transfers(geometry.runs.run_count());
  for (std::uint64_t run = 0; run < transfers.size(); ++run) {
    const Extent wanted = extent_of_run(run);
    const Extent read = geometry.padded ? widened(file, wanted) : wanted;
    const std::uint64_t position = skew + geometry.runs.offsets_of(run).dst - (wanted.offset - read.offset);
    transfers[run] = {buffer.region().slice(position, read.size), file.region(read)};
  }
  ArrayView tile{buffer.data() + skew + geometry.lead,
                 part.item_size,
                 part.shape,
                 geometry.strides,
                 part.writable,
                 buffer.region().owner};
  return {std::move(part), std::move(tile), mover_.copy(std::move(transfers))};
}

TileSource::Loaded TileSource::copy_memory(ArrayView part, unsigned threads) const {
  const Buffer buffer(place_, part.size_bytes());
  ArrayView tile{buffer.data(), part.item_size, part.shape, packed_like(part), true, buffer.region().owner};
  Ticket ticket = mover_.copy(tile, part, {.hints = {.threads = threads, .background = advice_.has_value()}});
  tile.writable = part.writable;
  return {std::move(part), std::move(tile), std::move(ticket)};
}

void TileSource::check_still_there(const Loaded& loaded) const {
  if (device_ == nullptr && loaded.tile.data == loaded.part.data) require_in_file(loaded.part);
}

// A store into a hole of a mapped file on a full disk would be SIGBUS.
void TileSource::reserve_disk_space(const ArrayView& part) const {
  const ReadGeometry geometry(part, 1);
  for (std::uint64_t run = 0; run < geometry.runs.run_count(); ++run) {
    const int code = populate_for_writing(run_in_source(part, geometry, run));
    if (code == 0 || code == EINVAL) continue;
    require_in_file(part);
    throw Error::system(code == EFAULT ? ENOSPC : code, "cannot write " + mapping_->file().name());
  }
}

Ticket TileSource::store(const Loaded& loaded, Rows interior, unsigned threads) const {
  if (device_ != nullptr) return store_from_device(loaded, interior, threads);
  if (packed_) {
    const ArrayView rows = rows_of(loaded.tile, interior);
    return packed_->store(Region::of(rows.hull(), rows.owner), loaded.in_source(interior),
                          rows_of(loaded.part, interior).rows, nullptr);
  }
  return store_from_host(rows_of(loaded.part, interior), rows_of(loaded.tile, interior),
                         {.hints = {.threads = threads, .background = advice_.has_value()}});
}

Ticket TileSource::store_from_host(const ArrayView& dst, const ArrayView& src,
                                   const CopyOptions& options) const {
  if (dst.size_bytes() == 0) return {};
  require_in_file(dst);
  if (!mapping_ || !mapping_->shared()) return mover_.copy(dst, src, options);
  // Only the elements are written: the gaps between them may be another's to change.
  const Layout layout = Layout::between(dst, src);
  if (layout.run < page_size() && layout.run_count() > 1) {
    reserve_disk_space(dst);
    return mover_.copy(dst, src, options);
  }
  std::vector<Transfer> transfers(layout.run_count());
  for (std::uint64_t run = 0; run < transfers.size(); ++run) {
    const Layout::Offsets offsets = layout.offsets_of(run);
    transfers[run] = {mapping_->file().region(mapping_->extent_of({dst.data + offsets.dst, layout.run})),
                      Region::of(std::span(src.data + offsets.src, layout.run), src.owner)};
  }
  return mover_.copy(std::move(transfers), {.after = options.after});
}

}  // namespace memferry
