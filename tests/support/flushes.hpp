// Hears each flush of persistent memory, by standing between the library and libpmem2 or msync.
// A test program includes this in one file only.
#pragma once

#include <dlfcn.h>
#include <libpmem2.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <atomic>
#include <functional>
#include <utility>

#include "support/support.hpp"

namespace memferry::testing {

/// While it lives, folders on a disk serve as persistent memory with that granularity.
class PretendGranularity {
 public:
  explicit PretendGranularity(const char* granularity) {
    setenv("MEMFERRY_PMEM_ON_DISK", "1", 1);
    setenv("PMEM2_FORCE_GRANULARITY", granularity, 1);
  }
  PretendGranularity(const PretendGranularity&) = delete;
  ~PretendGranularity() {
    unsetenv("MEMFERRY_PMEM_ON_DISK");
    unsetenv("PMEM2_FORCE_GRANULARITY");
  }
};

/// While it lives, `hear` is called on the flushing thread with each range that becomes durable: at the
/// fence that follows a flush, or in msync. It returns an errno value for msync to fail with, or 0.
class OnFlush {
 public:
  using Hear = std::function<int(std::span<const std::byte>)>;

  explicit OnFlush(Hear hear) : hear_(std::move(hear)) { current = this; }
  OnFlush(const OnFlush&) = delete;
  ~OnFlush() { current = nullptr; }

  static int report(std::span<const std::byte> bytes) {
    const OnFlush* listener = current;
    return listener != nullptr ? listener->hear_(bytes) : 0;
  }

  static inline thread_local std::vector<std::span<const std::byte>> unfenced;
  static inline std::atomic<pmem2_flush_fn> real_flush;

 private:
  static inline std::atomic<const OnFlush*> current;
  Hear hear_;
};

}  // namespace memferry::testing

extern "C" int msync(void* address, std::size_t size, int flags) {
  using memferry::testing::OnFlush;
  errno = flags == MS_SYNC ? OnFlush::report({static_cast<const std::byte*>(address), size}) : 0;
  return errno != 0 ? -1 : static_cast<int>(syscall(SYS_msync, address, size, flags));
}

extern "C" pmem2_flush_fn pmem2_get_flush_fn(pmem2_map* map) {
  using memferry::testing::OnFlush;
  OnFlush::real_flush = reinterpret_cast<decltype(&pmem2_get_flush_fn)>(dlsym(RTLD_NEXT, __func__))(map);
  return [](const void* address, std::size_t size) {
    OnFlush::real_flush.load()(address, size);
    OnFlush::unfenced.emplace_back(static_cast<const std::byte*>(address), size);
  };
}

extern "C" pmem2_drain_fn pmem2_get_drain_fn(pmem2_map* /*map*/) {
  using memferry::testing::OnFlush;
  return [] {
    for (const std::span bytes : std::exchange(OnFlush::unfenced, {})) OnFlush::report(bytes);
  };
}
