// What the frame's code shares with Codec.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>

#include "memferry/base/error.hpp"
#include "memferry/codec/842.hpp"
#include "memferry/codec/codec.hpp"

namespace memferry::framing {

static_assert(std::endian::native == std::endian::little, "frames are little-endian");

using Bytes = std::span<const std::byte>;

[[nodiscard]] inline std::uint64_t word_at(Bytes bytes, std::size_t offset) noexcept {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes.data() + offset, sizeof(word));
  return word;
}

[[nodiscard]] constexpr std::uint64_t count_of(std::uint64_t size, std::uint64_t unit) noexcept {
  return size / unit + (size % unit != 0 ? 1 : 0);
}

/// The `index`th run of `unit` items, which is shorter if it is the last.
template <class T>
[[nodiscard]] std::span<T> piece_of(std::span<T> whole, std::size_t index, std::size_t unit) noexcept {
  return whole.subspan(index * unit, std::min(unit, whole.size() - index * unit));
}

/// A *group* is the chunks that one thread takes at a time, and for which `automatic` chooses once.
/// Their number is a power of two.
inline constexpr std::size_t kLargestGroup = kBatch842;
[[nodiscard]] constexpr std::size_t chunks_per_group(std::uint32_t chunk_size) noexcept {
  return std::clamp<std::size_t>(std::bit_floor(MiB / chunk_size), 1, kLargestGroup);
}

/// XXH3-64.
[[nodiscard]] std::uint64_t hash(Bytes bytes) noexcept;

/// As Packing::checksum.
[[nodiscard]] std::uint64_t checksum_of(Method method, Bytes stored) noexcept;

/// Whether a chunk can have this method, shuffle and pair of sizes.
[[nodiscard]] bool is_possible(const Packing& packing) noexcept;

/// "`name` is damaged: `fault`", with the way out.
[[nodiscard]] Error damaged(std::string_view name, const std::string& fault);

/// `codec`, or for `automatic` its choice for this group.
[[nodiscard]] Codec choose(const Codec& codec, Bytes group, std::uint32_t chunk_size);

/// Packs one chunk into as many bytes at `stored`, or fewer. Requires a method other than 842 and
/// `automatic`.
[[nodiscard]] Packing encode_chunk(const Codec& codec, std::byte* stored, Bytes plain);

/// Memory that only grows, and whose bytes are unspecified.
class Scratch {
 public:
  [[nodiscard]] std::span<std::byte> take(std::size_t size) {
    if (size > size_) {
      bytes_ = std::make_unique_for_overwrite<std::byte[]>(size);
      size_ = size;
    }
    return {bytes_.get(), size};
  }

 private:
  std::unique_ptr<std::byte[]> bytes_;
  std::size_t size_ = 0;
};

/// The calling thread's buffers, each with one use. Nothing may park while it holds one.
struct ThreadScratch {
  Scratch shuffled, sample, lz4, fetched, edges, discarded;
};
[[nodiscard]] ThreadScratch& thread_scratch();

/// Calls `work` with each index below `count`, beginning them in order. After a failure it begins no more,
/// and throws the error of the lowest index.
void for_each_index(const Parallel& parallel, std::size_t count,
                    const std::function<void(std::size_t)>& work);

}  // namespace memferry::framing
