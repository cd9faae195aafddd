// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
// Functions and their rings: starting, stopping and waiting.
#include "core.h"

// Microseconds.
#define FIRST_POLL 20U
#define LONGEST_POLL 500U
#define LONGEST_SLEEP 50000U
#define PATIENCE 30000000U

int mfcard_give_up(struct mfcard* card, const char* why) {
  if (!READ_ONCE(card->broken)) {
    mfcard_cut_off(card);
    WRITE_ONCE(card->broken, true);
    mfcard_complain(card, why);
  }
  return -EIO;
}

// Patience counts only sleeps that ran out. So a machine that is paused uses none, and a process cannot use
// it up by asking for interrupts.
static int doze(struct mfcard* card, u64 interrupts, u32 microseconds, bool interruptible, u64* slept) {
  const int error = mfcard_sleep(card, interrupts, microseconds, interruptible);

  if (mfcard_interrupts(card) == interrupts) *slept += microseconds;
  return error;
}

// If it fails, the card is cut off, so host memory is safe either way.
int mfcard_fence(struct mfcard* card) {
  u64 slept = 0;
  int error = 0;

  mutex_lock(&card->register_lock);
  mfcard_write(card, MFC_REG_FENCE, 1);
  while (!error && mfcard_read(card, MFC_REG_FENCE) != 0) {
    if (slept > PATIENCE || READ_ONCE(card->broken))
      error = mfcard_give_up(card, "a fence did not end");
    else
      doze(card, mfcard_interrupts(card), FIRST_POLL, false, &slept);
  }
  mutex_unlock(&card->register_lock);
  return error;
}

static size_t descriptor_bytes(const struct mfcard_function* function) {
  return function->entries * sizeof(struct mfc_descriptor);
}

int mfcard_start_function(struct mfcard* card, struct mfcard_function* function, u32 space,
                          const struct mfcard_dma* table) {
  const size_t bytes = descriptor_bytes(function) + function->entries * sizeof(struct mfc_completion);
  const int error = mfcard_alloc_dma(card, &function->ring, round_up(bytes, MFC_HOST_PAGE_BYTES));

  if (error) return error;
  mutex_lock(&card->register_lock);
  mfcard_write(card, MFC_REG_RING, function->ring.bus_address);
  mfcard_write(card, MFC_REG_COMPLETIONS, function->ring.bus_address + descriptor_bytes(function));
  mfcard_write(card, MFC_REG_HOST_TABLE, table->bus_address);
  mfcard_write(card, MFC_REG_HOST_PAGES, table->size / sizeof(u64));
  mfcard_write(card, MFC_REG_START,
               MFC_PUT(START_FUNCTION, function->number) | MFC_PUT(START_SPACE, space) |
                   MFC_PUT(START_RING_ORDER, __builtin_ctz(function->entries)));
  // Writes are posted, and this one must arrive before a doorbell that another CPU rings.
  mfcard_read(card, MFC_REG_ID);
  mutex_unlock(&card->register_lock);
  return 0;
}

// Whether `count` descriptors have completed. A process can write here, and so deceive only itself.
static bool has_completed(const struct mfcard_function* function, u32 count, u32* status) {
  u64* completions = (u64*)((char*)function->ring.data + descriptor_bytes(function));
  const u64 word = READ_ONCE(completions[(count - 1) & (function->entries - 1)]);
  struct mfc_completion completion;

  dma_rmb();
  memcpy(&completion, &word, sizeof(completion));
  *status = completion.status;
  return (s32)(completion.count - count) >= 0;
}

// The driver's own work has a limit. A process can be interrupted, and may wait as long as fences still pass.
static int await(struct mfcard* card, const struct mfcard_function* function, u32 count, u32* status) {
  const u32 window = function->number * MFC_WINDOW_BYTES;
  const bool own = function == &card->own;
  u64 slept = 0, armed_at = ~0ULL;
  u32 poll = FIRST_POLL;
  int error = 0;

  while (!error) {
    const u64 interrupts = mfcard_interrupts(card);

    if (has_completed(function, count, status)) return 0;
    if (READ_ONCE(card->broken)) return -EIO;
    if (interrupts != armed_at) {
      mfcard_write(card, window + MFC_REG_ARM, count);
      mfcard_read(card, window + MFC_REG_RUNNING);
      armed_at = interrupts;
    } else if (slept > PATIENCE) {
      error = own ? mfcard_give_up(card, "a copy did not end") : mfcard_fence(card);
      slept = 0;
    } else {
      error = doze(card, interrupts, interrupts ? LONGEST_SLEEP : poll, !own, &slept);
      poll = min(2 * poll, LONGEST_POLL);
    }
  }
  return error;
}

