// What the host and the kernels tell each other. Every field is aligned to its size, so all agree on it.

// One chunk to decode. The host vouches for these numbers; nobody vouches for the stored bytes.
typedef struct {
  u64 to;           // Where the wanted bytes go in the output.
  u32 from;         // Where the stored bytes begin in the input.
  u32 stored_size;  // At most 64 MiB, as is the next, so that positions in bits fit.
  u32 plain_size;
  u32 skip, take;  // The plain bytes that are wanted.
  u32 item_size;   // Above 1, the bytes of each item were shuffled into planes before they were stored.
  u32 scratch;     // Where the scratch buffer has room for those planes.
  u32 raw;         // Whether the stored bytes are not encoded.
} DecodeTask;

// How the decoding of a chunk ended.
enum { DECODED, BAD_TEMPLATE, BAD_INDEX, NO_END, TOO_LONG, TOO_SHORT, BAD_CRC };

// Where the encoder left a chunk. If that did not shrink, these are its plain bytes.
typedef struct {
  u32 at, size;
} Encoded;
