#pragma once

#include <string>

#include "flow/channel/descriptor.hpp"
#include "memferry/base/detail/fork.hpp"
#include "memferry/base/error.hpp"
#include "memferry/flow/detail/channel_waiting.hpp"

namespace memferry::named {

/// Sleeps on words that another process changes. Wakers always fence, as a heavy fence stops at the process.
struct BetweenProcesses : detail::ChannelPolicy {
  static bool has_heavy_fence() noexcept { return false; }
  static void heavy_fence() noexcept {}
  static void park(const ParkWord& word, std::uint32_t expected, Deadline deadline);
  static void wake(const ParkWord& word, int count) noexcept;
};

using Sleepers = detail::Sleepers<BetweenProcesses>;

/// The first page of a segment. The peer may write anything here, so each value is read once and checked.
struct Header {
  static constexpr std::uint64_t kFormat = 0x31'6e'61'68'63'66'6d;  // "mfchan1"

  std::atomic<std::uint64_t> format{kFormat};
  std::atomic<std::uint32_t> closed{0};
  // Bytes since the start.
  alignas(detail::kApart) std::atomic<std::uint64_t> sent{0};
  alignas(detail::kApart) std::atomic<std::uint64_t> received{0};
  alignas(detail::kApart) Sleepers receiver;
  alignas(detail::kApart) Sleepers sender;
};

/// Comes before each piece of a message in the ring. The pieces, joined, are the label and then the bytes.
struct Record {
  std::uint32_t size;
  std::uint32_t label_size : 30;
  std::uint32_t first : 1;
  std::uint32_t last : 1;

  [[nodiscard]] static constexpr std::uint64_t footprint(std::uint64_t size) noexcept {
    return sizeof(Record) + (size + 7) / 8 * 8;
  }
};

[[nodiscard]] Error corrupt(const std::string& title);

/// The shared memory: a Header and the ring, which is mapped twice in a row so that no record wraps.
/// Its size is sealed, so the peer cannot make an access fault.
class Segment {
 public:
  /// The sender makes the memory.
  [[nodiscard]] static Descriptor create(std::uint64_t capacity, const std::string& title);

  /// Throws if `memory` is not such a segment.
  Segment(const Descriptor& memory, bool sends, const std::string& title);
  Segment(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] Header& header() const noexcept { return *reinterpret_cast<Header*>(base_); }
  [[nodiscard]] std::uint64_t capacity() const noexcept { return capacity_; }

  /// capacity() bytes from here on are the ring's.
  [[nodiscard]] std::byte* at(std::uint64_t position) const noexcept {
    return ring_ + (position & (capacity_ - 1));
  }

 private:
  void unmap() noexcept;

  std::byte *base_ = nullptr, *ring_ = nullptr;
  std::uint64_t capacity_ = 0;
  std::uint32_t forks_ = detail::fork_count();
};

}  // namespace memferry::named
