#include "memferry/codec/frame.hpp"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <mutex>

#include "base/whole_io.hpp"
#include "codec/records.hpp"
#include "memferry/memory/file.hpp"

namespace memferry {

class Frame::Contents {
 public:
  explicit Contents(Region region) : stored(std::move(region)), file_(File::of(stored)) {
    using namespace framing;
    if (file_ == nullptr && !stored.place->addressable)
      throw Error::invalid("a frame at " + stored.place->name + " cannot be opened; copy it to memory first");
    name = file_ != nullptr ? file_->name() : "the frame";
    Scratch scratch;
    header = Header::read(fetch({0, std::min(stored.size, kHeaderSize)}, scratch), name);
    const std::uint64_t end_offset = find_end();
    end = End::read(fetch({end_offset, stored.size - kTrailerSize - end_offset}, scratch), header, name);
    chunk_count = count_of(end.plain_size, header.chunk_size);
    for (std::uint64_t page = 0; page < end.pages.size(); ++page) {
      const std::uint64_t least = start_of(page) + chunks_in(page) * record_size(1);
      if (end.pages[page] < least || end.pages[page] > end_offset) throw wrong_index();
    }
    if (start_of(end.pages.size()) != end_offset) throw wrong_index();
  }

  void require_within(Extent plain) const {
    if (plain.offset <= end.plain_size && plain.size <= end.plain_size - plain.offset) return;
    throw Error::invalid(std::to_string(plain.size) + " bytes from " + std::to_string(plain.offset) +
                         " reach past the end of " + name + ", which holds " +
                         std::to_string(end.plain_size));
  }

  [[nodiscard]] std::vector<Chunk> chunks(Extent plain) const {
    require_within(plain);
    std::vector<Chunk> found;
    if (plain.size == 0) return found;
    const std::uint64_t stop = framing::count_of(plain.end(), header.chunk_size);
    for (std::uint64_t number = plain.offset / header.chunk_size; number < stop;) {
      const std::shared_ptr<const Page> listed = page(number / header.chunks_per_page);
      const auto rest = std::span(*listed).subspan(number % header.chunks_per_page);
      const auto wanted = rest.first(std::min<std::uint64_t>(rest.size(), stop - number));
      found.insert(found.end(), wanted.begin(), wanted.end());
      number += wanted.size();
    }
    return found;
  }

  // Calls `work` for the part of `plain` in each group of chunks.
  void for_each_group(Extent plain, const Parallel& parallel, const std::function<void(Extent)>& work) const {
    require_within(plain);
    if (plain.size == 0) return;
    const std::uint64_t unit = framing::chunks_per_group(header.chunk_size) * header.chunk_size;
    const std::uint64_t start = round_down(plain.offset, header.chunk_size);
    framing::for_each_index(parallel, framing::count_of(plain.end() - start, unit), [&](std::size_t group) {
      const std::uint64_t from = std::max(plain.offset, start + group * unit);
      work({from, std::min(plain.end(), start + (group + 1) * unit) - from});
    });
  }

  void read_group(std::span<std::byte> plain, std::uint64_t offset) const {
    const std::vector<Chunk> wanted = chunks({offset, plain.size()});
    const std::uint64_t start = wanted.front().stored_offset - framing::kTagSize;
    const Extent extent{start, round_up(wanted.back().stored().end(), 8) - start};
    const framing::Bytes bytes = fetch(extent, framing::thread_scratch().fetched);
    for (const Chunk& chunk : wanted) {
      const framing::Bytes record = bytes.subspan(chunk.stored_offset - framing::kTagSize - start,
                                                  framing::record_size(chunk.packing.stored_size));
      (void)framing::body_of(record, chunk.packing, chunk.number, name);
    }
    decode_group(wanted, plain, offset, bytes, start);
  }

