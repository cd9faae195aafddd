/// Frames written and read from first byte to last, with no seeking and in bounded memory, so they can pass
/// through pipes. The caller does the I/O. Each object is for one thread at a time, and is of no use after
/// it has thrown for any cause but a bad argument.
#pragma once

#include "memferry/codec/frame.hpp"

namespace memferry {

/// The frame is the outputs of write() and finish(), joined. How the input is cut does not change it.
class FrameWriter {
 public:
  /// Throws if an option is out of range.
  explicit FrameWriter(FrameOptions options = {});
  FrameWriter(FrameWriter&&) noexcept;
  FrameWriter& operator=(FrameWriter&&) noexcept;
  ~FrameWriter();

  /// The most that writing `size` more bytes, in any number of calls, and then finishing can put out.
  [[nodiscard]] std::size_t bound(std::size_t size,
                                  const std::optional<ArrayInfo>& array = std::nullopt) const noexcept;

  /// Takes all of `plain`, and returns how many bytes it put in `out`, which must have room for
  /// bound(plain.size()). It holds back up to a few chunks. A few MiB a call keep all threads busy.
  [[nodiscard]] std::size_t write(std::span<std::byte> out, std::span<const std::byte> plain);

  /// Ends the frame. `out` must have room for bound(0, array), and `array` must lie within the plain bytes.
  [[nodiscard]] std::size_t finish(std::span<std::byte> out,
                                   const std::optional<ArrayInfo>& array = std::nullopt);

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Gives no byte before its chunk has passed its checks. Only finish() tells that nothing is missing.
class FrameReader {
 public:
  /// `name` is what errors call the frame.
  explicit FrameReader(Parallel parallel = {}, std::string name = "the frame");
  FrameReader(FrameReader&&) noexcept;
  FrameReader& operator=(FrameReader&&) noexcept;
  ~FrameReader();

  /// Takes a copy of the next bytes of the frame. To bound memory, read() until it gives 0 between calls.
  void feed(std::span<const std::byte> stored);

  /// Puts the next plain bytes in `plain` and returns their number: 0 if it must be fed, or at the end.
  /// Bytes before a damaged chunk may be lost with it.
  [[nodiscard]] std::size_t read(std::span<std::byte> plain);

  /// Call it when the input has ended and read() gives 0. Throws unless that was exactly one whole frame.
  /// Returns the array that the frame describes, if any.
  std::optional<ArrayInfo> finish();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace memferry
