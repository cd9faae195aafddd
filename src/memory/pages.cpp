#include "memory/pages.hpp"

#include <fcntl.h>
#include <numaif.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <vector>

#include "memferry/base/error.hpp"
#include "memferry/memory/place_guard.hpp"
#include "memferry/memory/where.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry {
namespace {

// Never a strict binding: touching a page of a full bound node wakes the OOM killer.
struct NodePolicy {
  static constexpr unsigned kBits = 8 * sizeof(unsigned long);

  explicit NodePolicy(std::span<const Place* const> places)
      : mode(places.size() > 1 ? MPOL_INTERLEAVE : MPOL_PREFERRED), mask(*places.back()->node / kBits + 2) {
    for (const Place* place : places) mask[*place->node / kBits] |= 1UL << (*place->node % kBits);
  }
  [[nodiscard]] unsigned long bits() const { return mask.size() * kBits; }

  int mode;
  std::vector<unsigned long> mask;
};

int populate(std::span<const std::byte> bytes, int advice) noexcept {
  const auto pages = pages_around(bytes);
  while (madvise(pages.data(), pages.size(), advice) != 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

}  // namespace

const Place* only_node() {
  const auto places = Machine::current().places();
  return places.size() == 1 ? places.data() : nullptr;
}

int prefer_places(std::span<std::byte> pages, std::span<const Place* const> places) {
  if (only_node() != nullptr) return 0;
  const NodePolicy policy(places);
  return mbind(pages.data(), pages.size(), policy.mode, policy.mask.data(), policy.bits(), 0) == 0 ? 0
                                                                                                   : errno;
}

int prefer_place(std::span<std::byte> pages, const Place& place) {
  return place.node ? prefer_places(pages, std::array{&place}) : 0;
}

bool first_touch_serves(std::span<const Place* const> places) {
  return places.size() == 1 && places[0] == &Machine::current().find("local");
}

void detail::prefer_for_thread(const std::vector<const Place*>& places) {
  const NodePolicy policy(places);
  if (only_node() != nullptr || set_mempolicy(policy.mode, policy.mask.data(), policy.bits()) == 0) return;
  const int code = errno;
  if (!first_touch_serves(places)) throw Error::system(code, "cannot prefer " + places.front()->name);
}

std::span<std::byte> map_aligned(std::size_t size, int protection, int flags,
                                 std::size_t alignment) noexcept {
  // mmap takes no alignment, so map more and trim.
  const std::size_t slack = size >= alignment ? alignment : 0;
  void* mapped = mmap(nullptr, size + slack, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  if (mapped == MAP_FAILED) return {};
  const std::span pages(static_cast<std::byte*>(mapped), size + slack);
  const std::size_t head = slack == 0 ? 0 : -reinterpret_cast<std::uintptr_t>(mapped) % alignment;
  unmap_pages(pages.first(head));
  unmap_pages(pages.subspan(head + size));
  return pages.subspan(head, size);
}

std::span<std::byte> map_pages(const Place& place, std::size_t size) {
  const std::span pages = map_aligned(size, PROT_READ | PROT_WRITE, 0);
  if (pages.empty()) throw Error::system(errno, "cannot take " + format_size(size) + " of " + place.name);
  if (size >= kHugePage) madvise(pages.data(), size, MADV_HUGEPAGE);
  if (prefer_place(pages, place) != 0 && !first_touch_serves(std::array{&place})) {
    unmap_pages(pages);
    throw Error(ErrorKind::unavailable,
                "cannot allocate at " + place.name + ": " + why_no_placement().value_or("mbind failed"));
  }
  return pages;
}

void unmap_pages(std::span<const std::byte> pages) noexcept {
  if (!pages.empty()) munmap(const_cast<std::byte*>(pages.data()), pages.size());
}

std::span<std::byte> pages_around(std::span<const std::byte> bytes, std::size_t page) noexcept {
  const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  const std::uintptr_t first = round_down(address, page);
  return {reinterpret_cast<std::byte*>(first), round_up(address + bytes.size(), page) - first};
}

int populate_for_writing(std::span<const std::byte> bytes) noexcept {
  return populate(bytes, MADV_POPULATE_WRITE);
}

int populate_for_reading(std::span<const std::byte> bytes) noexcept {
  return populate(bytes, MADV_POPULATE_READ);
}

bool page_in_memory(const std::byte* address) noexcept {
  unsigned char state = 0;
  return mincore(pages_around({address, 1}).data(), 1, &state) == 0 && (state & 1) != 0;
}

bool all_pages(std::span<const std::byte> bytes, bool (*holds)(std::uint64_t state)) {
  const auto pages = pages_around(bytes);
  const std::size_t count = pages.size() / page_size();
  const std::size_t first = reinterpret_cast<std::uintptr_t>(pages.data()) / page_size();
  const int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (pagemap < 0) return false;
  std::array<std::uint64_t, 2048> entries{};
  bool all = true;
  for (std::size_t done = 0; all && done < count; done += entries.size()) {
    const auto part = std::span(entries).first(std::min(entries.size(), count - done));
    const auto position = static_cast<off_t>((first + done) * sizeof(std::uint64_t));
    all =
        pread(pagemap, part.data(), part.size_bytes(), position) == static_cast<ssize_t>(part.size_bytes()) &&
        std::ranges::all_of(part, holds);
  }
  close(pagemap);
  return all;
}

}  // namespace memferry