  void decode_group(std::span<const Chunk> wanted, std::span<std::byte> plain, std::uint64_t offset,
                    framing::Bytes bytes, std::uint64_t bytes_offset) const {
    if (wanted.front().stored_offset < bytes_offset ||
        wanted.back().stored().end() - bytes_offset > bytes.size())
      throw Error::invalid("the bytes given lack some of the chunks; fetch all that chunks() lists");
    const auto is_whole = [&](const Chunk& chunk) {
      return chunk.plain_offset >= offset && chunk.plain().end() <= offset + plain.size();
    };
    // Only the first and the last can be wanted in part.
    const bool has_edges = !is_whole(wanted.front()) || !is_whole(wanted.back());
    const auto edges = framing::thread_scratch().edges.take(has_edges ? 2 * header.chunk_size : 0);
    std::array<Decoding, framing::kLargestGroup> work;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const Chunk& chunk = wanted[i];
      const std::size_t size = chunk.packing.plain_size;
      work[i] = {chunk.packing, bytes.subspan(chunk.stored_offset - bytes_offset, chunk.packing.stored_size),
                 is_whole(chunk) ? plain.subspan(chunk.plain_offset - offset, size)
                                 : edges.subspan(i == 0 ? 0 : header.chunk_size, size),
                 chunk.number};
    }
    memferry::decode(std::span(work).first(wanted.size()), name);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (is_whole(wanted[i])) continue;
      const std::uint64_t from = std::max(offset, wanted[i].plain_offset);
      const std::uint64_t to = std::min(offset + plain.size(), wanted[i].plain().end());
      std::memcpy(&plain[from - offset], &work[i].plain[from - wanted[i].plain_offset], to - from);
    }
  }

  const Region stored;
  std::string name;
  framing::Header header;
  framing::End end;
  std::uint64_t chunk_count = 0;

 private:
  using Page = std::vector<Chunk>;

  // The index entries that are kept, at most.
  static constexpr std::size_t kKeptChunks = 128 * 1024;

  // A read, unlike a mapping, survives the file being cut short meanwhile.
  [[nodiscard]] framing::Bytes fetch(Extent extent, framing::Scratch& scratch) const {
    if (file_ == nullptr) return {stored.address() + extent.offset, extent.size};
    const std::span<std::byte> bytes = scratch.take(extent.size);
    const ssize_t count = whole_io(pread, file_->descriptor(), bytes, stored.offset + extent.offset);
    if (count < 0) throw Error::system(errno, "cannot read " + name);
    if (count < std::ssize(bytes)) throw framing::cut_short(name);
    return bytes;
  }

  [[nodiscard]] std::uint64_t find_end() const {
    using namespace framing;
    if (stored.size < kHeaderSize + kTagSize + kTrailerSize) throw cut_short(name);
    Scratch scratch;
    const std::uint64_t trailer = stored.size - kTrailerSize;
    const std::optional<std::uint64_t> offset = read_trailer(fetch({trailer, kTrailerSize}, scratch));
    if (offset && *offset <= trailer - kTagSize) {
      const Tag tag = Tag::at(fetch({*offset, kTagSize}, scratch), 0);
      if (tag.kind() == kEndKind && *offset + record_size(tag.block_size()) == trailer) return *offset;
    }
    throw damaged(name, "it is cut short, or other bytes follow its end");
  }

  [[nodiscard]] std::uint64_t chunks_in(std::uint64_t page) const {
    return std::min<std::uint64_t>(header.chunks_per_page, chunk_count - page * header.chunks_per_page);
  }

  // Where the records after the page before `page` start.
  [[nodiscard]] std::uint64_t start_of(std::uint64_t page) const {
    if (page == 0) return framing::kHeaderSize;
    return end.pages[page - 1] + framing::record_size(chunks_in(page - 1) * framing::kTagSize);
  }

  [[nodiscard]] Error wrong_index() const {
    return framing::damaged(name, "its index contradicts its sizes");
  }

  [[nodiscard]] Page read_page(std::uint64_t number) const {
    using namespace framing;
    Scratch scratch;
    const Bytes record = fetch({end.pages[number], record_size(chunks_in(number) * kTagSize)}, scratch);
    if (Tag::at(record, 0) != Tag::of_block(kPageKind, record.subspan(kTagSize), number))
      throw damaged(name, "page " + std::to_string(number) + " of its index fails its checksum");
    Page listed(chunks_in(number));
    std::uint64_t offset = start_of(number);
    for (std::size_t i = 0; i < listed.size(); ++i) {
      const std::uint64_t chunk = number * header.chunks_per_page + i,
                          plain_offset = chunk * header.chunk_size;
      const Packing packing = Tag::at(record, (i + 1) * kTagSize).packing(chunk, name);
      if (packing.plain_size != std::min<std::uint64_t>(header.chunk_size, end.plain_size - plain_offset))
        throw wrong_index();
      listed[i] = {chunk, plain_offset, offset + kTagSize, packing};
      offset += record_size(packing.stored_size);
    }
    if (offset != end.pages[number]) throw wrong_index();
    return listed;
  }

  [[nodiscard]] std::shared_ptr<const Page> page(std::uint64_t number) const {
    const std::size_t slot = number % std::min(kept_.size(), kKeptChunks / header.chunks_per_page);
    // It never waits for the lock, which a thread that a fork has left behind may hold for ever.
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
      if (kept_[slot] && kept_[slot]->front().number == number * header.chunks_per_page) return kept_[slot];
    }
    auto fresh = std::make_shared<const Page>(read_page(number));
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) kept_[slot] = fresh;
    return fresh;
  }

  const File* file_;
  mutable std::mutex mutex_;  // Guards kept_.
  mutable std::array<std::shared_ptr<const Page>, 128> kept_;
};

