// The 842 encoder. An index names plain bytes, which are all known beforehand, so no word waits for another:
// each lane chooses its word's template, and a sum of the lengths before it says where that goes.

// Three hash tables, for units of 2, 4 and 8 bytes. An entry is only a guess, and is checked.
#define UNITS_2 1024u
#define UNITS_4 2048u
#define UNITS_8 1024u

// Words of the stream on their way out. A row takes at most 69 * LANES + 11 bits.
#define OUTGOING 128u

typedef struct {
  Recent recent;
  u32 tables[UNITS_2 + UNITS_4 + UNITS_8];
  u32 guesses[7][LANES];  // The entries for a word's units, from before this row was entered.
  u32 same[2];            // For even and odd rows, a bit for each word that equals the last.
  u32 carried;            // same[0], of the last even row but this one.
  u64 fields[LANES];
  u32 heads[LANES];  // The code, after the repeat that ends before this word if there is one.
  u32 head_bits[LANES], bits[LANES];
  u32 outgoing[OUTGOING];
  u32 written[2];  // Bits of the stream before an even and an odd row.
  u32 size, at;    // Of the result.
} Encoder;

HELPER u32 least(u32 one, u32 other) { return one < other ? one : other; }

// A word's units are numbered: 0 to 3 have 2 bytes, 4 and 5 have 4, and 6 is the word.
HELPER u32 unit_size(u32 unit) { return unit < 4 ? 2 : unit < 6 ? 4 : 8; }
HELPER u32 unit_offset(u32 unit) { return unit < 4 ? 2 * unit : unit == 5 ? 4 : 0; }

// Its first byte is the lowest.
HELPER u64 unit_at(LOCAL Encoder* encoder, u32 position, u32 size) {
  const u32 four = *four_at(&encoder->recent, position / 4 * 4);
  if (size == 8) return (u64)*four_at(&encoder->recent, position + 4) << 32 | four;
  return size == 4 ? four : four >> (position % 4 * 8) & 0xFFFF;
}

HELPER LOCAL u32* entry_for(LOCAL Encoder* encoder, u32 word_at, u32 unit) {
  const u32 size = unit_size(unit);
  const u64 value = unit_at(encoder, word_at + unit_offset(unit), size);
  const u32 hash = ((u32)value * 0x9E3779B1u + (u32)(value >> 32) * 0x85EBCA77u) >> 16;
  if (size == 2) return encoder->tables + (hash * UNITS_2 >> 16);
  if (size == 4) return encoder->tables + UNITS_2 + (hash * UNITS_4 >> 16);
  return encoder->tables + UNITS_2 + UNITS_4 + (hash * UNITS_8 >> 16);
}

// Turns a position into an entry, and back. The greatest entry is the first unit of the latest row, which
// is the one that most of that row can name.
HELPER u32 flipped(u32 position) { return position ^ (ROW - 1); }

HELPER void begin_encoding(LOCAL Encoder* encoder, u32 lane) {
  prepare_crc(&encoder->recent, lane);
  for (u32 i = lane; i < UNITS_2 + UNITS_4 + UNITS_8; i += LANES) encoder->tables[i] = 0;
  for (u32 i = lane; i < OUTGOING; i += LANES) encoder->outgoing[i] = 0;
  if (lane < 2) encoder->same[lane] = encoder->written[lane] = 0;
  if (lane == 0) encoder->carried = 0;
}

HELPER void load_row(LOCAL Encoder* encoder, u32 lane, u32 row, GLOBAL const u8* plain, u32 size) {
  for (u32 at = row * ROW + lane; at < least(size, (row + 1) * ROW); at += LANES) {
    *byte_at(&encoder->recent, at) = plain[at];
  }
  if (lane == 0) encoder->same[row % 2] = 0;
}

HELPER void look_back(LOCAL Encoder* encoder, u32 lane, u32 row, u32 size) {
  const u32 at = row * ROW + 8 * lane;
  if ((row + 1) * ROW <= size) sum_row(&encoder->recent, lane, row * ROW);
  if (at + 8 > size) return;
  if (at != 0 && unit_at(encoder, at, 8) == unit_at(encoder, at - 8, 8)) {
    ATOMIC_OR(encoder->same + row % 2, 1u << lane);
  }
  for (u32 unit = 0; unit < 7; ++unit) encoder->guesses[unit][lane] = *entry_for(encoder, at, unit);
}

