// The bytes of a frame, apart from those of its chunks. docs/frame.md is their specification.
#pragma once

#include "codec/chunks.hpp"
#include "memferry/codec/frame.hpp"

namespace memferry::framing {

inline constexpr std::size_t kHeaderSize = 24, kTagSize = 16, kTrailerSize = 16;
inline constexpr std::uint64_t kPageKind = 0xFE, kEndKind = 0xFF;
inline constexpr std::size_t kMaxAxes = 64;
inline constexpr std::size_t kMaxFieldsSize = 2 * MiB;

struct Header {
  std::uint32_t chunk_size = 0;
  std::uint32_t chunks_per_page = 0;

  /// Throws unless `start`, up to kHeaderSize bytes, is a whole header of a version that this code knows.
  [[nodiscard]] static Header read(Bytes start, std::string_view name);
  void write(std::byte* out) const;
  [[nodiscard]] bool is_valid() const noexcept;
};

/// The 16 bytes before each record's body. The index repeats those of the chunks.
struct Tag {
  std::uint64_t form = 0;  ///< The kind and the sizes.
  std::uint64_t seal = 0;  ///< The body's checksum, bound to `form` and to the record's number.

  [[nodiscard]] static Tag at(Bytes bytes, std::size_t offset) noexcept {
    return {word_at(bytes, offset), word_at(bytes, offset + 8)};
  }
  [[nodiscard]] static Tag of_chunk(const Packing& packing, std::uint64_t number) noexcept;
  [[nodiscard]] static Tag of_block(std::uint64_t kind, Bytes body, std::uint64_t number) noexcept;

  [[nodiscard]] std::uint64_t kind() const noexcept { return form & 0xFF; }
  [[nodiscard]] std::uint64_t block_size() const noexcept { return form >> 16; }

  /// Throws unless a chunk can have this tag.
  [[nodiscard]] Packing packing(std::uint64_t number, std::string_view name) const;

  bool operator==(const Tag&) const = default;
};

/// With the tag and the padding.
[[nodiscard]] constexpr std::uint64_t record_size(std::uint64_t body_size) noexcept {
  return kTagSize + round_up(body_size, 8);
}

/// Puts the tag before the body of a record that starts at `out`, and the padding after. Returns its end.
std::byte* enclose(std::byte* out, const Tag& tag, std::size_t body_size) noexcept;

/// Writes a page or the end, and returns where that record ends.
std::byte* write_block(std::byte* out, std::uint64_t kind, Bytes body, std::uint64_t number) noexcept;

/// The body of a chunk's whole `record`. Throws unless its tag and padding are those of this chunk.
[[nodiscard]] Bytes body_of(Bytes record, const Packing& packing, std::uint64_t number,
                            std::string_view name);

/// The body of the last record.
struct End {
  std::uint64_t plain_size = 0;
  std::vector<std::uint64_t> pages;  ///< Where each page's record starts.
  std::optional<ArrayInfo> array;

  /// Checks the record's seal, that there are pages for `plain_size`, and that the array lies within that.
  [[nodiscard]] static End read(Bytes record, const Header& header, std::string_view name);
  [[nodiscard]] std::vector<std::byte> body() const;
};

/// What is wrong with `array` as a part of `plain_size` bytes, or null.
[[nodiscard]] const char* fault_of(const ArrayInfo& array, std::uint64_t plain_size) noexcept;

void write_trailer(std::byte* out, std::uint64_t end_offset) noexcept;

/// Where the last record starts, if `trailer` is one.
[[nodiscard]] std::optional<std::uint64_t> read_trailer(Bytes trailer) noexcept;

[[nodiscard]] Error cut_short(std::string_view name);

}  // namespace memferry::framing
