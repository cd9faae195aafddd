// One trial of both frame parsers on any bytes, for the fuzzer and for the seeded test.
#pragma once

#include <cerrno>

#include "codec/records.hpp"
#include "memferry/codec/frame_stream.hpp"

namespace memferry::testing {

/// Gives each record the seal that its bytes call for, so that damage gets past the checksums.
/// With `index_too`, it first makes the index and the trailer agree with the chunks, where their sizes allow.
inline void reseal(std::span<std::byte> frame, bool index_too) {
  using namespace framing;
  const auto put = [&](std::size_t offset, const auto& value) {
    if (offset + sizeof(value) <= frame.size()) std::memcpy(&frame[offset], &value, sizeof(value));
  };
  if (frame.size() < kHeaderSize) return;
  put(16, hash(frame.first(16)));
  std::vector<Tag> listed;
  std::vector<std::uint64_t> pages;
  std::uint64_t number = 0;
  for (std::size_t at = kHeaderSize; at + kTagSize <= frame.size();) {
    const Tag tag = Tag::at(frame, at);
    const std::size_t size = tag.kind() >= kPageKind ? tag.block_size() : tag.block_size() & 0xFFFFFF;
    if (size > frame.size() - at - kTagSize) return;
    const auto body = frame.subspan(at + kTagSize, size);
    if (tag.kind() == kPageKind) {
      for (std::size_t i = 0; index_too && i < std::min(listed.size(), size / kTagSize); ++i)
        put(at + (i + 1) * kTagSize, listed[i]);
      put(at, Tag::of_block(kPageKind, body, pages.size()));
      pages.push_back(at);
      listed.clear();
    } else if (tag.kind() == kEndKind) {
      for (std::size_t i = 0; index_too && i < pages.size(); ++i) put(at + kTagSize + 8 * (i + 1), pages[i]);
      put(at, Tag::of_block(kEndKind, body, 0));
      if (index_too) put(at + record_size(size), at);
      return;
    } else {
      const auto method = static_cast<Method>(tag.kind());
      listed.push_back(Tag::of_chunk(
          {method, static_cast<std::uint8_t>(tag.form >> 8), static_cast<std::uint32_t>(tag.form >> 40),
           static_cast<std::uint32_t>(size), checksum_of(method, body)},
          number++));
      put(at, listed.back());
    }
    at += record_size(size);
  }
}

struct Opened {
  std::vector<std::byte> plain;
  std::optional<ArrayInfo> array;
  bool operator==(const Opened&) const = default;
};

/// Feeds `feed` bytes at a time, and reads `room` at a time.
inline Opened read_as_stream(std::span<const std::byte> frame, std::size_t feed, std::size_t room,
                             const Parallel& parallel = {}) {
  FrameReader reader(parallel);
  Opened opened;
  std::vector<std::byte> block(room);
  for (std::size_t i = 0; i < framing::count_of(frame.size(), feed); ++i) {
    reader.feed(framing::piece_of(frame, i, feed));
    while (const std::size_t size = reader.read(block))
      opened.plain.insert(opened.plain.end(), block.data(), block.data() + size);
  }
  opened.array = reader.finish();
  return opened;
}

/// The two parsers must refuse `frame` alike, or give the same. Returns what went wrong, or null.
inline const char* try_frame(std::span<const std::byte> frame, std::optional<Opened>* result = nullptr) {
  const char* failure = nullptr;
  const auto unless_damaged = [&](const auto& open) -> std::optional<Opened> {
    try {
      return open();
    } catch (const Error& error) {
      if (error.system_code() != EBADMSG) failure = "an error does not say that the frame is damaged";
      return std::nullopt;
    }
  };
  const std::optional<Opened> sought = unless_damaged([&] {
    const Frame opened(Region::of(frame));
    // A part first, which can be read although the rest is damaged.
    std::vector<std::byte> part(std::min<std::uint64_t>(opened.plain_size() / 3, 1000));
    opened.read(part, opened.plain_size() / 2);
    Opened whole{decompress(frame), opened.array()};
    if (!std::ranges::equal(part, std::span(whole.plain).subspan(opened.plain_size() / 2, part.size())))
      failure = "a part differs from the whole";
    return whole;
  });
  const std::optional<Opened> streamed =
      unless_damaged([&] { return read_as_stream(frame, 1 + frame.size() % 509, 40 + frame.size() % 4093); });
  if (result != nullptr) *result = sought;
  return failure != nullptr || sought == streamed ? failure : "the parsers disagree";
}

}  // namespace memferry::testing
