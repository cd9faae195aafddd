// What the decoder and the encoder share: the templates, the recent plain bytes and their CRC.

enum { OP_I8 = 25, OP_REPEAT = 27, OP_ZEROS = 28, OP_SHORT = 29, OP_END = 30 };

// A template below OP_I8 is 5 * first + second, where each is the form of 4 bytes.
enum { FORM_D4, FORM_D2_I2, FORM_I2_D2, FORM_I2_I2, FORM_I4 };

// 32, 24, 24, 16 and 9, from a register: lanes that index constant memory differently take turns.
HELPER u32 form_bits(u32 form) { return 0x09418620u >> (6 * form) & 63; }

// The bytes that an index of 2 bytes reaches back, and one of 4 or 8.
#define NEAR 512u
#define FAR 2048u

// The last position before `limit` that is `offset` in a ring of `reach` bytes. It wraps, and so is not
// below `limit`, if there is none.
HELPER u32 position_in_ring(u32 offset, u32 reach, u32 limit) {
  return limit - 1 - ((limit - 1 - offset) & (reach - 1));
}

// A row is one word of 8 bytes for each lane.
#define ROW (8 * LANES)
#define RECENT 4096u

// The CRC is linear. Each lane sums its own word of every row, and the sums are joined at the end.
typedef struct {
  u32 words[RECENT / 4];  // The plain bytes, each at its position modulo RECENT.
  u32 by_byte[256];       // What a byte leaves in the CRC.
  u32 by_nibble[8 * 16];  // What each nibble of a sum becomes over the other lanes' bytes.
  u32 sums[LANES];
} Recent;

HELPER LOCAL u8* byte_at(LOCAL Recent* recent, u32 position) {
  return (LOCAL u8*)recent->words + position % RECENT;
}

// `position` is a multiple of 4. The first byte is the lowest.
HELPER LOCAL u32* four_at(LOCAL Recent* recent, u32 position) {
  return recent->words + position % RECENT / 4;
}

// `value` times x to the power of `bits`.
HELPER u32 crc_shifted(u32 value, u32 bits) {
  for (; bits != 0; --bits) value = value << 1 ^ (value >> 31) * 0x04C11DB7u;
  return value;
}

HELPER void prepare_crc(LOCAL Recent* recent, u32 lane) {
  const u32 other_lanes = 0x784417C8u;  // x to the power of 8 * (ROW - 8).
  for (u32 i = lane; i < 256; i += LANES) recent->by_byte[i] = crc_shifted(i << 24, 8);
  for (u32 i = lane; i < 8 * 16; i += LANES) {
    u32 product = 0;
    for (u32 bit = 4; bit-- != 0;) product = crc_shifted(product, 1) ^ (i >> bit & 1) * other_lanes;
    recent->by_nibble[i] = crc_shifted(product, i / 16 * 4);
  }
  recent->sums[lane] = 0;
}

HELPER u32 crc_of_four(LOCAL Recent* recent, u32 crc, u32 four) {
  crc ^= swapped(four);
  for (u32 i = 0; i < 4; ++i) crc = crc << 8 ^ recent->by_byte[crc >> 24];
  return crc;
}

HELPER void sum_row(LOCAL Recent* recent, u32 lane, u32 row_start) {
  const u32 before = recent->sums[lane], at = row_start + 8 * lane;
  u32 sum = 0;
  for (u32 i = 0; i < 8; ++i) sum ^= recent->by_nibble[16 * i + (before >> (4 * i) & 15)];
  sum = crc_of_four(recent, sum, *four_at(recent, at));
  recent->sums[lane] = crc_of_four(recent, sum, *four_at(recent, at + 4));
}

// Of `size` bytes, whose whole rows have been summed. For one lane.
HELPER u32 finish_crc(LOCAL Recent* recent, u32 size) {
  u32 crc = 0;
  for (u32 i = 0; i < LANES; ++i) crc = crc_of_four(recent, crc_of_four(recent, crc, 0), 0) ^ recent->sums[i];
  for (u32 at = size / ROW * ROW; at < size; ++at) {
    crc = crc << 8 ^ recent->by_byte[crc >> 24 ^ *byte_at(recent, at)];
  }
  return crc;
}
