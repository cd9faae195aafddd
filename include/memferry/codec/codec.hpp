/// Fewer bytes, a *chunk* at a time. Chunks are independent, so any number can be worked on at once.
/// This is the level below a Frame, for callers that keep each chunk's Packing themselves.
/// Everything here runs on the calling thread, and any thread may call it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "memferry/base/size.hpp"

namespace memferry {

inline constexpr std::uint32_t kDefaultChunkSize = 64 * KiB;
inline constexpr std::uint32_t kMaxChunkSize = 8 * MiB;

/// Frames store these numbers.
enum class Method : std::uint8_t {
  raw = 0,
  ibm842 = 1,
  lz4 = 2,
  zstd = 3,
  automatic = 0x80,  ///< Never stored: lz4 or zstd, and a shuffle, by trial on a sample of each few chunks.
};

/// "raw", "842", "lz4", "zstd" or "auto".
[[nodiscard]] std::string_view name_of(Method method) noexcept;

/// All that is needed to decode and check one chunk, beside its stored bytes.
struct Packing {
  Method method = Method::raw;

  /// 0, or the width of the items whose bytes were regrouped before packing. With n whole items, byte b of
  /// item i went to b * n + i, and the bytes after the last whole item stayed. A raw chunk has none.
  std::uint8_t shuffle = 0;

  std::uint32_t plain_size = 0;
  std::uint32_t stored_size = 0;  ///< Less than plain_size, or for a raw chunk the same.

  /// XXH3-64 of the stored bytes. For 842, whose stream has a CRC of its own, it is the XOR of the stream's
  /// last two little-endian 64-bit words, where that CRC lies (or the word itself, if there is only one).
  /// So an 842 chunk is sound if this matches, the CRC matches, and it decodes to plain_size bytes.
  std::uint64_t checksum = 0;

  /// Whether `stored` has this size and checksum.
  [[nodiscard]] bool matches(std::span<const std::byte> stored) const noexcept;

  bool operator==(const Packing&) const = default;
};

/// How to pack.
struct Codec {
  Method method = Method::ibm842;

  /// For zstd, 1 to 22, or below 0 for more speed; 0 is 1. For lz4, 2 to 12 picks its slow, strong encoder.
  int level = 0;

  /// The width of the numbers in the data, up to 255, whose bytes are then regrouped so that like ones lie
  /// together. 0 or 1: no shuffle. With `automatic` it is only tried, and with 0 the usual widths are.
  unsigned shuffle = 0;

  /// Reads "842", "lz4", "zstd", "raw" or "auto", with an optional level, as in "zstd:9".
  [[nodiscard]] static Codec parse(std::string_view name, unsigned shuffle = 0);

  /// Throws if the method has no such level, or the shuffle is too wide.
  void validate() const;

  /// Packs `plain` as chunks of `chunk_size` bytes, of which the last may be shorter, and fills in a Packing
  /// for each. Chunk i is stored at `stored[i * chunk_size]`, raw if it does not shrink.
  /// Requires: `stored` is as long as `plain` and apart from it, and `packings` has one for each chunk.
  void encode(std::span<std::byte> stored, std::span<const std::byte> plain, std::uint32_t chunk_size,
              std::span<Packing> packings) const;
};

/// One chunk to decode. Its spans have the sizes that the packing gives.
struct Decoding {
  Packing packing;
  std::span<const std::byte> stored;
  std::span<std::byte> plain;
  std::uint64_t number = 0;  ///< What an error calls it.
};

/// Checks and decodes each chunk; eight or more in a call are faster than one at a time. The packings and
/// stored bytes are untrusted: damage throws ErrorKind::io with the code EBADMSG, and touches nothing outside
/// the spans. `source` is what an error calls their origin.
void decode(std::span<const Decoding> chunks, std::string_view source = "the data");

/// The threads that a frame is packed or unpacked on. on_threads(), in move/parallel.hpp, makes one.
struct Parallel {
  unsigned threads = 1;

  /// Calls `work` on the calling thread and on up to `count - 1` others, and returns when all calls have.
  /// `work` does not throw, and any one call finishes whatever the others leave. Unused with one thread.
  std::function<void(unsigned count, const std::function<void()>& work)> run;
};

}  // namespace memferry
