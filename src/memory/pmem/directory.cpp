#include "memory/pmem/directory.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "memferry/base/error.hpp"

namespace memferry::pmem {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr std::array<char, 8> kMagic{'m', 'e', 'm', 'f', 'e', 'r', 'r', 'y'};

struct StoredHeader {
  std::array<char, 8> magic = kMagic;
  std::uint32_t version = Directory::kVersion;
  std::uint32_t length = 0;  // With the records and the checksum.
  std::uint64_t claimed = 0;
};

struct StoredRecord {
  std::uint64_t offset, size;
  std::uint32_t name_length, note_length;
};

// FNV-1a.
std::uint64_t checksum_of(std::span<const std::byte> bytes) {
  std::uint64_t sum = 0xcbf29ce484222325;
  for (const std::byte byte : bytes) sum = (sum ^ static_cast<std::uint64_t>(byte)) * 0x100000001b3;
  return sum;
}

void append(std::vector<std::byte>& bytes, const void* data, std::size_t size) {
  bytes.resize(bytes.size() + size);
  std::memcpy(&*bytes.begin() + (bytes.size() - size), data, size);
}

bool take(std::span<const std::byte>& rest, void* data, std::size_t size) {
  if (rest.size() < size) return false;
  std::memcpy(data, rest.data(), size);
  rest = rest.subspan(size);
  return true;
}

std::optional<Record> take_record(std::span<const std::byte>& rest, std::uint64_t claimed) {
  StoredRecord stored{};
  if (!take(rest, &stored, sizeof stored) || stored.name_length > kLongestName ||
      stored.note_length > kLongestNote || stored.offset > claimed || stored.size > claimed - stored.offset) {
    return std::nullopt;
  }
  Record record{std::string(stored.name_length, 0), std::string(stored.note_length, 0),
                Extent{stored.offset, stored.size}};
  if (!take(rest, record.name.data(), stored.name_length) ||
      !take(rest, record.note.data(), stored.note_length))
    return std::nullopt;
  return record;
}

}  // namespace

std::vector<std::byte> Directory::encode() const {
  std::vector<std::byte> bytes(sizeof(StoredHeader));
  for (const auto& [name, note, extent] : records) {
    const StoredRecord stored{extent.offset, extent.size, static_cast<std::uint32_t>(name.size()),
                              static_cast<std::uint32_t>(note.size())};
    append(bytes, &stored, sizeof stored);
    append(bytes, name.data(), name.size());
    append(bytes, note.data(), note.size());
  }
  const StoredHeader header{.length = static_cast<std::uint32_t>(bytes.size() + sizeof(std::uint64_t)),
                            .claimed = claimed};
  std::memcpy(bytes.data(), &header, sizeof header);
  const std::uint64_t checksum = checksum_of(bytes);
  append(bytes, &checksum, sizeof checksum);
  return bytes;
}

bool Directory::is_marked(std::span<const std::byte> bytes) {
  return bytes.size() >= kMagic.size() && std::memcmp(bytes.data(), kMagic.data(), kMagic.size()) == 0;
}

std::optional<Directory> Directory::decode(std::span<const std::byte> bytes, const std::string& holder) {
  StoredHeader header;
  std::uint64_t checksum = 0;
  std::span rest = bytes;
  if (!is_marked(bytes) || !take(rest, &header, sizeof header)) return std::nullopt;
  if (header.version > kVersion) {
    throw Error(ErrorKind::unavailable, holder + " has version " + std::to_string(header.version) +
                                            " of memferry's format, and this release reads version " +
                                            std::to_string(kVersion) + "; upgrade memferry");
  }
  if (header.length < sizeof header + sizeof checksum || header.length > bytes.size()) return std::nullopt;
  const std::span summed = bytes.first(header.length - sizeof checksum);
  std::memcpy(&checksum, summed.data() + summed.size(), sizeof checksum);
  if (checksum != checksum_of(summed)) return std::nullopt;

  Directory directory{.claimed = header.claimed};
  for (rest = summed.subspan(sizeof header); !rest.empty();) {
    std::optional<Record> record = take_record(rest, header.claimed);
    if (!record) return std::nullopt;
    directory.records.push_back(std::move(*record));
  }
  return directory;
}

}  // namespace memferry::pmem
