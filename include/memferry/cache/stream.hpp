/// Tiles of a span, loaded ahead of the loop. The span may lie in a mapped file.
///
///     for (auto tile : Stream(std::span(column), {.budget = 256 << 20})) sum += add(tile);
#pragma once

#include <iterator>
#include <span>
#include <type_traits>

#include "memferry/base/error.hpp"
#include "memferry/cache/array_stream.hpp"

namespace memferry {

/// A contiguous range of const T, halo included. It stays valid for as long as a copy of it exists.
template <class T>
class Tile {
 public:
  Tile() = default;
  explicit Tile(Step step)
      : data_(reinterpret_cast<T*>(step.tiles[0].data)),
        size_(step.tiles[0].shape[0]),
        on_device_(step.on_device.empty() ? Region() : std::move(step.on_device[0])),
        rows_(step.rows),
        halo_before_(step.halo_before),
        writable_(step.tiles[0].writable),
        owner_(std::move(step.tiles[0].owner)) {}

  [[nodiscard]] const T* data() const { return items().data(); }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] const T* begin() const { return data(); }
  [[nodiscard]] const T* end() const { return data() + size(); }
  const T& operator[](std::size_t index) const noexcept { return data_[index]; }

  /// Its bytes, halo included. This is how to use a tile on a device, where data() and the spans throw.
  [[nodiscard]] Region region() const {
    if (on_device_.place != nullptr) return on_device_;
    return {&host_place(), data_, 0, size_ * sizeof(T), writable_, owner_};
  }

  /// As Step::rows and Step::halo_before.
  [[nodiscard]] Rows rows() const noexcept { return rows_; }
  [[nodiscard]] std::size_t halo_before() const noexcept { return halo_before_; }

  [[nodiscard]] std::span<const T> interior() const { return items().subspan(halo_before_, rows_.count()); }

  [[nodiscard]] bool is_writable() const noexcept { return writable_; }

  /// The interior, to change until the loop advances. Throws without `write_back`.
  [[nodiscard]] std::span<T> writable() const {
    return writable_with_halo().subspan(halo_before_, rows_.count());
  }

  /// As writable(), with the halo to compute in. Only the interior is written back.
  [[nodiscard]] std::span<T> writable_with_halo() const {
    if (!writable_) throw Error::invalid("this tile is read-only; stream with write_back to change it");
    return items();
  }

 private:
  [[nodiscard]] std::span<T> items() const {
    if (on_device_.place == nullptr) return {data_, size_};
    throw Error::invalid("the CPU cannot see a tile on " + on_device_.place->name + "; use its region()");
  }

  T* data_ = nullptr;
  std::size_t size_ = 0;
  Region on_device_;
  Rows rows_;
  std::size_t halo_before_ = 0;
  bool writable_ = false;
  std::shared_ptr<const void> owner_;
};

/// One pass over `items`, which must outlive the stream and its tiles. The end of the loop throws if a
/// write failed; after leaving it early, call close().
template <class T>
class Stream {
  static_assert(std::is_trivially_copyable_v<T>, "a stream copies its items as bytes");

 public:
  using Item = std::remove_const_t<T>;

  class Iterator {
   public:
    using value_type = Tile<Item>;
    using difference_type = std::ptrdiff_t;

    explicit Iterator(ArrayStream& stream) : stream_(&stream) { ++*this; }
    const value_type& operator*() const noexcept { return tile_; }
    bool operator==(std::default_sentinel_t) const noexcept { return stream_ == nullptr; }
    void operator++(int) { ++*this; }
    Iterator& operator++() {
      std::optional<Step> step = stream_->next();
      tile_ = step ? value_type(std::move(*step)) : value_type();
      if (!step) stream_ = nullptr;
      return *this;
    }

   private:
    ArrayStream* stream_;
    value_type tile_;
  };

  template <std::size_t kExtent>
  explicit Stream(std::span<T, kExtent> items, StreamOptions options = {})
      : stream_({{.data = reinterpret_cast<std::byte*>(const_cast<Item*>(items.data())),
                  .item_size = sizeof(T),
                  .shape = {items.size()},
                  .strides = {sizeof(T)},
                  .writable = !std::is_const_v<T>}},
                std::move(options)) {}

  /// The items of a packed array, as in `Stream<float>(Frame::open("x.npy.mfz"))`.
  explicit Stream(const Frame& frame, StreamOptions options = {})
      : stream_(ArrayStream::of({PackedArray(frame, sizeof(T))}, std::move(options))) {}

  /// The items in `bytes`, which are on a card or at a packed place.
  explicit Stream(const Region& bytes, StreamOptions options = {})
      : stream_(ArrayStream::of({items_of(bytes)}, std::move(options))) {}

  [[nodiscard]] Iterator begin() { return Iterator(stream_); }
  [[nodiscard]] std::default_sentinel_t end() const noexcept { return {}; }

  bool close(Deadline deadline = kNever) { return stream_.close(deadline); }
  [[nodiscard]] StreamStats stats() const noexcept { return stream_.stats(); }
  [[nodiscard]] unsigned compute_threads() const noexcept { return stream_.compute_threads(); }
  [[nodiscard]] std::string explain() const { return stream_.explain(); }

 private:
  static PackedArray items_of(Region bytes) {
    if (bytes.size % sizeof(T) != 0) {
      throw Error::invalid(std::to_string(bytes.size) + " bytes are not whole items of " +
                           std::to_string(sizeof(T)));
    }
    bytes.writable = bytes.writable && !std::is_const_v<T>;
    return {bytes, {.item_size = sizeof(T), .shape = {bytes.size / sizeof(T)}}};
  }

  ArrayStream stream_;
};

}  // namespace memferry
