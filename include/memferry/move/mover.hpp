/// Copies that do not make the caller wait.
///
///     Ticket ticket = copy(hot.span(), source);
///     ... other work ...
///     ticket.wait();
///
/// Sizes must match. Separate tickets are unordered unless one is given as the other's `after`. A bad
/// argument throws at once; a failure of the copy itself arrives through the ticket. In persistent memory,
/// a ticket ends well only once the bytes are durable.
#pragma once

#include <cstring>
#include <ranges>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "memferry/base/size.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/memory/persistent.hpp"
#include "memferry/move/engine.hpp"
#include "memferry/move/planner.hpp"
#include "memferry/move/ticket.hpp"

namespace memferry {

struct CopyOptions {
  /// Uses this engine alone, or throws ErrorKind::unavailable. Empty: the Mover chooses.
  std::string_view engine;

  /// Starts once this ticket has ended well; otherwise fails with its error.
  const Ticket* after = nullptr;

  Hints hints;
};

namespace detail {

class Router;

/// Up to this size, handing a copy between addresses to another thread costs more than doing it.
inline constexpr std::uint64_t kInlineCopyLimit = 1 * MiB;

/// The same, for a caller with Hints::background: waking another thread takes about as long as this copy.
inline constexpr std::uint64_t kBackgroundCopyLimit = 64 * KiB;

}  // namespace detail

/// Routes copies to engines. Any thread may call any member.
class Mover {
 public:
  /// The planner picks among `engines` by `profile`; where it knows nothing, it prefers earlier ones.
  /// Others take over what one fails to do.
  explicit Mover(std::vector<std::shared_ptr<Engine>> engines, Profile profile = {});
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;

  /// Waits for the copies in flight.
  ~Mover();

  /// The process's Mover, with every engine that memferry has. It is never destroyed.
  [[nodiscard]] static Mover& shared();

  /// The ends may overlap, unless through two mappings of one file.
  /// A large cold range of a mapped file is read or written as that file.
  Ticket copy(const Region& dst, const Region& src, const CopyOptions& options = {});

  /// Many copies under one ticket, in no order. Requires that no destination overlaps another region.
  Ticket copy(std::vector<Transfer> transfers, const CopyOptions& options = {});

  /// A strided copy, gather or scatter between arrays of one shape and item size. They may overlap.
  Ticket copy(const ArrayView& dst, const ArrayView& src, const CopyOptions& options = {});

  Ticket fill(const Region& dst, std::byte value, const CopyOptions& options = {});

  /// Takes the pages of `dst` in the background, so that a copy into it meets no page fault.
  /// Where no engine can, the ticket is done at once.
  Ticket prefault(const Region& dst, const CopyOptions& options = {});

  [[nodiscard]] std::span<const std::shared_ptr<Engine>> engines() const noexcept;

  /// How a copy of `bytes` would go now, and why, if the caller does not do it itself.
  [[nodiscard]] Plan plan(const Place& dst, const Place& src, std::uint64_t bytes) const;

  /// The same for these bytes, since how they are packed, and the hints, decide whether they cross
  /// compressed.
  [[nodiscard]] Plan plan(const Place& dst, const Region& src, const Hints& hints = {}) const;

  /// Whether the calling thread gains if bytes at `src` are copied to `dst` before it reads them.
  [[nodiscard]] Advice advise(const Place& dst, const Place& src) const;

 private:
  Ticket start(Batch work, std::vector<std::shared_ptr<const void>> owners, const CopyOptions& options);

  std::unique_ptr<detail::Router> router_;
};

/// Contiguous memory that can be copied byte for byte, such as a span or a vector of numbers.
template <class R>
concept PlainMemory = std::ranges::contiguous_range<R> && std::ranges::sized_range<R> &&
    std::is_trivially_copyable_v<std::ranges::range_value_t<R>>;

/// Copies on the shared Mover. Both ends must outlive the ticket, so neither may be a temporary container.
template <PlainMemory Dst, PlainMemory Src>
requires std::ranges::borrowed_range<Dst> && std::ranges::borrowed_range<Src> Ticket
copy(Dst&& dst, Src&& src, const CopyOptions& options = {}) {
  const std::span<std::byte> to = std::as_writable_bytes(std::span(dst));
  const std::span<const std::byte> from = std::as_bytes(std::span(src));
  const bool plain = options.engine.empty() && options.after == nullptr && !options.hints.background;
  if (plain && to.size() == from.size() && to.size() <= detail::kInlineCopyLimit &&
      !detail::may_be_persistent(to.data())) {
    if (!to.empty()) std::memmove(to.data(), from.data(), to.size());
    return {};
  }
  return Mover::shared().copy(Region::of(to), Region::of(from), options);
}

inline Ticket copy(const Region& dst, const Region& src, const CopyOptions& options = {}) {
  return Mover::shared().copy(dst, src, options);
}

inline Ticket copy(const Buffer& dst, const Buffer& src, const CopyOptions& options = {}) {
  return copy(dst.region(), src.region(), options);
}

inline Ticket fill(const Region& dst, std::byte value, const CopyOptions& options = {}) {
  return Mover::shared().fill(dst, value, options);
}

}  // namespace memferry
