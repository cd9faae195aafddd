#pragma once

#include <optional>

#include "cache/packed_source.hpp"
#include "memferry/cache/array_stream.hpp"
#include "memferry/move/ticket.hpp"
#include "memory/mapping.hpp"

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

    /// For a tile on a device: its bytes. `tile` then has no data, and its owner is the consumer's.
    Region on_device;
    std::vector<Ticket> earlier;  ///< The copies that `ticket` follows.

    /// For an array with no address: the row at which the tile starts.
    std::uint64_t first_row = 0;
    [[nodiscard]] Rows in_source(Rows rows) const { return {first_row + rows.start, first_row + rows.stop}; }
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

  /// The place of its tiles if that is a device, or null.
  [[nodiscard]] const Place* device() const noexcept { return device_; }
  [[nodiscard]] static Region rows_on_device(const Loaded& loaded, Rows rows);

  /// Whether a tile is given to store() when its step ends.
  [[nodiscard]] bool stores() const noexcept { return writes_back() || device_ != nullptr; }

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

  /// Starts to write rows `interior` of a tile to where they came from. On a device it first waits
  /// for the work that the consumer has queued on the tile, which is all it does without write-back.
  [[nodiscard]] Ticket store(const Loaded& loaded, Rows interior, unsigned threads) const;

 private:
  [[nodiscard]] Cost cost_on_host(std::uint64_t row_count) const;
  [[nodiscard]] Loaded load_to_host(ArrayView part, std::optional<unsigned> threads,
                                    StreamStats& stats) const;
  [[nodiscard]] Ticket store_from_host(const ArrayView& dst, const ArrayView& src,
                                       const CopyOptions& options) const;

  [[nodiscard]] Cost cost_on_device(ArrayView part, Cost on_host) const;
  [[nodiscard]] Loaded room_on_device(const ArrayView& part) const;
  [[nodiscard]] Loaded upload(Loaded on_host, unsigned threads) const;
  [[nodiscard]] bool decodes_in_c_order(const ArrayView& part) const;
  [[nodiscard]] Loaded load_to_device(ArrayView part, unsigned threads, StreamStats& stats) const;
  [[nodiscard]] Ticket store_from_device(const Loaded& loaded, Rows interior, unsigned threads) const;
  [[nodiscard]] std::vector<Transfer> transfers_to(const Region& tile, const ArrayView& part,
                                                   const Layout& runs, bool as_file) const;

  [[nodiscard]] bool should_read_file(const ArrayView& part, const ReadGeometry& geometry) const;
  [[nodiscard]] Loaded read_file(ArrayView part, const ReadGeometry& geometry) const;
  [[nodiscard]] Loaded copy_memory(ArrayView part, unsigned threads) const;
  [[nodiscard]] const Place& place_when_resident() const;
  void require_in_file(const ArrayView& part) const;
  void reserve_disk_space(const ArrayView& part) const;

  ArrayView array_;
  const Place* device_;
  const Place& place_;  // Of tiles in host memory, which for a device are on their way there.
  Mover& mover_;
  std::uint64_t staging_budget_;  // For each direction of a device's link.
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
