#include "codec/842/reference.hpp"

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <vector>

#include "codec/842/format.hpp"
#include "memferry/base/size.hpp"

namespace memferry::x842::reference {
namespace {

std::uint64_t big_endian(std::span<const std::byte> bytes) {
  std::uint64_t value = 0;
  for (const std::byte byte : bytes) value = value << 8 | std::to_integer<unsigned>(byte);
  return value;
}

class Encoder {
 public:
  explicit Encoder(std::span<const std::byte> plain) : plain_(plain) {}

  std::vector<std::byte> run() {
    while (at_ + kWord <= plain_.size()) {
      const unsigned repeats = count_repeats();
      if (repeats != 0) {
        put(kRepeat, kCodeBits);
        put(repeats - 1, kRepeatBits);
      } else if (value_at(at_, kWord) == 0) {
        put(kZeros, kCodeBits);
      } else {
        put_template();
      }
      for (unsigned i = 0; i < std::max(repeats, 1U); ++i) pass_word();
    }
    if (const auto tail = static_cast<unsigned>(plain_.size() - at_); tail != 0) {
      put(kShort, kCodeBits);
      put(tail, kShortBits);
      put(value_at(at_, tail), 8 * tail);
    }
    put(kEnd, kCodeBits);
    put(crc(plain_), kCrcBits);
    stream_.resize(round_up(stream_.size(), kWord));
    return std::move(stream_);
  }

 private:
  [[nodiscard]] std::uint64_t value_at(std::size_t position, unsigned bytes) const {
    return big_endian(plain_.subspan(position, bytes));
  }

  void put(std::uint64_t value, unsigned bits) {
    for (; bits != 0; ++written_) {
      if (written_ % 8 == 0) stream_.emplace_back();
      stream_.back() |= static_cast<std::byte>((value >> --bits & 1) << (7 - written_ % 8));
    }
  }

  [[nodiscard]] unsigned count_repeats() const {
    unsigned count = 0;
    while (at_ != 0 && count < kMostRepeats && at_ + (count + 1) * kWord <= plain_.size() &&
           value_at(at_ + count * kWord, kWord) == value_at(at_ - kWord, kWord)) {
      ++count;
    }
    return count;
  }

  // What `field` must hold to write the bytes at `position`, if anything does.
  [[nodiscard]] std::optional<std::uint64_t> content(Field field, std::size_t position) const {
    const std::uint64_t value = value_at(position, field.bytes);
    if (!field.is_index) return value;
    const auto& latest = latest_[field.bytes];
    const auto found = latest.find(value);
    if (found == latest.end() || at_ - found->second > field.ring()) return std::nullopt;
    return found->second % field.ring() / field.bytes;
  }

  [[nodiscard]] bool fits(unsigned code) const {
    std::size_t position = at_;
    for (const Field field : fields_of(code)) {
      if (field.is_index && !content(field, position)) return false;
      position += field.bytes;
    }
    return true;
  }

  void put_template() {
    static constexpr auto kShortestFirst = [] {
      std::array<unsigned, kTemplates> codes{};
      for (unsigned code = 0; code < kTemplates; ++code) codes[code] = code;
      std::ranges::sort(codes, {}, bits_of);
      return codes;
    }();
    const unsigned best = *std::ranges::find_if(kShortestFirst, [&](unsigned code) { return fits(code); });
    put(best, kCodeBits);
    std::size_t position = at_;
    for (const Field field : fields_of(best)) {
      put(*content(field, position), field.bits);
      position += field.bytes;
    }
  }

  void pass_word() {
    for (const unsigned bytes : {2U, 4U, 8U}) {
      for (std::size_t from = at_; from < at_ + kWord; from += bytes) {
        latest_[bytes][value_at(from, bytes)] = from;
      }
    }
    at_ += kWord;
  }

