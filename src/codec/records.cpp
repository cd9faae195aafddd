#include "codec/records.hpp"

#include <array>
#include <cerrno>

namespace memferry {
namespace framing {
namespace {

constexpr std::uint64_t kFirstMagic = 0x0A1A0A0D5A464D89;  // 89 "MFZ" CR LF 1A LF
constexpr std::uint64_t kLastMagic = 0x0A444E455A464D89;   // 89 "MFZEND" LF
constexpr std::uint64_t kVersion = 1;
constexpr std::uint64_t kArrayField = 1;
constexpr std::uint64_t kLargestCount = INT64_MAX;

std::uint64_t bits(std::uint64_t word, unsigned first, unsigned count) {
  return word >> first & ((std::uint64_t{1} << count) - 1);
}

std::uint64_t hash_words(std::uint64_t first, std::uint64_t second) {
  const std::array words = {first, second};
  return hash(std::as_bytes(std::span(words)));
}

void append(std::vector<std::byte>& out, Bytes bytes) {
  out.insert(out.end(), bytes.begin(), bytes.end());
  out.resize(round_up(out.size(), 8));
}

void append(std::vector<std::byte>& out, const std::vector<std::uint64_t>& words) {
  append(out, std::as_bytes(std::span(words)));
}

// Reads the body of the last record, or a field of it, from front to back.
struct Cursor {
  Bytes rest;
  std::string_view name;

  Bytes take(std::uint64_t count, std::size_t unit = 1) {
    if (count > rest.size() / unit) throw damaged(name, "its last record is shorter than its sizes say");
    const Bytes taken = rest.first(count * unit);
    rest = rest.subspan(std::min<std::size_t>(round_up(taken.size(), 8), rest.size()));
    return taken;
  }

  std::uint64_t word() { return word_at(take(8), 0); }

  std::vector<std::uint64_t> words(std::uint64_t count) {
    const Bytes bytes = take(count, 8);
    std::vector<std::uint64_t> words(count);
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(words)).begin());
    return words;
  }
};

ArrayInfo read_array(Cursor field) {
  ArrayInfo array;
  array.offset = field.word();
  array.item_size = field.word();
  const std::uint64_t order = field.word();
  if (order > 1) throw damaged(field.name, "its array has an unknown order");
  array.fortran_order = order == 1;
  array.shape = field.words(field.word());
  array.dtype.assign(reinterpret_cast<const char*>(field.rest.data()), field.rest.size());
  return array;
}

}  // namespace

Error cut_short(std::string_view name) { return damaged(name, "it is cut short"); }

bool Header::is_valid() const noexcept {
  return chunk_size >= 64 && chunk_size <= kMaxChunkSize && chunk_size % 8 == 0 &&
         std::has_single_bit(chunks_per_page) && chunks_per_page <= 65536;
}

Header Header::read(Bytes start, std::string_view name) {
  if (!Frame::recognizes(start)) {
    throw Error(
        ErrorKind::io,
        std::string(name) + " does not begin as a memferry frame does; give what pack or compress made",
        EBADMSG);
  }
  if (start.size() < kHeaderSize) throw cut_short(name);
  const std::uint64_t form = word_at(start, 8), version = bits(form, 0, 16);
  if (version > kVersion) {
    throw Error(ErrorKind::io,
                std::string(name) + " is of version " + std::to_string(version) +
                    " of the format, and this memferry reads up to version 1; upgrade memferry",
                EBADMSG);
  }
  if (word_at(start, 16) != hash(start.first(16))) throw damaged(name, "its header fails its checksum");
  const std::uint64_t page_bits = bits(form, 16, 16);
  const Header header{static_cast<std::uint32_t>(bits(form, 32, 32)), page_bits < 32 ? 1U << page_bits : 0};
  if (version == 0 || !header.is_valid()) throw damaged(name, "its header has impossible values");
  return header;
}

void Header::write(std::byte* out) const {
  const std::uint64_t page_bits = std::countr_zero(chunks_per_page);
  const std::uint64_t form = kVersion | page_bits << 16 | std::uint64_t{chunk_size} << 32;
  const std::array words = {kFirstMagic, form, hash_words(kFirstMagic, form)};
  std::memcpy(out, words.data(), kHeaderSize);
}

Tag Tag::of_chunk(const Packing& packing, std::uint64_t number) noexcept {
  const std::uint64_t form = static_cast<std::uint64_t>(packing.method) |
                             std::uint64_t{packing.shuffle} << 8 | std::uint64_t{packing.stored_size} << 16 |
                             std::uint64_t{packing.plain_size} << 40;
  return {form, packing.checksum ^ hash_words(form, number)};
}

Tag Tag::of_block(std::uint64_t kind, Bytes body, std::uint64_t number) noexcept {
  const std::uint64_t form = kind | body.size() << 16;
  return {form, hash(body) ^ hash_words(form, number)};
}

