// /dev/crypto as the fork of cryptodev-linux with compression has it. Its structs differ from the stock ones,
// and so do the requests, which hold their sizes. So a stock module refuses them.
#pragma once

#include <sys/ioctl.h>

#include <cstddef>
#include <cstdint>

namespace memferry::x842::cryptodev {

inline constexpr std::uint32_t k842 = 65;
inline constexpr std::size_t kMostChunks = 64;

enum class Direction : std::uint16_t { encode, decode };

struct Session {
  std::uint32_t cipher, mac, compression, key_size;
  void* key;
  std::uint32_t mac_key_size;
  void* mac_key;
  std::uint32_t id;
};

struct SessionFacts {
  std::uint32_t id;
  struct {
    char algorithm[64], driver[64];
  } cipher, hash, compression;
  std::uint16_t alignment_mask;
  std::uint32_t flags;
};

/// `count` chunks lie at equal strides in `in` and in `out`.
struct Work {
  std::uint32_t id;
  Direction direction;
  std::uint16_t flags;
  std::uint32_t in_size, out_size;
  const std::byte* in;
  std::byte* out;
  void *mac, *iv;
  std::uint32_t count;
  const std::uint32_t* in_sizes;
  std::uint32_t* out_sizes;  // The room, and then what was written.
  std::int32_t* results;     // 0 or -ENOSPC. Any other failure fails the whole request.
};

inline constexpr unsigned long kOpen = _IOWR('c', 102, Session);
inline constexpr unsigned long kClose = _IOW('c', 103, std::uint32_t);
inline constexpr unsigned long kRun = _IOWR('c', 104, Work);
inline constexpr unsigned long kAsk = _IOWR('c', 107, SessionFacts);

/// The system calls, which tests replace. Each returns -1 and sets errno if it fails.
class Calls {
 public:
  virtual ~Calls() = default;
  virtual int open(const char* path, int flags) = 0;
  virtual int ioctl(int descriptor, unsigned long request, void* argument) = 0;
  virtual int close(int descriptor) = 0;
};

}  // namespace memferry::x842::cryptodev
