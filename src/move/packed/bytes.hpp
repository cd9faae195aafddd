// What the handle of a Region at a packed place points to.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "memferry/codec/codec.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/move/packed.hpp"

namespace memferry::packed {

struct StoredChunk {
  std::uint64_t number = 0;
  Packing packing;
  Region stored;  ///< In memory or in a file, with an owner.

  /// Requires that they are in memory.
  [[nodiscard]] std::span<const std::byte> bytes() const noexcept { return {stored.address(), stored.size}; }
};

/// Plain bytes that are kept as chunks. Any thread may call any member.
class PackedBytes {
 public:
  virtual ~PackedBytes() = default;

  /// Requires is_packed(*region.place).
  [[nodiscard]] static PackedBytes& of(const Region& region) noexcept {
    return *static_cast<PackedBytes*>(region.handle);
  }

  /// What messages call them.
  [[nodiscard]] virtual std::string name() const = 0;

  /// The plain size of each chunk but the last.
  [[nodiscard]] virtual std::uint32_t chunk_size() const noexcept = 0;

  /// The chunks that hold some of `plain` now, in order. It may wait for a disk.
  [[nodiscard]] virtual std::vector<StoredChunk> chunks(Extent plain) const = 0;

  /// About how many bytes would cross a link for each plain one, if a device decoded them.
  /// Infinite if none can.
  [[nodiscard]] virtual double ratio_for_devices() const noexcept = 0;
};

[[nodiscard]] inline bool devices_decode(const Packing& packing) noexcept {
  return packing.method == Method::ibm842 || packing.method == Method::raw;
}

/// The chunks that a step of encoding or decoding takes, so that it stays in the CPU's cache.
inline constexpr std::size_t kChunksAtOnce = 8;

/// 842, or raw for several chunks of which no sample shrinks, since noise is the slowest to encode.
[[nodiscard]] Codec codec_for(std::span<const std::byte> plain);

/// Encodes `plain`, which is up to kChunksAtOnce chunks of the default size, and calls `take` with each.
void encode_chunks(std::span<const std::byte> plain,
                   const std::function<void(std::size_t, const Packing&, std::span<const std::byte>)>& take);

}  // namespace memferry::packed
