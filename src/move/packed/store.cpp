#include "move/packed/store.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/process.hpp"
#include "memferry/codec/842.hpp"

namespace memferry::packed {
namespace {

constexpr std::uint64_t kChunk = kDefaultChunkSize;

// The counts of a shared_ptr and the allocator's header and rounding.
constexpr std::uint64_t kCostOfAPiece = sizeof(Packing) + 64;

// The locks belong to the process and not to a Store, so that a forked child finds none of them held.
std::mutex& lock_for(const void* piece) {
  static PerProcess<std::array<std::mutex, 251>> locks;
  return locks.get()[reinterpret_cast<std::uintptr_t>(piece) % locks.get().size()];
}

Packing packing_in(const std::byte* piece) noexcept {
  Packing packing;
  std::memcpy(&packing, piece, sizeof packing);
  return packing;
}

std::shared_ptr<const std::byte[]> make_piece(const Packing& packing, std::span<const std::byte> stored) {
  const auto piece = std::make_shared_for_overwrite<std::byte[]>(sizeof packing + stored.size());
  std::memcpy(piece.get(), &packing, sizeof packing);
  std::memcpy(piece.get() + sizeof packing, stored.data(), stored.size());
  return piece;
}

std::shared_ptr<const std::byte[]> encode_zeros(std::uint64_t size) {
  std::shared_ptr<const std::byte[]> piece;
  encode_chunks(std::vector<std::byte>(size), [&](std::size_t, const Packing& packing, auto stored) {
    piece = make_piece(packing, stored);
  });
  return piece;
}

std::shared_ptr<const std::byte[]> zeros(std::uint64_t size) {
  struct Whole {
    std::shared_ptr<const std::byte[]> piece = encode_zeros(kChunk);
  };
  static PerProcess<Whole> whole;
  return size == kChunk ? whole.get().piece : encode_zeros(size);
}

}  // namespace

Codec codec_for(std::span<const std::byte> plain) {
  // An index reaches back 2 KiB, so a sample must be longer to show every kind of match.
  constexpr std::uint64_t kSample = 3 * KiB, kApart = kChunk;
  if (plain.size() < 4 * kApart) return {};
  std::array<std::byte, kSample - 8> room;
  for (std::uint64_t at = kApart / 2; at + kSample <= plain.size(); at += kApart) {
    Chunk842 sample{room, plain.subspan(at, kSample)};
    encode842({&sample, 1});
    if (sample.fault == Fault842::none) return {};
  }
  return {Method::raw};
}

void encode_chunks(std::span<const std::byte> plain,
                   const std::function<void(std::size_t, const Packing&, std::span<const std::byte>)>& take) {
  const Buffer scratch(host_place(), plain.size() <= kChunk ? kChunk : kChunksAtOnce * kChunk);
  std::array<Packing, kChunksAtOnce> packings;
  const std::size_t count = (plain.size() + kChunk - 1) / kChunk;
  codec_for(plain).encode(scratch.span().first(plain.size()), plain, kChunk,
                          std::span(packings).first(count));
  for (std::size_t i = 0; i < count; ++i) {
    take(i, packings[i], scratch.span().subspan(i * kChunk, packings[i].stored_size));
  }
}

Buffer Store::buffer(std::uint64_t size, Allowance allowance) {
  auto store = std::make_shared<Store>(size, std::move(allowance));
  PackedBytes* handle = store.get();
  return {Region{&packed_place(), handle, 0, size, true, std::move(store)}, nullptr};
}

std::uint64_t Store::overhead(std::uint64_t size) noexcept {
  return sizeof(Store) + (size + kChunk - 1) / kChunk * sizeof(Piece);
}

std::uint64_t Store::estimate(std::span<const std::byte> plain) {
  // An index reaches back 2 KiB, so a sample of a few times that packs as its chunk does.
  constexpr std::uint64_t kSample = 8 * KiB, kSamples = 16;
  const std::uint64_t samples = std::clamp<std::uint64_t>(plain.size() / (4 * kSample), 1, kSamples);
  std::uint64_t seen = 0, stored = 0;
  for (std::uint64_t i = 0; i < samples; ++i) {
    const auto sample =
        plain.subspan(plain.size() / samples / 8 * 8 * i).first(std::min(kSample, plain.size()));
    seen += sample.size();
    encode_chunks(sample, [&](std::size_t, const Packing& packing, auto) { stored += packing.stored_size; });
  }
  const double ratio = static_cast<double>(stored) / static_cast<double>(seen);
  return overhead(plain.size()) + static_cast<std::uint64_t>(ratio * static_cast<double>(plain.size()));
}

Store::Store(std::uint64_t size, Allowance allowance)
    : size_(size),
      allowance_(std::move(allowance)),
      pieces_((size + kChunk - 1) / kChunk),
      memory_(overhead(size)) {}

Extent Store::extent_of(std::uint64_t chunk) const noexcept {
  return {chunk * kChunk, std::min(kChunk, size_ - chunk * kChunk)};
}

StoredChunk Store::chunk(std::uint64_t number, const Piece& piece) const {
  Piece held = piece ? piece : zeros(extent_of(number).size);
  const Packing packing = packing_in(held.get());
  const std::span stored(held.get() + sizeof packing, packing.stored_size);
  return {number, packing, Region::of(stored, std::move(held))};
}

std::vector<StoredChunk> Store::chunks(Extent plain) const {
  std::vector<StoredChunk> found;
  for (std::uint64_t number = plain.offset / kChunk; number * kChunk < plain.end(); ++number) {
    const std::lock_guard lock(lock_for(&pieces_[number]));
    found.push_back(chunk(number, pieces_[number]));
  }
  return found;
}

double Store::ratio_for_devices() const noexcept {
  const std::uint64_t written = written_.load(std::memory_order_relaxed);
  return written == 0 ? 0 : static_cast<double>(memory() - overhead(size_)) / static_cast<double>(written);
}

Store::Piece Store::admit(const Packing& packing, std::span<const std::byte> stored) {
  const std::uint64_t cost = kCostOfAPiece + stored.size();
  const std::uint64_t total = memory_ += cost;
  try {
    if (allowance_) allowance_(total);
    return make_piece(packing, stored);
  } catch (...) {
    memory_ -= cost;
    throw;
  }
}

// Requires the piece's lock.
void Store::replace(std::uint64_t number, Piece piece) noexcept {
  if (const Piece old = std::exchange(pieces_[number], std::move(piece))) {
    memory_ -= kCostOfAPiece + packing_in(old.get()).stored_size;
  } else {
    written_ += extent_of(number).size;
  }
}

void Store::keep(std::uint64_t number, const Packing& packing, std::span<const std::byte> stored) {
  Piece piece = admit(packing, stored);
  const std::lock_guard lock(lock_for(&pieces_[number]));
  replace(number, std::move(piece));
}

void Store::write_whole(std::uint64_t first, std::span<const std::byte> plain) {
  encode_chunks(
      plain, [&](std::size_t i, const Packing& packing, auto stored) { keep(first + i, packing, stored); });
}

void Store::write_encoded(const Region& dst, const Packing& packing, std::span<const std::byte> stored) {
  const std::uint64_t number = dst.offset / kChunk;
  if (dst.offset % kChunk == 0 && dst.size == extent_of(number).size) return keep(number, packing, stored);
  const Buffer scratch(host_place(), kChunk);
  const Decoding decoding{packing, stored, scratch.span().first(dst.size), number};
  decode({&decoding, 1}, name());
  const Transfer transfer{dst, Region::of(decoding.plain)};
  write({&transfer, 1});
}

// Another copy may be writing other bytes of the same chunk. Whichever finds it replaced starts again.
void Store::patch(std::uint64_t number, std::span<const Transfer> transfers) {
  const Extent extent = extent_of(number);
  const Buffer scratch(host_place(), kChunk);
  const std::span plain = scratch.span().first(extent.size);
  std::unique_lock lock(lock_for(&pieces_[number]));
  for (Piece before = pieces_[number];; before = pieces_[number]) {
    lock.unlock();
    const StoredChunk old = chunk(number, before);
    const Decoding decoding{old.packing, old.bytes(), plain, number};
    decode({&decoding, 1}, name());
    for (const auto& [dst, src] : transfers) {
      const std::uint64_t begin = std::max(dst.offset, extent.offset);
      const std::uint64_t end = std::min(dst.offset + dst.size, extent.end());
      std::memcpy(&plain[begin - extent.offset], src.address() + (begin - dst.offset), end - begin);
    }
    Piece after;
    encode_chunks(plain,
                  [&](std::size_t, const Packing& packing, auto stored) { after = admit(packing, stored); });
    lock.lock();
    if (pieces_[number] == before) return replace(number, std::move(after));
    memory_ -= kCostOfAPiece + packing_in(after.get()).stored_size;
  }
}

void Store::write(std::span<const Transfer> transfers) {
  const auto end_of = [](const Transfer& transfer) { return transfer.dst.offset + transfer.dst.size; };
  for (std::uint64_t done = 0; !transfers.empty();) {
    const auto& [dst, src] = transfers.front();
    const std::uint64_t at = std::max(done, dst.offset), end = end_of(transfers.front());
    const std::uint64_t whole_end =
        std::min(end == size_ ? end : end / kChunk * kChunk, at + kChunksAtOnce * kChunk);
    if (at % kChunk == 0 && whole_end > at) {
      write_whole(at / kChunk, {src.address() + (at - dst.offset), whole_end - at});
      done = whole_end;
    } else {
      done = extent_of(at / kChunk).end();
      const auto later =
          std::ranges::find_if(transfers, [&](const Transfer& one) { return one.dst.offset >= done; });
      patch(at / kChunk, {transfers.begin(), later});
    }
    while (!transfers.empty() && end_of(transfers.front()) <= done) transfers = transfers.subspan(1);
  }
}

}  // namespace memferry::packed