HELPER void enter_row(LOCAL Encoder* encoder, u32 lane, u32 row, u32 size) {
  const u32 at = row * ROW + 8 * lane;
  // In a run, every lane would want the same entries.
  if (at + 8 > size || (lane != 0 && (encoder->same[row % 2] >> lane & 1) != 0)) return;
  for (u32 unit = 0; unit < 7; ++unit) {
    ATOMIC_MAX(entry_for(encoder, at, unit), flipped(at + unit_offset(unit)));
  }
}

#define NO_INDEX 0xFFFFu

HELPER u32 index_for(LOCAL Encoder* encoder, u32 lane, u32 at, u32 unit) {
  const u32 size = unit_size(unit), reach = size == 2 ? NEAR : FAR;
  const u64 value = unit_at(encoder, at + unit_offset(unit), size);
  u32 index = NO_INDEX;
  for (u32 turn = 0; turn < 2; ++turn) {
    const u32 entry = turn == 0 ? *entry_for(encoder, at, unit) : encoder->guesses[unit][lane];
    const u32 slot = flipped(entry) % reach / size, position = position_in_ring(slot * size, reach, at);
    if (position < at && unit_at(encoder, position, size) == value) index = slot;
  }
  return index;
}

// The shortest form of a word's first or second 4 bytes. It appends their fields.
HELPER u32 choose_form(LOCAL Encoder* encoder, u32 lane, u32 at, u32 second, u64* fields) {
  const u32 whole = index_for(encoder, lane, at, 4 + second);
  if (whole != NO_INDEX) {
    *fields = *fields << 9 | whole;
    return FORM_I4;
  }
  const u32 literal = swapped(*four_at(&encoder->recent, at + 4 * second));
  u32 form = 0;
  for (u32 i = 0; i < 2; ++i) {
    const u32 index = index_for(encoder, lane, at, 2 * second + i);
    *fields = index != NO_INDEX ? *fields << 8 | index : *fields << 16 | (literal >> (16 - 16 * i) & 0xFFFF);
    form = 2 * form + (index != NO_INDEX ? 1 : 0);
  }
  return form;
}

// A run of equal words is written by the lane after it, and is cut after each odd row, at 64 words or fewer.
HELPER void choose_template(LOCAL Encoder* encoder, u32 lane, u32 row, u32 size) {
  const u32 at = row * ROW + 8 * lane, number = at / 8 % 64;
  const u64 same = (u64)encoder->same[1] << 32 | encoder->same[0];
  const u32 repeated = (u32)(same >> number & 1);
  u32 head = 0, head_bits = 0, bits = 0;
  u64 fields = 0;
  if (at <= size && (repeated == 0 || number == 0)) {
    // At a cut, the even row before it has lost its bits to this one, and `carried` has them.
    const u64 before = number == 0 ? (u64)encoder->same[1] << 32 | encoder->carried : same << (64 - number);
    const u32 run = LEADING_ZEROS(~before);
    head = run == 0 ? 0 : (u32)OP_REPEAT << 6 | (run - 1);
    head_bits = run == 0 ? 0 : 5 + 6;
  }
  if (at + 8 <= size && repeated == 0) {
    u32 code = OP_ZEROS;
    if (unit_at(encoder, at, 8) != 0) {
      const u32 index = index_for(encoder, lane, at, 6);
      if (index != NO_INDEX) {
        code = OP_I8;
        fields = index;
        bits = 8;
      } else {
        const u32 first = choose_form(encoder, lane, at, 0, &fields);
        const u32 second = choose_form(encoder, lane, at, 1, &fields);
        code = 5 * first + second;
        bits = form_bits(first) + form_bits(second);
      }
    }
    head = head << 5 | code;
    head_bits += 5;
  }
  encoder->heads[lane] = head;
  encoder->head_bits[lane] = head_bits;
  encoder->fields[lane] = fields;
  encoder->bits[lane] = head_bits + bits;
}

// Writes 0 to 32 bits at `bit` of the stream, and returns where they end.
HELPER u32 put(LOCAL Encoder* encoder, u32 bit, u32 value, u32 count) {
  if (value != 0) {
    const u64 pair = (u64)value << (64 - count - bit % 32);
    ATOMIC_OR(encoder->outgoing + bit / 32 % OUTGOING, (u32)(pair >> 32));
    if ((u32)pair != 0) ATOMIC_OR(encoder->outgoing + (bit / 32 + 1) % OUTGOING, (u32)pair);
  }
  return bit + count;
}

