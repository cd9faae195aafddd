#pragma once

#include <optional>

#include "memferry/cache/array_stream.hpp"
#include "memferry/memory/mapping.hpp"
#include "memferry/move/ticket.hpp"

namespace memferry {

struct ReadGeometry;

/// Rows `rows` of `array`.
[[nodiscard]] ArrayView rows_of(const ArrayView& array, Rows rows);

/// Loads and stores tiles of one array of a stream, each by the cheapest route that is right.
class TileSource {
 public:
  struct Loaded {
    ArrayView part;  ///< The rows in the source.
    ArrayView tile;  ///< The same rows where the consumer sees them, once `ticket` is done.
    Ticket ticket;
  };

  /// What a tile of some number of rows costs.
  struct Cost {
    std::uint64_t memory;  ///< Against the budget.
    std::uint64_t work;    ///< Bytes that take as long to move.
  };

  TileSource(ArrayView array, const StreamOptions& options);

  [[nodiscard]] const ArrayView& array() const noexcept { return array_; }
  [[nodiscard]] bool writes_back() const noexcept { return array_.writable; }
  [[nodiscard]] Cost cost(std::uint64_t row_count) const;

  /// Whether `other` has some of the same bytes of a file, at other addresses.
  [[nodiscard]] bool aliases(const TileSource& other) const;

  /// Starts to load `part`, which is some rows of array().
  [[nodiscard]] Loaded load(ArrayView part, StreamStats& stats) const;

  /// Throws if the consumer would fault on `loaded`, because its file was cut short.
  void check_still_there(const Loaded& loaded) const;

  /// Starts to write rows `interior` of a tile to where they came from.
  [[nodiscard]] Ticket store(const Loaded& loaded, Rows interior) const;

 private:
  [[nodiscard]] bool should_read_file(const ArrayView& part, const ReadGeometry& geometry) const;
  [[nodiscard]] Loaded read_file(ArrayView part, const ReadGeometry& geometry) const;
  [[nodiscard]] Loaded copy_memory(ArrayView part) const;
  void require_in_file(const ArrayView& part) const;
  void reserve_disk_space(const ArrayView& part) const;

  ArrayView array_;
  const Place& place_;
  bool place_was_named_;
  bool gathers_;
  bool reorders_;
  bool always_copies_;
  std::optional<FileMapping> mapping_;
  std::uint64_t alignment_ = 1;
  bool fits_page_cache_ = false;
};

}  // namespace memferry
