// Preloaded into the soak's processes, where it makes calls fail by the odds in the file $SOAK_FOLDER/odds.
// It spoils I/O only under $SOAK_FOLDER, and refuses memory and threads only to memferry's own code.

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <liburing.h>
#include <numaif.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <random>
#include <span>
#include <string>

#include "support/forbid.hpp"

#define REAL(function)                                                                           \
  [] {                                                                                           \
    static const auto next = reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function)); \
    return next;                                                                                 \
  }()

namespace {

// In the order of INJECTED in faults.py.
enum Fault {
  kShortRead,
  kShortWrite,
  kFailedRead,
  kFailedWrite,
  kRefusedMemory,
  kRefusedThread,
  kNoIoUring,
  kNoMbind,
  kFaults
};

struct Odds {
  std::atomic<std::uint64_t> one_in[kFaults];  // 0 is never.
  std::atomic<std::uint64_t> strikes[kFaults];
  std::atomic<std::uint64_t> seed;
};

// Less than this is bookkeeping, and a process that cannot have it is lost in any case.
constexpr std::size_t kLeastRefused = 16 << 10;
constexpr std::size_t kSector = 4096;

Odds* odds = nullptr;
const char* folder = nullptr;  // With a slash at its end.
int unreadable = -1;           // Reading it at offset 0 gives EIO.
int full = -1;                 // Writing it gives ENOSPC.

[[gnu::constructor]] void start() {
  folder = std::getenv("SOAK_FOLDER");
  const int file = open((std::string(folder) + "odds").c_str(), O_RDWR);
  void* shared = mmap(nullptr, sizeof(Odds), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (shared == MAP_FAILED) std::abort();
  close(file);
  unreadable = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
  full = open("/dev/full", O_WRONLY | O_CLOEXEC);
  void* frame = nullptr;
  backtrace(&frame, 1);  // The first call loads the unwinder.
  if (std::getenv("SOAK_CONFINED") != nullptr) {
    for (const int call : {SYS_io_uring_setup, SYS_mbind, SYS_set_mempolicy, SYS_move_pages}) {
      if (!memferry::testing::forbid(call)) std::abort();
    }
  }
  odds = static_cast<Odds*>(shared);
}

std::uint64_t roll(std::uint64_t sides) { return std::mt19937_64(odds->seed++)() % sides; }

bool due(Fault fault) {
  const std::uint64_t one_in = odds == nullptr ? 0 : odds->one_in[fault].load();
  return one_in != 0 && roll(one_in) == 0;
}

bool strikes_file(Fault fault, int descriptor) {
  if (!due(fault)) return false;
  char link[32], path[4096] = {};
  std::snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (readlink(link, path, sizeof path - 1) < 0 || !std::string_view(path).starts_with(folder)) return false;
  ++odds->strikes[fault];
  return true;
}

bool strikes_memferry(Fault fault) {
  if (!due(fault)) return false;
  // This function, the call that it spoils, perhaps one of libstdc++, and their caller.
  void* frames[4];
  for (void* frame : std::span(frames, backtrace(frames, 4))) {
    Dl_info object{};
    if (dladdr(frame, &object) == 0) continue;
    const std::string_view name = basename(object.dli_fname);
    if (name.starts_with("libmemferry") || name.starts_with("_core.")) {
      ++odds->strikes[fault];
      return true;
    }
  }
  return false;
}

// Whole sectors as a rule, which is what a direct transfer gives.
std::size_t perhaps_fewer(Fault fault, int descriptor, std::size_t size) {
  if (size < 2 || !strikes_file(fault, descriptor)) return size;
  const std::size_t fewer = 1 + roll(size - 1);
  return fewer > kSector && roll(4) != 0 ? fewer / kSector * kSector : fewer;
}

int fail(int code) {
  errno = code;
  return -1;
}

void spoil(io_uring_sqe& entry) {
  const bool writes = entry.opcode == IORING_OP_WRITE;
  if (!writes && entry.opcode != IORING_OP_READ) return;
  if (strikes_file(writes ? kFailedWrite : kFailedRead, entry.fd)) {
    entry.fd = writes ? full : unreadable;
    entry.off = 0;
  } else {
    entry.len = static_cast<unsigned>(perhaps_fewer(writes ? kShortWrite : kShortRead, entry.fd, entry.len));
  }
}

}  // namespace

extern "C" {

ssize_t read(int file, void* bytes, size_t size) {
  return strikes_file(kFailedRead, file) ? fail(EIO)
                                         : REAL(read)(file, bytes, perhaps_fewer(kShortRead, file, size));
}

ssize_t pread(int file, void* bytes, size_t size, off_t offset) {
  if (strikes_file(kFailedRead, file)) return fail(EIO);
  return REAL(pread)(file, bytes, perhaps_fewer(kShortRead, file, size), offset);
}

ssize_t readv(int file, const iovec* parts, int count) {
  return count == 1 ? read(file, parts->iov_base, parts->iov_len) : REAL(readv)(file, parts, count);
}

ssize_t write(int file, const void* bytes, size_t size) {
  return strikes_file(kFailedWrite, file) ? fail(ENOSPC)
                                          : REAL(write)(file, bytes, perhaps_fewer(kShortWrite, file, size));
}

ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  if (strikes_file(kFailedWrite, file)) return fail(ENOSPC);
  return REAL(pwrite)(file, bytes, perhaps_fewer(kShortWrite, file, size), offset);
}

int fsync(int file) { return strikes_file(kFailedWrite, file) ? fail(ENOSPC) : REAL(fsync)(file); }

int posix_fallocate(int file, off_t offset, off_t size) {
  return strikes_file(kFailedWrite, file) ? ENOSPC : REAL(posix_fallocate)(file, offset, size);
}

[[gnu::alias("pread")]] ssize_t pread64(int, void*, size_t, off64_t);
[[gnu::alias("pwrite")]] ssize_t pwrite64(int, const void*, size_t, off64_t);

int io_uring_submit_and_wait(io_uring* ring, unsigned least) {
  for (unsigned i = ring->sq.sqe_head; i != ring->sq.sqe_tail; ++i)
    spoil(ring->sq.sqes[i & ring->sq.ring_mask]);
  return REAL(io_uring_submit_and_wait)(ring, least);
}

void* mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) noexcept {
  if (!strikes_memferry(kRefusedMemory)) return REAL(mmap)(address, size, protection, flags, file, offset);
  errno = ENOMEM;
  return MAP_FAILED;
}

int pthread_create(pthread_t* thread, const pthread_attr_t* how, void* (*work)(void*),
                   void* argument) noexcept {
  return strikes_memferry(kRefusedThread) ? EAGAIN : REAL(pthread_create)(thread, how, work, argument);
}

// The kernel refuses these two in a confined process. Here they are only counted.

int io_uring_queue_init(unsigned entries, io_uring* ring, unsigned flags) {
  const int result = REAL(io_uring_queue_init)(entries, ring, flags);
  if (result == -EPERM) ++odds->strikes[kNoIoUring];
  return result;
}

long mbind(void* pages, unsigned long size, int mode, const unsigned long* nodes, unsigned long bits,
           unsigned flags) {
  const long result = REAL(mbind)(pages, size, mode, nodes, bits, flags);
  if (result != 0 && errno == EPERM) ++odds->strikes[kNoMbind];
  return result;
}

}  // extern "C"

void* operator new(std::size_t size) {
  const bool refused = size >= kLeastRefused && strikes_memferry(kRefusedMemory);
  void* memory = refused ? nullptr : std::malloc(std::max<std::size_t>(size, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
