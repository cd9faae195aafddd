#pragma once

#include <atomic>

#include "move/packed/bytes.hpp"

namespace memferry::packed {

/// Hears the memory that a Store is about to take in all, each time that grows, on any thread.
/// It refuses by throwing, which fails the copy.
using Allowance = std::function<void(std::uint64_t bytes)>;

/// The bytes of a Buffer at "packed". A chunk is never changed, only replaced, so a reader needs no lock
/// while it decodes.
class Store final : public PackedBytes {
 public:
  [[nodiscard]] static Buffer buffer(std::uint64_t size, Allowance allowance = {});

  /// The memory that a Store of `size` bytes takes before anything is written.
  [[nodiscard]] static std::uint64_t overhead(std::uint64_t size) noexcept;

  /// The memory that a Store of `plain` is likely to take, judged from a few pages of it.
  [[nodiscard]] static std::uint64_t estimate(std::span<const std::byte> plain);

  /// Requires a writable region.
  [[nodiscard]] static Store& of(const Region& region) noexcept {
    return static_cast<Store&>(PackedBytes::of(region));
  }

  Store(std::uint64_t size, Allowance allowance);

  [[nodiscard]] std::string name() const override { return "a buffer at packed"; }
  [[nodiscard]] std::uint32_t chunk_size() const noexcept override { return kDefaultChunkSize; }
  [[nodiscard]] std::vector<StoredChunk> chunks(Extent plain) const override;
  [[nodiscard]] double ratio_for_devices() const noexcept override;

  /// All that it takes now.
  [[nodiscard]] std::uint64_t memory() const noexcept { return memory_.load(std::memory_order_relaxed); }

  /// Does transfers from addresses to this Store, which are in the order of their offsets here.
  void write(std::span<const Transfer> transfers);

  /// Writes the plain bytes of a chunk that was encoded elsewhere. If they are exactly one of this Store's
  /// chunks, it is kept as it is, and is checked only when it is read.
  void write_encoded(const Region& dst, const Packing& packing, std::span<const std::byte> stored);

 private:
  // A Packing, and then the stored bytes. Null for zeros that were never written.
  using Piece = std::shared_ptr<const std::byte[]>;

  [[nodiscard]] Extent extent_of(std::uint64_t chunk) const noexcept;
  [[nodiscard]] StoredChunk chunk(std::uint64_t number, const Piece& piece) const;
  void write_whole(std::uint64_t first, std::span<const std::byte> plain);
  void patch(std::uint64_t number, std::span<const Transfer> transfers);
  [[nodiscard]] Piece admit(const Packing& packing, std::span<const std::byte> stored);
  void keep(std::uint64_t number, const Packing& packing, std::span<const std::byte> stored);
  void replace(std::uint64_t number, Piece piece) noexcept;

  const std::uint64_t size_;
  const Allowance allowance_;
  std::vector<Piece> pieces_;  // Each guarded by its lock_for().
  std::atomic<std::uint64_t> memory_, written_{0};
};

}  // namespace memferry::packed