int mfcard_do(struct mfcard* card, u8 opcode, u64 destination, u64 source, u64 length) {
  struct mfc_descriptor* ring = (struct mfc_descriptor*)card->own.ring.data;
  const struct mfc_descriptor descriptor = {
      .opcode = opcode, .interrupt = 1, .destination = destination, .source = source, .length = length};
  u32 status;
  int error;

  if (READ_ONCE(card->broken)) return -EIO;
  ring[card->own_submitted++ & (card->own.entries - 1)] = descriptor;
  mfcard_write(card, MFC_REG_DOORBELL, card->own_submitted);
  error = await(card, &card->own, card->own_submitted, &status);
  return error || status != MFC_STATUS_OK ? -EIO : 0;
}

static int take_number(struct mfcard* card, struct mfcard_function* function) {
  u32 number = 1;

  mutex_lock(&card->lock);
  while (number < card->function_count && card->function_taken[number]) ++number;
  if (number < card->function_count) {
    card->function_taken[number] = true;
    --card->free_functions;
    function->number = number;
  }
  mutex_unlock(&card->lock);
  return function->number ? 0 : -EBUSY;
}

static void give_number_back(struct mfcard* card, const struct mfcard_function* function) {
  mutex_lock(&card->lock);
  card->function_taken[function->number] = false;
  ++card->free_functions;
  mutex_unlock(&card->lock);
}

int mfcard_open_ring(struct mfcard_session* session, struct mfcard_ring* request) {
  const u32 entries = request->entries;
  struct mfcard_function* function;
  int error;

  if (entries < 2 || entries > MFCARD_LARGEST_RING || (entries & (entries - 1))) return -EINVAL;
  function = mfcard_new(struct mfcard_function, 1);
  if (!function) return -ENOMEM;
  function->entries = entries;
  error = take_number(session->card, function);
  if (!error) error = mfcard_start_function(session->card, function, session->space, &session->table);
  if (error) {
    if (function->number) give_number_back(session->card, function);
    kvfree(function);
    return error;
  }
  request->number = function->number;
  request->doorbell_offset = 2 * MFCARD_OFFSET_STEP * function->number;
  request->memory_offset = request->doorbell_offset + MFCARD_OFFSET_STEP;
  request->memory_size = function->ring.size;
  mutex_lock(&session->lock);
  function->next = session->functions;
  session->functions = function;
  mutex_unlock(&session->lock);
  return 0;
}

// Points at null if there is none. Requires session->lock.
static struct mfcard_function** find_ring(struct mfcard_session* session, u64 number) {
  struct mfcard_function** link = &session->functions;

  while (*link && (*link)->number != number) link = &(*link)->next;
  return link;
}

int mfcard_close_ring(struct mfcard_session* session, u32 number) {
  struct mfcard_function **link, *function;
  int error;

  mutex_lock(&session->lock);
  link = find_ring(session, number);
  function = *link;
  // A doorbell that is still mapped would ring for the function's next owner.
  error = !function ? -EINVAL : function->users ? -EBUSY : 0;
  if (!error) {
    *link = function->next;
    mfcard_write(session->card, MFC_REG_STOP, MFC_PUT(STOP_FUNCTION, number));
    error = mfcard_fence(session->card);
    give_number_back(session->card, function);
    mfcard_free_dma(session->card, &function->ring);
    kvfree(function);
  }
  mutex_unlock(&session->lock);
  return error;
}

void mfcard_stop_rings(struct mfcard_session* session) {
  struct mfcard_function* function;

  for (function = session->functions; function; function = function->next)
    mfcard_write(session->card, MFC_REG_STOP, MFC_PUT(STOP_FUNCTION, function->number));
  mfcard_fence(session->card);
  for (function = session->functions; function; function = function->next)
    give_number_back(session->card, function);
}

struct mfcard_function* mfcard_hold_ring(struct mfcard_session* session, u64 number) {
  struct mfcard_function* function;

  mutex_lock(&session->lock);
  function = *find_ring(session, number);
  if (function) ++function->users;
  mutex_unlock(&session->lock);
  return function;
}

void mfcard_let_go_of_ring(struct mfcard_session* session, struct mfcard_function* function) {
  mutex_lock(&session->lock);
  --function->users;
  mutex_unlock(&session->lock);
}

int mfcard_wait(struct mfcard_session* session, const struct mfcard_wait* request) {
  struct mfcard_function* function = mfcard_hold_ring(session, request->number);
  u32 status;
  int error;

  if (!function) return -EINVAL;
  error = await(session->card, function, request->completed, &status);
  mfcard_let_go_of_ring(session, function);
  return error;
}
