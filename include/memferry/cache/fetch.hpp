#pragma once

#include <span>
#include <vector>

#include "memferry/memory/file.hpp"
#include "memferry/move/ticket.hpp"

namespace memferry {

/// Some extents of a file on their way into memory: what a query plan needs of one batch.
class Fetch {
 public:
  enum class Route {
    direct,      ///< Into one pooled buffer, past the page cache.
    page_cache,  ///< Into the page cache, by the thread that waits, and seen through the file's mapping.
    resident,    ///< Already in the page cache, and seen through the mapping.
  };

  /// Starts it. Extents that are all resident are used where they lie; others go by `cold`.
  /// Throws, before allocating, if one reaches past the end of the file.
  Fetch(File& file, std::vector<Extent> extents, Route cold = Route::direct);

  [[nodiscard]] Route route() const noexcept { return route_; }

  /// Whether wait_until would return without waiting for a direct read.
  [[nodiscard]] bool done() const noexcept { return ticket_.done(); }

  /// Waits for the bytes, or returns false at `deadline`. Throws if they could not be read.
  bool wait_until(Deadline deadline) const;

  void cancel() const noexcept { ticket_.cancel(); }

  /// The bytes of each extent, in the order given. Read them only after the wait.
  [[nodiscard]] const std::vector<std::span<const std::byte>>& parts() const noexcept { return parts_; }

  /// Keeps parts() valid after the Fetch is gone.
  [[nodiscard]] std::shared_ptr<const void> owner() const {
    return route_ == Route::direct ? buffer_ : file_->mapping_owner();
  }

 private:
  void read_direct();

  std::shared_ptr<File> file_;
  std::vector<Extent> extents_;
  Route route_;
  std::shared_ptr<const void> buffer_;
  std::vector<std::span<const std::byte>> parts_;
  Ticket ticket_;
};

}  // namespace memferry
