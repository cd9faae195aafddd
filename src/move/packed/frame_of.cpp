#include <algorithm>

#include "codec/records.hpp"
#include "memferry/move/mover.hpp"
#include "move/packed/bytes.hpp"

namespace memferry {
namespace packed {
namespace {

// Nothing unless `region` is whole chunks in memory.
std::optional<std::vector<StoredChunk>> whole_chunks(const Region& region) {
  if (region.size == 0) return std::vector<StoredChunk>();
  if (region.place != &packed_place()) return std::nullopt;
  const PackedBytes& bytes = PackedBytes::of(region);
  if (region.offset % bytes.chunk_size() != 0) return std::nullopt;
  std::vector<StoredChunk> chunks = bytes.chunks({region.offset, region.size});
  const std::uint64_t size = (chunks.size() - 1) * bytes.chunk_size() + chunks.back().packing.plain_size;
  return size == region.size ? std::optional(std::move(chunks)) : std::nullopt;
}

std::vector<std::byte> assemble(const framing::Header& header, std::span<const StoredChunk> chunks,
                                framing::End end) {
  using namespace framing;
  const std::size_t pages = count_of(chunks.size(), header.chunks_per_page);
  end.pages.resize(pages);
  std::uint64_t size =
      kHeaderSize + (chunks.size() + pages) * kTagSize + record_size(end.body().size()) + kTrailerSize;
  for (const StoredChunk& chunk : chunks) size += record_size(chunk.stored.size);
  std::vector<std::byte> frame(size);
  header.write(frame.data());
  std::byte* out = frame.data() + kHeaderSize;
  for (std::size_t page = 0; page < pages; ++page) {
    std::vector<Tag> tags;
    for (const StoredChunk& chunk : piece_of(chunks, page, header.chunks_per_page)) {
      tags.push_back(Tag::of_chunk(chunk.packing, page * header.chunks_per_page + tags.size()));
      std::ranges::copy(chunk.bytes(), out + kTagSize);
      out = enclose(out, tags.back(), chunk.stored.size);
    }
    end.pages[page] = out - frame.data();
    out = write_block(out, kPageKind, std::as_bytes(std::span(tags)), page);
  }
  write_trailer(write_block(out, kEndKind, end.body(), 0), out - frame.data());
  return frame;
}

}  // namespace
}  // namespace packed

std::vector<std::byte> frame_of(const Region& region, const ArrayInfo* array) {
  if (const char* fault = array != nullptr ? framing::fault_of(*array, region.size) : nullptr) {
    throw Error::invalid(std::string("the array ") + fault + "; describe it as it is, or not at all");
  }
  const auto chunks = packed::whole_chunks(region);
  if (!chunks) {
    const Buffer staged(packed_place(), region.size);
    copy(staged.region(), region).wait();
    return frame_of(staged.region(), array);
  }
  const std::uint32_t chunk_size =
      chunks->empty() ? kDefaultChunkSize : packed::PackedBytes::of(region).chunk_size();
  return packed::assemble({chunk_size, FrameOptions().chunks_per_page}, *chunks,
                          {region.size, {}, array != nullptr ? std::optional(*array) : std::nullopt});
}

}  // namespace memferry
