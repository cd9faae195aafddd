#include <utility>

#include "codec/records.hpp"
#include "memferry/codec/frame_stream.hpp"

namespace memferry {

// It builds the index from the chunks that pass, as the writer did, and the stored one must be the same.
// So a frame that it accepts gives the same bytes through Frame.
class FrameReader::State {
 public:
  State(Parallel parallel, std::string name) : parallel_(std::move(parallel)), name_(std::move(name)) {}

  void feed(framing::Bytes stored) {
    input_.erase(input_.begin(), input_.begin() + static_cast<std::ptrdiff_t>(std::exchange(used_, 0)));
    input_.insert(input_.end(), stored.begin(), stored.end());
  }

  std::size_t read(std::span<std::byte> plain) {
    if (error_) std::rethrow_exception(error_);
    if (plain.empty()) return 0;
    try {
      if (left_over_.empty()) {
        if (const std::size_t size = decode_into(plain); size != 0) return size;
      }
    } catch (...) {
      error_ = std::current_exception();
      throw;
    }
    const std::size_t size = std::min(plain.size(), left_over_.size());
    std::ranges::copy(left_over_.first(size), plain.begin());
    left_over_ = left_over_.subspan(size);
    return size;
  }

  std::optional<ArrayInfo> finish() {
    std::byte next{};
    if (read({&next, 1}) != 0) throw Error::invalid(name_ + " has more bytes; read them before finishing");
    if (!header_) (void)framing::Header::read(rest(), name_);
    if (!ended_) throw framing::cut_short(name_);
    return seen_.array;
  }

 private:
  [[nodiscard]] framing::Bytes rest() const { return std::span(input_).subspan(used_); }

  void consume(std::size_t size) {
    used_ += size;
    offset_ += size;
  }

  // Fills `plain` with whole chunks. If not even one fits, that goes to left_over_.
  std::size_t decode_into(std::span<std::byte> plain) {
    std::vector<Decoding> chunks;
    std::size_t size = 0;
    while (left_over_.empty()) {
      std::optional<Decoding> chunk = chunks.empty() ? next_chunk() : next_chunk_unless_damaged();
      if (!chunk) break;
      const std::size_t plain_size = chunk->packing.plain_size;
      if (plain_size <= plain.size() - size) {
        chunk->plain = plain.subspan(size, plain_size);
        size += plain_size;
      } else if (chunks.empty()) {
        left_over_ = chunk->plain = spare_.take(plain_size);
      } else {
        break;
      }
      chunks.push_back(*chunk);
      page_.push_back(framing::Tag::at(rest(), 0));
      seen_.plain_size += plain_size;
      consume(framing::record_size(chunk->stored.size()));
    }
    if (chunks.empty()) return 0;
    const std::size_t per_group = framing::chunks_per_group(header_->chunk_size);
    framing::for_each_index(parallel_, framing::count_of(chunks.size(), per_group), [&](std::size_t group) {
      decode(framing::piece_of(std::span(chunks), group, per_group), name_);
    });
    return size;
  }

  // The next call meets the fault again, after the bytes before it have been handed out.
  // Assigning within the try would not do: GCC 12 for AArch64 then keeps the variable's last value.
  std::optional<Decoding> next_chunk_unless_damaged() try { return next_chunk(); } catch (const Error&) {
    return std::nullopt;
  }

  // Consumes what comes before the next chunk, and gives that if it has all arrived.
  std::optional<Decoding> next_chunk() {
    using namespace framing;
    if (!header_) {
      if (rest().size() < kHeaderSize) return std::nullopt;
      header_ = Header::read(rest(), name_);
      consume(kHeaderSize);
    }
    while (!ended_ && rest().size() >= kTagSize) {
      const Tag tag = Tag::at(rest(), 0);
      if (tag.kind() != kPageKind && tag.kind() != kEndKind) return read_chunk(tag);
      if (!(tag.kind() == kPageKind ? read_page(tag) : read_end(tag))) return std::nullopt;
    }
    if (ended_ && !rest().empty()) throw damaged(name_, "other bytes follow its end");
    return std::nullopt;
  }

  [[nodiscard]] std::optional<Decoding> read_chunk(const framing::Tag& tag) const {
    const std::uint64_t number = seen_.plain_size / header_->chunk_size;
    const Packing packing = tag.packing(number, name_);
    if (number != seen_.pages.size() * header_->chunks_per_page + page_.size() ||
        page_.size() == header_->chunks_per_page || seen_.plain_size % header_->chunk_size != 0 ||
        packing.plain_size > header_->chunk_size) {
      throw framing::damaged(name_, "chunk " + std::to_string(number) + " is out of place or too large");
    }
    const std::size_t size = framing::record_size(packing.stored_size);
    if (rest().size() < size) return std::nullopt;
    return Decoding{packing, framing::body_of(rest().first(size), packing, number, name_), {}, number};
  }

  bool read_page(const framing::Tag& tag) {
    using namespace framing;
    const Bytes body = std::as_bytes(std::span(page_));
    if (body.empty() || tag.block_size() != body.size()) throw wrong_index();
    if (rest().size() < record_size(body.size())) return false;
    if (tag != Tag::of_block(kPageKind, body, seen_.pages.size()) ||
        std::memcmp(&rest()[kTagSize], body.data(), body.size()) != 0) {
      throw wrong_index();
    }
    seen_.pages.push_back(offset_);
    consume(record_size(body.size()));
    page_.clear();
    return true;
  }

  bool read_end(const framing::Tag& tag) {
    using namespace framing;
    if (!page_.empty() || tag.block_size() > 8 * (1 + seen_.pages.size()) + kMaxFieldsSize)
      throw wrong_index();
    const std::size_t size = record_size(tag.block_size());
    if (rest().size() < size + kTrailerSize) return false;
    End end = End::read(rest().first(size), *header_, name_);
    if (end.plain_size != seen_.plain_size || end.pages != seen_.pages) throw wrong_index();
    if (read_trailer(rest().subspan(size)) != offset_) throw damaged(name_, "its last 16 bytes are wrong");
    seen_.array = std::move(end.array);
    consume(size + kTrailerSize);
    ended_ = true;
    return true;
  }

  [[nodiscard]] Error wrong_index() const {
    return framing::damaged(name_, "its index does not match its chunks");
  }

  const Parallel parallel_;
  const std::string name_;
  std::exception_ptr error_;

  std::vector<std::byte> input_;
  std::size_t used_ = 0;      // Of input_.
  std::uint64_t offset_ = 0;  // Of rest(), in the frame.

  std::optional<framing::Header> header_;
  std::vector<framing::Tag> page_;
  framing::End seen_;
  bool ended_ = false;

  framing::Scratch spare_;
  framing::Bytes left_over_;  // In spare_.
};

FrameReader::FrameReader(Parallel parallel, std::string name)
    : state_(std::make_unique<State>(std::move(parallel), std::move(name))) {}
FrameReader::FrameReader(FrameReader&&) noexcept = default;
FrameReader& FrameReader::operator=(FrameReader&&) noexcept = default;
FrameReader::~FrameReader() = default;

void FrameReader::feed(std::span<const std::byte> stored) { state_->feed(stored); }
std::size_t FrameReader::read(std::span<std::byte> plain) { return state_->read(plain); }
std::optional<ArrayInfo> FrameReader::finish() { return state_->finish(); }

}  // namespace memferry
