#include "memory/pmem/media.hpp"

#include <libpmem2.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "base/fork_gate.hpp"
#include "memferry/base/error.hpp"
#include "memory/pages.hpp"
#include "memory/pmem/store.hpp"

namespace memferry {

std::atomic<std::uint32_t*> detail::PersistentCounts::table{nullptr};

namespace pmem {
namespace {

using Counts = detail::PersistentCounts;

// Its lock also covers libpmem2's own list of mappings, which a fork would otherwise find locked.
struct Registry {
  std::mutex mutex;
  std::map<const void*, Mapped> by_start;
};

Registry& registry() {
  static auto* const shared = [] {
    lock_across_fork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     [] { registry().mutex.unlock(); });
    return new Registry;
  }();
  return *shared;
}

void count_granules(std::span<const std::byte> bytes, int change) {
  const auto start = reinterpret_cast<std::uintptr_t>(bytes.data());
  for (auto at = start / Counts::kGranule; at * Counts::kGranule < start + bytes.size(); ++at) {
    std::atomic_ref(Counts::table.load()[at % Counts::kSize]) += static_cast<std::uint32_t>(change);
  }
}

void require_success(int result, const Place& place) {
  if (result == 0) return;
  // A result is one of libpmem2's own codes, or else minus an errno value.
  throw Error(result == -ENOMEM ? ErrorKind::out_of_memory : ErrorKind::io,
              "cannot map " + place.name + ": " + pmem2_errormsg(), result > PMEM2_E_UNKNOWN ? -result : 0);
}

template <class T, int (*kDelete)(T**)>
struct Owned {
  Owned() = default;
  Owned(const Owned&) = delete;
  // pmem2_map_delete crashes on null, which is what a refused mapping leaves.
  ~Owned() {
    if (pointer != nullptr) kDelete(&pointer);
  }
  T* pointer = nullptr;
};

static_assert(static_cast<int>(Granularity::byte) == PMEM2_GRANULARITY_BYTE &&
              static_cast<int>(Granularity::cache_line) == PMEM2_GRANULARITY_CACHE_LINE &&
              static_cast<int>(Granularity::page) == PMEM2_GRANULARITY_PAGE);

struct Source : Owned<pmem2_source, pmem2_source_delete> {
  Source(int descriptor, const Place& place) {
    require_success(pmem2_source_from_fd(&pointer, descriptor), place);
    require_success(pmem2_source_alignment(pointer, &alignment), place);
    require_success(pmem2_source_size(pointer, &size), place);
  }
  std::size_t alignment = 0, size = 0;
};

// What libpmem2 makes of the start of a file or a device. Its own mapping goes at once: in version 1.12
// each holds a pthread key, and a process has only 1,024.
Geometry ask_libpmem2(const Source& source, const Place& place) {
  Owned<pmem2_config, pmem2_config_delete> config;
  require_success(pmem2_config_new(&config.pointer), place);
  pmem2_config_set_length(config.pointer, source.alignment);
  pmem2_config_set_required_store_granularity(config.pointer, PMEM2_GRANULARITY_PAGE);
  const std::lock_guard lock(registry().mutex);
  Owned<pmem2_map, pmem2_map_delete> map;
  require_success(pmem2_map_new(&map.pointer, config.pointer, source.pointer), place);
  return {source.size,
          source.alignment,
          static_cast<Granularity>(pmem2_map_get_store_granularity(map.pointer)),
          {pmem2_get_flush_fn(map.pointer), pmem2_get_drain_fn(map.pointer)}};
}

bool grants_map_sync(int descriptor, std::size_t length, const Place& place) {
  void* address =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED_VALIDATE | MAP_SYNC, descriptor, 0);
  if (address == MAP_FAILED && errno != EOPNOTSUPP) throw Error::system(errno, "cannot map " + place.name);
  if (address != MAP_FAILED) munmap(address, length);
  return address != MAP_FAILED;
}

// Keeps pages in the registry while it lives.
class Mapping {
 public:
  Mapping(const Mapped& made, std::shared_ptr<void> pages) : bytes_(made.bytes), pages_(std::move(pages)) {
    const std::lock_guard lock(registry().mutex);
    if (Counts::table.load() == nullptr) {
      auto* zeros = static_cast<std::uint32_t*>(std::calloc(Counts::kSize, sizeof(std::uint32_t)));
      if (zeros == nullptr) throw Error::system(ENOMEM, "cannot map " + made.place->name);
      Counts::table = zeros;
    }
    registry().by_start[bytes_.data()] = made;
    count_granules(bytes_, 1);
  }

  Mapping(const Mapping&) = delete;

  ~Mapping() {
    const std::lock_guard lock(registry().mutex);
    count_granules(bytes_, -1);
    registry().by_start.erase(bytes_.data());
  }

