#include "move/packed/fetch.hpp"

#include <algorithm>

#include "memferry/memory/file.hpp"
#include "memferry/move/mover.hpp"

namespace memferry::packed {
namespace {

// A file is read in whole sectors, which can then bypass the page cache.
constexpr std::uint64_t kSector = 4 * KiB;

std::vector<StoredChunk> chunks_holding(const PackedBytes& bytes, const std::vector<Extent>& wanted) {
  std::vector<StoredChunk> chunks;
  std::uint64_t listed = 0;
  for (const Extent& extent : wanted) {
    const std::uint64_t begin = std::max(listed, extent.offset);
    if (begin >= extent.end()) continue;
    std::ranges::move(bytes.chunks({begin, extent.end() - begin}), std::back_inserter(chunks));
    listed = round_up(extent.end(), bytes.chunk_size());
  }
  return chunks;
}

// Neighbours share a read. The chunks are made to point to where their bytes will be.
Ticket read_cold(File& file, std::vector<StoredChunk>& chunks) {
  std::vector<Extent> reads;
  std::vector<std::uint64_t> positions;
  std::uint64_t last_read_at = 0;
  for (const StoredChunk& chunk : chunks) {
    const std::uint64_t begin = round_down(chunk.stored.offset, kSector);
    const std::uint64_t needed = chunk.stored.offset + chunk.stored.size;
    const auto end = std::clamp<std::uint64_t>(file.mapped().size(), needed, round_up(needed, kSector));
    if (reads.empty() || begin < reads.back().offset || begin > reads.back().end()) {
      last_read_at += reads.empty() ? 0 : round_up(reads.back().size, kSector);
      reads.push_back({begin, 0});
    }
    reads.back().size = std::max(reads.back().size, end - reads.back().offset);
    positions.push_back(last_read_at + chunk.stored.offset - reads.back().offset);
  }
  // Of few sizes, so that the pool has one.
  const Buffer stage(host_place(), round_up(last_read_at + reads.back().size, 512 * KiB));
  std::vector<Transfer> transfers;
  for (std::uint64_t at = 0; const Extent& read : reads) {
    transfers.push_back({stage.region().slice(at, read.size), file.region(read)});
    at += round_up(read.size, kSector);
  }
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    chunks[i].stored = stage.region().slice(positions[i], chunks[i].stored.size);
  }
  return Mover::shared().copy(std::move(transfers));
}

Ticket bring_into_memory(std::vector<StoredChunk>& chunks) {
  const Region &first = chunks.front().stored, &last = chunks.back().stored;
  File* file = File::of(first);
  if (file == nullptr) return {};
  std::uint64_t end = 0;
  for (const StoredChunk& chunk : chunks) end = std::max(end, chunk.stored.offset + chunk.stored.size);
  file->require_size(end);
  const std::uint64_t begin = std::min(first.offset, last.offset);
  if (end > file->mapped().size() || !file->resident({begin, end - begin})) return read_cold(*file, chunks);
  for (StoredChunk& chunk : chunks) {
    chunk.stored =
        Region::of(file->mapped().subspan(chunk.stored.offset, chunk.stored.size), chunk.stored.owner);
  }
  return {};
}

}  // namespace

void fetch(const Errand& errand, const PackedBytes& bytes, std::vector<Extent> wanted,
           std::function<void(std::vector<StoredChunk>)> use, const Done& done) {
  struct Progress {
    std::vector<StoredChunk> chunks;
    Ticket reading;
    bool used = false;
  };
  const auto progress = std::make_shared<Progress>();
  const auto hand_over = [progress, use = std::move(use)] {
    progress->used = true;
    progress->reading.wait();
    use(std::move(progress->chunks));
  };
  errand.post(
      [&bytes, wanted = std::move(wanted), progress, hand_over] {
        progress->chunks = chunks_holding(bytes, wanted);
        progress->reading = bring_into_memory(progress->chunks);
        if (progress->reading.done()) hand_over();
      },
      [=](const Result& result) {
        if (result || progress->used) return done(result);
        progress->reading.on_done([=](const Result&) { errand.post(hand_over, done); });
      });
}

}  // namespace memferry::packed
