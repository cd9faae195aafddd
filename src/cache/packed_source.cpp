#include "cache/packed_source.hpp"

#include <algorithm>
#include <numeric>

#include "codec/records.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/move/packed.hpp"

namespace memferry {

namespace {

// What the Mover and the packed engine keep for each run in flight.
constexpr std::uint64_t kMemoryPerPackedRun = 512;

}  // namespace

PackedArray::PackedArray(Frame stored)
    : frame(std::move(stored)),
      plain(unpacked(*frame)),
      array(frame->array().value_or(ArrayInfo{"|u1", 1, {plain.size}})) {}

PackedArray::PackedArray(Region bytes, ArrayInfo described)
    : plain(std::move(bytes)), array(std::move(described)) {
  if (plain.place == nullptr || !(is_packed(*plain.place) || is_card(*plain.place))) {
    throw Error::invalid("these bytes are not at a packed place or on a card; stream them as a plain array");
  }
}

PackedArray::PackedArray(Frame stored, std::uint64_t item_size) : PackedArray(std::move(stored)) {
  const std::uint64_t size =
      std::accumulate(array.shape.begin(), array.shape.end(), array.item_size, std::multiplies{});
  if (item_size == 0 || (frame->array() ? array.item_size != item_size : size % item_size != 0)) {
    throw Error::invalid(frame->name() + " holds " + std::to_string(size) + " bytes of " + array.dtype +
                         ", which are not items of " + std::to_string(item_size) +
                         " bytes; stream it as the type that it has");
  }
  array = {array.dtype, item_size, {size / item_size}, false, array.offset};
}

PackedSource::PackedSource(PackedArray packed, const StreamOptions& options)
    : packed_(std::move(packed)),
      mover_(options.mover != nullptr ? options.mover : &Mover::shared()),
      hints_{.compress = options.decode_on_device} {
  const ArrayInfo& array = packed_.array;
  const char* fault = array.shape.empty() ? "has no axis" : framing::fault_of(array, packed_.plain.size);
  if (fault != nullptr) throw Error::invalid("the array in " + name() + " " + fault + ", so it has no rows");
  const std::uint64_t row_items =
      std::accumulate(array.shape.begin() + 1, array.shape.end(), std::uint64_t{1}, std::multiplies{});
  columns_ = array.fortran_order ? row_items : 1;
  cell_size_ = array.fortran_order ? array.item_size : row_items * array.item_size;
  // A tile has at least one row, however large the frame says that is.
  const std::uint64_t row_size = columns_ * cell_size_;
  if (packed_.frame && array.shape[0] != 0 && row_size > 64 * MiB)
    packed_.frame->vouch({array.offset, row_size});
}

ArrayView PackedSource::outline() const {
  const ArrayInfo& array = packed_.array;
  return {nullptr, array.item_size, array.shape, std::vector<std::int64_t>(array.shape.size()),
          on_card() && packed_.plain.writable && !array.fortran_order};
}

std::string PackedSource::name() const {
  return packed_.frame ? packed_.frame->name() : on_card() ? packed_.plain.place->name : "packed memory";
}

std::vector<std::int64_t> PackedSource::strides_of_tile(std::uint64_t row_count) const {
  std::vector<std::uint64_t> shape = packed_.array.shape;
  shape[0] = row_count;
  if (packed_.array.fortran_order) std::ranges::reverse(shape);
  std::vector<std::int64_t> strides = ArrayView::packed_strides(shape, packed_.array.item_size);
  if (packed_.array.fortran_order) std::ranges::reverse(strides);
  return strides;
}

PackedSource::Runs PackedSource::runs_of(std::uint64_t row_count, bool gathers) const {
  if (gathers) return {columns_ * row_count, cell_size_};
  if (row_count == packed_.array.shape[0]) return {1, columns_ * row_count * cell_size_};
  return {columns_, row_count * cell_size_};
}

std::uint64_t PackedSource::extra_memory(std::uint64_t row_count, bool gathers) const {
  const Runs runs = runs_of(row_count, gathers);
  const std::uint64_t bookkeeping = (runs.count - 1) * kMemoryPerPackedRun;
  if (!packed_.frame || File::of(packed_.frame->stored()) == nullptr || packed_.plain.size == 0)
    return bookkeeping;
  // The stored bytes of a file are read into memory first.
  const double share =
      static_cast<double>(packed_.frame->stored().size) / static_cast<double>(packed_.plain.size);
  return bookkeeping +
         static_cast<std::uint64_t>(std::min(share, 1.0) * static_cast<double>(runs.count * runs.size));
}

std::uint64_t PackedSource::work(std::uint64_t row_count, bool gathers) const {
  const std::uint64_t size = columns_ * row_count * cell_size_;
  // Each column of a tile wastes a chunk, so in Fortran order aim for long columns.
  return gathers ? size : std::min(size, 8 * row_count * cell_size_);
}

std::vector<Transfer> PackedSource::transfers_to(const Region& tile, Rows rows,
                                                 std::span<const std::uint64_t> gathered) const {
  const Runs runs = runs_of(rows.count(), !gathered.empty());
  const std::uint64_t per_column = gathered.empty() ? 1 : gathered.size();
  std::vector<Transfer> transfers(runs.count);
  for (std::uint64_t run = 0; run < runs.count; ++run) {
    const std::uint64_t row = gathered.empty() ? rows.start : gathered[run % per_column];
    const std::uint64_t cell = run / per_column * packed_.array.shape[0] + row;
    transfers[run] = {tile.slice(run * runs.size, runs.size),
                      packed_.plain.slice(packed_.array.offset + cell * cell_size_, runs.size)};
  }
  return transfers;
}

Ticket PackedSource::load(const Region& tile, Rows rows, std::span<const std::uint64_t> gathered) const {
  return mover_->copy(transfers_to(tile, rows, gathered), {.hints = hints_});
}

Ticket PackedSource::store(const Region& tile, Rows rows, std::span<const std::uint64_t> gathered,
                           const Ticket* after) const {
  if (tile.size == 0) return {};
  std::vector<Transfer> transfers = transfers_to(tile, rows, gathered);
  for (Transfer& transfer : transfers) std::swap(transfer.dst, transfer.src);
  return mover_->copy(std::move(transfers), {.after = after});
}

std::string PackedSource::explain_route(const Place& device) const {
  if (columns_ > 1) return "decoded on the host, since it is in Fortran order";
  return mover_->plan(device, packed_.plain, hints_).why;
}

}  // namespace memferry
