#include <array>
#include <map>
#include <mutex>

#include "codec/records.hpp"
#include "memferry/codec/frame_stream.hpp"

namespace memferry {

// Groups are packed in any order and take their places in the output in theirs. A group whose turn has
// come is packed in place. Any other goes to a spare buffer, and is copied by the thread that ends the wait.
class FrameWriter::State {
 public:
  explicit State(FrameOptions options)
      : options_(std::move(options)), header_{options_.chunk_size, options_.chunks_per_page} {
    options_.codec.validate();
    if (!framing::Header{options_.chunk_size, 1}.is_valid()) {
      throw Error::invalid("a chunk cannot have " + std::to_string(options_.chunk_size) +
                           " bytes; give a multiple of 8, from 64 B to 8 MiB");
    }
    if (!header_.is_valid()) throw Error::invalid("chunks_per_page must be a power of two, up to 65536");
    // So that no page of the index falls within a group.
    per_group_ =
        std::min<std::size_t>(framing::chunks_per_group(header_.chunk_size), header_.chunks_per_page);
    group_size_ = per_group_ * header_.chunk_size;
  }

  [[nodiscard]] std::size_t bound(std::size_t size, const std::optional<ArrayInfo>& array) const noexcept {
    using namespace framing;
    const std::size_t plain = held_.size() + size;
    const std::size_t chunks = count_of(plain, header_.chunk_size);
    const std::size_t pages = count_of(page_.size() + chunks, header_.chunks_per_page);
    const std::size_t fields = array ? 8 * (5 + array->shape.size()) + array->dtype.size() : 0;
    return (written_ == 0 ? kHeaderSize : 0) + round_up(plain, 8) +
           kTagSize * (2 * chunks + page_.size() + pages) +
           record_size(8 * (1 + end_.pages.size() + pages) + fields) + kTrailerSize;
  }

  std::size_t write(std::span<std::byte> out, framing::Bytes plain) {
    begin(out, bound(plain.size(), std::nullopt));
    std::vector<framing::Bytes> groups;
    if (!held_.empty()) {
      plain = hold(plain);
      if (held_.size() < group_size_) return end();
      groups.emplace_back(held_);
    }
    for (; plain.size() >= group_size_; plain = plain.subspan(group_size_))
      groups.push_back(plain.first(group_size_));
    pack(groups);
    held_.clear();
    hold(plain);
    return end();
  }

  std::size_t finish(std::span<std::byte> out, const std::optional<ArrayInfo>& array) {
    if (const char* fault = array ? framing::fault_of(*array, end_.plain_size + held_.size()) : nullptr)
      throw Error::invalid(std::string("the array ") + fault + "; describe it as it is, or not at all");
    begin(out, bound(0, array));
    if (!held_.empty()) pack({held_});
    if (!page_.empty()) write_page();
    end_.array = array;
    const std::uint64_t end_offset = offset();
    cursor_ = framing::write_block(cursor_, framing::kEndKind, end_.body(), 0);
    framing::write_trailer(cursor_, end_offset);
    return cursor_ + framing::kTrailerSize - out_;
  }

 private:
  struct Packed {
    std::array<framing::Tag, framing::kLargestGroup> tags;
    std::size_t plain_size = 0, size = 0;
    framing::Scratch spare;
    std::byte* from = nullptr;
    std::byte* to = nullptr;
  };

  void begin(std::span<std::byte> out, std::size_t needed) {
    if (!open_) throw Error::invalid("this frame is finished or has failed; start a new one");
    if (out.size() < needed) {
      throw Error::invalid("the output has room for " + std::to_string(out.size()) + " bytes; give " +
                           std::to_string(needed));
    }
    open_ = false;
    out_ = cursor_ = out.data();
    if (written_ != 0) return;
    header_.write(cursor_);
    cursor_ += framing::kHeaderSize;
  }

  std::size_t end() {
    open_ = true;
    written_ = offset();
    return cursor_ - out_;
  }

  [[nodiscard]] std::uint64_t offset() const { return written_ + (cursor_ - out_); }

  // Returns what does not fit in the group that is being gathered.
  framing::Bytes hold(framing::Bytes plain) {
    const framing::Bytes taken = plain.first(std::min(plain.size(), group_size_ - held_.size()));
    held_.insert(held_.end(), taken.begin(), taken.end());
    return plain.subspan(taken.size());
  }

  void pack(const std::vector<framing::Bytes>& groups) {
    const std::uint64_t first_number = end_.plain_size / header_.chunk_size;
    turn_ = 0;
    framing::for_each_index(options_.parallel, groups.size(), [&](std::size_t index) {
      Packed packed = find_room(index);
      pack_group(packed, groups[index], first_number + index * per_group_);
      std::vector<Packed> placed = place(index, std::move(packed));
      for (Packed& one : placed) {
        if (one.from == one.to) continue;
        std::memcpy(one.to, one.from, one.size);
        const std::lock_guard lock(mutex_);
        spares_.push_back(std::move(one.spare));
      }
    });
  }

