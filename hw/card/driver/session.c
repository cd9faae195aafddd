// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
// The life of a card and of its sessions, and the requests that they serve.
#include "core.h"

// The widths of the MMU register's fields.
#define MOST_PAGE_NUMBER_BITS 20

int mfcard_silence(struct mfcard* card) {
  const u64 geometry = mfcard_read(card, MFC_REG_GEOMETRY);
  const u32 page_bits = MFC_GET(GEOMETRY_PAGE_BITS, geometry);
  const u32 space_bits = MFC_GET(GEOMETRY_VIRTUAL_BITS, geometry) - page_bits;
  const u32 frame_bits = MFC_GET(GEOMETRY_PHYSICAL_BITS, geometry) - page_bits;

  if (mfcard_read(card, MFC_REG_ID) != MFC_MAGIC || page_bits >= MFC_ADDRESS_BITS ||
      1ULL << page_bits < 2 * MFCARD_DIRECTORY_BYTES || space_bits - 1 >= MOST_PAGE_NUMBER_BITS ||
      frame_bits - 1 >= MOST_PAGE_NUMBER_BITS)
    return -ENODEV;
  card->page_bits = page_bits;
  card->space_pages = 1U << space_bits;
  card->frame_count = 1U << frame_bits;
  // An earlier kernel may have left functions running on memory that is now another's.
  for (u32 function = 0; function < MFC_FUNCTIONS; ++function)
    mfcard_write(card, MFC_REG_STOP, MFC_PUT(STOP_FUNCTION, function));
  return 0;
}

static int start_own_function(struct mfcard* card) {
  const u32 pages = MFCARD_DIRECTORY_BYTES / MFC_HOST_PAGE_BYTES;
  int error = mfcard_fence(card);

  if (!error) error = mfcard_alloc_dma(card, &card->directory, MFCARD_DIRECTORY_BYTES);
  if (!error) error = mfcard_alloc_dma(card, &card->own_table, pages * sizeof(u64));
  if (error) return error;
  for (u64 page = 0; page < pages; ++page) {
    ((u64*)card->own_table.data)[page] = (card->directory.bus_address + page * MFC_HOST_PAGE_BYTES) |
                                         MFC_HOST_ENTRY_READ_MASK | MFC_HOST_ENTRY_WRITE_MASK;
  }
  mfcard_set_entry(card, 0, 0, 0, MFC_MMU_READ_MASK | MFC_MMU_WRITE_MASK);
  card->own.entries = 2;
  return mfcard_start_function(card, &card->own, 0, &card->own_table);
}

int mfcard_start(struct mfcard* card, bool erase) {
  int error;

  mutex_init(&card->lock);
  mutex_init(&card->own_lock);
  mutex_init(&card->register_lock);
  card->frames = mfcard_new(struct mfcard_frame, card->frame_count);
  if (!card->frames) return -ENOMEM;
  card->frames[0].taken = true;
  card->free_frames = card->frame_count - 1;
  card->free_functions = card->function_count - 1;
  error = start_own_function(card);
  if (error) return error;

  mutex_lock(&card->lock);
  error = erase ? mfcard_save_directory(card) : mfcard_load_directory(card);
  mutex_unlock(&card->lock);
  if (error == -EUCLEAN) mfcard_complain(card, "its directory of names is damaged");
  if (error == -EPROTONOSUPPORT) mfcard_complain(card, "its directory of names is of a later version");
  if (error == -EMEDIUMTYPE) mfcard_complain(card, "its directory of names is for another size of page");
  return error;
}

void mfcard_stop(struct mfcard* card) {
  mfcard_write(card, MFC_REG_STOP, MFC_PUT(STOP_FUNCTION, 0));
  mfcard_fence(card);
  mfcard_free_dma(card, &card->own.ring);
  mfcard_free_dma(card, &card->own_table);
  mfcard_free_dma(card, &card->directory);
  while (card->names) {
    struct mfcard_block* block = card->names;

    card->names = block->next;
    mfcard_drop_block(card, block);
  }
  kvfree(card->frames);
}

static void give_space_back(struct mfcard_session* session) {
  mutex_lock(&session->card->lock);
  session->card->space_taken[session->space] = false;
  mutex_unlock(&session->card->lock);
  session->space = 0;
}

int mfcard_open(struct mfcard* card, struct mfcard_session* session) {
  u32 space = 1;
  int error;

  mutex_init(&session->lock);
  session->card = card;
  mutex_lock(&card->lock);
  while (space < MFC_SPACES && card->space_taken[space]) ++space;
  if (space < MFC_SPACES) card->space_taken[space] = true;
  session->serial = ++card->last_serial;
  mutex_unlock(&card->lock);
  if (space == MFC_SPACES) return -EBUSY;
  session->space = space;

  // A reset of the card keeps the MMU's entries.
  for (u32 page = 0; !card->space_cleared[space] && page < card->space_pages; ++page)
    mfcard_set_entry(card, space, page, 0, 0);
  card->space_cleared[space] = true;
  error = mfcard_alloc_dma(card, &session->table, card->window_pages * sizeof(u64));
  if (error) give_space_back(session);
  return error;
}

void mfcard_revoke(struct mfcard_session* session) {
  mutex_lock(&session->lock);
  if (session->space) {
    mfcard_stop_rings(session);
    mfcard_unpin_all(session);
    mfcard_free_all(session);
    mfcard_free_dma(session->card, &session->table);
    give_space_back(session);
  }
  mutex_unlock(&session->lock);
}

void mfcard_close(struct mfcard_session* session) {
  mfcard_revoke(session);
  while (session->functions) {
    struct mfcard_function* function = session->functions;

    session->functions = function->next;
    mfcard_free_dma(session->card, &function->ring);
    kvfree(function);
  }
}

static int report(struct mfcard* card, struct mfcard_info* info) {
  info->version = MFCARD_INTERFACE_VERSION;
  info->flags = card->flags | (mfcard_interrupts(card) ? 0 : MFCARD_POLLED);
  info->page_size = 1ULL << card->page_bits;
  info->capacity = (card->frame_count - 1) * info->page_size;
  info->rings = card->function_count - 1;
  mutex_lock(&card->lock);
  info->free_bytes = card->free_frames * info->page_size;
  info->free_rings = card->free_functions;
  mutex_unlock(&card->lock);
  return 0;
}

int mfcard_serve(struct mfcard_session* session, unsigned long code, union mfcard_request* request) {
  if (READ_ONCE(session->card->broken)) return -EIO;
  switch (code) {
    case MFCARD_INFO:
      return report(session->card, &request->info);
    case MFCARD_ALLOCATE:
      return mfcard_allocate(session, &request->memory);
    case MFCARD_FREE:
      return mfcard_free(session, request->memory.address);
    case MFCARD_PUBLISH:
    case MFCARD_OPEN:
    case MFCARD_REMOVE:
    case MFCARD_NEXT_NAME:
    case MFCARD_SET_MODE:
      return mfcard_serve_name(session, code, &request->name);
    case MFCARD_PIN:
      return mfcard_pin(session, &request->pin);
    case MFCARD_UNPIN:
      return mfcard_unpin(session, request->pin.window);
    case MFCARD_OPEN_RING:
      return mfcard_open_ring(session, &request->ring);
    case MFCARD_CLOSE_RING:
      return mfcard_close_ring(session, request->ring.number);
    case MFCARD_WAIT:
      return mfcard_wait(session, &request->wait);
    default:
      return -ENOTTY;
  }
}
