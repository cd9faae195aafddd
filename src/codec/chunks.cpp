#include "codec/chunks.hpp"

#include <xxhash.h>
#if defined(__x86_64__)
#include <xxh_x86dispatch.h>
#endif

#include <atomic>
#include <cerrno>
#include <mutex>

namespace memferry {

bool Packing::matches(std::span<const std::byte> stored) const noexcept {
  return stored.size() == stored_size && framing::checksum_of(method, stored) == checksum;
}

namespace framing {

std::uint64_t hash(Bytes bytes) noexcept { return XXH3_64bits(bytes.data(), bytes.size()); }

std::uint64_t checksum_of(Method method, Bytes stored) noexcept {
  if (method != Method::ibm842) return hash(stored);
  const std::size_t size = stored.size();
  return (size >= 8 ? word_at(stored, size - 8) : 0) ^ (size >= 16 ? word_at(stored, size - 16) : 0);
}

bool is_possible(const Packing& packing) noexcept {
  if (packing.stored_size == 0 || packing.plain_size > kMaxChunkSize || packing.shuffle == 1) return false;
  if (packing.method == Method::raw) return packing.stored_size == packing.plain_size && packing.shuffle == 0;
  if (packing.method == Method::ibm842 && packing.stored_size % 8 != 0) return false;
  return packing.method <= Method::zstd && packing.stored_size < packing.plain_size;
}

Error damaged(std::string_view name, const std::string& fault) {
  return {ErrorKind::io, std::string(name) + " is damaged: " + fault + "; get another copy of it", EBADMSG};
}

ThreadScratch& thread_scratch() {
  // Behind a pointer, since a library that is loaded late has little room for thread-local data.
  thread_local const auto scratch = std::make_unique<ThreadScratch>();
  return *scratch;
}

void for_each_index(const Parallel& parallel, std::size_t count,
                    const std::function<void(std::size_t)>& work) {
  if (parallel.threads <= 1 || count <= 1 || !parallel.run) {
    for (std::size_t index = 0; index < count; ++index) work(index);
    return;
  }
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  std::size_t failed = count;
  std::exception_ptr error;
  parallel.run(static_cast<unsigned>(std::min<std::size_t>(parallel.threads, count)), [&] {
    for (std::size_t index = next++; index < count; index = next++) {
      try {
        work(index);
      } catch (...) {
        next = count;
        const std::lock_guard lock(mutex);
        if (index < failed) error = std::current_exception();
        failed = std::min(failed, index);
      }
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace framing
}  // namespace memferry
