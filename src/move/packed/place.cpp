#include <algorithm>
#include <limits>

#include "memferry/codec/frame.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/topology/machine.hpp"
#include "move/packed/store.hpp"

namespace memferry {
namespace packed {
namespace {

const Place& place_of_packed_files() {
  static const auto* const place = new Place{.name = "packed:file", .kind = "packed"};
  return *place;
}

class PackedKind final : public PlaceKind {
 public:
  const Place& find(std::string_view argument) override {
    if (argument.empty()) return packed_place();
    if (argument == "file") return place_of_packed_files();
    throw Error(ErrorKind::unavailable,
                "there is no place 'packed:" + std::string(argument) + "'; write 'packed' alone");
  }

  // Zeros shrink about this much, and nothing shrinks more.
  [[nodiscard]] std::uint64_t largest_buffer(const Place& place) const override {
    return 256 * place.capacity;
  }

  Buffer allocate(const Place& /*place*/, std::uint64_t size, BufferOptions /*options*/) override {
    return Store::buffer(size);
  }
};

[[maybe_unused]] const bool packed_kind_registered =
    (register_place_kind("packed", std::make_unique<PackedKind>()), true);

class FrameBytes final : public PackedBytes {
 public:
  explicit FrameBytes(Frame frame) : frame_(std::move(frame)) {
    // A writer keeps to one codec, and its first page of index is wanted soon anyway.
    const auto first =
        frame_.chunks({0, std::min<std::uint64_t>(frame_.plain_size(), 64ULL * frame_.chunk_size())});
    const auto decodable = [](const Chunk& chunk) { return devices_decode(chunk.packing); };
    if (!first.empty() && std::ranges::all_of(first, decodable)) {
      ratio_ = static_cast<double>(frame_.stored().size) / static_cast<double>(frame_.plain_size());
    }
  }

  [[nodiscard]] std::string name() const override { return frame_.name(); }
  [[nodiscard]] std::uint32_t chunk_size() const noexcept override { return frame_.chunk_size(); }
  [[nodiscard]] double ratio_for_devices() const noexcept override { return ratio_; }

  [[nodiscard]] std::vector<StoredChunk> chunks(Extent plain) const override {
    std::vector<StoredChunk> found;
    for (const Chunk& chunk : frame_.chunks(plain)) {
      Region stored = frame_.stored().slice(chunk.stored_offset, chunk.packing.stored_size);
      stored.owner = owner_;
      found.push_back({chunk.number, chunk.packing, std::move(stored)});
    }
    return found;
  }

 private:
  const Frame frame_;
  // Even for a frame that is only lent, since a ticket for bytes with no owner would block a worker.
  const std::shared_ptr<const void> owner_ = std::make_shared<Frame>(frame_);
  double ratio_ = std::numeric_limits<double>::infinity();
};

}  // namespace
}  // namespace packed

const Place& packed_place() {
  static const auto* const place =
      new Place{.name = "packed", .kind = "packed", .capacity = Machine::current().memory()};
  return *place;
}

Region unpacked(const Frame& frame) {
  auto bytes = std::make_shared<packed::FrameBytes>(frame);
  packed::PackedBytes* handle = bytes.get();
  const Place& place = frame.stored().place->addressable ? packed_place() : packed::place_of_packed_files();
  return {&place, handle, 0, frame.plain_size(), false, std::move(bytes)};
}

std::uint64_t stored_size(const Region& region) {
  if (region.size == 0 || !is_packed(*region.place)) return region.size;
  const packed::PackedBytes& bytes = packed::PackedBytes::of(region);
  const std::uint64_t step = 1024ULL * bytes.chunk_size(), end = region.offset + region.size;
  std::uint64_t total = 0;
  for (std::uint64_t at = region.offset, next = 0; at < end; at = next) {
    next = std::min(end, (at / step + 1) * step);
    for (const packed::StoredChunk& chunk : bytes.chunks({at, next - at})) total += chunk.stored.size;
  }
  return total;
}

}  // namespace memferry
