/// A *frame* is the stored form of some *plain* bytes: chunks, each packed alone, and an index of them.
/// docs/frame.md specifies it.
///
///     std::vector<std::byte> bytes = compress(plain, {.codec = Codec::parse("zstd")});
///     Frame(Region::of(std::span(bytes))).read(part, offset);
///
/// A frame is untrusted input. Damage, or a later version of the format, throws ErrorKind::io with the code
/// EBADMSG. frame_stream.hpp writes and reads frames piece by piece.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "memferry/codec/codec.hpp"
#include "memferry/memory/region.hpp"

namespace memferry {

/// Says that some of a frame's plain bytes are an array with no gaps.
struct ArrayInfo {
  /// As `descr` in a .npy file: a type such as "<f8", or the text of a list of fields.
  std::string dtype;
  std::uint64_t item_size = 1;
  std::vector<std::uint64_t> shape;
  bool fortran_order = false;

  /// Where it starts in the plain bytes: after the header, if they are a .npy file.
  std::uint64_t offset = 0;

  bool operator==(const ArrayInfo&) const = default;
};

struct FrameOptions {
  Codec codec;

  /// A multiple of 8, from 64 to kMaxChunkSize. A read decodes whole chunks; larger ones pack better.
  std::uint32_t chunk_size = kDefaultChunkSize;

  /// The chunks that one page of the index lists: a power of two, up to 65536.
  std::uint32_t chunks_per_page = 1024;

  /// It never changes the frame's bytes.
  Parallel parallel;
};

/// One chunk of a frame, as the index lists it.
struct Chunk {
  std::uint64_t number = 0;
  std::uint64_t plain_offset = 0;
  std::uint64_t stored_offset = 0;  ///< In the frame's bytes. A multiple of 8.

  /// Its sizes and method are known to be possible, and its bytes to lie within the frame.
  Packing packing;

  [[nodiscard]] Extent plain() const noexcept { return {plain_offset, packing.plain_size}; }
  [[nodiscard]] Extent stored() const noexcept { return {stored_offset, packing.stored_size}; }
};

/// A frame that is open for reading at any offset. Copies share it, and any thread may call any member.
class Frame {
 public:
  /// Reads the two ends of `stored`, which is exactly one frame, in memory or in a file.
  /// The index is read as it is needed, and a few MiB of it are kept at most.
  explicit Frame(Region stored);

  [[nodiscard]] static Frame open(const std::filesystem::path& path);

  /// Whether `start`, the first 8 or more bytes of something, is how a frame begins.
  [[nodiscard]] static bool recognizes(std::span<const std::byte> start) noexcept;

  /// The frame's own bytes.
  [[nodiscard]] const Region& stored() const noexcept;

  /// What messages call it: the file's name, or "the frame".
  [[nodiscard]] const std::string& name() const noexcept;

  /// The number of plain bytes. It is only the frame's word; see vouch().
  [[nodiscard]] std::uint64_t plain_size() const noexcept;

  /// The plain size of each chunk but the last.
  [[nodiscard]] std::uint32_t chunk_size() const noexcept;
  [[nodiscard]] std::uint64_t chunk_count() const noexcept;

  /// It lies within plain_size().
  [[nodiscard]] const std::optional<ArrayInfo>& array() const noexcept;

  /// The chunks that hold some of `plain`, in order, which is also their order in stored().
  /// For a frame in a file it may wait for a read of the index. Throws if `plain` reaches past plain_size().
  [[nodiscard]] std::vector<Chunk> chunks(Extent plain) const;

  /// Fills `plain` with the plain bytes from `offset` on, and reads no chunk but theirs.
  void read(std::span<std::byte> plain, std::uint64_t offset, const Parallel& parallel = {}) const;

  /// As read() on one thread, for a caller that has fetched the chunks itself: `stored` is the frame's bytes
  /// from `stored_offset` on, and includes all of chunks({offset, plain.size()}).
  void decode(std::span<std::byte> plain, std::uint64_t offset, std::span<const std::byte> stored,
              std::uint64_t stored_offset) const;

  /// Decodes and checks the chunks that hold `plain`, and keeps nothing.
  void check(Extent plain, const Parallel& parallel = {}) const;

  /// Call it before allocating `plain.size` bytes, or for each piece of them. It throws unless the frame
  /// has stored bytes in proportion, or else really decodes to that many.
  void vouch(Extent plain, const Parallel& parallel = {}) const;

 private:
  class Contents;
  std::shared_ptr<const Contents> contents_;
};

/// A frame of `plain`, which `array` may describe.
[[nodiscard]] std::vector<std::byte> compress(std::span<const std::byte> plain,
                                              const FrameOptions& options = {},
                                              const std::optional<ArrayInfo>& array = std::nullopt);

/// The plain bytes of `frame`.
[[nodiscard]] std::vector<std::byte> decompress(std::span<const std::byte> frame,
                                                const Parallel& parallel = {});

}  // namespace memferry
