// What the C functions share: no exception leaves them.
#pragma once

#include <span>
#include <type_traits>

#include "memferry/base/park.hpp"
#include "memferry/memferry.h"
#include "memferry/memory/region.hpp"

struct memferry_buffer {
  memferry::Region region;
  std::byte* data;  // Where the CPU sees the region, if it can.
};

namespace memferry::c {

/// Describes the exception that is being handled.
memferry_status report(memferry_error* error) noexcept;

/// Runs `action`, which returns a status, or nothing for MEMFERRY_OK.
template <class Action>
memferry_status guarded(memferry_error* error, Action action) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(action())>) {
      action();
      return MEMFERRY_OK;
    } else {
      return action();
    }
  } catch (...) {
    return report(error);
  }
}

[[nodiscard]] inline memferry_status in_time(bool met) noexcept {
  return met ? MEMFERRY_OK : MEMFERRY_TIMEOUT;
}

[[nodiscard]] inline memferry_buffer* handle_of(Region region) {
  std::byte* data = region.place->addressable ? region.address() : nullptr;
  return new memferry_buffer{std::move(region), data};
}

[[nodiscard]] inline std::span<std::byte> span_at(void* data, std::size_t size) noexcept {
  return {static_cast<std::byte*>(data), size};
}

[[nodiscard]] inline std::span<const std::byte> span_at(const void* data, std::size_t size) noexcept {
  return {static_cast<const std::byte*>(data), size};
}

}  // namespace memferry::c
