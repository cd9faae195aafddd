/// Persistent memory. docs/pmem.md is the manual.
///
/// "pmem:/mnt/pmem" names a folder on a DAX file system, and "pmem:/dev/dax0.0" a device. A Buffer there is
/// gone once it is dropped; a PersistentStore keeps buffers by name.
///
///     PersistentStore store("pmem:/mnt/pmem");
///     const Buffer log = store.create("log", 1 << 30);
///     copy(log.span().first(record.size()), record).wait();   // durable from here on
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <vector>

#include "memferry/memory/buffer.hpp"

namespace memferry {

/// What must be written back for a store to survive a loss of power.
enum class Granularity {
  byte,        ///< Nothing: the platform saves the CPU's caches.
  cache_line,  ///< Its cache line.
  page,        ///< Its page, by a system call.
};

/// Returns once the program's own stores to `bytes` are durable. A copy's ticket does this by itself.
/// Throws unless they are all part of one buffer in persistent memory.
void persist(std::span<const std::byte> bytes);

/// The names of this machine's DAX mounts and persistent DAX devices. find_place() may still refuse one.
[[nodiscard]] std::vector<std::string> persistent_places();

class NamedBuffer : public Buffer {
 public:
  NamedBuffer(Buffer buffer, std::string note) : Buffer(std::move(buffer)), note_(std::move(note)) {}

  /// CreateOptions::note.
  [[nodiscard]] const std::string& note() const noexcept { return note_; }

 private:
  std::string note_;
};

struct CreateOptions {
  /// Writes the first contents over the zeros. They are durable before the name exists.
  /// If it throws, nothing is created.
  std::function<void(const Buffer&)> init;

  /// Up to 3000 bytes that are kept with the buffer, such as what its items are.
  std::string note;
};

namespace pmem {
class Store;
}

/// The named buffers of one place. A name is 1 to 200 bytes, with no '/' and no zero byte.
/// Any thread of any process may call any member.
class PersistentStore {
 public:
  /// Throws ErrorKind::unavailable unless `place` is a card, or a folder or device of persistent memory.
  explicit PersistentStore(std::string_view place);

  [[nodiscard]] const Place& place() const noexcept;
  [[nodiscard]] Granularity granularity() const noexcept;

  /// A buffer of zeros. After a crash it exists whole or not at all.
  /// Throws ErrorKind::io with EEXIST if the name is taken, and ErrorKind::out_of_memory if there is no room.
  NamedBuffer create(std::string_view name, std::uint64_t size, const CreateOptions& options = {}) const;

  /// Maps the buffer, at a new address each time. Throws ErrorKind::io with ENOENT if there is none.
  [[nodiscard]] NamedBuffer open(std::string_view name) const;

  /// The size of each buffer.
  [[nodiscard]] std::map<std::string, std::uint64_t> list() const;

  /// Frees the name at once, and the bytes when no process has them open. Throws as open() does.
  void remove(std::string_view name) const;

 private:
  const pmem::Store* store_;
};

namespace detail {

/// How many persistent mappings reach into each 2 MiB of addresses, modulo 2 TiB. Null before the first.
struct PersistentCounts {
  static constexpr std::uintptr_t kGranule = 1 << 21, kSize = 1 << 20;
  static std::atomic<std::uint32_t*> table;
};

/// False for nearly all other memory, at the cost of a load or two.
[[nodiscard]] inline bool may_be_persistent(const void* address) noexcept {
  std::uint32_t* table = PersistentCounts::table.load(std::memory_order_acquire);
  if (table == nullptr) [[likely]] {
    return false;
  }
  const std::uintptr_t granule = reinterpret_cast<std::uintptr_t>(address) / PersistentCounts::kGranule;
  return std::atomic_ref(table[granule % PersistentCounts::kSize]).load(std::memory_order_relaxed) != 0;
}

}  // namespace detail
}  // namespace memferry
