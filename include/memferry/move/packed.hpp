/// Compressed bytes as a place. A Region there has the size and the offsets of the plain bytes, so a copy
/// to it encodes and a copy from it decodes, at any offset.
///
///     Buffer cold("packed", 8 * GiB);              // takes memory as it is written, and less than that
///     copy(cold.region(), column).wait();
///     copy(tile, unpacked(frame).slice(at, tile.size)).wait();
#pragma once

#include <memory>

#include "memferry/move/engine.hpp"

namespace memferry {

class Frame;
struct ArrayInfo;

/// "packed": compressed DRAM. A Buffer there starts out as zeros.
[[nodiscard]] const Place& packed_place();

[[nodiscard]] inline bool is_packed(const Place& place) noexcept { return place.kind == "packed"; }

/// The plain bytes of `frame`, read-only, at "packed" or, for a frame in a file, at "packed:file".
/// A copy from them reads only the chunks that it needs, and decodes those on several threads, in a few
/// MiB for each. A damaged chunk fails that copy. The region keeps the frame.
[[nodiscard]] Region unpacked(const Frame& frame);

/// The bytes that hold `region` now: those of each chunk that it touches, or its size if it is not packed.
[[nodiscard]] std::uint64_t stored_size(const Region& region);

/// A frame of the plain bytes of `region`, which `array` may describe. Whole chunks at a packed place are
/// taken as they are stored. Anything else is copied to "packed" first.
[[nodiscard]] std::vector<std::byte> frame_of(const Region& region, const ArrayInfo* array = nullptr);

/// "packed": threads that encode and decode between packed and addressable places.
/// It reads a frame's file through Mover::shared().
[[nodiscard]] std::shared_ptr<Engine> make_packed_engine();

}  // namespace memferry
