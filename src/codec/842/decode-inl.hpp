// The tuned decoder. tuned.cpp includes it for each instruction set.
//
// It works in rounds of a few hundred words, in three passes with no branch that depends on the data:
//   parse    finds where each operation starts. Each start hangs on the last, so several streams take turns.
//   expand   writes every literal, and works out for each pair of bytes where its copy comes from.
//   resolve  makes those copies in order.
// A round that meets anything else is dropped, and decode_rest takes the stream over.
namespace memferry::x842::HWY_NAMESPACE {

constexpr std::size_t kStreams = 4;
constexpr std::size_t kRoundWords = 256;
constexpr std::size_t kRoundRoom = kRoundWords + kMostRepeats + 8;
constexpr std::size_t kTailByte = 5;  // Where the second load of an operation starts.
constexpr std::size_t kLeastOperations = 2;
constexpr uint64_t kRepeatHead = uint64_t{kRepeat} << (64 - kCodeBits);
constexpr unsigned kPeekBits = kCodeBits + kRepeatBits;

// By an operation's first bits. One that the passes cannot do has 0 for both, so its stream stands still.
struct Strides {
  std::array<uint8_t, 1 << kPeekBits> bits, words;
};

constexpr Strides kStrides = [] {
  Strides strides{};
  for (unsigned peek = 0; peek < 1 << kPeekBits; ++peek) {
    const unsigned code = peek >> kRepeatBits;
    if (code < kTemplates || code == kRepeat || code == kZeros) {
      strides.bits[peek] = code == kRepeat ? kPeekBits : code == kZeros ? kCodeBits : bits_of(code);
      strides.words[peek] = code == kRepeat ? peek % kMostRepeats + 1 : 1;
    }
  }
  return strides;
}();

// The operation of each word, from its first bit and from its bit 40. Between rounds every head is a repeat,
// so parse need not write the words that it skips.
struct Operations {
  alignas(64) uint64_t heads[kRoundRoom];
  alignas(64) uint64_t tails[kRoundRoom];
};

struct Cursor {
  Chunk842* chunk;
  uint64_t bit;  // An address times 8, which saves parse a register.
};

struct Parsed {
  uint64_t bit;
  std::size_t words;
};

HWY_INLINE uint64_t first_bit(const Chunk842& chunk) {
  return 8 * reinterpret_cast<std::uintptr_t>(chunk.in.data());
}

// How many operations parse can read without passing the end of the input.
HWY_INLINE std::size_t safe_operations(const Cursor& cursor) {
  const uint64_t left = 8 * cursor.chunk->in.size() - (cursor.bit - first_bit(*cursor.chunk));
  constexpr uint64_t kReach = 8 * (kTailByte + kWord);
  return left < kReach ? 0 : (left - kReach) / bits_of(0) + 1;
}

// At least 57 bits, from `skip` bytes after `bit`.
HWY_INLINE uint64_t bits_at(uint64_t bit, std::size_t skip = 0) {
  return load_bits(reinterpret_cast<const std::byte*>(bit / 8) + skip) << bit % 8;
}

template <std::size_t kCount>
HWY_NOINLINE void parse(const Cursor* cursors, std::size_t most, Operations* HWY_RESTRICT found,
                        Parsed* parsed) {
  uint64_t bit[kCount];
  std::size_t count[kCount]{};
  for (std::size_t i = 0; i < kCount; ++i) bit[i] = cursors[i].bit;
  for (std::size_t any = 0; most != 0 && any < kRoundWords; --most) {
    any = 0;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kCount; ++i) {
      const uint64_t head = bits_at(bit[i]);
      found[i].tails[count[i]] = bits_at(bit[i], kTailByte);
      found[i].heads[count[i]] = head;
      bit[i] += kStrides.bits[head >> (64 - kPeekBits)];
      count[i] += kStrides.words[head >> (64 - kPeekBits)];
      any |= count[i];
    }
  }
  for (std::size_t i = 0; i < kCount; ++i) parsed[i] = {bit[i], count[i]};
}

// A lone stream has nothing to do while it waits for a load. So it spends more instructions, to find the next
// operation's first bits among those that it already has.
HWY_NOINLINE void parse_alone(const Cursor* cursor, std::size_t most, Operations* HWY_RESTRICT found,
                              Parsed* parsed) {
  uint64_t bit = cursor->bit, peek = bits_at(bit) >> (64 - kPeekBits);
  std::size_t count = 0;
  for (; most != 0 && count < kRoundWords; --most) {
    const uint64_t head = bits_at(bit), tail = bits_at(bit, kTailByte), length = kStrides.bits[peek];
    found->heads[count] = head;
    found->tails[count] = tail;
    bit += length;
    count += kStrides.words[peek];
    uint64_t near = head << length % 64, far = tail << (length - 8 * kTailByte) % 64;
    // With both at hand, the compiler chooses without a branch.
    asm("" : "+r"(near), "+r"(far));
    peek = (length < 8 * kTailByte ? near : far) >> (64 - kPeekBits);
  }
  *parsed = {bit, count};
}

