#include "codec/842/nx_header.hpp"

#include <algorithm>

#include "codec/842/bits.hpp"
#include "codec/842/tuned.hpp"

namespace memferry::x842 {
namespace {

constexpr std::size_t kHeaderStart = 5, kGroupEntry = 10, kMostGroups = 32;

std::size_t u16_at(const std::byte* at) { return __builtin_bswap16(load<std::uint16_t>(at)); }
std::size_t u32_at(const std::byte* at) { return __builtin_bswap32(load<std::uint32_t>(at)); }

// Decodes a group that has `ignore` more bytes than `out` takes.
Fault842 decode_group(std::span<std::byte> out, std::span<const std::byte> stream, std::size_t ignore) {
  std::vector<std::byte> padded(ignore != 0 ? out.size() + ignore : 0);
  Chunk842 chunk{.out = ignore != 0 ? std::span(padded) : out, .in = stream};
  tuned::decode({&chunk, 1});
  if (chunk.fault != Fault842::none && chunk.fault != Fault842::no_room) return chunk.fault;
  if (chunk.fault == Fault842::no_room || chunk.size != chunk.out.size()) return Fault842::bad_header;
  if (ignore != 0) std::copy_n(padded.begin(), out.size(), out.begin());
  return Fault842::none;
}

}  // namespace

bool has_nx_header(std::span<const std::byte> input) noexcept {
  return input.size() >= 2 && u16_at(input.data()) == 0xF842;
}

std::optional<NxHeader> read_nx_header(std::span<const std::byte> input) {
  if (input.size() < kHeaderStart) return std::nullopt;
  const auto count = std::to_integer<std::size_t>(input[4]);
  const std::size_t header_size = kHeaderStart + count * kGroupEntry;
  if (count == 0 || count > kMostGroups || header_size > input.size()) return std::nullopt;
  NxHeader header{.groups = {}, .ignore = u16_at(&input[2])};
  std::size_t end = 0;
  for (std::size_t entry = kHeaderStart; entry < header_size; entry += kGroupEntry) {
    const std::size_t start = end + u16_at(&input[entry]);
    end = start + u32_at(&input[entry + 2]);
    if (start < header_size || end > input.size()) return std::nullopt;
    header.groups.push_back({input.subspan(start, end - start), u32_at(&input[entry + 6])});
  }
  if (header.ignore > header.groups.back().plain_size) return std::nullopt;
  return header;
}

void decode_groups(Chunk842& chunk) {
  chunk.size = 0;
  chunk.fault = Fault842::bad_header;
  const auto header = read_nx_header(chunk.in);
  if (!header) return;
  std::size_t written = 0;
  for (const NxHeader::Group& group : header->groups) {
    const std::size_t ignore = &group == &header->groups.back() ? header->ignore : 0;
    const std::size_t size = group.plain_size - ignore;
    chunk.fault = size > chunk.out.size() - written
                      ? Fault842::no_room
                      : decode_group(chunk.out.subspan(written, size), group.stream, ignore);
    if (chunk.fault != Fault842::none) return;
    written += size;
  }
  chunk.size = written;
}

}  // namespace memferry::x842
