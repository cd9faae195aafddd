/// memferry from C. Each handle stands for the C++ class of like name, whose header has the details.
///
/// A call that can fail returns a status, and describes the failure in `error` unless that is null. It writes
/// its other results only with MEMFERRY_OK. Release each handle once, in any order: what one needs of another
/// stays alive. Releasing null does nothing; no other argument may be null unless its call says so.
///
/// `timeout` bounds a wait, in seconds. 0 or less does not wait, and MEMFERRY_FOREVER has no limit.
#ifndef MEMFERRY_MEMFERRY_H
#define MEMFERRY_MEMFERRY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
// NOLINTBEGIN(modernize-use-using)

#define MEMFERRY_FOREVER 1e300

/// Failures are negative.
typedef enum memferry_status {
  MEMFERRY_OK = 0,
  MEMFERRY_END = 1,      ///< There is no further place, tile or message.
  MEMFERRY_TIMEOUT = 2,  ///< `timeout` passed first.
  MEMFERRY_INVALID_ARGUMENT = -1,
  MEMFERRY_IO = -2,  ///< The system or a device failed, or data is damaged.
  MEMFERRY_OUT_OF_MEMORY = -3,
  MEMFERRY_UNAVAILABLE = -4,  ///< A place or engine that was asked for by name is missing here.
  MEMFERRY_CANCELLED = -5,
} memferry_status;

typedef struct memferry_error {
  int system_code;     ///< The errno value behind it, or 0.
  char message[1020];  ///< The cause and the way out. A longer text is cut.
} memferry_error;

/// The library's version, such as "0.1.0".
const char* memferry_version(void);

/// Reads a size such as "256MiB".
memferry_status memferry_parse_size(const char* text, uint64_t* size, memferry_error* error);

// Places live as long as the process, and so do their texts.

typedef struct memferry_place memferry_place;

/// The machine's nodes, from `index` 0 until MEMFERRY_END.
memferry_status memferry_place_at(size_t index, const memferry_place** place, memferry_error* error);

/// Any place by its name, such as "fast", "hbm:2", "file:/scratch" or "gpu:0".
memferry_status memferry_place_find(const char* name, const memferry_place** place, memferry_error* error);

const char* memferry_place_name(const memferry_place* place);
const char* memferry_place_kind(const memferry_place* place);
uint64_t memferry_place_capacity(const memferry_place* place);

// A buffer is some bytes at a place, which live until nothing uses them. Any thread may use it.

typedef struct memferry_buffer memferry_buffer;

/// The bytes start out unspecified.
memferry_status memferry_buffer_create(const char* place, uint64_t size, memferry_buffer** buffer,
                                       memferry_error* error);

/// Maps a whole file. Copies, streams and caches read its cold parts past the page cache.
memferry_status memferry_buffer_open(const char* path, bool writable, memferry_buffer** buffer,
                                     memferry_error* error);

/// The caller's own memory. `release(context)` is called once, on any thread, when nothing uses the bytes
/// any more, or if this call fails. With a null `release`, the caller keeps them until it has released every
/// handle that uses them, and has invalidated them in any cache.
memferry_status memferry_buffer_wrap(void* data, uint64_t size, bool writable, void (*release)(void*),
                                     void* context, memferry_buffer** buffer, memferry_error* error);

/// A part of `whole`, with no copy.
memferry_status memferry_buffer_slice(const memferry_buffer* whole, uint64_t offset, uint64_t size,
                                      memferry_buffer** part, memferry_error* error);

/// Null at a place that the CPU cannot see. Store through it only if the buffer is writable.
void* memferry_buffer_data(const memferry_buffer* buffer);
uint64_t memferry_buffer_size(const memferry_buffer* buffer);
bool memferry_buffer_is_writable(const memferry_buffer* buffer);

/// Where its bytes seem to lie.
memferry_status memferry_buffer_place(const memferry_buffer* buffer, const memferry_place** place,
                                      memferry_error* error);
void memferry_buffer_release(memferry_buffer* buffer);

// A ticket is a copy under way. Any thread may use it.

typedef struct memferry_ticket memferry_ticket;

/// Starts a copy between buffers of one size, which may overlap. `engine` names the only one to use, and
/// `after` a copy that must end well first; either may be null.
memferry_status memferry_copy(const memferry_buffer* dst, const memferry_buffer* src, const char* engine,
                              const memferry_ticket* after, memferry_ticket** ticket, memferry_error* error);

/// Gives the copy's own status. After any but MEMFERRY_TIMEOUT, nothing touches either end.
memferry_status memferry_ticket_wait(const memferry_ticket* ticket, double timeout, memferry_error* error);

/// Asks the copy to stop, and returns at once.
void memferry_ticket_cancel(const memferry_ticket* ticket);

/// The copy goes on. This waits for it only if an end was wrapped with no `release`.
void memferry_ticket_release(memferry_ticket* ticket);

// A stream gives a buffer's rows in tiles, and loads later ones meanwhile. It is for one thread at a time.

typedef struct memferry_stream memferry_stream;

/// Zero is each field's default. Later versions add fields at the end.
typedef struct memferry_stream_options {
  size_t struct_size;  ///< Set it to sizeof(memferry_stream_options).
  uint64_t row_size;   ///< In bytes; 1 by default. The source must hold whole rows.
  uint64_t budget;     ///< Bytes for the tiles being loaded or written, the current and the previous one.
  uint64_t tile;       ///< Rows in a tile, without its halo.
  uint64_t halo;       ///< Rows on each side, as they were before this pass.
  bool write_back;     ///< Tiles are writable, and go back to the source as the stream advances.
  bool copy;           ///< Copies resident bytes too, so that later changes do not show in a tile.
  const char* to;      ///< The place of the tiles. By default, resident bytes are used where they lie.
} memferry_stream_options;

