#pragma once

#include <span>

#include "memferry/cache/array_stream.hpp"
#include "memferry/move/card.hpp"

namespace memferry {

/// Decodes rows of an array that lies in a frame or at "packed", or copies those of one on a card. A tile has
/// no gaps, and the array's order of axes.
class PackedSource {
 public:
  /// Throws if the array does not lie within its bytes.
  PackedSource(PackedArray packed, const StreamOptions& options);

  /// The array's item size and shape. It has no address, so its data is null and its strides are zero.
  [[nodiscard]] ArrayView outline() const;

  [[nodiscard]] std::vector<std::int64_t> strides_of_tile(std::uint64_t row_count) const;

  /// What a load needs beside its tile.
  [[nodiscard]] std::uint64_t extra_memory(std::uint64_t row_count, bool gathers) const;

  /// As TileSource::Cost::work.
  [[nodiscard]] std::uint64_t work(std::uint64_t row_count, bool gathers) const;

  /// Starts to decode `rows` into `tile`, or if `gathered` is not empty, those rows.
  [[nodiscard]] Ticket load(const Region& tile, Rows rows, std::span<const std::uint64_t> gathered) const;

  /// The other way. Requires that outline() is writable.
  [[nodiscard]] Ticket store(const Region& tile, Rows rows, std::span<const std::uint64_t> gathered,
                             const Ticket* after) const;

  [[nodiscard]] bool on_card() const noexcept { return is_card(*packed_.plain.place); }
  [[nodiscard]] std::string name() const;

  /// Where large tiles are decoded on their way to `device`, and why.
  [[nodiscard]] std::string explain_route(const Place& device) const;

 private:
  // A tile is `count` runs of `size` bytes, each from another part of the array.
  struct Runs {
    std::uint64_t count, size;
  };
  [[nodiscard]] Runs runs_of(std::uint64_t row_count, bool gathers) const;
  [[nodiscard]] std::vector<Transfer> transfers_to(const Region& tile, Rows rows,
                                                   std::span<const std::uint64_t> gathered) const;

  PackedArray packed_;
  Mover* mover_;
  Hints hints_;
  std::uint64_t columns_ = 1;    // 1 in C order.
  std::uint64_t cell_size_ = 0;  // The bytes of one row in one column.
};

}  // namespace memferry
