/// The bare 842 stream, as Linux and IBM's NX unit read and write it. A stream holds a CRC but no length,
/// so keep the length beside it, or use a Frame. Any thread may call any function.
///
///     std::vector<std::byte> stream(bound842(plain.size()));
///     stream.resize(encode842(stream, plain));
///     decode842(plain, stream);
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace memferry {

/// The longest stream that encode842 makes of `size` bytes, about 8% more than `size`.
[[nodiscard]] constexpr std::size_t bound842(std::size_t size) noexcept {
  // A word or a tail grows by at most 8 bits, the end takes 37, and streams are padded to whole words.
  return (size + size / 8 * 5 / 8 + 7 + 7) / 8 * 8;
}

/// Packs `plain` into `stream` and returns the stream's length, a multiple of 8. The rest of `stream` may
/// be overwritten too. The two must not overlap. Throws if the stream does not fit; bound842 always does.
[[nodiscard]] std::size_t encode842(std::span<std::byte> stream, std::span<const std::byte> plain);

/// Unpacks `stream` into `plain` and returns the plain length. The rest of `plain` may be overwritten too.
/// The two must not overlap. The stream is untrusted: if it is damaged or does not fit, this throws and
/// touches nothing outside the spans. Whatever follows the stream's CRC is ignored.
std::size_t decode842(std::span<std::byte> plain, std::span<const std::byte> stream);

/// Why a chunk was not packed or unpacked.
enum class Fault842 : std::uint8_t {
  none,
  no_room,       ///< The output does not fit. It is the only fault that packing has.
  truncated,     ///< The stream stops before its end mark and CRC.
  bad_template,  ///< An operation that the format does not have.
  bad_index,     ///< An index or a repeat that reaches before the first byte.
  bad_crc,       ///< The plain bytes are not those that were packed.
  bad_header,    ///< The header that Linux's NX driver adds contradicts the stream.
};

/// The fault in words, such as "the 842 stream fails its CRC".
[[nodiscard]] std::string_view describe(Fault842 fault) noexcept;

/// One of many independent chunks.
struct Chunk842 {
  std::span<std::byte> out;
  std::span<const std::byte> in;
  std::size_t size = 0;  ///< Set to the length written to `out`, or to 0 after a fault.
  Fault842 fault = Fault842::none;
};

/// Calls with at least this many chunks of like size run at full speed.
inline constexpr std::size_t kBatch842 = 8;

/// As the forms above for each chunk, on the calling thread, but faster, since chunks share the core.
/// A fault is stored, not thrown, and does not stop the other chunks. To skip data that does not shrink,
/// give an `out` shorter than `in`.
void encode842(std::span<Chunk842> chunks);
void decode842(std::span<Chunk842> chunks);

}  // namespace memferry