typedef struct memferry_tile {
  memferry_buffer* bytes;  ///< With the halo. The caller releases it, at any time.
  uint64_t start, stop;    ///< Its own rows in the source, without `stop`.
  uint64_t halo_before;    ///< The rows of `bytes` before row `start`.
} memferry_tile;

/// `options` may be null.
memferry_status memferry_stream_open(const memferry_buffer* source, const memferry_stream_options* options,
                                     memferry_stream** stream, memferry_error* error);

/// Writes back the last tile and gives the next. MEMFERRY_END says that all writes have ended well.
memferry_status memferry_stream_next(memferry_stream* stream, memferry_tile* tile, memferry_error* error);

/// Ends it early: writes back the last tile, and waits for all writes.
memferry_status memferry_stream_close(memferry_stream* stream, memferry_error* error);

/// Closes it too, but cannot report a failed write.
void memferry_stream_release(memferry_stream* stream);

// A cache keeps copies of slow bytes at a fast place, and an entry is one access. Any thread may use both.

typedef struct memferry_cache memferry_cache;
typedef struct memferry_entry memferry_entry;

/// With `copy`, it copies even where the source is as fast.
memferry_status memferry_cache_create(const char* place, uint64_t capacity, bool copy, memferry_cache** cache,
                                      memferry_error* error);

/// Starts the copy of `source`, or shares the one that is there or under way.
memferry_status memferry_cache_access(memferry_cache* cache, const memferry_buffer* source,
                                      memferry_entry** entry, memferry_error* error);

/// Drops every copy that overlaps `range`. Call it after changing a source.
memferry_status memferry_cache_invalidate(memferry_cache* cache, const memferry_buffer* range,
                                          memferry_error* error);
void memferry_cache_release(memferry_cache* cache);

/// Waits up to `timeout` for the copy and gives it, read-only. A cache in host memory gives the source if
/// the copy is late or there is none. One on a device gives MEMFERRY_TIMEOUT or the copy's failure.
memferry_status memferry_entry_wait(const memferry_entry* entry, double timeout, memferry_buffer** bytes,
                                    memferry_error* error);
void memferry_entry_release(memferry_entry* entry);

// A named channel carries messages from one process to another of the same user. Either end may open first,
// and each is for one thread at a time. A peer that goes without closing gives MEMFERRY_IO with EPIPE.

typedef struct memferry_sender memferry_sender;
typedef struct memferry_receiver memferry_receiver;

/// `capacity` is the bytes of the ring; 0 is 4 MiB. A message may be larger.
memferry_status memferry_sender_open(const char* name, uint64_t capacity, memferry_sender** sender,
                                     memferry_error* error);

/// After MEMFERRY_TIMEOUT the receiver gets nothing of the message.
memferry_status memferry_sender_push(memferry_sender* sender, const void* data, size_t size, double timeout,
                                     memferry_error* error);

/// Says that no more will come. It waits only for a receiver to have opened.
memferry_status memferry_sender_close(memferry_sender* sender, double timeout, memferry_error* error);
void memferry_sender_release(memferry_sender* sender);

memferry_status memferry_receiver_open(const char* name, memferry_receiver** receiver, memferry_error* error);

/// The next message where it lies, valid until the receiver's next call. MEMFERRY_END once it is drained.
memferry_status memferry_receiver_pop(memferry_receiver* receiver, double timeout, const void** data,
                                      size_t* size, memferry_error* error);
void memferry_receiver_release(memferry_receiver* receiver);

// A frame is compressed bytes that can be read at any offset. It is untrusted: damage gives MEMFERRY_IO with
// EBADMSG. Any thread may use it. `threads` counts the caller's; 0 is as many as the machine allows.

typedef struct memferry_frame memferry_frame;

/// `codec` is "842", "lz4", "zstd", "raw" or "auto", with an optional level, as in "zstd:9".
memferry_status memferry_compress(const void* plain, size_t size, const char* codec, unsigned threads,
                                  memferry_buffer** frame, memferry_error* error);

/// It takes as much memory as the frame holds. To bound that, ask memferry_frame_plain_size first.
memferry_status memferry_decompress(const void* frame, size_t size, unsigned threads, memferry_buffer** plain,
                                    memferry_error* error);

/// `stored` is exactly one frame.
memferry_status memferry_frame_open(const memferry_buffer* stored, memferry_frame** frame,
                                    memferry_error* error);

/// The number of plain bytes, by the frame's own word.
uint64_t memferry_frame_plain_size(const memferry_frame* frame);

/// Decodes `size` plain bytes from `offset` on.
memferry_status memferry_frame_read(const memferry_frame* frame, void* plain, size_t size, uint64_t offset,
                                    unsigned threads, memferry_error* error);
void memferry_frame_release(memferry_frame* frame);

// The bare 842 stream, as Linux has it. Input and output must not overlap, and all `room` may be written.

/// The room that always suffices to encode `size` bytes.
size_t memferry_bound842(size_t size);
memferry_status memferry_encode842(void* stream, size_t room, const void* plain, size_t size, size_t* written,
                                   memferry_error* error);
memferry_status memferry_decode842(void* plain, size_t room, const void* stream, size_t size, size_t* written,
                                   memferry_error* error);

// NOLINTEND(modernize-use-using)
#ifdef __cplusplus
}
#endif
#endif
