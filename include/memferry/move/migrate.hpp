/// Moves memory to another node. Its addresses and its bytes stay as they are.
///
///     Migration moving = migrate(std::span(column), "hbm");
///     ... other work, which may read and write the column ...
///     moving.wait();
///
/// Pages move whole, so bytes that share the first or last page go along. Pages that are not yet touched
/// come at the new place when they are. Migrations run one after another, in the order of the calls.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "memferry/memory/arena.hpp"
#include "memferry/move/mover.hpp"

namespace memferry {

struct MigrateOptions {
  /// A promise that until the ticket is done nothing writes to the bytes or changes their mapping, and that
  /// no device has them registered. Large runs are then copied, and the copy is mapped in their place.
  /// Reading them meanwhile is fine.
  bool exclusive = false;

  /// The most threads to work with. 0: as many as the machine allows, up to 8.
  unsigned threads = 0;
};

/// What became of the bytes. Each is counted once.
struct MigrationReport {
  enum class Cause {
    no_room,    ///< The node is full.
    busy,       ///< The page stayed pinned, as by a device or a long read, through several tries.
    shared,     ///< Another process maps the page too, such as a forked child.
    refused,    ///< The kernel does not move such a page, or failed.
    cancelled,  ///< The migration was cancelled first.
  };

  struct Left {
    std::span<const std::byte> bytes;
    Cause cause;
  };

  std::uint64_t moved = 0;
  std::uint64_t already_there = 0;
  std::uint64_t absent = 0;  ///< In no memory: untouched, swapped out, or only on disk.
  std::vector<Left> left;    ///< What stayed behind, in the order of addresses.
};

/// A migration under way. If anything is left behind, wait() throws an Error that sums up the report:
/// ErrorKind::out_of_memory for a full node. However it ends, every byte keeps its value.
class [[nodiscard]] Migration : public Ticket {
 public:
  /// One of no bytes, which is done.
  Migration() = default;

  /// Sleeps until the migration ends, well or not. The report lives as long as this object.
  [[nodiscard]] const MigrationReport& report() const;

 private:
  friend Migration migrate(std::span<const Region> ranges, const Place& place, const MigrateOptions& options);
  Migration(std::shared_ptr<detail::Job> job, std::shared_ptr<const MigrationReport> report) noexcept
      : Ticket(std::move(job)), report_(std::move(report)) {}

  std::shared_ptr<const MigrationReport> report_;
};

/// Why pages cannot be moved between this machine's nodes, or nothing if they can or it has only one.
[[nodiscard]] std::optional<std::string> why_no_migration();

/// Moves `ranges`, which may overlap and need no alignment, under one ticket.
/// Throws ErrorKind::invalid_argument, having changed nothing, if `place` is no node or a range is unmapped
/// or is a device's memory; and ErrorKind::unavailable if a container forbids moving pages.
Migration migrate(std::span<const Region> ranges, const Place& place, const MigrateOptions& options = {});

inline Migration migrate(std::span<const Region> ranges, std::string_view place,
                         const MigrateOptions& options = {}) {
  return migrate(ranges, find_place(place), options);
}

inline Migration migrate(const Region& range, std::string_view place, const MigrateOptions& options = {}) {
  return migrate(std::span(&range, 1), place, options);
}

inline Migration migrate(const Buffer& buffer, std::string_view place, const MigrateOptions& options = {}) {
  return migrate(Region::of(buffer.span(), buffer.region().owner), place, options);
}

/// Moves all its pages, and sends its new ones there too. It must outlive the ticket, so dropping that waits,
/// unless `owner` keeps it alive. The allocator may write at any time, so `exclusive` counts for nothing.
Migration migrate(Arena& arena, std::string_view place, const MigrateOptions& options = {},
                  const std::shared_ptr<const void>& owner = {});

/// Items of any type, without what they point to. They must outlive the ticket, so dropping it waits.
template <std::ranges::contiguous_range Items>
requires(std::ranges::borrowed_range<Items> &&
         !std::is_same_v<std::ranges::range_value_t<Items>, Region>) Migration
    migrate(Items&& items, std::string_view place, const MigrateOptions& options = {}) {
  return migrate(Region::of(std::as_bytes(std::span(items))), place, options);
}

}  // namespace memferry
