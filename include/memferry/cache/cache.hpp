/// Copies of slow bytes in fast memory, made in the background and shared.
///
///     Cache cache("fast", 4 * GiB);
///     Entry entry = cache.access(std::span(column));   // starts the copy, or shares the one under way
///     ... other work ...
///     sum(entry.now<int>());                           // the copy if it is ready, else the source
///
/// A *block* is a range that was copied; any range inside one is a *hit*. The cache *stands back*, and
/// an entry gives the source, when the source is as fast as the copy would be or copying slows the program.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "memferry/cache/detail/guesses.hpp"
#include "memferry/cache/entry.hpp"
#include "memferry/move/mover.hpp"

namespace memferry {

/// Each policy runs on a thread that called the cache, with no lock held, and may run on several at once.
/// It must not call that cache. What it throws leaves access(); other entries of that block give the source.
struct CacheOptions {
  /// Never stands back, so an entry has a copy unless that failed or had no room.
  bool copy = false;

  /// Where the copy of `source` belongs, or null for no copy. It is asked at every access.
  /// By default, the place that the cache's name means to the calling thread.
  std::function<const Place*(const Region& source)> placement;

  /// Starts the copy of a block. By default, Mover::copy as the planner sees fit.
  std::function<Ticket(const Region& dst, const Region& src)> copier;

  /// Memory for a block. To say that there is none, it throws ErrorKind::out_of_memory, which stays in the
  /// cache. By default, a pooled and prefaulted Buffer.
  std::function<Buffer(const Place& place, std::uint64_t size)> allocator;

  /// Copies, and plans. It must outlive the cache. Null: Mover::shared().
  Mover* mover = nullptr;
};

struct CacheStats {
  std::uint64_t hits = 0;          ///< Accesses and peeks that found a block, ready or not.
  std::uint64_t misses = 0;        ///< Accesses that began a copy.
  std::uint64_t stood_back = 0;    ///< Accesses for which a copy would not pay.
  std::uint64_t no_room = 0;       ///< Accesses too large for the cache, or for its part not in use.
  std::uint64_t late = 0;          ///< Blocks that were wanted before their copy had ended.
  std::uint64_t failed = 0;        ///< Copies that failed.
  std::uint64_t evictions = 0;     ///< Blocks dropped to make room.
  std::uint64_t blocks = 0;        ///< Blocks in the cache now.
  std::uint64_t bytes_held = 0;    ///< Memory taken now, with that of dropped blocks that entries still use.
  std::uint64_t bytes_copied = 0;  ///< By all copies that ended well.
};

/// Any thread may call any member. A source is a Buffer, a Region at any place, or plain memory.
///
/// The cache keeps cached memory alive, so its address cannot be reused. The exception is plain memory that
/// is no part of a Buffer: invalidate that before freeing it. A mapped file is known by the file instead.
class Cache {
 public:
  /// `capacity` bounds the memory of all blocks at all places together. Throws ErrorKind::unavailable for
  /// a missing place, and ErrorKind::out_of_memory if the place or the cgroup limit is below `capacity`.
  Cache(std::string_view place, std::uint64_t capacity, CacheOptions options = {});
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;

  /// Stops the copies in flight, whose entries then give the source. Other entries keep their copy.
  ~Cache();

  /// Gives the block that holds `source`, or starts to copy it. Many threads that ask cause one copy.
  /// A hit on memory takes no lock and allocates nothing. A hit on a file checks that it has not changed.
  [[nodiscard]] Entry access(const Region& source) {
    if (source.place == nullptr || !source.place->addressable) return access_slowly(source);
    return access({source.address(), source.size}, source.owner != nullptr, source);
  }
  [[nodiscard]] Entry access(const Buffer& source) { return access(source.region()); }
  template <PlainMemory Source>
  requires std::ranges::borrowed_range<Source>
  [[nodiscard]] Entry access(Source&& source) {
    const auto bytes = std::as_bytes(std::span(source));
    return access(bytes, false, bytes);
  }

  /// As access(), but starts no copy: nothing unless a block holds `source`.
  [[nodiscard]] std::optional<Entry> peek(const Region& source);
  [[nodiscard]] std::optional<Entry> peek(const Buffer& source) { return peek(source.region()); }
  template <PlainMemory Source>
  requires std::ranges::borrowed_range<Source>
  [[nodiscard]] std::optional<Entry> peek(Source&& source) {
    return peek(Region::of(std::as_bytes(std::span(source))));
  }

  /// Drops every block that overlaps `range`, at every place. Call it after changing a source. When it
  /// returns, no copy that began before it is reading those bytes.
  void invalidate(const Region& range);
  void invalidate(const Buffer& range) { invalidate(range.region()); }
  template <PlainMemory Range>
  void invalidate(Range&& range) {
    invalidate(Region::of(std::as_bytes(std::span(range))));
  }

  /// Drops the blocks that no entry uses.
  void flush();

  /// Invalidates everything.
  void clear();

  /// What access() would do with `source`, and why, in a sentence.
  [[nodiscard]] std::string explain(const Region& source) const;

  /// The place that the cache's name means to the calling thread.
  [[nodiscard]] const Place& place() const;
  [[nodiscard]] std::uint64_t capacity() const noexcept;
  [[nodiscard]] CacheStats stats() const;

 private:
  [[nodiscard, gnu::always_inline]] Entry access(std::span<const std::byte> bytes, bool has_owner,
                                                 const auto& source) {
    if (guesses_.empty()) return access_slowly(source);
    const unsigned cpu = detail::current_cpu();
    const auto begin = reinterpret_cast<std::uintptr_t>(bytes.data());
    detail::Pin block = guesses_[cpu & (guesses_.size() - 1)]->find(begin, bytes.size(), has_owner, cpu);
    if (!block) [[unlikely]]
      return access_slowly(source);
    const std::uint64_t offset = begin - block.address();
    return {std::move(block), offset, bytes.size()};
  }

  [[nodiscard]] Entry access_slowly(const Region& source);
  [[nodiscard]] Entry access_slowly(std::span<const std::byte> source);

  std::unique_ptr<detail::CacheCore> core_;
  std::vector<const detail::Guesses*> guesses_;  // By CPU.
};

}  // namespace memferry