HELPER void put_row(LOCAL Encoder* encoder, u32 lane, u32 row) {
  u32 bit = encoder->written[row % 2];
  for (u32 i = 0; i < lane; ++i) bit += encoder->bits[i];
  const u32 bits = encoder->bits[lane] - encoder->head_bits[lane], low = least(bits, 32);
  bit = put(encoder, bit, encoder->heads[lane], encoder->head_bits[lane]);
  bit = put(encoder, bit, (u32)(encoder->fields[lane] >> 32), bits - low);
  bit = put(encoder, bit, (u32)encoder->fields[lane], low);
  if (lane != LANES - 1) return;
  encoder->written[1 - row % 2] = bit;
  encoder->carried = encoder->same[0];
}

// Moves the stream's words from `first` to before `last` out, as far as they are within `room` bytes.
HELPER void flush(LOCAL Encoder* encoder, u32 lane, u32 first, u32 last, GLOBAL u32* stream, u32 room) {
  for (u32 i = first + lane; i < last; i += LANES) {
    if (i < room / 4) stream[i] = swapped(encoder->outgoing[i % OUTGOING]);
    encoder->outgoing[i % OUTGOING] = 0;
  }
}

HELPER void put_end(LOCAL Encoder* encoder, u32 lane, u32 bit, u32 size) {
  if (lane != 0) return;
  if (size % 8 != 0) bit = put(encoder, bit, (u32)OP_SHORT << 3 | size % 8, 5 + 3);
  for (u32 at = size / 8 * 8; at < size; ++at) bit = put(encoder, bit, *byte_at(&encoder->recent, at), 8);
  bit = put(encoder, put(encoder, bit, OP_END, 5), finish_crc(&encoder->recent, size), 32);
  encoder->size = (bit + 63) / 64 * 8;
}

HELPER void take_room(LOCAL Encoder* encoder, u32 lane, u32 size, GLOBAL u32* taken, GLOBAL Encoded* result) {
  if (lane != 0) return;
  result->size = least(encoder->size, size);
  result->at = encoder->at = ATOMIC_ADD(taken, (least(encoder->size, size) + 7) / 8 * 8);
}

HELPER void gather(LOCAL Encoder* encoder, u32 lane, GLOBAL const u8* plain, u32 size,
                   GLOBAL const u32* stream, GLOBAL u32* output) {
  if (encoder->size < size) {
    for (u32 i = lane; i < encoder->size / 4; i += LANES) output[encoder->at / 4 + i] = stream[i];
  } else {
    for (u32 i = lane; i < size; i += LANES) ((GLOBAL u8*)output)[encoder->at + i] = plain[i];
  }
}

// One group for each chunk of the `total` bytes of input. Each buffer is a pointer and an offset, which is a
// multiple of 8 but for the input's. So is `chunk_size`, and scratch and output have that much for each
// chunk. The results lie close together in the output, in any order, so that one transfer takes them all.
// The table is an Encoded whose size must start as 0 and ends as their total, and then one for each chunk.
KERNEL encode842(GLOBAL const u8* inputs, u64 input_at, u32 total, u32 chunk_size, GLOBAL u8* scratches,
                 u64 scratch_at, GLOBAL u8* outputs, u64 output_at, GLOBAL u8* tables, u64 table_at) {
  SHARED Encoder encoder;
  const u32 start = GROUP * chunk_size, size = least(chunk_size, total - start), rows = size / ROW + 1;
  GLOBAL const u8* plain = inputs + input_at + start;
  GLOBAL u32* stream = (GLOBAL u32*)(scratches + scratch_at + start);
  GLOBAL u32* output = (GLOBAL u32*)(outputs + output_at);
  GLOBAL Encoded* table = (GLOBAL Encoded*)(tables + table_at);
  STEP(begin_encoding(&encoder, lane))
  for (u32 row = 0; row < rows; ++row) {
    STEP(load_row(&encoder, lane, row, plain, size))
    STEP(look_back(&encoder, lane, row, size))
    STEP(enter_row(&encoder, lane, row, size))
    STEP(choose_template(&encoder, lane, row, size))
    STEP(put_row(&encoder, lane, row))
    STEP(
        flush(&encoder, lane, encoder.written[row % 2] / 32, encoder.written[1 - row % 2] / 32, stream, size))
  }
  STEP(put_end(&encoder, lane, encoder.written[rows % 2], size))
  GLOBAL_STEP(flush(&encoder, lane, encoder.written[rows % 2] / 32, encoder.size / 4, stream, size);
              take_room(&encoder, lane, size, &table->size, table + 1 + GROUP))
  STEP(gather(&encoder, lane, plain, size, stream, output))
}
