// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
// Card memory: frames, scrubbing, and the pages of each address space.
#include "core.h"

// Space 0 has the directory at page 0, and the frame that is being scrubbed here.
#define SCRUBBED_PAGE 1ULL

// Between steps others may use function 0, and a process that is killed stops.
#define SCRUB_STEP (16ULL << 20)

#define READ_AND_WRITE (MFC_MMU_READ_MASK | MFC_MMU_WRITE_MASK)

struct mapping {
  struct mfcard_run run;
  struct mfcard_block* block;
  bool writable;
  u64 opens;
};

void mfcard_set_entry(struct mfcard* card, u32 space, u64 page, u32 frame, u64 rights) {
  mfcard_write(card, MFC_REG_MMU,
               MFC_PUT(MMU_SPACE, space) | MFC_PUT(MMU_PAGE, page) | MFC_PUT(MMU_FRAME, frame) | rights);
}

struct mfcard_block* mfcard_new_block(u32 pages) {
  struct mfcard_block* block = mfcard_new(struct mfcard_block, 1);

  if (!block) return NULL;
  block->references = 1;
  block->pages = pages;
  block->frames = mfcard_new(u32, pages);
  if (block->frames) return block;
  kvfree(block);
  return NULL;
}

void mfcard_drop_block(struct mfcard* card, struct mfcard_block* block) {
  if (--block->references) return;
  // Frame 0 marks a page that got none.
  for (u32 page = 0; page < block->pages && block->frames[page]; ++page) {
    struct mfcard_frame* frame = &card->frames[block->frames[page]];

    frame->taken = false;
    frame->last_user = block->only_user;
    ++card->free_frames;
  }
  kvfree(block->name);
  kvfree(block->frames);
  kvfree(block);
}

static void lock_and_drop(struct mfcard* card, struct mfcard_block* block) {
  mutex_lock(&card->lock);
  mfcard_drop_block(card, block);
  mutex_unlock(&card->lock);
}

static int take_frames(struct mfcard* card, struct mfcard_block* block) {
  int error = 0;

  mutex_lock(&card->lock);
  if (block->pages > card->free_frames) error = -ENOMEM;
  for (u32 frame = 1, page = 0; !error && page < block->pages; ++frame) {
    if (card->frames[frame].taken) continue;
    card->frames[frame].taken = true;
    --card->free_frames;
    block->frames[page++] = frame;
  }
  mutex_unlock(&card->lock);
  return error;
}

static int scrub(struct mfcard* card, u32 frame) {
  const u64 size = 1ULL << card->page_bits, step = min(size, SCRUB_STEP);
  int error = 0;

  for (u64 at = 0; !error && at < size; at += step) {
    if (mfcard_caller_is_dying()) return -EINTR;
    mutex_lock(&card->own_lock);
    mfcard_set_entry(card, 0, SCRUBBED_PAGE, frame, READ_AND_WRITE);
    error = mfcard_do(card, MFC_OP_FILL, SCRUBBED_PAGE * size + at, 0, step);
    mutex_unlock(&card->own_lock);
  }
  return error;
}

// A frame is scrubbed when it is handed out and not when it is freed, which holds across a loss of power too.
int mfcard_allocate(struct mfcard_session* session, struct mfcard_memory* request) {
  struct mfcard* card = session->card;
  const u64 pages = ((request->size - 1) >> card->page_bits) + 1;
  struct mfcard_block* block;
  int error;

  if (!request->size || (request->flags & ~MFCARD_ZEROED) || request->reserved) return -EINVAL;
  if (pages >= card->frame_count) return -ENOMEM;
  block = mfcard_new_block(pages);
  if (!block) return -ENOMEM;
  block->size = request->size;
  error = take_frames(card, block);
  for (u32 page = 0; !error && page < pages; ++page) {
    const u32 frame = block->frames[page];

    if ((request->flags & MFCARD_ZEROED) || card->frames[frame].last_user != session->serial)
      error = scrub(card, frame);
  }
  if (error) {
    lock_and_drop(card, block);
    return error;
  }
  block->only_user = session->serial;
  request->flags = MFCARD_WRITABLE;
  return mfcard_map(session, block, request);
}

// A block that is opened twice has one address, so the process can tell when two ranges overlap.
static struct mapping* find_mapping(struct mfcard_session* session, const struct mfcard_block* block,
                                    bool writable) {
  struct mapping* mapping = (struct mapping*)session->mappings;

  while (mapping && (mapping->block != block || mapping->writable != writable))
    mapping = (struct mapping*)mapping->run.next;
  return mapping;
}

static int add_mapping(struct mfcard_session* session, struct mapping* mapping) {
  const u64 rights = mapping->writable ? READ_AND_WRITE : MFC_MMU_READ_MASK;

  mapping->run.count = mapping->block->pages;
  if (mfcard_insert_run(&session->mappings, &mapping->run, session->card->space_pages)) return -ENOMEM;
  for (u32 page = 0; page < mapping->block->pages; ++page)
    mfcard_set_entry(session->card, session->space, mapping->run.first + page, mapping->block->frames[page],
                     rights);
  // Writes are posted, and these must arrive before a doorbell that another CPU rings.
  mfcard_read(session->card, MFC_REG_ID);
  return 0;
}

int mfcard_map(struct mfcard_session* session, struct mfcard_block* block, struct mfcard_memory* request) {
  struct mapping *fresh = mfcard_new(struct mapping, 1), *mapping;
  const bool writable = request->flags & MFCARD_WRITABLE;
  bool kept = false;

  mutex_lock(&session->lock);
  mapping = find_mapping(session, block, writable);
  if (!mapping && fresh) {
    fresh->block = block;
    fresh->writable = writable;
    kept = add_mapping(session, fresh) == 0;
    if (kept) mapping = fresh;
  }
  if (mapping) {
    ++mapping->opens;
    request->address = mapping->run.first << session->card->page_bits;
  }
  mutex_unlock(&session->lock);
  if (!kept) {
    kvfree(fresh);
    lock_and_drop(session->card, block);
  }
  return mapping ? 0 : -ENOMEM;
}

static struct mfcard_run** link_at(struct mfcard_session* session, u64 address) {
  const u64 page = address >> session->card->page_bits;

  return page << session->card->page_bits == address ? mfcard_find_run(&session->mappings, page) : NULL;
}

struct mfcard_block* mfcard_block_at(struct mfcard_session* session, u64 address) {
  struct mfcard_run** link = link_at(session, address);

  return link ? ((struct mapping*)*link)->block : NULL;
}

static int remove_mapping(struct mfcard_session* session, struct mfcard_run** link) {
  struct mapping* mapping = (struct mapping*)*link;
  int error;

  *link = mapping->run.next;
  for (u64 page = 0; page < mapping->run.count; ++page)
    mfcard_set_entry(session->card, session->space, mapping->run.first + page, 0, 0);
  error = mfcard_fence(session->card);
  lock_and_drop(session->card, mapping->block);
  kvfree(mapping);
  return error;
}

int mfcard_free(struct mfcard_session* session, u64 address) {
  struct mfcard_run** link;
  int error = -EINVAL;

  mutex_lock(&session->lock);
  link = link_at(session, address);
  if (link) error = --((struct mapping*)*link)->opens ? 0 : remove_mapping(session, link);
  mutex_unlock(&session->lock);
  return error;
}

void mfcard_free_all(struct mfcard_session* session) {
  while (session->mappings) remove_mapping(session, &session->mappings);
}