  std::span<const std::byte> plain_;
  std::size_t at_ = 0;
  // For each width, where each value last stood.
  std::array<std::unordered_map<std::uint64_t, std::size_t>, kWord + 1> latest_;
  std::vector<std::byte> stream_;
  std::size_t written_ = 0;  // In bits.
};

// The first fault stays, and after it nothing is read or written.
class Decoder {
 public:
  explicit Decoder(Chunk842& chunk) : chunk_(chunk) {}

  void run() {
    chunk_.size = 0;
    chunk_.fault = Fault842::none;
    while (good() && operation()) {
    }
    if (!good()) chunk_.size = 0;
  }

 private:
  [[nodiscard]] bool good() const { return chunk_.fault == Fault842::none; }

  void require(bool holds, Fault842 fault) {
    if (good() && !holds) chunk_.fault = fault;
  }

  unsigned take(unsigned bits) {
    require(read_ + bits <= 8 * chunk_.in.size(), Fault842::truncated);
    unsigned value = 0;
    for (; good() && bits != 0; --bits, ++read_) {
      value = value << 1 | (std::to_integer<unsigned>(chunk_.in[read_ / 8]) >> (7 - read_ % 8) & 1);
    }
    return value;
  }

  void write(std::byte byte) {
    require(chunk_.size < chunk_.out.size(), Fault842::no_room);
    if (good()) chunk_.out[chunk_.size++] = byte;
  }

  void literal(unsigned bytes) {
    for (unsigned i = 0; i < bytes; ++i) write(static_cast<std::byte>(take(8)));
  }

  void copy(std::size_t from, unsigned bytes) {
    for (unsigned i = 0; good() && i < bytes; ++i) write(chunk_.out[from + i]);
  }

  // An index names a slot of a ring, which holds the last bytes before this word that fell on it.
  void index(Field field) {
    const std::size_t slot = take(field.bits) * field.bytes;
    const std::size_t seen = round_down(chunk_.size, kWord);
    require(slot < seen, Fault842::bad_index);
    if (good()) copy(slot + round_down(seen - 1 - slot, field.ring()), field.bytes);
  }

  // Returns false after the last one.
  bool operation() {
    const unsigned code = take(kCodeBits);
    if (code < kTemplates) {
      for (const Field field : fields_of(code)) field.is_index ? index(field) : literal(field.bytes);
    } else if (code == kRepeat) {
      const unsigned count = take(kRepeatBits) + 1;
      require(chunk_.size >= kWord, Fault842::bad_index);
      copy(chunk_.size - kWord, count * kWord);
    } else if (code == kZeros) {
      for (unsigned i = 0; i < kWord; ++i) write(std::byte{0});
    } else if (code == kShort) {
      const unsigned bytes = take(kShortBits);
      require(bytes != 0, Fault842::bad_template);
      literal(bytes);
    } else {
      require(code == kEnd, Fault842::bad_template);
      require(take(kCrcBits) == crc(chunk_.out.first(chunk_.size)), Fault842::bad_crc);
      return false;
    }
    return true;
  }

  Chunk842& chunk_;
  std::size_t read_ = 0;  // In bits.
};

}  // namespace

std::uint32_t crc(std::span<const std::byte> bytes) noexcept {
  static constexpr auto kRemainders = [] {
    std::array<std::uint32_t, 256> remainders{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t rest = byte << 24;
      for (int bit = 0; bit < 8; ++bit) rest = rest << 1 ^ (rest >> 31) * kPolynomial;
      remainders[byte] = rest;
    }
    return remainders;
  }();
  std::uint32_t sum = 0;
  for (const std::byte byte : bytes)
    sum = sum << 8 ^ kRemainders[sum >> 24 ^ std::to_integer<unsigned>(byte)];
  return sum;
}

void encode(Chunk842& chunk) {
  const std::vector<std::byte> stream = Encoder(chunk.in).run();
  const bool fits = stream.size() <= chunk.out.size();
  if (fits) std::ranges::copy(stream, chunk.out.begin());
  chunk.size = fits ? stream.size() : 0;
  chunk.fault = fits ? Fault842::none : Fault842::no_room;
}

void decode(Chunk842& chunk) noexcept { Decoder(chunk).run(); }

}  // namespace memferry::x842::reference
