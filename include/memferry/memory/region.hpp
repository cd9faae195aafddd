#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "memferry/topology/place.hpp"

namespace memferry {

/// The place of any address whose node nobody has looked up.
[[nodiscard]] const Place& host_place();

/// Some bytes at a place. Files and device memory are not pointers, so a region is a handle and an offset.
struct Region {
  const Place* place = nullptr;

  /// What `offset` counts from: an address at an addressable place, a File at a file place,
  /// and elsewhere whatever that place's engine expects.
  void* handle = nullptr;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  bool writable = false;

  /// Keeps the bytes alive. Without one, the caller does.
  std::shared_ptr<const void> owner;

  [[nodiscard]] static Region of(std::span<std::byte> bytes, std::shared_ptr<const void> owner = {}) {
    return {&host_place(), bytes.data(), 0, bytes.size(), true, std::move(owner)};
  }

  [[nodiscard]] static Region of(std::span<const std::byte> bytes, std::shared_ptr<const void> owner = {}) {
    return {&host_place(), const_cast<std::byte*>(bytes.data()), 0, bytes.size(), false, std::move(owner)};
  }

  /// Requires an addressable place.
  [[nodiscard]] std::byte* address() const noexcept { return static_cast<std::byte*>(handle) + offset; }

  /// A part of this region with the same owner. Throws if it reaches outside.
  [[nodiscard]] Region slice(std::uint64_t start, std::uint64_t length) const;

  /// As slice(), but unchecked and with no owner: for pieces of a region that is kept alive elsewhere.
  [[nodiscard]] Region borrow(std::uint64_t start, std::uint64_t length) const noexcept {
    return {place, handle, offset + start, length, writable, {}};
  }
};

/// A range of bytes within something larger.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;

  [[nodiscard]] std::uint64_t end() const noexcept { return offset + size; }
  bool operator==(const Extent&) const = default;
};

}  // namespace memferry
