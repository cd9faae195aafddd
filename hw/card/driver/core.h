/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0 */
/*
 * The driver, apart from its ties to Linux, which are in linux.c. ../host/in_process.cpp has other ties and
 * compiles the rest as C++, so that the same code drives the simulator within a process.
 *
 * Locks nest in this order: mmap_lock, session->lock, card->lock, card->own_lock, card->register_lock.
 * So nothing touches a process's memory under the driver's locks.
 *
 * A frame or a host page is given up only after its entry was cleared and a fence has passed.
 */
#ifndef MFCARD_CORE_H
#define MFCARD_CORE_H

#ifdef __KERNEL__
#include <linux/errno.h>
#include <linux/minmax.h>
#include <linux/mutex.h>
#include <linux/slab.h>
#include <linux/string.h>
#define mfcard_new(type, count) ((type*)kvcalloc(count, sizeof(type), GFP_KERNEL | __GFP_NOWARN))
#else
#include "kernel_words.hpp"
#endif

#include "memferry_card_interface.h"
#include "mfcard.h"

/* Contiguous host memory that both the CPU and the card use. */
struct mfcard_dma {
  void* data;
  u64 bus_address;
  size_t size;
};

/* A run of pages in an address space or a window. Lists of them are ascending. */
struct mfcard_run {
  struct mfcard_run* next;
  u64 first, count;
};

/* A started function with its ring. */
struct mfcard_function {
  struct mfcard_function* next;
  u32 number, entries;
  u64 users; /* Mappings and waiters. Guarded by session->lock. */
  struct mfcard_dma ring;
};

/* One allocation of card memory. Guarded by card->lock, but `pages` and `frames` never change. */
struct mfcard_block {
  u64 references; /* Its name, and each session's mapping. */
  u64 size;
  u32 pages;
  u32* frames;
  u64 only_user; /* The serial of the session that made it, or 0 once it has had a name. */

  struct mfcard_block* next; /* In the directory, by name. */
  char* name;                /* Null if it has none. The note follows its zero byte. */
  u32 note_size, uid, gid, mode;
};

struct mfcard_frame {
  bool taken;
  u64 last_user; /* A session that needs no scrub to have it again, or 0. */
};

struct mfcard {
  u32 page_bits, space_pages, frame_count;
  u32 function_count; /* Those with a doorbell that can be mapped, and function 0. */
  u32 window_pages;
  u32 flags;   /* MFCARD_HAS_SRIOV */
  bool broken; /* It has failed, and has lost its access to host memory. */

  struct mutex lock; /* Guards this group. */
  struct mfcard_frame* frames;
  u32 free_frames, free_functions;
  struct mfcard_block* names;
  u64 last_serial;
  bool function_taken[MFC_FUNCTIONS], space_taken[MFC_SPACES], space_cleared[MFC_SPACES];
  struct mfcard_dma directory;

  struct mutex own_lock; /* Guards function 0, which works in space 0. */
  struct mfcard_function own;
  u32 own_submitted;
  struct mfcard_dma own_table;

  struct mutex register_lock; /* Guards FENCE, and the registers that START reads. */
};

struct mfcard_session {
  struct mfcard* card;
  u64 serial;
  u32 space; /* 0 once it is revoked. */

  struct mutex lock; /* Guards the rest. */
  struct mfcard_dma table;
  struct mfcard_run *mappings, *pins;
  struct mfcard_function* functions;
};

/* Host pages that stay where they are. */
struct mfcard_pinned {
  struct mfcard_run run;
  bool writable;
  u64* bus_addresses;
  void* pages; /* For the ties. */
};

union mfcard_request {
  struct mfcard_info info;
  struct mfcard_memory memory;
  struct mfcard_name name;
  struct mfcard_pin pin;
  struct mfcard_ring ring;
  struct mfcard_wait wait;
};