  Packed find_room(std::size_t index) {
    Packed packed;
    const std::lock_guard lock(mutex_);
    if (index == turn_) {
      packed.from = cursor_;
      return packed;
    }
    if (!spares_.empty()) {
      packed.spare = std::move(spares_.back());
      spares_.pop_back();
    }
    packed.from = packed.spare.take(group_size_ + per_group_ * framing::kTagSize).data();
    return packed;
  }

  void pack_group(Packed& packed, framing::Bytes plain, std::uint64_t first_number) const {
    using namespace framing;
    const std::uint32_t chunk_size = header_.chunk_size;
    const std::size_t count = count_of(plain.size(), chunk_size);
    const Codec codec = choose(options_.codec, plain, chunk_size);
    std::array<Packing, kLargestGroup> packings;
    // 842 is faster with all chunks at once, so those are packed apart and then closed up.
    std::byte* apart = packed.from + count * kTagSize;
    if (codec.method == Method::ibm842) codec.encode({apart, plain.size()}, plain, chunk_size, packings);
    std::byte* out = packed.from;
    for (std::size_t i = 0; i < count; ++i) {
      if (codec.method == Method::ibm842) {
        std::memmove(out + kTagSize, apart + i * chunk_size, packings[i].stored_size);
      } else {
        packings[i] = encode_chunk(codec, out + kTagSize, piece_of(plain, i, chunk_size));
      }
      packed.tags[i] = Tag::of_chunk(packings[i], first_number + i);
      out = enclose(out, packed.tags[i], packings[i].stored_size);
    }
    packed.plain_size = plain.size();
    packed.size = out - packed.from;
  }

  // Returns the groups that now have their places.
  std::vector<Packed> place(std::size_t index, Packed packed) {
    std::vector<Packed> placed;
    const std::lock_guard lock(mutex_);
    waiting_.emplace(index, std::move(packed));
    while (auto node = waiting_.extract(turn_)) {
      Packed& next = placed.emplace_back(std::move(node.mapped()));
      const std::span tags(next.tags.data(), framing::count_of(next.plain_size, header_.chunk_size));
      page_.insert(page_.end(), tags.begin(), tags.end());
      next.to = cursor_;
      cursor_ += next.size;
      end_.plain_size += next.plain_size;
      if (page_.size() == header_.chunks_per_page) write_page();
      ++turn_;
    }
    return placed;
  }

  void write_page() {
    const std::uint64_t number = end_.pages.size();
    end_.pages.push_back(offset());
    cursor_ = framing::write_block(cursor_, framing::kPageKind, std::as_bytes(std::span(page_)), number);
    page_.clear();
  }

  const FrameOptions options_;
  const framing::Header header_;
  std::size_t per_group_ = 0, group_size_ = 0;
  bool open_ = true;
  std::vector<std::byte> held_;  // Less than a group, between calls.
  std::uint64_t written_ = 0;    // By earlier calls.
  std::byte* out_ = nullptr;

  std::mutex mutex_;  // Guards the rest, within pack().
  std::byte* cursor_ = nullptr;
  std::size_t turn_ = 0;
  std::map<std::size_t, Packed> waiting_;
  std::vector<framing::Scratch> spares_;
  std::vector<framing::Tag> page_;
  framing::End end_;
};

FrameWriter::FrameWriter(FrameOptions options) : state_(std::make_unique<State>(std::move(options))) {}
FrameWriter::FrameWriter(FrameWriter&&) noexcept = default;
FrameWriter& FrameWriter::operator=(FrameWriter&&) noexcept = default;
FrameWriter::~FrameWriter() = default;

std::size_t FrameWriter::bound(std::size_t size, const std::optional<ArrayInfo>& array) const noexcept {
  return state_->bound(size, array);
}

std::size_t FrameWriter::write(std::span<std::byte> out, std::span<const std::byte> plain) {
  return state_->write(out, plain);
}

std::size_t FrameWriter::finish(std::span<std::byte> out, const std::optional<ArrayInfo>& array) {
  return state_->finish(out, array);
}

std::vector<std::byte> compress(std::span<const std::byte> plain, const FrameOptions& options,
                                const std::optional<ArrayInfo>& array) {
  FrameWriter writer(options);
  // A vector of the bound's size would touch every page of it.
  framing::Scratch scratch;
  const std::span<std::byte> room = scratch.take(writer.bound(plain.size(), array));
  std::size_t size = writer.write(room, plain);
  size += writer.finish(room.subspan(size), array);
  return {room.data(), room.data() + size};
}

}  // namespace memferry
