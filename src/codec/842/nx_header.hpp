// The header that Linux's NX driver puts before its output when a buffer breaks one of the unit's rules.
// It lists groups, each a whole stream of its own.
#pragma once

#include <optional>
#include <vector>

#include "memferry/codec/842.hpp"

namespace memferry::x842 {

struct NxHeader {
  struct Group {
    std::span<const std::byte> stream;
    std::size_t plain_size;
  };
  std::vector<Group> groups;  // At least one.
  std::size_t ignore;         // The bytes at the end of the last group that only fill it up.
};

[[nodiscard]] bool has_nx_header(std::span<const std::byte> input) noexcept;

/// Gives nothing if the header does not fit `input`.
[[nodiscard]] std::optional<NxHeader> read_nx_header(std::span<const std::byte> input);

/// Decodes input that has the header.
void decode_groups(Chunk842& chunk);

}  // namespace memferry::x842
