// The tuned encoder. tuned.cpp includes it for each instruction set.
//
// It works on blocks of 64 words, in four passes with no branch that depends on the data:
//   hash     hashes each pair, half and word.
//   recall   fetches for each the ring slot that last had its hash, and what that slot holds now.
//   choose   compares, and spells out the shortest template of each word.
//   append   joins those bits.
// Any slot that holds the right bytes is a match, so the hash tables need no ages and cannot be wrong.
namespace memferry::x842::HWY_NAMESPACE {

constexpr std::size_t kBlockWords = 64;
constexpr std::size_t kBlockBytes = kBlockWords * kWord;

// Finds matches of one width. `Value` has that width, and `Slot` holds an index.
template <class Value, class Slot, unsigned kHashBits>
struct Matcher {
  static constexpr std::size_t kPerWord = kWord / sizeof(Value);
  static constexpr unsigned kShift = 8 * sizeof(Value) - kHashBits;

  alignas(64) Value hashes[kBlockWords * kPerWord];
  alignas(64) uint64_t slots[kBlockWords];
  alignas(64) uint64_t held[kBlockWords];
  Slot latest[1 << kHashBits];

  // All of a word's lookups come before its entries, since a template cannot see its own bytes.
  HWY_INLINE void recall(std::size_t word, std::size_t ring_word, const std::byte* ring) {
    std::size_t hash[kPerWord];
    // Stores are what limits this pass, so results are gathered in registers.
    uint64_t all_slots = 0, all_held = 0;
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kPerWord; ++i) {
      hash[i] = hashes[word * kPerWord + i];
      const uint64_t slot = latest[hash[i]];
      all_slots |= slot << 8 * sizeof(Value) * i;
      all_held |= uint64_t{load<Value>(ring + slot * sizeof(Value))} << 8 * sizeof(Value) * i;
    }
    slots[word] = all_slots;
    held[word] = all_held;
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kPerWord; ++i) latest[hash[i]] = static_cast<Slot>(ring_word * kPerWord + i);
  }
};

// Gathers bits, and hands whole bytes on to the output while it has room.
class Writer {
 public:
  void start(std::span<std::byte> out) {
    out_ = out;
    written_ = bit_ = 0;
    staged_[0] = {};
  }

  // `head` holds an operation from its first bit, and `tail` from its bit 56. Zeros follow it in both.
  HWY_INLINE void append(const uint64_t* heads, const uint64_t* tails, const uint64_t* lengths,
                         std::size_t count) {
    std::size_t bit = bit_;
#pragma GCC unroll 4
    for (std::size_t i = 0; i < count; ++i) {
      std::byte* const at = staged_ + bit / 8;
      const uint64_t head = __builtin_bswap64(heads[i] >> bit % 8);
      // The shared byte is mended afterwards, so that no wide store waits for the one before it.
      const std::byte shared = *at;
      store_bits(at + 7, tails[i] >> bit % 8);
      store(at, head);
      *at = shared | static_cast<std::byte>(head);
      bit += lengths[i];
    }
    bit_ = bit;
  }

  void put(uint64_t value, uint64_t bits) {
    const uint64_t head = value << (64 - bits), tail = head << 56;
    append(&head, &tail, &bits, 1);
  }

  [[nodiscard]] bool flush() {
    const std::size_t size = bit_ / 8;
    if (size > out_.size() - written_) return false;
    std::copy_n(staged_, size, out_.data() + written_);
    staged_[0] = staged_[size];
    written_ += size;
    bit_ %= 8;
    return true;
  }

  void pad() {
    if (const uint64_t bits = -(8 * written_ + bit_) % 64; bits != 0) put(0, bits);
  }

  [[nodiscard]] std::size_t written() const { return written_; }

 private:
  std::span<std::byte> out_;
  std::size_t written_ = 0, bit_ = 0;
  std::byte staged_[kBlockWords * bits_of(0) / 8 + 64];
};

class BlockEncoder {
 public:
  void encode(Chunk842& chunk) {
    const bool fits = write(chunk.out, chunk.in);
    chunk.size = fits ? writer_.written() : 0;
    chunk.fault = fits ? Fault842::none : Fault842::no_room;
  }

