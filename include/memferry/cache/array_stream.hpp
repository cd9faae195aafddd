/// The scratchpad: arrays come by in *tiles*, runs of rows along axis 0, while later tiles load.
/// A tile's *interior* is its own rows; its *halo* is the neighbouring rows on each side.
/// stream.hpp has the typed form for one span.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "memferry/base/park.hpp"
#include "memferry/codec/frame.hpp"
#include "memferry/move/mover.hpp"

namespace memferry {

/// The rows from `start` up to, but not including, `stop`.
struct Rows {
  std::uint64_t start = 0, stop = 0;

  [[nodiscard]] std::uint64_t count() const noexcept { return stop - start; }
  bool operator==(const Rows&) const = default;
};

/// All rows from first to last; or these runs, a tile each; or these rows, gathered into tiles.
using Order = std::variant<std::monostate, std::vector<Rows>, std::vector<std::uint64_t>>;

struct StreamOptions {
  /// Bounds the memory of the tiles being loaded and written, the current one and the previous one.
  /// 0: 256 MiB, or more if `tile` or one row needs it.
  std::uint64_t budget = 0;

  /// Rows in a tile's interior. 0: about 4 MiB of them, or 16 MiB on a device. It also splits longer runs of
  /// `order`.
  std::uint64_t tile = 0;

  /// Rows on each side, as they were before this pass. There are fewer at the ends of the array.
  std::uint64_t halo = 0;

  /// Makes the tiles of each writable array writable, and writes their interiors back.
  bool write_back = false;

  /// Copies even what is resident, so that later changes to the source do not show in a tile.
  bool copy = false;

  /// The place of the tiles. Empty: resident data is used where it lies, and the rest comes to "local".
  /// With "fast", a tile stays in other memory if copying it would not pay. Any other name is obeyed,
  /// a device's too. The budget then bounds the tiles there, and apart from that the host memory that they
  /// pass.
  std::string to;

  Order order;

  /// Threads that copy tiles between memories. 0: the stream finds the number at which the loop is fastest.
  unsigned copy_threads = 0;

  /// Whether packed tiles cross to a device as they are, and are decoded there. Unset: only while that is
  /// measured to be faster.
  std::optional<bool> decode_on_device;

  /// Copies, and plans. It must outlive the stream. Null: Mover::shared().
  Mover* mover = nullptr;
};

/// One step of a stream: the same rows of each array.
struct Step {
  /// The interior, as rows of the source; or, when rows are gathered, as positions in the order.
  Rows rows;

  /// How many rows of each tile come before its interior.
  std::uint64_t halo_before = 0;

  /// Each stays valid for as long as its owner is kept.
  std::vector<ArrayView> tiles;

  /// For a stream to a device: the bytes of each tile, packed in C order. `tiles` then have no `data`.
  /// Call used_on() before queueing work on one, so that its reuse and its write-back wait for that work.
  std::vector<Region> on_device;
};

struct StreamStats {
  std::uint64_t tile_rows = 0;
  std::uint64_t depth = 0;           ///< Loads now kept ahead of the consumer.
  std::uint64_t stalls = 0;          ///< Times that the consumer had to wait.
  std::uint64_t bytes_in_place = 0;  ///< Handed out without a copy.
  std::uint64_t bytes_copied = 0;    ///< From memory.
  std::uint64_t bytes_read = 0;      ///< From files.
  std::uint64_t bytes_decoded = 0;   ///< From packed arrays, in memory or in files.
};

/// An array in a frame, or at "packed". Its tiles are read-only, and are decoded ahead of the loop.
struct PackedArray {
  /// The array that the frame describes, or else its bytes.
  explicit PackedArray(Frame stored);

  /// The same on one axis, in the order in which it is stored. Throws if its items have another size.
  PackedArray(Frame stored, std::uint64_t item_size);

  /// An array in `bytes`, which are at a packed place. Or on a card, and then it can be written back.
  PackedArray(Region bytes, ArrayInfo described);

  std::optional<Frame> frame;
  Region plain;
  ArrayInfo array;
};

using StreamedArray = std::variant<ArrayView, PackedArray>;

/// For one thread at a time. An array without an owner must outlive the stream and its tiles.
class ArrayStream {
 public:
  /// Starts loading. Throws unless the arrays have the same number of rows and the budget holds two tiles.
  ArrayStream(std::vector<ArrayView> arrays, StreamOptions options);

  /// The same, where some of the arrays may be packed.
  [[nodiscard]] static ArrayStream of(std::vector<StreamedArray> arrays, StreamOptions options);

  ArrayStream(ArrayStream&&) noexcept;
  ArrayStream& operator=(ArrayStream&&) noexcept;

  /// Closes the stream. Only close() can report a failed write.
  ~ArrayStream();

  /// Writes back the current step and gives the next. At the end it closes the stream and gives nothing.
  /// An error closes the stream too.
  [[nodiscard]] std::optional<Step> next();

  /// Does the waiting of next(), but returns false at `deadline`. The current step ends with the first call.
  [[nodiscard]] bool prepare(Deadline deadline);

  /// Writes back the current step, waits for all writes, and throws the first error.
  /// Returns false if `deadline` came first; call it again then.
  bool close(Deadline deadline = kNever);

  /// The number of steps in all.
  [[nodiscard]] std::uint64_t size() const noexcept;
  [[nodiscard]] StreamStats stats() const noexcept;

  /// The cores that copying leaves for the current step, at least 1. A loop that runs its kernel on this
  /// many threads lets the stream balance the two.
  [[nodiscard]] unsigned compute_threads() const noexcept;

  /// How each array's tiles come now, and why: a line for each.
  [[nodiscard]] std::string explain() const;

 private:
  class Pipeline;
  explicit ArrayStream(std::unique_ptr<Pipeline> pipeline) noexcept;

  std::unique_ptr<Pipeline> pipeline_;
};

}  // namespace memferry
