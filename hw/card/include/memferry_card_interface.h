/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0 */
/* Written by hw/card/generate.py from interface.toml. Edit that. */
#ifndef MEMFERRY_CARD_INTERFACE_H
#define MEMFERRY_CARD_INTERFACE_H

#include <linux/types.h>

#define MFC_VENDOR_ID 0x1234U /* PCI vendor; a board needs its maker's own */
#define MFC_DEVICE_ID 0x4d46U /* PCI device */
#define MFC_MAGIC 0x4d464331U /* what the ID register reads */
#define MFC_FUNCTIONS 0x200U /* function 0 is the physical function */
#define MFC_SPACES 0x200U /* card address spaces */
#define MFC_WINDOW_BYTES 0x1000U /* function N's registers start at N times this */
#define MFC_HOST_PAGE_BYTES 0x1000U /* what one entry of a host table maps */
#define MFC_ADDRESS_BITS 0x28U /* no address in a descriptor is wider */
#define MFC_MAX_RING_ORDER 0x10U /* a ring has at most two to this power descriptors */
#define MFC_OP_TO_CARD 0x1U /* copy from the host address `source` to the card address `destination` */
#define MFC_OP_FROM_CARD 0x2U /* copy from the card to the host */
#define MFC_OP_MOVE 0x3U /* copy on the card; the ranges may overlap */
#define MFC_OP_FILL 0x4U /* set the card's byte at each address A to byte A mod 8 of `source` */
#define MFC_STATUS_OK 0x0U /* done, and durable if the card was written */
#define MFC_STATUS_BAD_DESCRIPTOR 0x1U /* an unknown opcode, or a reserved bit is set */
#define MFC_STATUS_BAD_RANGE 0x2U /* the length is zero, or a range wraps or leaves its address space */
#define MFC_STATUS_CARD_FAULT 0x3U /* a card page is unmapped or forbids the access */
#define MFC_STATUS_HOST_FAULT 0x4U /* a host page is unmapped or forbids the access */
#define MFC_STATUS_BAD_DOORBELL 0x5U /* the doorbell went back or past the ring; the function fetches no more until it is restarted */
#define MFC_STATUS_BUS_ERROR 0x6U /* the link or the memory answered with an error */
#define MFC_REG_ID 0x0U /* read: `MAGIC` */
#define MFC_REG_GEOMETRY 0x8U /* read: the sizes of a card page, an address space and the card's memory, as powers of two */
#define MFC_REG_RUNNING 0x10U /* read: 1 between the function's `START` and `STOP` */
#define MFC_REG_DOORBELL 0x18U /* write: how many descriptors were submitted since `START`, modulo 2^32 */
#define MFC_REG_ARM 0x20U /* write: asks for one interrupt, after the first completion from now on whose `count` has reached this value, modulo 2^32 */
#define MFC_REG_MMU 0x100U /* physical write: sets one entry; with neither right, the page is unmapped */
#define MFC_REG_FENCE 0x108U /* physical read and write: after a write, reads 1 until no access remains that a stopped function or a replaced entry allowed */
#define MFC_REG_RING 0x110U /* physical write: for `START`: the bus address of the descriptors, a multiple of 32 */
#define MFC_REG_COMPLETIONS 0x118U /* physical write: for `START`: the bus address of the completions, a multiple of 8 */
#define MFC_REG_HOST_TABLE 0x120U /* physical write: for `START`: the bus address of the host table, a multiple of 8 */
#define MFC_REG_HOST_PAGES 0x128U /* physical write: for `START`: how many entries the host table has, at most 2^28 */
#define MFC_REG_START 0x130U /* physical write: starts a stopped function, with an empty ring of 2^`ring_order` descriptors */
#define MFC_REG_STOP 0x138U /* physical write: stops a function and drops its queued work; a `FENCE` must follow */

/* MFC_PUT(MMU_PAGE, 3) places a value in its field; MFC_GET(MMU_PAGE, word) takes it out. */
#define MFC_PUT(field, value) (((__u64)(value) << MFC_##field##_SHIFT) & MFC_##field##_MASK)
#define MFC_GET(field, word) (((word) & MFC_##field##_MASK) >> MFC_##field##_SHIFT)

#define MFC_GEOMETRY_PAGE_BITS_SHIFT 0
#define MFC_GEOMETRY_PAGE_BITS_MASK 0xffULL
#define MFC_GEOMETRY_VIRTUAL_BITS_SHIFT 8
#define MFC_GEOMETRY_VIRTUAL_BITS_MASK 0xff00ULL
#define MFC_GEOMETRY_PHYSICAL_BITS_SHIFT 16
#define MFC_GEOMETRY_PHYSICAL_BITS_MASK 0xff0000ULL
#define MFC_MMU_READ_SHIFT 0
#define MFC_MMU_READ_MASK 0x1ULL
#define MFC_MMU_WRITE_SHIFT 1
#define MFC_MMU_WRITE_MASK 0x2ULL
#define MFC_MMU_FRAME_SHIFT 4
#define MFC_MMU_FRAME_MASK 0xfffff0ULL
#define MFC_MMU_PAGE_SHIFT 24
#define MFC_MMU_PAGE_MASK 0xfffff000000ULL
#define MFC_MMU_SPACE_SHIFT 48
#define MFC_MMU_SPACE_MASK 0x1ff000000000000ULL
#define MFC_START_FUNCTION_SHIFT 0
#define MFC_START_FUNCTION_MASK 0x1ffULL
#define MFC_START_SPACE_SHIFT 16
#define MFC_START_SPACE_MASK 0x1ff0000ULL
#define MFC_START_RING_ORDER_SHIFT 32
#define MFC_START_RING_ORDER_MASK 0x1f00000000ULL
#define MFC_STOP_FUNCTION_SHIFT 0
#define MFC_STOP_FUNCTION_MASK 0x1ffULL
#define MFC_HOST_ENTRY_READ_SHIFT 0
#define MFC_HOST_ENTRY_READ_MASK 0x1ULL
#define MFC_HOST_ENTRY_WRITE_SHIFT 1
#define MFC_HOST_ENTRY_WRITE_MASK 0x2ULL
#define MFC_HOST_ENTRY_FRAME_SHIFT 12
#define MFC_HOST_ENTRY_FRAME_MASK 0xfffffffffffff000ULL

/* descriptor N lies in slot N modulo the ring's size */
struct mfc_descriptor {
	__u8 opcode;
	__u8 interrupt;
	__u16 reserved;
	__u32 cookie;
	__u64 destination;
	__u64 source;
	__u64 length;
};

/* descriptor N's completion lies in the same slot of its own array, is written at once, and has `count` N + 1 */
struct mfc_completion {
	__u32 count;
	__u32 status;
};

#endif