// What writes a half of a word. The first five are numbered as the format numbers them.
enum Half : uint8_t { kDD, kDI, kID, kII, kHalfI4, kHalfI8, kHalfRepeat, kHalfZeros };

// For 16 codes from `first`: twice the first half, and in the high four bits twice the second.
constexpr Table halves_from(unsigned first) {
  Table table{};
  for (unsigned code = first; code < first + 16; ++code) {
    const unsigned both = code == kWholeWord ? kHalfI8 : code == kRepeat ? kHalfRepeat : kHalfZeros;
    table[code - first] = code < kWholeWord ? code / 5 * 2 | code % 5 * 2 << 4 : both * 2 * 0x11;
  }
  return table;
}

// Says which each pair of bytes is: twice its Half, plus 1 for the second pair of the half. Both bytes say
// it.
HWY_INLINE Bytes classify(Words heads) {
  static constexpr Table kLowByte{{0, 0, 0, 0, 0, 0, 0, 0, 8, 8, 8, 8, 8, 8, 8, 8}};
  static constexpr Table kLowCodes = halves_from(0), kHighCodes = halves_from(16);
  const Bytes code = reorder(hn::ShiftRight<64 - kCodeBits>(heads), kLowByte);
  const Bytes low_bits = code & hn::Set(kBytes, 15);
  const Bytes both =
      hn::IfThenElse(code == low_bits, look_up(kLowCodes, low_bits), look_up(kHighCodes, low_bits));
  const Halves own = hn::OddEven(hn::ShiftRight<4>(halves(both)), halves(both));
  return bytes((own & hn::Set(kHalves, 0x0E0E0E0E)) | hn::Set(kHalves, 0x01010000));
}

// The 16 bits of the stream at which each pair's field starts, in the stream's order. For zeros they are 0.
HWY_INLINE Bytes fields(Words heads, Words tails, Bytes classes) {
  // Both halves of an I8 read the same field.
  static constexpr Table kHalfBits{{32, 0, 24, 0, 24, 0, 16, 0, 9, 0, 0, 0, 0, 0, 0, 0}};
  static constexpr Table kFirstByte{{3, 1, 3, 1, 3, 2, 3, 2, 3, 3, 3, 3, 3, 3, 0xC0, 0xC0}};
  static constexpr Table kByteOfHalf{{0, 0xFF, 0, 0xFF, 4, 3, 4, 3, 8, 7, 8, 7, 12, 11, 12, 11}};
  const Words body = hn::ShiftLeft<kCodeBits>(heads) | hn::ShiftRight<8 * kTailByte - kCodeBits>(tails);
  const Words second = body << (words(look_up(kHalfBits, classes)) & each_word(0xFF));
  const Halves own = hn::OddEven(halves(second), halves(hn::ShiftRight<32>(body)));
  return hn::TableLookupBytesOr0(bytes(own), look_up(kFirstByte, classes) + spread(kByteOfHalf));
}

