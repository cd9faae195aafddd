// The part of TileSource that takes tiles to a device and back. There a tile is always packed in C order.
#include <utility>

#include "cache/read_geometry.hpp"
#include "cache/tile_source.hpp"
#include "memferry/move/card.hpp"
#include "move/device/allocation.hpp"

namespace memferry {
namespace {

// A program for a device pays more for each tile than one for the CPU, and the link moves it sooner.
constexpr std::uint64_t kDeviceTileScale = 4;

ArrayView in_c_order(const ArrayView& part, const Buffer& buffer = {}) {
  return {buffer.data(), part.item_size,
          part.shape,    ArrayView::packed_strides(part.shape, part.item_size),
          true,          buffer.region().owner};
}

// The runs from `part` (src) to its tile (dst), if they are long enough to be copied one by one.
std::optional<Layout> long_runs(const ArrayView& part) {
  Layout runs = Layout::between(in_c_order(part), part);
  return runs.run_count() == 1 || runs.run >= page_size() ? std::optional(std::move(runs)) : std::nullopt;
}

// A ticket for it neither keeps the memory nor waits when it is dropped.
Region unheld(Region region) {
  region.owner = {std::shared_ptr<const void>(), region.handle};
  return region;
}

}  // namespace

TileSource::Cost TileSource::cost_on_device(ArrayView part, Cost on_host) const {
  const std::uint64_t bytes = part.size_bytes(), tile = bytes < kPadFrom ? bytes : Buffer::footprint(bytes);
  if (packed_ && decodes_in_c_order(part)) return {on_host.memory, on_host.work / kDeviceTileScale};
  if (gathers_) part = rows_of(array_, {0, 1});
  const bool direct = !packed_ && (!gathers_ || part.size_bytes() >= page_size()) && long_runs(part);
  // Short runs are also packed on the host, and staged from there.
  return {direct ? tile : on_host.memory + 2 * tile, on_host.work / kDeviceTileScale};
}

std::vector<Transfer> TileSource::transfers_to(const Region& tile, const ArrayView& part, const Layout& runs,
                                               bool as_file) const {
  std::vector<Transfer> transfers(runs.run_count());
  for (std::uint64_t run = 0; run < transfers.size(); ++run) {
    const Layout::Offsets offsets = runs.offsets_of(run);
    const std::span bytes(part.data + offsets.src, runs.run);
    transfers[run] = {
        tile.slice(offsets.dst, runs.run),
        as_file ? mapping_->file().region(mapping_->extent_of(bytes)) : Region::of(bytes, part.owner)};
  }
  return transfers;
}

TileSource::Loaded TileSource::room_on_device(const ArrayView& part) const {
  Loaded loaded{
      .part = part, .tile = in_c_order(part), .on_device = Buffer(*device_, part.size_bytes()).region()};
  loaded.tile.writable = part.writable;
  if (loaded.on_device.size == 0) return loaded;
  loaded.tile.owner = loaded.on_device.owner;
  if (is_card(*device_)) return loaded;
  device::Allocation::of(loaded.on_device).staging_budget = staging_budget_;
  loaded.tile.owner = device::lease(loaded.on_device);
  return loaded;
}

TileSource::Loaded TileSource::load_to_device(ArrayView part, unsigned threads, StreamStats& stats) const {
  const std::uint64_t bytes = part.size_bytes();
  if (bytes == 0) return room_on_device(part);
  const std::optional<Layout> runs = long_runs(part);
  if (!runs) {
    StreamStats on_host;
    Loaded loaded = upload(load_to_host(std::move(part), threads, on_host), threads);
    stats.bytes_read += on_host.bytes_read;
    stats.bytes_copied += on_host.bytes_read == 0 ? bytes : 0;
    return loaded;
  }
  require_in_file(part);
  const bool as_file = mapping_ && should_read_file(part, ReadGeometry(part, alignment_));
  (as_file ? stats.bytes_read : stats.bytes_copied) += bytes;
  Loaded loaded = room_on_device(part);
  loaded.ticket = mover_.copy(transfers_to(loaded.on_device, part, *runs, as_file),
                              {.hints = {.threads = threads, .background = true}});
  return loaded;
}

TileSource::Loaded TileSource::upload(Loaded on_host, unsigned threads) const {
  Loaded loaded = room_on_device(on_host.part);
  const auto after_the_last = [&] {
    return CopyOptions{.after = &loaded.earlier.back(), .hints = {.threads = threads, .background = true}};
  };
  // The tickets are kept, since dropping one for a lent array would wait.
  loaded.earlier.push_back(std::move(on_host.ticket));
  ArrayView packed = std::move(on_host.tile);
  if (!Layout::between(in_c_order(packed), packed).axes.empty()) {
    const ArrayView scattered =
        std::exchange(packed, in_c_order(packed, Buffer(place_, packed.size_bytes())));
    loaded.earlier.push_back(mover_.copy(packed, scattered, after_the_last()));
  }
  const Region src = Region::of(std::span(packed.data, packed.size_bytes()), packed.owner);
  loaded.ticket = mover_.copy(loaded.on_device, src, after_the_last());
  return loaded;
}

bool TileSource::decodes_in_c_order(const ArrayView& part) const {
  ArrayView decoded = in_c_order(part);
  decoded.strides = packed_->strides_of_tile(part.shape[0]);
  return Layout::between(in_c_order(part), decoded).axes.empty();
}

Region TileSource::rows_on_device(const Loaded& loaded, Rows rows) {
  const std::uint64_t row_bytes =
      loaded.on_device.size == 0 ? 0 : loaded.on_device.size / loaded.tile.shape[0];
  return loaded.on_device.slice(rows.start * row_bytes, rows.count() * row_bytes);
}

Ticket TileSource::store_from_device(const Loaded& loaded, Rows interior, unsigned threads) const {
  Ticket computed = queued_work(unheld(loaded.on_device));
  const Region src = rows_on_device(loaded, interior);
  if (!writes_back() || src.size == 0) return computed;
  const ArrayView dst = rows_of(loaded.part, interior);
  CopyOptions options{.after = &computed, .hints = {.threads = threads, .background = true}};
  if (packed_) return packed_->store(src, loaded.in_source(interior), dst.rows, &computed);

  if (const std::optional<Layout> runs = long_runs(dst)) {
    require_in_file(dst);
    std::vector<Transfer> transfers = transfers_to(src, dst, *runs, mapping_ && mapping_->shared());
    for (Transfer& transfer : transfers) std::swap(transfer.dst, transfer.src);
    return mover_.copy(std::move(transfers), options);
  }

  const Buffer buffer(place_, src.size);
  const Ticket downloaded = mover_.copy(buffer.region(), src, options);
  options.after = &downloaded;
  return store_from_host(dst, in_c_order(dst, buffer), options);
}

}  // namespace memferry
