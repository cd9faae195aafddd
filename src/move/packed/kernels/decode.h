// The 842 decoder. Only the starts of a stream's operations must be found in order, and each follows from
// the 5 bits at the last. So one lane finds a row's worth, and then every lane decodes one word. Both the
// stream and the plain bytes cross global memory in whole rows, and indexes are served from local memory.

// Words of the stream: LANES operations of 69 bits, from any bit of the first, and room to read ahead.
#define WINDOW (3 * LANES)

// A cell stands for 2 plain bytes of this round. It holds them, or this flag and an earlier cell's number.
#define LINK 0x10000u

typedef struct {
  Recent recent;
  u32 window[WINDOW];
  u32 op_bits[32];
  u32 ops[LANES];  // For each word, its code, and above that where its fields begin in the window.
  u32 cells[2][4 * LANES];

  u32 bit;         // Of the next operation, from the word in which the stream begins.
  u32 start, end;  // The plain bytes of this round.
  u32 repeats;     // That are still to be written.
  u32 stopped, crc;
  u32 fault;
} Decoder;

// 1 to 32 bits.
HELPER u32 bits_at(LOCAL Decoder* decoder, u32 bit, u32 count) {
  const u64 pair = (u64)decoder->window[bit / 32] << 32 | decoder->window[bit / 32 + 1];
  return (u32)(pair << bit % 32 >> (64 - count));
}

HELPER void load_window(LOCAL Decoder* decoder, u32 lane, u32 bit, DecodeTask task, GLOBAL const u32* input) {
  const u32 words = (task.from % 4 + task.stored_size + 3) / 4;
  for (u32 i = lane; i < WINDOW; i += LANES) {
    decoder->window[i] = bit / 32 + i < words ? swapped(input[task.from / 4 + bit / 32 + i]) : 0;
  }
}

HELPER void begin_decoding(LOCAL Decoder* decoder, u32 lane, DecodeTask task, GLOBAL const u32* input) {
  prepare_crc(&decoder->recent, lane);
  load_window(decoder, lane, 0, task, input);
  // 0 for the codes that need a closer look.
  decoder->op_bits[lane] = lane < OP_I8       ? 5 + form_bits(lane / 5) + form_bits(lane % 5)
                           : lane == OP_I8    ? 5 + 8
                           : lane == OP_ZEROS ? 5
                                              : 0;
  if (lane != 0) return;
  decoder->bit = task.from % 4 * 8;
  decoder->end = decoder->repeats = decoder->crc = 0;
  decoder->fault = DECODED;
}

// The one serial step.
HELPER void find_operations(LOCAL Decoder* decoder, u32 lane, DecodeTask task) {
  if (lane != 0) return;
  const u32 start = decoder->end, base = decoder->bit / 32 * 32;
  // After short data in mid-stream, words straddle cells, so they go one at a time.
  const u32 most = start % 8 == 0 ? LANES : 1;
  u32 bit = decoder->bit - base, repeats = decoder->repeats, fault = decoder->fault;
  u32 count = 0, tail = 0, ended = 0;
  while (fault == DECODED) {
    // A repeat names the word at which its run began, so that the run is no chain of links.
    for (const u32 run = count; repeats != 0 && count < most; --repeats) {
      decoder->ops[count++] = run << 5 | OP_REPEAT;
    }
    u32 code = 0;
    for (u32 bits; count < most && (bits = decoder->op_bits[code = bits_at(decoder, bit, 5)]) != 0;) {
      decoder->ops[count++] = (bit + 5) << 5 | code;
      bit += bits;
    }
    if (count == most) break;
    if (code == OP_REPEAT) {
      if (start + 8 * count < 8) fault = BAD_INDEX;
      repeats = bits_at(decoder, bit + 5, 6) + 1;
      bit += 5 + 6;
      continue;
    }
    if (code == OP_SHORT) {
      tail = bits_at(decoder, bit + 5, 3);
      if (tail == 0) fault = BAD_TEMPLATE;
      decoder->ops[count] = (bit + 5 + 3) << 5 | OP_SHORT;
      bit += 5 + 3 + 8 * tail;
    } else if (code == OP_END) {
      decoder->crc = bits_at(decoder, bit + 5, 32);
      bit += 5 + 32;
      ended = 1;
    } else {
      fault = BAD_TEMPLATE;
      bit += 5;
    }
    break;
  }
  const u32 end = start + 8 * count + tail;
  if (base + bit > 8 * (task.from % 4 + task.stored_size)) fault = NO_END;
  if (fault == DECODED && end > task.plain_size) fault = TOO_LONG;
  decoder->bit = base + bit;
  decoder->repeats = repeats;
  decoder->start = start;
  decoder->end = fault == DECODED ? end : start;
  decoder->fault = fault;
  decoder->stopped = ended != 0 || fault != DECODED;
}

