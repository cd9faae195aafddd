#include "memferry/codec/codec.hpp"

#include <lz4.h>
#include <lz4hc.h>
#include <zstd.h>
#include <zstd_errors.h>

#include <array>
#include <charconv>

#include "codec/842/nx_header.hpp"
#include "codec/chunks.hpp"
#include "codec/shuffle.hpp"

namespace memferry {
namespace framing {
namespace {

constexpr std::array kMethods = {Method::ibm842, Method::lz4, Method::zstd, Method::raw, Method::automatic};

struct ZstdContexts {
  std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> encoder{ZSTD_createCCtx(), ZSTD_freeCCtx};
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> decoder{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

Error zstd_has_no_memory() {
  return {ErrorKind::out_of_memory, "zstd has run out of memory; use a lower level or smaller chunks"};
}

ZstdContexts& zstd_contexts() {
  thread_local std::unique_ptr<ZstdContexts> contexts;
  if (!contexts || !contexts->encoder || !contexts->decoder) contexts = std::make_unique<ZstdContexts>();
  if (!contexts->encoder || !contexts->decoder) throw zstd_has_no_memory();
  return *contexts;
}

// Returns the stored size, or 0 if `plain` does not shrink.
std::size_t shrink(Method method, int level, std::byte* stored, Bytes plain) {
  if (method == Method::zstd) {
    const std::size_t size = ZSTD_compressCCtx(zstd_contexts().encoder.get(), stored, plain.size() - 1,
                                               plain.data(), plain.size(), level == 0 ? 1 : level);
    if (ZSTD_getErrorCode(size) == ZSTD_error_memory_allocation) throw zstd_has_no_memory();
    return ZSTD_isError(size) != 0 ? 0 : size;
  }
  const auto* from = reinterpret_cast<const char*>(plain.data());
  const auto size = static_cast<int>(plain.size()), bound = LZ4_compressBound(size);
  // With room for the worst case, lz4 skips its checks, which saves more than the copy costs.
  auto* to = reinterpret_cast<char*>(thread_scratch().lz4.take(bound).data());
  const int made = level >= 2 ? LZ4_compress_HC(from, to, size, bound, level)
                              : LZ4_compress_default(from, to, size, bound);
  if (made >= size) return 0;
  std::memcpy(stored, to, made);
  return made;
}

bool expands(Method method, std::span<std::byte> plain, Bytes stored) {
  if (method == Method::lz4) {
    return LZ4_decompress_safe(reinterpret_cast<const char*>(stored.data()),
                               reinterpret_cast<char*>(plain.data()), static_cast<int>(stored.size()),
                               static_cast<int>(plain.size())) == std::ssize(plain);
  }
  // The library also takes its older formats and runs of frames, which a chunk may not hold.
  return stored.size() >= 8 && static_cast<std::uint32_t>(word_at(stored, 0)) == ZSTD_MAGICNUMBER &&
         ZSTD_findFrameCompressedSize(stored.data(), stored.size()) == stored.size() &&
         ZSTD_decompressDCtx(zstd_contexts().decoder.get(), plain.data(), plain.size(), stored.data(),
                             stored.size()) == plain.size();
}

Bytes shuffled(Bytes plain, unsigned width, std::span<std::byte> room) {
  if (width < 2) return plain;
  shuffle(room.data(), plain, width);
  return room.first(plain.size());
}

// Describes the `size` bytes that `codec` left at `stored`, or with none, stores `plain` raw.
Packing seal(const Codec& codec, std::byte* stored, std::size_t size, Bytes plain) {
  const auto plain_size = static_cast<std::uint32_t>(plain.size());
  if (size == 0) {
    std::memcpy(stored, plain.data(), plain.size());
    return {Method::raw, 0, plain_size, plain_size, hash({stored, plain.size()})};
  }
  return {codec.method, static_cast<std::uint8_t>(codec.shuffle < 2 ? 0 : codec.shuffle), plain_size,
          static_cast<std::uint32_t>(size), checksum_of(codec.method, {stored, size})};
}

void encode_group_842(const Codec& codec, std::span<std::byte> stored, Bytes plain, std::uint32_t chunk_size,
                      std::span<Packing> packings) {
  const std::span<std::byte> room = thread_scratch().shuffled.take(plain.size());
  std::array<Chunk842, kLargestGroup> chunks;
  for (std::size_t i = 0; i < packings.size(); ++i) {
    const Bytes in = shuffled(piece_of(plain, i, chunk_size), codec.shuffle, piece_of(room, i, chunk_size));
    chunks[i] = {stored.subspan(i * chunk_size, in.size() - 1), in};
  }
  encode842(std::span(chunks).first(packings.size()));
  for (std::size_t i = 0; i < packings.size(); ++i)
    packings[i] = seal(codec, chunks[i].out.data(), chunks[i].size, piece_of(plain, i, chunk_size));
}

Error damaged_chunk(std::string_view source, const Decoding& chunk, std::string_view fault) {
  return damaged(source, "chunk " + std::to_string(chunk.number) + " " + std::string(fault));
}

void require_match(std::string_view source, const Decoding& chunk) {
  if (!chunk.packing.matches(chunk.stored)) throw damaged_chunk(source, chunk, "fails its checksum");
}

// 842 chunks that wait to be decoded together.
class Waiting842 {
 public:
  explicit Waiting842(std::string_view source) : source_(source) {}

  void add(const Decoding& chunk) {
    chunks_[count_++] = &chunk;
    shuffled_size_ += chunk.packing.shuffle != 0 ? chunk.plain.size() : 0;
    if (count_ == chunks_.size() || shuffled_size_ >= MiB) decode();
  }

  void decode() {
    if (count_ == 0) return;
    std::span<std::byte> room = thread_scratch().shuffled.take(shuffled_size_);
    std::array<Chunk842, kLargestGroup> work;
    for (std::size_t i = 0; i < count_; ++i) {
      work[i] = {chunks_[i]->plain, chunks_[i]->stored};
      if (chunks_[i]->packing.shuffle == 0) continue;
      work[i].out = room.first(work[i].out.size());
      room = room.subspan(work[i].out.size());
    }
    decode842(std::span(work).first(count_));
    for (std::size_t i = 0; i < count_; ++i) {
      const Decoding& chunk = *chunks_[i];
      if (work[i].fault != Fault842::none)
        throw damaged_chunk(source_, chunk, "does not decode, as " + std::string(describe(work[i].fault)));
      if (work[i].size != chunk.plain.size()) throw damaged_chunk(source_, chunk, "decodes to too few bytes");
      if (chunk.packing.shuffle != 0) unshuffle(chunk.plain.data(), work[i].out, chunk.packing.shuffle);
    }
    count_ = shuffled_size_ = 0;
  }

 private:
  std::string_view source_;
  std::array<const Decoding*, kLargestGroup> chunks_{};
  std::size_t count_ = 0, shuffled_size_ = 0;
};

}  // namespace

Packing encode_chunk(const Codec& codec, std::byte* stored, Bytes plain) {
  if (codec.method == Method::raw) return seal(codec, stored, 0, plain);
  const Bytes in = shuffled(plain, codec.shuffle, thread_scratch().shuffled.take(plain.size()));
  return seal(codec, stored, shrink(codec.method, codec.level, stored, in), plain);
}

Codec choose(const Codec& codec, Bytes group, std::uint32_t chunk_size) {
  if (codec.method != Method::automatic) return codec;
  const std::size_t length = std::min<std::size_t>({group.size(), chunk_size, 16 * KiB});
  const Bytes sample = group.subspan((group.size() - length) / 2, length);
  const std::span<std::byte> room = thread_scratch().sample.take(2 * length);
  const auto cost = [&](Method method, unsigned width) {
    const std::size_t size = shrink(method, 0, room.data(), shuffled(sample, width, room.last(length)));
    // Saving the last hundredth of the plain bytes is worth nothing, and a shuffle has to pay for its time.
    return (size == 0 ? length : size) + length / 100 + (width >= 2 ? length / 50 : 0);
  };
  // lz4 is quick enough to try each width, and zstd is given the best of them.
  constexpr std::array kUsualWidths = {2U, 4U, 8U};
  unsigned width = 0;
  std::size_t lz4_shuffled = SIZE_MAX;
  for (const unsigned tried : codec.shuffle == 0 ? kUsualWidths : std::span(&codec.shuffle, 1)) {
    const std::size_t size = cost(Method::lz4, tried);
    if (size <= lz4_shuffled) width = tried;
    lz4_shuffled = std::min(lz4_shuffled, size);
  }
  const std::size_t lz4 = cost(Method::lz4, 0);
  const std::size_t zstd = cost(Method::zstd, 0), zstd_shuffled = cost(Method::zstd, width);
  // zstd decodes at a third of the speed, so it has to save a fifth more.
  if (5 * std::min(zstd, zstd_shuffled) <= 4 * std::min(lz4, lz4_shuffled))
    return {Method::zstd, 0, zstd_shuffled < zstd ? width : 0};
  return {Method::lz4, 0, lz4_shuffled < lz4 ? width : 0};
}

}  // namespace framing

std::string_view name_of(Method method) noexcept {
  switch (method) {
    case Method::raw:
      return "raw";
    case Method::ibm842:
      return "842";
    case Method::lz4:
      return "lz4";
    case Method::zstd:
      return "zstd";
    case Method::automatic:
      return "auto";
  }
  return "unknown";
}

Codec Codec::parse(std::string_view name, unsigned shuffle) {
  const std::size_t colon = name.find(':');
  const auto* method = std::ranges::find(framing::kMethods, name.substr(0, colon),
                                         [](Method known) { return name_of(known); });
  int level = 0;
  const char* end = name.data() + name.size();
  if (method == framing::kMethods.end() ||
      (colon != std::string_view::npos &&
       std::from_chars(name.data() + colon + 1, end, level) != std::from_chars_result{end, std::errc()})) {
    throw Error::invalid("no codec is named '" + std::string(name) +
                         "'; there are 842, lz4, zstd, raw and auto, and levels such as zstd:9");
  }
  const Codec codec{*method, level, shuffle};
  codec.validate();
  return codec;
}

void Codec::validate() const {
  if (std::ranges::count(framing::kMethods, method) == 0) throw Error::invalid("there is no such method");
  const int least = method == Method::zstd ? ZSTD_minCLevel() : 0;
  const int most = method == Method::zstd ? ZSTD_maxCLevel() : method == Method::lz4 ? LZ4HC_CLEVEL_MAX : 0;
  if (level < least || level > most) {
    throw Error::invalid(std::string(name_of(method)) + " has no level " + std::to_string(level) +
                         (most == 0 ? "; give none" : "; give 1 to " + std::to_string(most)));
  }
  if (shuffle > UINT8_MAX) {
    throw Error::invalid("items of " + std::to_string(shuffle) +
                         " bytes cannot be shuffled; give a width of up to 255");
  }
}

void Codec::encode(std::span<std::byte> stored, std::span<const std::byte> plain, std::uint32_t chunk_size,
                   std::span<Packing> packings) const {
  using namespace framing;
  validate();
  if (chunk_size == 0 || chunk_size > kMaxChunkSize || stored.size() < plain.size() ||
      packings.size() < count_of(plain.size(), chunk_size)) {
    throw Error::invalid("encoding needs chunks of 1 B to 8 MiB, room for all, and a Packing for each");
  }
  const std::size_t per_group = chunks_per_group(chunk_size), group_size = per_group * chunk_size;
  for (std::size_t group = 0; group < count_of(plain.size(), group_size); ++group) {
    const Bytes in = piece_of(plain, group, group_size);
    const std::span<std::byte> out = piece_of(stored, group, group_size);
    const std::span<Packing> results = packings.subspan(group * per_group, count_of(in.size(), chunk_size));
    const Codec chosen = choose(*this, in, chunk_size);
    if (chosen.method == Method::ibm842) {
      encode_group_842(chosen, out, in, chunk_size, results);
      continue;
    }
    for (std::size_t i = 0; i < results.size(); ++i)
      results[i] = encode_chunk(chosen, &out[i * chunk_size], piece_of(in, i, chunk_size));
  }
}

void decode(std::span<const Decoding> chunks, std::string_view source) {
  using namespace framing;
  Waiting842 waiting(source);
  for (const Decoding& chunk : chunks) {
    const Packing& packing = chunk.packing;
    if (!is_possible(packing) || chunk.plain.size() != packing.plain_size)
      throw damaged_chunk(source, chunk, "has an impossible size or method");
    if (packing.method == Method::ibm842) {
      require_match(source, chunk);
      // decode842 would take it, but a device would not.
      if (x842::has_nx_header(chunk.stored)) throw damaged_chunk(source, chunk, "is not a bare 842 stream");
      waiting.add(chunk);
    } else if (packing.method == Method::raw) {
      require_match(source, chunk);
      std::memcpy(chunk.plain.data(), chunk.stored.data(), chunk.stored.size());
    } else {
      const auto out =
          packing.shuffle != 0 ? thread_scratch().shuffled.take(packing.plain_size) : chunk.plain;
      // The libraries are safe on any input, and leave it in the CPU's cache, where it hashes twice as fast.
      const bool expanded =
          chunk.stored.size() == packing.stored_size && expands(packing.method, out, chunk.stored);
      require_match(source, chunk);
      if (!expanded)
        throw damaged_chunk(source, chunk, "does not decode as " + std::string(name_of(packing.method)));
      if (packing.shuffle != 0) unshuffle(chunk.plain.data(), out, packing.shuffle);
    }
  }
  waiting.decode();
}

}  // namespace memferry
