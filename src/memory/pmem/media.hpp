// The one home of libpmem2: mappings, which of them holds an address, and their flushes.
#pragma once

#include <optional>
#include <span>

#include "memferry/memory/persistent.hpp"

namespace memferry::pmem {

/// libpmem2's calls for one granularity. They outlive the mapping that they came from.
struct FlushCalls {
  void (*flush)(const void* address, std::size_t size) = nullptr;
  void (*drain)() = nullptr;
};

/// A live mapping.
struct Mapped {
  std::span<std::byte> bytes;
  const Place* place;
  Granularity granularity;
  FlushCalls calls;
};

/// The mapping that holds `address`. For most other addresses it takes no lock.
[[nodiscard]] std::optional<Mapped> mapping_at(const void* address);

/// The first `size` bytes of a file, which has whole pages for them. The descriptor may be closed afterwards.
[[nodiscard]] Buffer map_file(int descriptor, const Place& place, std::uint64_t size);

/// What libpmem2 says of a device. To ask takes milliseconds, since it walks over all the machine's modules.
struct Geometry {
  std::uint64_t size = 0;
  std::uint64_t alignment = 0;
  Granularity granularity = Granularity::page;
  FlushCalls calls;
};

[[nodiscard]] Geometry geometry_of(int descriptor, const Place& place);

/// Maps `extent`, and around it what the alignment needs. The descriptor may be closed afterwards; its
/// locks last as long as the mapping. `unmapped` is called when that has gone.
[[nodiscard]] Buffer map_extent(int descriptor, const Place& place, const Geometry& geometry, Extent extent,
                                std::function<void()> unmapped = {});

/// Makes ranges durable, joining those that are near each other. It passes over ordinary memory.
class Flusher {
 public:
  /// Requires that `bytes` lie in one mapping or in none.
  void add(std::span<const std::byte> bytes);

  /// Returns once all that was added is durable. Either member throws if a disk fails.
  void finish();

 private:
  void flush_pending();

  std::optional<Mapped> mapped_;
  const std::byte *low_ = nullptr, *high_ = nullptr;  // Added, and not yet flushed.
};

}  // namespace memferry::pmem