// Where each pair comes from, counted from the start of its word, whose place in the rings is `position`.
// A literal comes from itself.
HWY_INLINE Pairs sources(Bytes field, Bytes classes, Pairs position) {
  // The next three tables have 16 bits each for a literal, I2, I4, I8 and a repeat.
  static constexpr Table kEntry{{0, 0, 0, 2, 2, 0, 2, 2, 4, 4, 6, 6, 8, 8, 0, 0}};
  static constexpr Table kFieldToSlot{{0, 0, 0x00, 0x02, 0x00, 0x08, 0x00, 0x08, 0, 0}};
  static constexpr Table kSlotBits{{0, 0, 0xFE, 0x01, 0xFC, 0x07, 0xF8, 0x07, 0, 0}};
  static constexpr Table kMinusReach{{0, 0, 0x00, 0xFE, 0x00, 0xF8, 0x00, 0xF8, 0xF8, 0xFF}};
  const Bytes entry = look_up(kEntry, classes) | bytes(hn::Set(kPairs, 0x0100));
  const Pairs slot = hn::MulHigh(swap_pairs(field), pairs(look_up(kFieldToSlot, entry)));
  const Pairs slot_bits = pairs(look_up(kSlotBits, entry));
  const Pairs within = hn::AndNot(slot_bits, pairs(each_word(0x0006'0004'0002'0000)));
  return ((slot - position) & slot_bits) | within | pairs(look_up(kMinusReach, entry));
}

HWY_INLINE void resolve(std::byte* out, const std::int16_t* from, std::size_t word) {
#pragma GCC unroll 16
  for (std::size_t i = 0; i < 4 * kStride; ++i) {
    store(out + word * kWord + 2 * i, load<uint16_t>(out + from[4 * word + i]));
  }
}

// Writes whole vectors at `out`, which is `written` bytes into the output.
// Returns false if a copy would have come from before the output.
HWY_NOINLINE bool expand_and_resolve(const Operations& found, std::size_t count, std::byte* out,
                                     std::size_t written) {
  // One pass keeps the vector units busy and the other the rest, so they share a loop, this far apart.
  constexpr std::size_t kLag = 16;
  alignas(64) std::int16_t from[4 * kRoundRoom];  // Counted from `out`.
  const auto first =
      hn::Set(kSignedPairs, static_cast<std::int16_t>(-std::min<std::size_t>(written, kI8.ring())));
  const Pairs start = hn::Set(kPairs, static_cast<uint16_t>(written));
  Pairs offset = hn::ShiftLeft<3>(hn::ShiftRight<2>(hn::Iota(kPairs, 0)));
  auto earliest = first;
  for (std::size_t i = 0; i < count; i += kStride) {
    const Words heads = load_words(found.heads + i);
    const Bytes classes = classify(heads);
    const Bytes field = fields(heads, load_words(found.tails + i), classes);
    store_words(out + i * kWord, field);
    const auto source = hn::BitCast(kSignedPairs, offset + sources(field, classes, start + offset));
    store_words(from + 4 * i, hn::Max(source, first));
    earliest = hn::Min(earliest, source);
    offset += hn::Set(kPairs, kStride * kWord);
    if (i >= kLag) resolve(out, from, i - kLag);
  }
  for (std::size_t i = count - std::min(count, kLag); i < count; i += kStride) resolve(out, from, i);
  return hn::AllTrue(kSignedPairs, earliest == first);
}

// Turns a round's operations into output. Returns false if the stream is for decode_rest now.
HWY_INLINE bool write_round(Cursor& cursor, Operations& found, Parsed parsed) {
  Chunk842& chunk = *cursor.chunk;
  const std::size_t whole = (parsed.words + kStride - 1) / kStride * kStride;
  const bool sound = whole != 0 && whole * kWord <= chunk.out.size() - chunk.size &&
                     expand_and_resolve(found, whole, chunk.out.data() + chunk.size, chunk.size);
  for (std::size_t i = 0; i <= whole; i += kStride) store_words(found.heads + i, each_word(kRepeatHead));
  if (!sound) return false;
  chunk.size += parsed.words * kWord;
  cursor.bit = parsed.bit;
  return true;
}

// The longest repeat needs no passes.
HWY_INLINE void fill_long_repeats(Cursor& cursor) {
  Chunk842& chunk = *cursor.chunk;
  constexpr std::size_t kSize = kMostRepeats * kWord;
  while (chunk.size != 0 && kSize <= chunk.out.size() - chunk.size && safe_operations(cursor) != 0) {
    if (kStrides.words[bits_at(cursor.bit) >> (64 - kPeekBits)] != kMostRepeats) return;
    std::byte* const out = chunk.out.data() + chunk.size;
    const Words last = each_word(load<uint64_t>(out - kWord));
    for (std::size_t at = 0; at < kSize; at += sizeof last) store_words(out + at, last);
    chunk.size += kSize;
    cursor.bit += kPeekBits;
  }
}

void decode_chunks(std::span<Chunk842> chunks) {
  static constexpr std::array kParsers{parse_alone, parse<2>, parse<3>, parse<kStreams>};
  Operations found[kStreams];
  for (std::size_t i = 0; i < std::min(kStreams, chunks.size()); ++i) {
    std::ranges::fill(found[i].heads, kRepeatHead);
    std::ranges::fill(found[i].tails, 0);
  }
  Cursor cursors[kStreams];
  std::size_t active = 0;
  const auto finish = [&](std::size_t i) {
    decode_rest(*cursors[i].chunk, cursors[i].bit - first_bit(*cursors[i].chunk));
    cursors[i] = cursors[--active];
  };
  for (auto next = chunks.begin(); active != 0 || next != chunks.end();) {
    for (; active < kStreams && next != chunks.end(); ++next) {
      next->size = 0;
      cursors[active++] = {&*next, first_bit(*next)};
    }
    std::size_t most = kRoundWords;
    for (std::size_t i = active; i-- != 0;) {
      fill_long_repeats(cursors[i]);
      const std::size_t safe = safe_operations(cursors[i]);
      if (safe < kLeastOperations) {
        finish(i);
      } else {
        most = std::min(most, safe);
      }
    }
    if (active == 0) continue;
    Parsed parsed[kStreams];
    kParsers[active - 1](cursors, most, found, parsed);
    for (std::size_t i = active; i-- != 0;) {
      if (!write_round(cursors[i], found[i], parsed[i])) finish(i);
    }
  }
}

}  // namespace memferry::x842::HWY_NAMESPACE