HELPER void write_cell(LOCAL Decoder* decoder, u32 position, u32 cell) {
  *byte_at(&decoder->recent, position) = (u8)(cell >> 8);
  *byte_at(&decoder->recent, position + 1) = (u8)cell;
}

// The cell for the 2 earlier bytes at `position`.
HELPER u32 cell_from(LOCAL Decoder* decoder, u32 position) {
  if (position >= decoder->start && decoder->start % 8 == 0) return LINK | (position - decoder->start) / 2;
  return (u32)*byte_at(&decoder->recent, position) << 8 | *byte_at(&decoder->recent, position + 1);
}

// Every kind of operation takes the same path, but for which values it selects.
HELPER void read_fields(LOCAL Decoder* decoder, u32 lane) {
  const u32 at = decoder->start + 8 * lane;
  if (at >= decoder->end) return;
  const u32 code = decoder->ops[lane] % 32, fields = decoder->ops[lane] / 32;
  for (u32 i = 0; i < 4; ++i) {
    const u32 form = code >= OP_I8 ? (u32)FORM_D4 : i < 2 ? code / 5 : code % 5, second = i % 2;
    u32 bit = fields + (i < 2 || code == OP_I8 ? 0 : code > OP_I8 ? 32 : form_bits(code / 5));
    const u32 indexed = code == OP_I8 ? 8 : form == FORM_I4 ? 4 : (form >> (1 - second) & 1) * 2;
    if (second != 0 && indexed < 4) bit += (form & 2) != 0 ? 8 : 16;
    const u32 field = bits_at(decoder, bit, indexed == 0 ? 16 : indexed == 4 ? 9 : 8);
    u32 cell = code == OP_ZEROS ? 0 : field;
    if (code == OP_REPEAT) {
      cell = cell_from(decoder, decoder->start + 8 * fields - 8 + 2 * i);
    } else if (indexed != 0) {
      const u32 within = 2 * i & (indexed - 1), limit = (at + 2 * i - within) / 8 * 8;
      const u32 position = position_in_ring(field * indexed, indexed == 2 ? NEAR : FAR, limit);
      if (position < limit) {
        cell = cell_from(decoder, position + within);
      } else {
        ATOMIC_MAX(&decoder->fault, (u32)BAD_INDEX);
      }
    }
    decoder->cells[0][4 * lane + i] = cell;
    // A word that straddles two of the ring's can name its own first bytes. It is this round's only one.
    if (at % 8 != 0) write_cell(decoder, at + 2 * i, cell);
  }
}

// A chain has under LANES links. After this step it has at most 6, which the next one follows.
HELPER void shorten_links(LOCAL Decoder* decoder, u32 lane) {
  if (decoder->start + 8 * lane >= decoder->end) return;
  for (u32 i = 4 * lane; i < 4 * lane + 4; ++i) {
    u32 cell = decoder->cells[0][i];
    for (u32 hops = 0; hops < 5 && cell >= LINK; ++hops) cell = decoder->cells[0][cell - LINK];
    decoder->cells[1][i] = cell;
  }
}

// The bytes past short data are written too, where nothing reads them before they are written again.
HELPER void write_words(LOCAL Decoder* decoder, u32 lane) {
  const u32 at = decoder->start + 8 * lane;
  if (at >= decoder->end) return;
  for (u32 i = 0; i < 4; ++i) {
    u32 cell = decoder->cells[1][4 * lane + i];
    while (cell >= LINK) cell = decoder->cells[1][cell - LINK];
    write_cell(decoder, at + 2 * i, cell);
  }
}