 private:
  bool write(std::span<std::byte> out, std::span<const std::byte> in) {
    writer_.start(out);
    repeats_ = 0;
    std::ranges::fill(pairs_.latest, 0);
    std::ranges::fill(halves_.latest, 0);
    std::ranges::fill(words_.latest, 0);
    const std::size_t whole = in.size() / kWord * kWord;
    for (std::size_t at = 0; at < whole; at += kBlockBytes) {
      const std::size_t size = std::min(kBlockBytes, whole - at);
      if (at != 0 && size == kBlockBytes) {
        block(in.data() + at, at, kBlockWords);
      } else {
        // A block must be whole, and have a word before it. The first word must not be a repeat.
        std::byte copy[kWord + kBlockBytes]{};
        store(copy, at == 0 ? ~load<uint64_t>(in.data()) : load<uint64_t>(in.data() + at - kWord));
        std::copy_n(in.data() + at, size, copy + kWord);
        block(copy + kWord, at, size / kWord);
      }
      if (!writer_.flush()) return false;
    }
    put_repeats(1);
    if (whole != in.size()) writer_.put(kShort << kShortBits | (in.size() - whole), kCodeBits + kShortBits);
    for (const std::byte byte : in.subspan(whole)) writer_.put(std::to_integer<uint64_t>(byte), 8);
    writer_.put(uint64_t{kEnd} << kCrcBits | crc_of(in), kCodeBits + kCrcBits);
    writer_.pad();
    return writer_.flush();
  }

  void block(const std::byte* in, std::size_t position, std::size_t count) {
    // Bit i is set if word i is a repeat. The runs at both ends join those of the blocks beside this one.
    uint64_t repeated = hash(in) & ~uint64_t{0} >> (kBlockWords - count);
    const auto leading = static_cast<std::size_t>(std::countr_one(repeated));
    repeats_ += leading;
    if (leading == count) {
      std::copy_n(in, kBlockBytes, short_ring_);
      std::copy_n(in, kBlockBytes, long_ring_ + position % kI8.ring());
      put_repeats(kMostRepeats);
      return;
    }
    put_repeats(1);
    repeats_ = std::countl_one(repeated << (kBlockWords - count));

    recall(in, position % kI8.ring() / kWord);
    if (position == 0) {
      // The rings were empty.
      pairs_.held[0] = halves_.held[0] = words_.held[0] = ~load<uint64_t>(in);
    }
    choose(in);
    for (repeated &= repeated + 1; repeated != 0;) {
      const int first = std::countr_zero(repeated);
      const uint64_t carried = repeated + (uint64_t{1} << first);
      const auto length = static_cast<uint64_t>(std::countr_zero(carried) - first);
      heads_[first] = (kRepeat << kRepeatBits | (length - 1)) << (64 - kCodeBits - kRepeatBits);
      lengths_[first] = kCodeBits + kRepeatBits;
      repeated &= carried;
    }
    writer_.append(heads_ + leading, tails_ + leading, lengths_ + leading, count - repeats_ - leading);
  }

  // Writes the waiting repeats, while there are `least`.
  void put_repeats(std::size_t least) {
    while (repeats_ >= least) {
      const std::size_t count = std::min<std::size_t>(repeats_, kMostRepeats);
      writer_.put(kRepeat << kRepeatBits | (count - 1), kCodeBits + kRepeatBits);
      repeats_ -= count;
    }
  }

