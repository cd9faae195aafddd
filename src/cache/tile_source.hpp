#pragma once

#include <optional>

#include "cache/packed_source.hpp"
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

  /// With `packed`, `array` is its outline.
  TileSource(ArrayView array, const StreamOptions& options, std::optional<PackedSource> packed = {});

  [[nodiscard]] const ArrayView& array() const noexcept { return array_; }
  [[nodiscard]] bool writes_back() const noexcept { return array_.writable; }
  [[nodiscard]] Cost cost(std::uint64_t row_count) const;

  /// Whether `other` has some of the same bytes of a file, at other addresses.
  [[nodiscard]] bool aliases(const TileSource& other) const;

  /// The planner's view of copying this array's resident tiles, if the stream was given a place for them.
  [[nodiscard]] const std::optional<Advice>& advice() const noexcept { return advice_; }

  /// Whether its resident tiles are copied: always, or only while that pays.
  [[nodiscard]] bool must_copy() const noexcept { return must_copy_; }
  [[nodiscard]] bool may_copy() const noexcept { return !must_copy() && advice_ && advice_->prefetch; }

  /// Starts to load `part`, which is some rows of array(). `threads` is as Pacer::threads().
  [[nodiscard]] Loaded load(ArrayView part, std::optional<unsigned> threads, StreamStats& stats) const;

  /// As load(), for a packed array. Its `part` has no address, so `rows` says which it is.
  [[nodiscard]] Loaded decode(ArrayView part, Rows rows, StreamStats& stats) const;
  [[nodiscard]] bool is_packed() const noexcept { return packed_.has_value(); }

  [[nodiscard]] std::string explain(std::optional<unsigned> threads) const;

  /// Throws if the consumer would fault on `loaded`, because its file was cut short.
  void check_still_there(const Loaded& loaded) const;

  /// Starts to write rows `interior` of a tile to where they came from.
  [[nodiscard]] Ticket store(const Loaded& loaded, Rows interior, unsigned threads) const;

 private:
  [[nodiscard]] bool should_read_file(const ArrayView& part, const ReadGeometry& geometry) const;
  [[nodiscard]] Loaded read_file(ArrayView part, const ReadGeometry& geometry) const;
  [[nodiscard]] Loaded copy_memory(ArrayView part, unsigned threads) const;
  [[nodiscard]] const Place& place_when_resident() const;
  void require_in_file(const ArrayView& part) const;
  void reserve_disk_space(const ArrayView& part) const;

  ArrayView array_;
  const Place& place_;
  Mover& mover_;
  bool place_is_binding_;
  std::optional<Advice> advice_;
  bool gathers_;
  bool reorders_;
  bool always_copies_;
  bool must_copy_ = false;
  std::optional<PackedSource> packed_;
  std::optional<FileMapping> mapping_;
  std::uint64_t alignment_ = 1;
  bool fits_page_cache_ = false;
};

}  // namespace memferry
