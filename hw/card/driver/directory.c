// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
// The stored list of named allocations. docs/card.md specifies the format.
#include "core.h"

#define DIRECTORY_VERSION 1
#define HEADER_BYTES 24
#define CHECKSUM_BYTES 8

// A position in card->directory. Passing `end` sets `overrun`, and touches nothing.
struct cursor {
  u8* data;
  size_t at, end;
  bool overrun;
};

static struct cursor cursor_at(struct mfcard* card, size_t at, size_t end) {
  const struct cursor cursor = {(u8*)card->directory.data, at, end, false};

  return cursor;
}

static u8* pass(struct cursor* cursor, size_t bytes) {
  cursor->overrun |= bytes > cursor->end - cursor->at;
  if (cursor->overrun) return NULL;
  cursor->at += bytes;
  return cursor->data + cursor->at - bytes;
}

static u64 get_number(struct cursor* cursor, size_t bytes) {
  const u8* from = pass(cursor, bytes);
  u64 number = 0;

  while (from && bytes--) number = number << 8 | from[bytes];
  return number;
}

static void put_number(struct cursor* cursor, size_t bytes, u64 number) {
  u8* to = pass(cursor, bytes);

  for (size_t i = 0; to && i < bytes; ++i) to[i] = number >> 8 * i;
}

static void put_text(struct cursor* cursor, const char* text, size_t bytes) {
  u8* to = pass(cursor, bytes);

  if (to) memcpy(to, text, bytes);
}

static u64 checksum(const u8* data, size_t bytes) {
  u64 sum = 0xcbf29ce484222325ULL;

  for (size_t i = 0; i < bytes; ++i) sum = (sum ^ data[i]) * 0x100000001b3ULL;
  return sum;
}

static int transfer(struct mfcard* card, u8 opcode, u64 copy, size_t bytes) {
  const u64 address = copy * MFCARD_DIRECTORY_BYTES;
  const bool out = opcode == MFC_OP_TO_CARD;
  int error;

  mutex_lock(&card->own_lock);
  error = mfcard_do(card, opcode, out ? address : 0, out ? 0 : address, bytes);
  mutex_unlock(&card->own_lock);
  return error;
}

// Copy 0 is durable before copy 1 is touched, so one of them is always whole.
int mfcard_save_directory(struct mfcard* card) {
  struct cursor header = cursor_at(card, 0, HEADER_BYTES);
  struct cursor out = cursor_at(card, HEADER_BYTES, MFCARD_DIRECTORY_BYTES);

  for (const struct mfcard_block* block = card->names; block; block = block->next) {
    const size_t name_size = strlen(block->name);

    put_number(&out, 8, block->size);
    put_number(&out, 4, block->uid);
    put_number(&out, 4, block->gid);
    put_number(&out, 4, block->pages);
    put_number(&out, 2, block->mode);
    put_number(&out, 2, name_size);
    put_number(&out, 2, block->note_size);
    put_text(&out, block->name, name_size);
    put_text(&out, block->name + name_size + 1, block->note_size);
    for (u32 page = 0; page < block->pages; ++page) put_number(&out, 4, block->frames[page]);
  }
  put_number(&header, 8, MFCARD_DIRECTORY_MARK);
  put_number(&header, 4, DIRECTORY_VERSION);
  put_number(&header, 4, out.at + CHECKSUM_BYTES);
  put_number(&header, 8, 1ULL << card->page_bits);
  put_number(&out, CHECKSUM_BYTES, checksum(out.data, out.at));
  if (out.overrun) return -ENOSPC;
  // Either list may be the stored one now. If frames were handed out again, a name could come to reach them.
  if (transfer(card, MFC_OP_TO_CARD, 0, out.at) || transfer(card, MFC_OP_TO_CARD, 1, out.at))
    return mfcard_give_up(card, "its directory of names cannot be written");
  return 0;
}