HELPER void emit(LOCAL Decoder* decoder, u32 lane, DecodeTask task, GLOBAL u8* output, GLOBAL u8* scratch) {
  const u32 start = decoder->start, end = decoder->end;
  if (start / ROW != end / ROW) sum_row(&decoder->recent, lane, start / ROW * ROW);
  for (u32 at = start + lane; at < end; at += LANES) {
    const u8 byte = *byte_at(&decoder->recent, at);
    if (task.item_size > 1) {
      scratch[task.scratch + at] = byte;
    } else if (at - task.skip < task.take) {
      output[task.to + (at - task.skip)] = byte;
    }
  }
}

HELPER u32 verdict(LOCAL Decoder* decoder, DecodeTask task) {
  if (task.raw != 0) return task.stored_size == task.plain_size ? DECODED : TOO_SHORT;
  if (decoder->fault != DECODED) return decoder->fault;
  if (decoder->end != task.plain_size) return TOO_SHORT;
  return finish_crc(&decoder->recent, decoder->end) == decoder->crc ? DECODED : BAD_CRC;
}

// Copies the wanted bytes from `planes`, undoing a shuffle. The bytes past the last whole item lie as they
// were.
HELPER void deliver(u32 lane, DecodeTask task, GLOBAL const u8* planes, GLOBAL u8* output) {
  const u32 width = task.item_size > 1 ? task.item_size : 1, items = task.plain_size / width;
  for (u32 at = task.skip + lane; at < task.skip + task.take; at += LANES) {
    output[task.to + (at - task.skip)] = planes[at < items * width ? at % width * items + at / width : at];
  }
}

HELPER void finish_decoding(LOCAL Decoder* decoder, u32 lane, DecodeTask task, GLOBAL const u32* input,
                            GLOBAL u8* output, GLOBAL const u8* scratch, GLOBAL u32* result) {
  if (lane == 0) *result = verdict(decoder, task);
  if (task.raw != 0) {
    if (task.stored_size == task.plain_size) deliver(lane, task, (GLOBAL const u8*)input + task.from, output);
  } else if (task.item_size > 1 && decoder->end == task.plain_size) {
    deliver(lane, task, scratch + task.scratch, output);
  }
}

// One group for each task. Each buffer is a pointer and an offset, which is a multiple of 8 but for the
// output's. It reads the input in whole words, and writes only the wanted bytes of the output.
KERNEL decode842(GLOBAL const u8* inputs, u64 input_at, GLOBAL const u8* tasks, u64 tasks_at,
                 GLOBAL u8* outputs, u64 output_at, GLOBAL u8* scratches, u64 scratch_at, GLOBAL u8* verdicts,
                 u64 verdicts_at) {
  SHARED Decoder decoder;
  const DecodeTask task = ((GLOBAL const DecodeTask*)(tasks + tasks_at))[GROUP];
  GLOBAL const u32* input = (GLOBAL const u32*)(inputs + input_at);
  GLOBAL u8* output = outputs + output_at;
  GLOBAL u8* scratch = scratches + scratch_at;
  GLOBAL u32* results = (GLOBAL u32*)(verdicts + verdicts_at);
  STEP(begin_decoding(&decoder, lane, task, input))
  // Each lane keeps the condition, since lane 0 may change its shared copy before another has looked.
  for (u32 stopped = task.raw; stopped == 0;) {
    STEP(find_operations(&decoder, lane, task))
    stopped = decoder.stopped;
    STEP(read_fields(&decoder, lane))
    STEP(load_window(&decoder, lane, decoder.bit, task, input); shorten_links(&decoder, lane))
    STEP(write_words(&decoder, lane))
    GLOBAL_STEP(emit(&decoder, lane, task, output, scratch))
  }
  STEP(finish_decoding(&decoder, lane, task, input, output, scratch, results + GROUP))
}