Frame::Frame(Region stored) : contents_(std::make_shared<const Contents>(std::move(stored))) {}

Frame Frame::open(const std::filesystem::path& path) {
  const std::shared_ptr<File> file = File::open(path);
  return Frame(file->region({0, file->size()}));
}

const Region& Frame::stored() const noexcept { return contents_->stored; }
const std::string& Frame::name() const noexcept { return contents_->name; }
std::uint64_t Frame::plain_size() const noexcept { return contents_->end.plain_size; }
std::uint32_t Frame::chunk_size() const noexcept { return contents_->header.chunk_size; }
std::uint64_t Frame::chunk_count() const noexcept { return contents_->chunk_count; }
const std::optional<ArrayInfo>& Frame::array() const noexcept { return contents_->end.array; }
std::vector<Chunk> Frame::chunks(Extent plain) const { return contents_->chunks(plain); }

void Frame::read(std::span<std::byte> plain, std::uint64_t offset, const Parallel& parallel) const {
  contents_->for_each_group({offset, plain.size()}, parallel, [&](Extent part) {
    contents_->read_group(plain.subspan(part.offset - offset, part.size), part.offset);
  });
}

void Frame::decode(std::span<std::byte> plain, std::uint64_t offset, std::span<const std::byte> stored,
                   std::uint64_t stored_offset) const {
  contents_->for_each_group({offset, plain.size()}, {}, [&](Extent part) {
    contents_->decode_group(chunks(part), plain.subspan(part.offset - offset, part.size), part.offset, stored,
                            stored_offset);
  });
}

void Frame::check(Extent plain, const Parallel& parallel) const {
  contents_->for_each_group(plain, parallel, [&](Extent part) {
    contents_->read_group(framing::thread_scratch().discarded.take(part.size), part.offset);
  });
}

void Frame::vouch(Extent plain, const Parallel& parallel) const {
  constexpr std::uint64_t kHarmless = 1 * MiB, kWindow = 16 * MiB, kCredibleRatio = 64;
  contents_->require_within(plain);
  if (plain_size() <= kHarmless) return;
  for (std::uint64_t done = 0; done < plain.size; done += kWindow) {
    const Extent window{plain.offset + done, std::min(kWindow, plain.size - done)};
    const std::vector<Chunk> listed = chunks(window);
    if (listed.back().stored().end() - listed.front().stored_offset < window.size / kCredibleRatio)
      check(window, parallel);
  }
}

std::vector<std::byte> decompress(std::span<const std::byte> frame, const Parallel& parallel) {
  const Frame opened(Region::of(frame));
  opened.vouch({0, opened.plain_size()}, parallel);
  std::vector<std::byte> plain(opened.plain_size());
  opened.read(plain, 0, parallel);
  return plain;
}

}  // namespace memferry
