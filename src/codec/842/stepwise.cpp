#include "codec/842/stepwise.hpp"

#include "codec/842/bits.hpp"
#include "codec/842/format.hpp"
#include "codec/842/tuned.hpp"

namespace memferry::x842 {
namespace {

constexpr auto kFields = [] {
  std::array<std::array<Field, 4>, kTemplates> fields{};
  for (unsigned code = 0; code < kTemplates; ++code) fields[code] = fields_of(code);
  return fields;
}();

// Each step returns false once it has set the fault.
class Steps {
 public:
  Steps(Chunk842& chunk, std::uint64_t bit) : chunk_(chunk), bit_(bit) {}

  bool run() {
    while (take(kCodeBits)) {
      const unsigned code = taken_;
      if (code == kEnd) {
        return take(kCrcBits) &&
               check(taken_ == tuned::crc(chunk_.out.first(chunk_.size)), Fault842::bad_crc);
      }
      if (!operation(code)) break;
    }
    return false;
  }

 private:
  bool check(bool holds, Fault842 otherwise) {
    if (!holds) chunk_.fault = otherwise;
    return holds;
  }

  bool take(unsigned bits) {
    if (!check(bit_ + bits <= 8 * chunk_.in.size(), Fault842::truncated)) return false;
    std::uint64_t window = 0;
    for (std::size_t at = bit_ / 8; at < (bit_ + bits + 7) / 8; ++at) {
      window = window << 8 | std::to_integer<unsigned>(chunk_.in[at]);
    }
    bit_ += bits;
    taken_ = static_cast<std::uint32_t>(window >> (-bit_ % 8) & ((std::uint64_t{1} << bits) - 1));
    return true;
  }

  bool has_room(std::size_t bytes) {
    return check(bytes <= chunk_.out.size() - chunk_.size, Fault842::no_room);
  }

  bool literal(unsigned bytes) {
    for (unsigned i = 0; i < bytes; ++i) {
      if (!take(8) || !has_room(1)) return false;
      chunk_.out[chunk_.size++] = static_cast<std::byte>(taken_);
    }
    return true;
  }

  bool index(Field field) {
    const std::size_t seen = chunk_.size / kWord * kWord;
    if (!take(field.bits)) return false;
    const std::size_t slot = taken_ * field.bytes;
    if (!check(slot < seen, Fault842::bad_index) || !has_room(field.bytes)) return false;
    const std::size_t from = seen - 1 - ((seen - 1 - slot) & (field.ring() - 1));
    for (unsigned i = 0; i < field.bytes; ++i) chunk_.out[chunk_.size++] = chunk_.out[from + i];
    return true;
  }

  bool fill(std::uint64_t word, unsigned count) {
    if (!has_room(count * kWord)) return false;
    std::byte* const to = chunk_.out.data() + chunk_.size;
    for (std::size_t i = 0; i < count; ++i) store(to + i * kWord, word);
    chunk_.size += count * kWord;
    return true;
  }

  bool operation(unsigned code) {
    switch (code) {
      case kRepeat:
        return take(kRepeatBits) && check(chunk_.size >= kWord, Fault842::bad_index) &&
               fill(load<std::uint64_t>(&chunk_.out[chunk_.size - kWord]), taken_ + 1);
      case kZeros:
        return fill(0, 1);
      case kShort:
        return take(kShortBits) && check(taken_ != 0, Fault842::bad_template) && literal(taken_);
      default:
        if (!check(code < kTemplates, Fault842::bad_template)) return false;
        for (const Field field : kFields[code]) {
          if (!(field.is_index ? index(field) : literal(field.bytes))) return false;
        }
        return true;
    }
  }

  Chunk842& chunk_;
  std::uint64_t bit_;
  std::uint32_t taken_ = 0;
};

}  // namespace

void decode_rest(Chunk842& chunk, std::uint64_t bit) noexcept {
  chunk.fault = Fault842::none;
  if (!Steps(chunk, bit).run()) chunk.size = 0;
}

}  // namespace memferry::x842