/* The ties. Here and below, an int is 0 or a negative errno. */
u64 mfcard_read(struct mfcard* card, u32 offset);
void mfcard_write(struct mfcard* card, u32 offset, u64 value);
void mfcard_cut_off(struct mfcard* card); /* Ends the card's access to host memory. */
void mfcard_complain(struct mfcard* card, const char* message);
int mfcard_alloc_dma(struct mfcard* card, struct mfcard_dma* dma, size_t size); /* Zeroed. */
void mfcard_free_dma(struct mfcard* card, struct mfcard_dma* dma);
int mfcard_pin_pages(struct mfcard_session* session, struct mfcard_pinned* pinned, u64 address);
void mfcard_unpin_pages(struct mfcard_session* session, struct mfcard_pinned* pinned);
u64 mfcard_interrupts(struct mfcard* card);
/* Returns early once the count of interrupts is not `seen`. */
int mfcard_sleep(struct mfcard* card, u64 seen, u32 microseconds, bool interruptible);
bool mfcard_caller_is_dying(void);
u32 mfcard_caller_uid(void);
u32 mfcard_caller_gid(void);
bool mfcard_caller_in_group(u32 gid);
bool mfcard_caller_is_privileged(void);

/* session.c: what the ties call. They set function_count, window_pages and flags before mfcard_start. */
int mfcard_silence(struct mfcard* card); /* Comes before the card may reach host memory. */
int mfcard_start(struct mfcard* card, bool erase);
void mfcard_stop(struct mfcard* card); /* Also after a start that failed. Requires that no session is open. */
int mfcard_open(struct mfcard* card, struct mfcard_session* session);
int mfcard_serve(struct mfcard_session* session, unsigned long code, union mfcard_request* request);
void mfcard_revoke(struct mfcard_session* session); /* Takes back all that others could use. */
void mfcard_close(struct mfcard_session* session);

/* runs.c */
int mfcard_insert_run(struct mfcard_run** list, struct mfcard_run* run, u64 limit); /* Sets run->first. */
struct mfcard_run** mfcard_find_run(struct mfcard_run** list, u64 first);           /* Or null. */

/* functions.c */
int mfcard_give_up(struct mfcard* card, const char* why); /* Breaks the card for all, and returns -EIO. */
int mfcard_fence(struct mfcard* card);
int mfcard_start_function(struct mfcard* card, struct mfcard_function* function, u32 space,
                          const struct mfcard_dma* table);
int mfcard_do(struct mfcard* card, u8 opcode, u64 destination, u64 source, u64 length); /* Under own_lock. */
int mfcard_open_ring(struct mfcard_session* session, struct mfcard_ring* request);
int mfcard_close_ring(struct mfcard_session* session, u32 number);
int mfcard_wait(struct mfcard_session* session, const struct mfcard_wait* request);
void mfcard_stop_rings(struct mfcard_session* session);
/* A ring that is held cannot be closed. Null if the session has none of that number. */
struct mfcard_function* mfcard_hold_ring(struct mfcard_session* session, u64 number);
void mfcard_let_go_of_ring(struct mfcard_session* session, struct mfcard_function* function);

/* The offsets for mmap: two for each ring, of which the first is its doorbell's. */
#define MFCARD_OFFSET_STEP (4ULL << 20)

/* window.c */
int mfcard_pin(struct mfcard_session* session, struct mfcard_pin* request);
int mfcard_unpin(struct mfcard_session* session, u64 window);
void mfcard_unpin_all(struct mfcard_session* session); /* Requires that its rings are stopped. */

/* memory.c */
void mfcard_set_entry(struct mfcard* card, u32 space, u64 page, u32 frame, u64 rights);
struct mfcard_block* mfcard_new_block(u32 pages);
void mfcard_drop_block(struct mfcard* card, struct mfcard_block* block); /* Under card->lock. */
int mfcard_allocate(struct mfcard_session* session, struct mfcard_memory* request);
/* It takes over a reference to `block`, even if it fails. */
int mfcard_map(struct mfcard_session* session, struct mfcard_block* block, struct mfcard_memory* request);
int mfcard_free(struct mfcard_session* session, u64 address);
void mfcard_free_all(struct mfcard_session* session);
struct mfcard_block* mfcard_block_at(struct mfcard_session* session, u64 address); /* Under session->lock. */

/* names.c */
int mfcard_set_name(struct mfcard_block* block, const char* name, u32 name_size, const char* note,
                    u32 note_size);
int mfcard_serve_name(struct mfcard_session* session, unsigned long code, struct mfcard_name* request);

/* directory.c. Both are called under card->lock. */
int mfcard_load_directory(struct mfcard* card);
int mfcard_save_directory(struct mfcard* card);

#endif
