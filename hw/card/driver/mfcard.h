/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0 */
/*
 * What a process may ask of /dev/mfcardN. docs/card.md lists each request's errors.
 *
 * An open file is a session: one address space on the card, one window onto pinned host memory, and any
 * number of rings that share both. Only the process that opened it may use it. Descriptors name card memory
 * by its address in that space, and host memory by its offset in the window.
 */
#ifndef MFCARD_H
#define MFCARD_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define MFCARD_INTERFACE_VERSION 1

#define MFCARD_LONGEST_NAME 200
#define MFCARD_LONGEST_NOTE 3000
#define MFCARD_LARGEST_RING 32768

/* Frame 0 starts with two copies of the directory, each in this many bytes and with this mark first. */
#define MFCARD_DIRECTORY_BYTES (128U << 10)
#define MFCARD_DIRECTORY_MARK 0x726964647261636dULL /* "mcarddir" */

/* Bits of mfcard_info.flags. */
#define MFCARD_HAS_SRIOV 1U /* Doorbells are virtual functions' BARs, not pages of the physical one's. */
#define MFCARD_POLLED 2U    /* No interrupt has arrived, so a timer watches for completions. */

/* Bits of mfcard_memory.flags and mfcard_pin.flags. */
#define MFCARD_WRITABLE 1U
#define MFCARD_ZEROED 2U /* Otherwise it may hold what this session itself has freed. */

struct mfcard_info {
  __u32 version;
  __u32 flags;
  __u64 page_size;
  __u64 capacity;
  __u64 free_bytes;
  __u32 rings;
  __u32 free_rings;
};

/* Whole pages of card memory, at neighbouring addresses. */
struct mfcard_memory {
  __u64 address;
  __u64 size;
  __u32 flags;
  __u32 reserved;
};

struct mfcard_name {
  struct mfcard_memory memory;
  __u32 mode; /* The read and write bits of a file's mode. */
  __u32 note_size;
  char name[MFCARD_LONGEST_NAME + 8]; /* Ends with a zero byte. */
  char note[MFCARD_LONGEST_NOTE];
};

struct mfcard_pin {
  __u64 address;
  __u64 size;
  __u64 window; /* Where the card finds the byte at `address`. */
  __u32 flags;
  __u32 reserved;
};

struct mfcard_ring {
  __u32 number;
  __u32 entries;         /* A power of two, up to MFCARD_LARGEST_RING. */
  __u64 doorbell_offset; /* For mmap: the function's page of registers. */
  __u64 memory_offset;   /* For mmap: the descriptors, and after them as many completions. */
  __u64 memory_size;
};

struct mfcard_wait {
  __u32 number;
  __u32 completed; /* Sleeps until the ring's count of completed descriptors has reached this. */
};

#define MFCARD_IOCTL_TYPE 0xEC

/* The comments name the fields that the driver reads, and then those that it writes. */
#define MFCARD_INFO _IOR(MFCARD_IOCTL_TYPE, 0, struct mfcard_info)
#define MFCARD_ALLOCATE _IOWR(MFCARD_IOCTL_TYPE, 1, struct mfcard_memory) /* size, flags; address */
#define MFCARD_FREE _IOW(MFCARD_IOCTL_TYPE, 2, struct mfcard_memory)      /* address */
#define MFCARD_PUBLISH _IOW(MFCARD_IOCTL_TYPE, 3, struct mfcard_name)     /* address, size, name, note */
#define MFCARD_OPEN _IOWR(MFCARD_IOCTL_TYPE, 4, struct mfcard_name)       /* name, flags; the rest */
#define MFCARD_REMOVE _IOW(MFCARD_IOCTL_TYPE, 5, struct mfcard_name)      /* name */
#define MFCARD_NEXT_NAME _IOWR(MFCARD_IOCTL_TYPE, 6, struct mfcard_name)  /* name or ""; the next */
#define MFCARD_PIN _IOWR(MFCARD_IOCTL_TYPE, 7, struct mfcard_pin)         /* address, size, flags; window */
#define MFCARD_UNPIN _IOW(MFCARD_IOCTL_TYPE, 8, struct mfcard_pin)        /* window */
#define MFCARD_OPEN_RING _IOWR(MFCARD_IOCTL_TYPE, 9, struct mfcard_ring)  /* entries; the rest */
#define MFCARD_CLOSE_RING _IOW(MFCARD_IOCTL_TYPE, 10, struct mfcard_ring) /* number; unmap it first */
#define MFCARD_WAIT _IOW(MFCARD_IOCTL_TYPE, 11, struct mfcard_wait)
#define MFCARD_SET_MODE _IOW(MFCARD_IOCTL_TYPE, 12, struct mfcard_name) /* name, mode */

#endif
