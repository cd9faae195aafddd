#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "memferry/topology/place.hpp"

namespace memferry {

class Machine {
 public:
  [[nodiscard]] static const Machine& current();
  [[nodiscard]] std::span<const Place> places() const noexcept;
  [[nodiscard]] const Place& find(std::string_view name, std::optional<unsigned> cpu = std::nullopt) const;
  [[nodiscard]] std::optional<std::uint64_t> distance(const Place& from, const Place& to) const;
  [[nodiscard]] unsigned threads() const noexcept;
  [[nodiscard]] std::uint64_t memory() const noexcept;
  [[nodiscard]] std::uint64_t available_memory() const;
  [[nodiscard]] std::uint64_t cache_size() const noexcept;
};

}  // namespace memferry