 private:
  std::span<std::byte> bytes_;
  std::shared_ptr<void> pages_;
};

// As libpmem2 does, so that its verdict holds: with MAP_SYNC wherever the kernel grants that.
void* map_shared(int descriptor, std::uint64_t start, std::uint64_t length) {
  const auto map = [&](int flags) {
    return mmap(nullptr, length, PROT_READ | PROT_WRITE, flags, descriptor, static_cast<off_t>(start));
  };
  void* address = map(MAP_SHARED_VALIDATE | MAP_SYNC);
  return address == MAP_FAILED && errno == EOPNOTSUPP ? map(MAP_SHARED) : address;
}

bool holds(const Mapped& mapped, const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(mapped.bytes.data()) <
         mapped.bytes.size();
}

}  // namespace

std::optional<Mapped> mapping_at(const void* address) {
  if (!detail::may_be_persistent(address)) return std::nullopt;
  const std::lock_guard lock(registry().mutex);
  const auto after = registry().by_start.upper_bound(address);
  if (after == registry().by_start.begin() || !holds(std::prev(after)->second, address)) return std::nullopt;
  return std::prev(after)->second;
}

Buffer map_file(int descriptor, const Place& place, std::uint64_t size) {
  return map_extent(descriptor, place, geometry_of(descriptor, place), {0, size}, {});
}

Geometry geometry_of(int descriptor, const Place& place) {
  const Source source(descriptor, place);
  if (grants_map_sync(descriptor, source.alignment, place)) return ask_libpmem2(source, place);
  // libpmem2 tries MAP_SYNC over a reservation, and then maps there without it. But a disk's file refuses
  // only once the reservation is unmapped, so the second try could replace another thread's new memory.
  // A memfd earns the same verdict, and refuses before anything is unmapped.
  const Descriptor stand_in(memfd_create("memferry", MFD_CLOEXEC));
  if (stand_in.get() < 0 || ftruncate(stand_in.get(), static_cast<off_t>(page_size())) != 0)
    throw Error::system(errno, "cannot map " + place.name);
  const Geometry verdict = ask_libpmem2(Source(stand_in.get(), place), place);
  return {source.size, source.alignment, verdict.granularity, verdict.calls};
}

Buffer map_extent(int descriptor, const Place& place, const Geometry& geometry, Extent extent,
                  std::function<void()> unmapped) {
  const std::uint64_t start = round_down(extent.offset, geometry.alignment);
  const std::uint64_t length =
      round_up(std::max(extent.end(), extent.offset + 1), geometry.alignment) - start;
  void* address = map_shared(descriptor, start, length);
  if (address == MAP_FAILED) throw Error::system(errno, "cannot map " + place.name);
  std::shared_ptr<void> pages(address, [length, unmapped = std::move(unmapped)](void* mapped) {
    munmap(mapped, length);
    if (unmapped) unmapped();
  });
  const Mapped made{{static_cast<std::byte*>(address), length}, &place, geometry.granularity, geometry.calls};
  std::byte* data = made.bytes.data() + (extent.offset - start);
  return {Region{&place, data, 0, extent.size, true, std::make_shared<Mapping>(made, std::move(pages))},
          data};
}

void Flusher::add(std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  if (!mapped_ || !holds(*mapped_, bytes.data())) {
    finish();
    mapped_ = mapping_at(bytes.data());
  }
  if (!mapped_) return;
  // msync passes over clean pages, and each call waits for the disk.
  constexpr std::ptrdiff_t kLine = 64;
  const std::byte *low = bytes.data(), *high = low + bytes.size();
  const bool joins = low_ != nullptr && (mapped_->granularity != Granularity::cache_line ||
                                         (low - high_ < kLine && low_ - high < kLine));
  if (!joins) flush_pending();
  low_ = joins ? std::min(low_, low) : low;
  high_ = joins ? std::max(high_, high) : high;
}

void Flusher::flush_pending() {
  if (low_ == nullptr || !mapped_) return;
  const std::span bytes(std::exchange(low_, nullptr), high_);
  if (mapped_->granularity != Granularity::page) {
    return mapped_->calls.flush(bytes.data(), bytes.size());
  }
  // libpmem2 makes this same call, but aborts the process if it fails.
  const auto pages = pages_around(bytes);
  while (msync(pages.data(), pages.size(), MS_SYNC) != 0) {
    if (errno != EINTR) throw Error::system(errno, "cannot make bytes durable at " + mapped_->place->name);
  }
}

void Flusher::finish() {
  flush_pending();
  if (mapped_) mapped_->calls.drain();
  mapped_.reset();
}

}  // namespace pmem

void persist(std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  const auto mapped = pmem::mapping_at(bytes.data());
  if (!mapped || !pmem::holds(*mapped, &bytes.back())) {
    throw Error::invalid(
        "these bytes are not all in one buffer of persistent memory, so they cannot be made durable; "
        "take them from a PersistentStore or from a place such as pmem:/mnt/pmem");
  }
  pmem::Flusher flusher;
  flusher.add(bytes);
  flusher.finish();
}

}  // namespace memferry