Packing Tag::packing(std::uint64_t number, std::string_view name) const {
  const Packing packing{static_cast<Method>(kind()), static_cast<std::uint8_t>(bits(form, 8, 8)),
                        static_cast<std::uint32_t>(bits(form, 40, 24)),
                        static_cast<std::uint32_t>(bits(form, 16, 24)), seal ^ hash_words(form, number)};
  if (!is_possible(packing))
    throw damaged(name, "chunk " + std::to_string(number) + " has an impossible size or method");
  return packing;
}

std::byte* enclose(std::byte* out, const Tag& tag, std::size_t body_size) noexcept {
  std::memcpy(out, &tag, kTagSize);
  std::fill(out + kTagSize + body_size, out + record_size(body_size), std::byte{0});
  return out + record_size(body_size);
}

std::byte* write_block(std::byte* out, std::uint64_t kind, Bytes body, std::uint64_t number) noexcept {
  std::ranges::copy(body, out + kTagSize);
  return enclose(out, Tag::of_block(kind, body, number), body.size());
}

Bytes body_of(Bytes record, const Packing& packing, std::uint64_t number, std::string_view name) {
  if (Tag::at(record, 0) != Tag::of_chunk(packing, number))
    throw damaged(name, "chunk " + std::to_string(number) + " is not the one that the index lists");
  const Bytes padding = record.subspan(kTagSize + packing.stored_size);
  if (std::ranges::count(padding, std::byte{0}) != std::ssize(padding))
    throw damaged(name, "chunk " + std::to_string(number) + " has stray bytes after it");
  return record.subspan(kTagSize, packing.stored_size);
}

const char* fault_of(const ArrayInfo& array, std::uint64_t plain_size) noexcept {
  if (array.shape.size() > kMaxAxes) return "has more than 64 axes";
  if (array.dtype.size() > MiB) return "has a dtype of more than 1 MiB";
  // Even an empty array has strides, which must not overflow.
  std::uint64_t size = std::max<std::uint64_t>(array.item_size, 1);
  bool empty = array.item_size == 0;
  for (const std::uint64_t length : array.shape) {
    empty = empty || length == 0;
    if (__builtin_mul_overflow(size, std::max<std::uint64_t>(length, 1), &size)) size = UINT64_MAX;
  }
  if (size > kLargestCount) return "has an impossible shape";
  if (array.offset > plain_size || (!empty && size > plain_size - array.offset))
    return "reaches past the end of the data";
  return nullptr;
}

End End::read(Bytes record, const Header& header, std::string_view name) {
  Cursor cursor{record.subspan(kTagSize), name};
  if (Tag::at(record, 0) != Tag::of_block(kEndKind, cursor.rest, 0) || record.size() % 8 != 0)
    throw damaged(name, "its last record fails its checksum");
  End end;
  end.plain_size = cursor.word();
  if (end.plain_size > kLargestCount) throw damaged(name, "its size is impossible");
  end.pages = cursor.words(count_of(count_of(end.plain_size, header.chunk_size), header.chunks_per_page));
  if (cursor.rest.size() > kMaxFieldsSize) throw damaged(name, "its last record is too long");
  while (!cursor.rest.empty()) {
    const std::uint64_t field = cursor.word();
    const Bytes value = cursor.take(bits(field, 32, 32));
    if (bits(field, 0, 32) != kArrayField) continue;
    if (end.array) throw damaged(name, "it describes two arrays");
    end.array = read_array({value, name});
    if (const char* fault = fault_of(*end.array, end.plain_size))
      throw damaged(name, std::string("its array ") + fault);
  }
  return end;
}

std::vector<std::byte> End::body() const {
  std::vector<std::byte> out;
  append(out, std::vector{plain_size});
  append(out, pages);
  if (!array) return out;
  const std::uint64_t length = 8 * (4 + array->shape.size()) + array->dtype.size();
  append(out, {kArrayField | length << 32, array->offset, array->item_size, array->fortran_order ? 1U : 0U,
               array->shape.size()});
  append(out, array->shape);
  append(out, std::as_bytes(std::span(array->dtype)));
  return out;
}

void write_trailer(std::byte* out, std::uint64_t end_offset) noexcept {
  const std::array words = {end_offset, kLastMagic};
  std::memcpy(out, words.data(), kTrailerSize);
}

std::optional<std::uint64_t> read_trailer(Bytes trailer) noexcept {
  if (word_at(trailer, 8) != kLastMagic) return std::nullopt;
  return word_at(trailer, 0);
}

}  // namespace framing

bool Frame::recognizes(std::span<const std::byte> start) noexcept {
  return start.size() >= 8 && framing::word_at(start, 0) == framing::kFirstMagic;
}

}  // namespace memferry
