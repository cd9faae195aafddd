/// Bytes at a place.
///
///     Buffer hot("fast", 1 << 30, {.prefault = true});
///
/// A *place name* is one that Machine::find takes, "file:/folder", "pmem:/path", or one of a registered
/// PlaceKind.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "memferry/memory/region.hpp"

namespace memferry {

namespace detail {
struct Whereabouts;
}

struct BufferOptions {
  /// Takes the pages now, so that a lack of memory is an error here and first use has no page faults.
  /// Otherwise a page that finds its node full when it is first touched comes from another.
  bool prefault = false;
};

/// A shared handle: copies of a Buffer are the same bytes, which live until the last handle or Region goes.
/// The bytes start out unspecified, because freed memory is pooled. They are page-aligned, and lie on huge
/// pages, which small buffers share.
class Buffer {
 public:
  Buffer() = default;

  /// Throws ErrorKind::unavailable for a missing place, and ErrorKind::out_of_memory if it has no room.
  Buffer(std::string_view place, std::uint64_t size, BufferOptions options = {});
  Buffer(const Place& place, std::uint64_t size, BufferOptions options = {});

  /// For a PlaceKind. `data` is where the CPU sees the bytes, if it can.
  Buffer(Region region, std::byte* data) : region_(std::move(region)), data_(data) {}

  /// The memory that a buffer of `size` bytes can take up: less than an eighth and a page more.
  [[nodiscard]] static std::uint64_t footprint(std::uint64_t size) noexcept;

  /// `bytes` with their place and owner, if they are part of a live Buffer.
  [[nodiscard]] static std::optional<Region> region_of(std::span<const std::byte> bytes);

  /// Null at a place that the CPU cannot see.
  [[nodiscard]] std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::uint64_t size() const noexcept { return region_.size; }

  /// Where it was taken, or where migrate() last took all of it; host_place() after a move of only part.
  [[nodiscard]] const Place& place() const noexcept;

  /// Throws at a place that the CPU cannot see.
  [[nodiscard]] std::span<std::byte> span() const;

  /// The bytes with their owner, which a copy keeps alive. Its place is the first one; see place_of().
  [[nodiscard]] const Region& region() const noexcept { return region_; }

 private:
  Region region_{.place = &host_place(), .writable = true};
  std::byte* data_ = nullptr;
  detail::Whereabouts* whereabouts_ = nullptr;  // Part of the owner, at a node.
};

/// The place of that name. Throws ErrorKind::unavailable, listing the places that exist.
[[nodiscard]] const Place& find_place(std::string_view name);

/// A kind of place that a later layer or a program adds. Any thread may call any member.
class PlaceKind {
 public:
  virtual ~PlaceKind() = default;

  /// The place named "<kind>:`argument`", or the nearest one if that is empty. It must never be destroyed.
  [[nodiscard]] virtual const Place& find(std::string_view argument) = 0;

  /// A larger Buffer is refused before allocate() is asked.
  [[nodiscard]] virtual std::uint64_t largest_buffer(const Place& place) const { return place.capacity; }

  [[nodiscard]] virtual Buffer allocate(const Place& place, std::uint64_t size, BufferOptions options) = 0;
};

/// Throws if `kind` is taken. `handler` is never destroyed.
void register_place_kind(const std::string& kind, std::unique_ptr<PlaceKind> handler);

}  // namespace memferry
