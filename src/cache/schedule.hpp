#pragma once

#include <span>

#include "cache/tile_source.hpp"

namespace memferry {

/// Which rows a stream loads when, and how many loads its budget holds.
/// A *load* is one tile of each array, or several small tiles that are cheaper to read together.
class TileSchedule {
 public:
  /// Throws if the options do not fit the arrays, or the budget is too small.
  TileSchedule(std::span<const TileSource> sources, StreamOptions options);

  [[nodiscard]] std::uint64_t load_count() const noexcept;
  [[nodiscard]] std::uint64_t step_count() const noexcept;

  /// The interiors of a load's tiles, together.
  [[nodiscard]] Rows load(std::uint64_t index) const noexcept;

  [[nodiscard]] Rows with_halo(Rows interior) const noexcept;

  /// The part of `array` that `rows` stand for.
  [[nodiscard]] ArrayView select(const ArrayView& array, Rows rows) const;

  [[nodiscard]] std::uint64_t tile_rows() const noexcept { return tile_rows_; }
  [[nodiscard]] std::uint64_t load_bytes() const noexcept { return load_bytes_; }

  /// How many loads may hold memory at once.
  [[nodiscard]] std::uint64_t slots() const noexcept { return slots_; }

  /// How many later loads must have read their halos before a tile is written back.
  [[nodiscard]] std::uint64_t loads_before_store() const noexcept { return loads_before_store_; }

 private:
  void check_order(bool writes_back) const;
  void fit_budget(std::span<const TileSource> sources, const StreamOptions& options);

  [[nodiscard]] const std::vector<Rows>* runs() const noexcept {
    return std::get_if<std::vector<Rows>>(&order_);
  }
  [[nodiscard]] const std::vector<std::uint64_t>* row_numbers() const noexcept {
    return std::get_if<std::vector<std::uint64_t>>(&order_);
  }

  /// The rows to visit, when they are not given as runs.
  [[nodiscard]] std::uint64_t length() const noexcept {
    return row_numbers() ? row_numbers()->size() : array_rows_;
  }

  Order order_;
  std::uint64_t array_rows_, halo_;
  std::uint64_t tile_rows_ = 0, load_rows_ = 0, load_bytes_ = 0, slots_ = 0, loads_before_store_ = 0;
};

}  // namespace memferry