static int load_frames(struct mfcard* card, struct cursor* in, struct mfcard_block* block) {
  for (u32 page = 0; page < block->pages; ++page) {
    const u64 frame = get_number(in, 4);

    if (frame >= card->frame_count || card->frames[frame].taken) return -EUCLEAN;
    card->frames[frame].taken = true;
    --card->free_frames;
    block->frames[page] = frame;
  }
  return 0;
}

// What it leaves at `link` is the directory's to free, even after an error.
static int load_record(struct mfcard* card, struct cursor* in, struct mfcard_block** link) {
  const u64 size = get_number(in, 8), uid = get_number(in, 4), gid = get_number(in, 4);
  const u64 pages = get_number(in, 4), mode = get_number(in, 2);
  const u64 name_size = get_number(in, 2), note_size = get_number(in, 2);
  const char *name = (const char*)pass(in, name_size), *note = (const char*)pass(in, note_size);
  struct mfcard_block* block;

  if (in->overrun || !pages || pages > card->free_frames || size > pages << card->page_bits ||
      (mode & ~0666U) || !name_size || name_size > MFCARD_LONGEST_NAME || memchr(name, 0, name_size) ||
      note_size > MFCARD_LONGEST_NOTE)
    return -EUCLEAN;
  *link = block = mfcard_new_block(pages);
  if (!block || mfcard_set_name(block, name, name_size, note, note_size)) return -ENOMEM;
  block->size = size;
  block->uid = uid;
  block->gid = gid;
  block->mode = mode;
  return load_frames(card, in, block);
}

static int load_records(struct mfcard* card, size_t length) {
  struct cursor in = cursor_at(card, HEADER_BYTES, length - CHECKSUM_BYTES);
  const char* previous = "";

  for (struct mfcard_block** link = &card->names; in.at < in.end; link = &(*link)->next) {
    const int error = load_record(card, &in, link);

    if (error) return error;
    if (strcmp(previous, (*link)->name) >= 0) return -EUCLEAN;
    previous = (*link)->name;
  }
  return 0;
}

// Returns the length of a whole copy, -ENOENT if it has no mark, or -EBADMSG if it is torn.
static int read_copy(struct mfcard* card, u64 copy) {
  struct cursor in = cursor_at(card, 0, MFCARD_DIRECTORY_BYTES);
  int error = transfer(card, MFC_OP_FROM_CARD, copy, HEADER_BYTES);
  u64 version, length, page_size;

  if (error) return error;
  if (get_number(&in, 8) != MFCARD_DIRECTORY_MARK) return -ENOENT;
  version = get_number(&in, 4);
  length = get_number(&in, 4);
  page_size = get_number(&in, 8);
  if (length < HEADER_BYTES + CHECKSUM_BYTES || length > MFCARD_DIRECTORY_BYTES) return -EBADMSG;
  error = transfer(card, MFC_OP_FROM_CARD, copy, length);
  if (error) return error;
  in.at = length - CHECKSUM_BYTES;
  if (get_number(&in, CHECKSUM_BYTES) != checksum(in.data, length - CHECKSUM_BYTES)) return -EBADMSG;
  if (version != DIRECTORY_VERSION) return -EPROTONOSUPPORT;
  return page_size == 1ULL << card->page_bits ? (int)length : -EMEDIUMTYPE;
}

int mfcard_load_directory(struct mfcard* card) {
  u64 copy = 0;
  int length = read_copy(card, copy), error;

  if (length == -ENOENT || length == -EBADMSG) length = read_copy(card, ++copy);
  // Copy 1 has its mark from the first start on, so without it there never was a name.
  if (length == -ENOENT) return mfcard_save_directory(card);
  if (length < 0) return length == -EBADMSG ? -EUCLEAN : length;
  error = load_records(card, length);
  // The other copy may be torn or older, and may then name frames that are about to be reused.
  return error ? error : transfer(card, MFC_OP_TO_CARD, 1 - copy, length);
}
