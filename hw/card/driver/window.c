// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
// A session's window onto host memory. The card reaches only the pages in its table, with or without an
// IOMMU.
#include "core.h"

static void free_pinned(struct mfcard_pinned* pinned) {
  kvfree(pinned->bus_addresses);
  kvfree(pinned);
}

static void set_entries(struct mfcard_session* session, const struct mfcard_pinned* pinned, bool present) {
  const u64 rights = MFC_HOST_ENTRY_READ_MASK | MFC_PUT(HOST_ENTRY_WRITE, pinned->writable);
  u64* entries = (u64*)session->table.data + pinned->run.first;

  for (u64 page = 0; page < pinned->run.count; ++page)
    WRITE_ONCE(entries[page], present ? pinned->bus_addresses[page] | rights : 0);
  dma_wmb();
}

int mfcard_pin(struct mfcard_session* session, struct mfcard_pin* request) {
  const u64 lead = request->address % MFC_HOST_PAGE_BYTES, last = request->address + request->size - 1;
  const u64 count = last / MFC_HOST_PAGE_BYTES - request->address / MFC_HOST_PAGE_BYTES + 1;
  struct mfcard_pinned* pinned;
  int error;

  if (!request->size || last < request->address || (request->flags & ~MFCARD_WRITABLE) || request->reserved)
    return -EINVAL;
  if (count > session->card->window_pages) return -ENOSPC;
  pinned = mfcard_new(struct mfcard_pinned, 1);
  if (!pinned) return -ENOMEM;
  pinned->run.count = count;
  pinned->writable = request->flags & MFCARD_WRITABLE;
  pinned->bus_addresses = mfcard_new(u64, count);
  error = pinned->bus_addresses ? mfcard_pin_pages(session, pinned, request->address - lead) : -ENOMEM;
  if (error) {
    free_pinned(pinned);
    return error;
  }

  mutex_lock(&session->lock);
  error = mfcard_insert_run(&session->pins, &pinned->run, session->card->window_pages);
  if (!error) {
    set_entries(session, pinned, true);
    request->window = pinned->run.first * MFC_HOST_PAGE_BYTES + lead;
  }
  mutex_unlock(&session->lock);
  if (error) {
    mfcard_unpin_pages(session, pinned);
    free_pinned(pinned);
  }
  return error;
}

int mfcard_unpin(struct mfcard_session* session, u64 window) {
  struct mfcard_pinned* pinned = NULL;
  struct mfcard_run** link;
  int error = -EINVAL;

  mutex_lock(&session->lock);
  link = mfcard_find_run(&session->pins, window / MFC_HOST_PAGE_BYTES);
  if (link) {
    pinned = (struct mfcard_pinned*)*link;
    *link = pinned->run.next;
    set_entries(session, pinned, false);
    error = mfcard_fence(session->card);
  }
  mutex_unlock(&session->lock);
  if (pinned) {
    mfcard_unpin_pages(session, pinned);
    free_pinned(pinned);
  }
  return error;
}

void mfcard_unpin_all(struct mfcard_session* session) {
  while (session->pins) {
    struct mfcard_pinned* pinned = (struct mfcard_pinned*)session->pins;

    session->pins = pinned->run.next;
    mfcard_unpin_pages(session, pinned);
    free_pinned(pinned);
  }
}
