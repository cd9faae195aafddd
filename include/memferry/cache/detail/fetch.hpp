#pragma once

#include <span>
#include <vector>

#include "memferry/cache/cache.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/move/ticket.hpp"

namespace memferry::detail {

/// Some extents of a file on their way into memory: what a query plan needs of one batch.
/// One thread at a time may wait; any may call done() and cancel() meanwhile.
class Fetch {
 public:
  enum class Route {
    direct,      ///< Into one pooled buffer, past the page cache.
    page_cache,  ///< Into the page cache, by the thread that waits, and seen through the file's mapping.
    resident,    ///< Already in the page cache, and seen through the mapping.
    cache,       ///< In a Cache, or on its way there.
  };

  /// One extent. Its route is final, and its bytes may be read, only after the wait.
  struct Part {
    Route route = Route::direct;
    std::span<const std::byte> bytes;
    std::shared_ptr<const void> owner;  ///< Keeps `bytes` valid after the Fetch is gone.
  };

  /// What a cache is asked for in place of an extent: a range around it.
  struct Block {
    Extent range;
    bool may_add = true;  ///< If not, it is used only if the cache has it.
  };

  /// Starts it. Extents that are all resident are used where they lie; others go by `cold`, which is
  /// direct or page_cache. Throws, before allocating, if one reaches past the end of the file.
  Fetch(File& file, std::vector<Extent> extents, Route cold = Route::direct);

  /// Asks `cache` first, for one of `blocks` for each extent. An extent of which the cache has no
  /// copy goes as above. Throws if the CPU cannot see the cache's place.
  Fetch(File& file, std::vector<Extent> extents, Route cold, Cache& cache, std::span<const Block> blocks);

  /// Whether the reads that are under way have ended.
  [[nodiscard]] bool done() const noexcept;

  /// Waits for the bytes, or returns false at `deadline`. Throws if they could not be read.
  bool wait(Deadline deadline = kNever);

  /// Stops its own reads. The cache's go on, since others may want them.
  void cancel() const noexcept { ticket_.cancel(); }

  /// In the order of the extents.
  [[nodiscard]] const std::vector<Part>& parts() const noexcept { return parts_; }

 private:
  struct Asked {
    std::size_t part;
    std::uint64_t offset_in_block;
    Entry entry;
  };

  void require_extents() const;
  [[nodiscard]] Ticket start(const std::vector<std::size_t>& which);
  [[nodiscard]] Ticket read_direct(const std::vector<std::size_t>& which);
  void take_copies();
  void map_pages() const;

  std::shared_ptr<File> file_;
  std::vector<Extent> extents_;
  Route cold_;
  std::vector<Part> parts_;
  std::vector<Asked> asked_;
  bool copies_taken_ = false;
  Ticket ticket_;
  Ticket second_try_;  // For the copies that the cache began and did not finish.
};

/// Throws unless the CPU can read what a cache holds at `place`.
void require_visible(const Place& place);

}  // namespace memferry::detail
