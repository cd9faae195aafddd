#include "cache/schedule.hpp"

#include <algorithm>

#include "memferry/base/size.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry {
namespace {

constexpr std::uint64_t kDefaultBudget = 256 * MiB;

// Long enough for the disk and for a consumer's cost per call, and short enough to start soon.
constexpr std::uint64_t kTileWork = 4 * MiB;

// Read-only tiles are loaded together up to this size.
constexpr std::uint64_t kSmallLoadWork = 1 * MiB;

// With fewer loads in the budget, the disk would idle between them.
constexpr std::uint64_t kWantedSlots = 8;

std::uint64_t divide_up(std::uint64_t value, std::uint64_t by) {
  return value / by + (value % by != 0 ? 1 : 0);
}

// The largest count up to `most` for which `fits` holds, or else 1.
template <class Fits>
std::uint64_t largest(std::uint64_t most, Fits fits) {
  std::uint64_t low = 1;
  while (low < most) {
    const std::uint64_t middle = low + (most - low + 1) / 2;
    fits(middle) ? low = middle : most = middle - 1;
  }
  return low;
}

std::vector<Rows> split_runs(const std::vector<Rows>& runs, std::uint64_t longest) {
  std::vector<Rows> tiles;
  for (Rows run : runs) {
    for (; run.count() > longest; run.start += longest) tiles.push_back({run.start, run.start + longest});
    tiles.push_back(run);
  }
  return tiles;
}

}  // namespace

TileSchedule::TileSchedule(std::span<const TileSource> sources, StreamOptions options)
    : order_(std::move(options.order)),
      array_rows_(sources.front().array().shape[0]),
      halo_(std::min(options.halo, array_rows_)) {
  check_order(options.write_back);
  if (runs() != nullptr && options.tile != 0) order_ = split_runs(*runs(), options.tile);
  fit_budget(sources, options);
}

void TileSchedule::check_order(bool writes_back) const {
  if (std::holds_alternative<std::monostate>(order_)) return;
  if (halo_ != 0 && (writes_back || row_numbers() != nullptr)) {
    throw Error::invalid("with an order, a halo needs slices and no write_back");
  }
  const auto check = [&](Rows rows) {
    if (rows.start <= rows.stop && rows.stop <= array_rows_) return;
    throw Error::invalid("the order names row " + std::to_string(std::max(rows.start, rows.stop - 1)) +
                         ", but the array has " + std::to_string(array_rows_) + " rows");
  };
  std::vector<Rows> written;
  const auto visit = [&](Rows rows) {
    check(rows);
    if (writes_back && rows.count() != 0) written.push_back(rows);
  };
  if (runs() != nullptr) {
    std::ranges::for_each(*runs(), visit);
  } else {
    for (const std::uint64_t row : *row_numbers()) visit({row, row + 1});
  }
  std::ranges::sort(written, {}, &Rows::start);
  const auto twice =
      std::ranges::adjacent_find(written, [](Rows one, Rows next) { return next.start < one.stop; });
  if (twice != written.end()) {
    throw Error::invalid("the order visits row " + std::to_string(std::next(twice)->start) +
                         " twice; with write_back, each row may come once");
  }
}

void TileSchedule::fit_budget(std::span<const TileSource> sources, const StreamOptions& options) {
  const auto cost = [&](std::uint64_t interior_rows) {
    const std::uint64_t rows = halo_ == 0 ? interior_rows : std::min(interior_rows + 2 * halo_, array_rows_);
    TileSource::Cost sum{};
    for (const TileSource& source : sources) {
      const TileSource::Cost one = source.cost(rows);
      sum = {sum.memory + one.memory, sum.work + one.work};
    }
    return sum;
  };
  const auto loads_before_store = [&](std::uint64_t rows) {
    return options.write_back ? std::min(divide_up(halo_, rows), divide_up(array_rows_, rows)) : 0;
  };
  const auto least_budget = [&](std::uint64_t rows) {
    return std::max<std::uint64_t>(2, loads_before_store(rows) + 1) * cost(rows).memory;
  };
  std::uint64_t budget =
      options.budget != 0 ? options.budget : std::min(kDefaultBudget, Machine::current().memory() / 8);
  const auto rows_for = [&](std::uint64_t work) {
    return largest(length(), [&](std::uint64_t rows) {
      return cost(rows).work <= work && cost(rows).memory <= budget / kWantedSlots;
    });
  };

  if (runs() != nullptr) {
    tile_rows_ = 1;
    for (const Rows run : *runs()) tile_rows_ = std::max(tile_rows_, run.count());
  } else if (options.tile != 0) {
    tile_rows_ = std::clamp<std::uint64_t>(length(), 1, options.tile);
  } else {
    // A tile shorter than its halos would read mostly halo.
    const auto fits = [&](std::uint64_t rows) {
      return options.budget == 0 || 2 * cost(rows).memory <= budget;
    };
    tile_rows_ = std::max(rows_for(kTileWork), largest(std::min(2 * halo_, length()), fits));
  }
  load_rows_ = tile_rows_;
  // OpenCL has no pointers, so most code for it wants each tile at the start of a buffer.
  const Place* device = sources.front().device();
  if (runs() == nullptr && !options.write_back && (device == nullptr || device->kind != "cl")) {
    load_rows_ = std::max(tile_rows_, round_down(rows_for(kSmallLoadWork), tile_rows_));
  }

  const std::uint64_t least = load_count() == 0 ? 0 : least_budget(load_rows_);
  if (options.budget == 0) budget = std::max(budget, 2 * least);
  if (budget < least) {
    throw Error::invalid("a budget of " + format_size(budget) + " is too small for tiles of " +
                         std::to_string(tile_rows_) + (tile_rows_ == 1 ? " row" : " rows") +
                         "; give at least " + std::to_string(least) + " bytes" +
                         (tile_rows_ == 1 ? "" : ", or a smaller tile"));
  }
  load_bytes_ = cost(load_rows_).memory;
  slots_ = std::max<std::uint64_t>(2, budget / std::max<std::uint64_t>(load_bytes_, page_size()));
  loads_before_store_ = loads_before_store(load_rows_);
}

std::uint64_t TileSchedule::load_count() const noexcept {
  return runs() != nullptr ? runs()->size() : divide_up(length(), load_rows_);
}

std::uint64_t TileSchedule::step_count() const noexcept {
  return runs() != nullptr ? runs()->size() : divide_up(length(), tile_rows_);
}

Rows TileSchedule::load(std::uint64_t index) const noexcept {
  if (runs() != nullptr) return (*runs())[index];
  return {index * load_rows_, std::min((index + 1) * load_rows_, length())};
}

Rows TileSchedule::with_halo(Rows interior) const noexcept {
  if (halo_ == 0) return interior;
  return {interior.start - std::min(interior.start, halo_), std::min(interior.stop + halo_, array_rows_)};
}

ArrayView TileSchedule::select(const ArrayView& array, Rows rows) const {
  if (row_numbers() == nullptr) return rows_of(array, rows);
  ArrayView part = rows_of(array, {0, rows.count()});
  const auto numbers = std::span(*row_numbers()).subspan(rows.start, rows.count());
  part.rows.assign(numbers.begin(), numbers.end());
  return part;
}

}  // namespace memferry
