// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
// Named allocations and who may use them. A change counts once the directory on the card has it.
#include "core.h"

#define MAY_READ_NAME 4U
#define MAY_WRITE_NAME 2U

int mfcard_set_name(struct mfcard_block* block, const char* name, u32 name_size, const char* note,
                    u32 note_size) {
  block->name = mfcard_new(char, name_size + 1 + note_size);
  if (!block->name) return -ENOMEM;
  memcpy(block->name, name, name_size);
  memcpy(block->name + name_size + 1, note, note_size);
  block->note_size = note_size;
  return 0;
}

static void forget_name(struct mfcard_block* block) {
  kvfree(block->name);
  block->name = NULL;
}

static bool caller_owns(const struct mfcard_block* block) {
  return block->uid == mfcard_caller_uid() || mfcard_caller_is_privileged();
}

static bool caller_may(const struct mfcard_block* block, u32 wanted) {
  const u32 shift = block->uid == mfcard_caller_uid() ? 6 : mfcard_caller_in_group(block->gid) ? 3 : 0;

  return (block->mode >> shift & wanted) == wanted || mfcard_caller_is_privileged();
}

// The link to the first name that is not before `name`.
static struct mfcard_block** link_for(struct mfcard* card, const char* name) {
  struct mfcard_block** link = &card->names;

  while (*link && strcmp((*link)->name, name) < 0) link = &(*link)->next;
  return link;
}

static int publish(struct mfcard* card, struct mfcard_block** link, struct mfcard_block* block,
                   const struct mfcard_name* request) {
  int error;

  // Only a block that no other session has seen, so its name cannot be stolen or its rights widened.
  if (!block || !block->only_user || request->memory.size > (u64)block->pages << card->page_bits ||
      request->note_size > MFCARD_LONGEST_NOTE)
    return -EINVAL;
  error = mfcard_set_name(block, request->name, strlen(request->name), request->note, request->note_size);
  if (error) return error;
  block->size = request->memory.size;
  block->uid = mfcard_caller_uid();
  block->gid = mfcard_caller_gid();
  block->mode = 0600;
  block->next = *link;
  *link = block;
  error = mfcard_save_directory(card);
  if (error) {
    *link = block->next;
    forget_name(block);
  } else {
    block->only_user = 0;
    ++block->references;
  }
  return error;
}

static int remove_name(struct mfcard* card, struct mfcard_block** link) {
  struct mfcard_block* block = *link;
  int error;

  if (!caller_owns(block)) return -EPERM;
  *link = block->next;
  error = mfcard_save_directory(card);
  if (error) {
    *link = block;
  } else {
    forget_name(block);
    mfcard_drop_block(card, block);
  }
  return error;
}

static int set_mode(struct mfcard* card, struct mfcard_block* block, u32 mode) {
  const u32 before = block->mode;
  int error;

  if (mode & ~0666U) return -EINVAL;
  if (!caller_owns(block)) return -EPERM;
  block->mode = mode;
  error = mfcard_save_directory(card);
  if (error) block->mode = before;
  return error;
}

static int grant(struct mfcard_block* block, struct mfcard_name* request) {
  const u32 flags = request->memory.flags;

  if (flags & ~MFCARD_WRITABLE) return -EINVAL;
  if (!caller_may(block, flags ? MAY_READ_NAME | MAY_WRITE_NAME : MAY_READ_NAME)) return -EACCES;
  ++block->references;
  request->memory.size = block->size;
  request->mode = block->mode;
  request->note_size = block->note_size;
  memcpy(request->note, block->name + strlen(block->name) + 1, block->note_size);
  return 0;
}

static int describe(const struct mfcard_block* block, struct mfcard_name* request) {
  if (!block) return -ENOENT;
  memcpy(request->name, block->name, strlen(block->name) + 1);
  request->memory.size = block->size;
  request->mode = block->mode;
  return 0;
}

int mfcard_serve_name(struct mfcard_session* session, unsigned long code, struct mfcard_name* request) {
  const size_t length = strnlen(request->name, sizeof(request->name));
  struct mfcard* card = session->card;
  struct mfcard_block **link, *block;
  int error;

  if (length > MFCARD_LONGEST_NAME) return -ENAMETOOLONG;
  if (length == 0 && code != MFCARD_NEXT_NAME) return -EINVAL;
  mutex_lock(&session->lock);
  mutex_lock(&card->lock);
  link = link_for(card, request->name);
  block = *link && strcmp((*link)->name, request->name) == 0 ? *link : NULL;
  if (code == MFCARD_NEXT_NAME)
    error = describe(block ? block->next : *link, request);
  else if (code == MFCARD_PUBLISH)
    error = block ? -EEXIST : publish(card, link, mfcard_block_at(session, request->memory.address), request);
  else if (!block)
    error = -ENOENT;
  else if (code == MFCARD_REMOVE)
    error = remove_name(card, link);
  else if (code == MFCARD_SET_MODE)
    error = set_mode(card, block, request->mode);
  else
    error = grant(block, request);
  mutex_unlock(&card->lock);
  mutex_unlock(&session->lock);
  return !error && code == MFCARD_OPEN ? mfcard_map(session, block, &request->memory) : error;
}