  // Returns a bit for each word that equals the one before.
  HWY_NOINLINE uint64_t hash(const std::byte* HWY_RESTRICT in) {
    uint64_t repeated = 0;
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kBlockWords; i += kStride) {
      const Words word = load_words(in + i * kWord);
      const Halves mixed = halves(word) * hn::Set(kHalves, 0x9E3779B1);
      const Words both = hn::MulEven(mixed, hn::Set(kHalves, 0x85EBCA6B)) + words(mixed);
      store_words(pairs_.hashes + 4 * i,
                  hn::ShiftRight<decltype(pairs_)::kShift>(pairs(word) * hn::Set(kPairs, 0x9E3B)));
      store_words(halves_.hashes + 2 * i, hn::ShiftRight<decltype(halves_)::kShift>(mixed));
      store_words(words_.hashes + i, hn::ShiftRight<decltype(words_)::kShift>(both));
      uint8_t bits[8];
      hn::StoreMaskBits(kWords, word == load_words(in + i * kWord - kWord), bits);
      repeated |= uint64_t{bits[0]} << i;
    }
    return repeated;
  }

  HWY_NOINLINE void recall(const std::byte* HWY_RESTRICT in, std::size_t ring_word) {
#pragma GCC unroll 2
    for (std::size_t i = 0; i < kBlockWords; ++i) {
      pairs_.recall(i, i, short_ring_);
      halves_.recall(i, ring_word + i, long_ring_);
      words_.recall(i, ring_word + i, long_ring_);
      const auto word = load<uint64_t>(in + i * kWord);
      store(short_ring_ + i * kWord, word);
      store(long_ring_ + (ring_word + i) * kWord, word);
    }
  }

  // A shape is a length in bits, plus 256 times a part of the code. A repeat is left empty.
  HWY_NOINLINE void choose(const std::byte* HWY_RESTRICT in) {
    for (std::size_t i = 0; i < kBlockWords; i += kStride) {
      const Words word = load_words(in + i * kWord);
      const auto has_i2 = pairs(word) == pairs(load_words(pairs_.held + i));
      const auto has_i4 = halves(word) == halves(load_words(halves_.held + i));
      const auto has_i8 = word == load_words(words_.held + i);

      // Each half's fields, from its top bit.
      const Pairs i2 = hn::ShiftLeft<8>(pairs(load_words(pairs_.slots + i)));
      const Halves field = halves(hn::IfThenElse(has_i2, i2, swap_pairs(word)));
      const Halves matched = halves(hn::VecFromMask(kPairs, has_i2));
      Halves half = hn::ShiftLeft<16>(field) | hn::ShiftRight<16>(field) << (matched & hn::Set(kHalves, 8));
      Halves shapes = hn::Set(kHalves, 32) + (matched & hn::Set(kHalves, 2 * 256 - 8)) +
                      (hn::ShiftRight<16>(matched) & hn::Set(kHalves, 256 - 8));
      const Halves i4 = hn::ShiftLeft<32 - kI4.bits>(halves(load_words(halves_.slots + i)));
      half = hn::IfThenElse(has_i4, i4, half);
      shapes = hn::IfThenElse(has_i4, hn::Set(kHalves, 4 * 256 + kI4.bits), shapes);

      const Words first = words(shapes);
      Words body = hn::ShiftLeft<32>(words(half)) |
                   (words(half) & each_word(0xFFFFFFFF'00000000)) >> (first & each_word(0xFF));
      Words shape = first + hn::ShiftLeft<2>(first & each_word(0xFF00)) + hn::ShiftRight<32>(first) +
                    each_word(kCodeBits);
      body = hn::IfThenElse(has_i8, hn::ShiftLeft<64 - kI8.bits>(load_words(words_.slots + i)), body);
      shape = hn::IfThenElse(has_i8, each_word(kWholeWord * 256 + kCodeBits + kI8.bits), shape);

      const auto is_zero = word == hn::Zero(kWords);
      const auto is_repeat = word == load_words(in + i * kWord - kWord);
      body = hn::IfThenZeroElse(hn::Or(is_zero, is_repeat), body);
      shape =
          hn::IfThenZeroElse(is_repeat, hn::IfThenElse(is_zero, each_word(kZeros * 256 + kCodeBits), shape));

      const Words code = hn::ShiftLeft<64 - kCodeBits>(hn::ShiftRight<8>(shape));
      store_words(heads_ + i, code | hn::ShiftRight<kCodeBits>(body));
      store_words(tails_ + i, hn::ShiftLeft<56 - kCodeBits>(body));
      store_words(lengths_ + i, shape & each_word(0xFF));
    }
  }

  Matcher<uint16_t, uint8_t, 13> pairs_;
  Matcher<uint32_t, uint16_t, 12> halves_;
  Matcher<uint64_t, uint8_t, 12> words_;
  alignas(64) std::byte short_ring_[kI2.ring()]{};
  alignas(64) std::byte long_ring_[kI8.ring()]{};
  alignas(64) uint64_t heads_[kBlockWords], tails_[kBlockWords], lengths_[kBlockWords];
  std::size_t repeats_ = 0;  // Seen and not yet written.
  Writer writer_;
};

void encode_chunks(std::span<Chunk842> chunks) {
  const auto encoder = std::make_unique_for_overwrite<BlockEncoder>();
  for (Chunk842& chunk : chunks) encoder->encode(chunk);
}

}  // namespace memferry::x842::HWY_NAMESPACE
