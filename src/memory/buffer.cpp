#include "memferry/memory/buffer.hpp"

#include <bit>
#include <cerrno>

#include "memferry/base/error.hpp"
#include "memferry/topology/machine.hpp"
#include "memory/address_book.hpp"
#include "memory/pages.hpp"
#include "memory/pmem/store.hpp"
#include "memory/pool.hpp"
#include "memory/relocation.hpp"
#include "memory/scratch_files.hpp"

namespace memferry {
namespace {

// A list that only grows needs no lock, so a forked child inherits it whole.
struct Registration {
  std::string kind;
  std::unique_ptr<PlaceKind> handler;
  Registration* next = nullptr;
};

std::atomic<Registration*>& registrations() {
  static std::atomic<Registration*> newest{
      new Registration{"file", make_scratch_files(), new Registration{"pmem", pmem::make_place_kind()}}};
  return newest;
}

PlaceKind* handler_of(std::string_view kind) {
  for (const Registration* entry = registrations().load(); entry != nullptr; entry = entry->next) {
    if (entry->kind == kind) return entry->handler.get();
  }
  return nullptr;
}

struct PooledPages {
  PooledPages(const Place& at, std::size_t size)
      : block(PagePool::shared().take(at, size)), whereabouts{&at} {}
  PooledPages(const PooledPages&) = delete;
  ~PooledPages() { PagePool::shared().give_back(block, !whereabouts.migrated); }

  PagePool::Block block;
  Whereabouts whereabouts;
};

// Returns false if there is no room.
bool touch(std::span<std::byte> pages) {
  const int code = populate_for_writing(pages);
  for (std::size_t at = 0; code == EINVAL && at < pages.size(); at += page_size()) pages[at] = {};
  return code == 0 || code == EINVAL;
}

// The kernel takes pages from another node rather than free the caches of the preferred one.
bool gather(std::span<std::byte> pages, const Place& place) {
  if (!place.node || only_node() != nullptr || why_no_page_moves()) return true;
  Relocation relocation(place);
  (void)relocation.move({pages}, nodes_of_pages({pages}, false));
  return !relocation.full();
}

void prefault(PooledPages& owner, const Place& place) {
  // In steps, so that a full node is noticed before the others are.
  constexpr std::size_t kStep = 16 * MiB;
  const std::span pages = owner.block.pages;
  for (std::size_t at = 0; at < pages.size(); at += kStep) {
    const std::span part = pages.subspan(at, std::min(kStep, pages.size() - at));
    if (touch(part) && gather(part, place)) continue;
    owner.whereabouts.migrated = true;
    throw Error(ErrorKind::out_of_memory,
                "cannot take " + format_size(pages.size()) + " of " + place.name + ", which is full", ENOMEM);
  }
}

}  // namespace

const Place& find_place(std::string_view name) {
  const std::string_view kind = name.substr(0, name.find(':'));
  if (PlaceKind* handler = handler_of(kind)) {
    return handler->find(name.substr(std::min(kind.size() + 1, name.size())));
  }
  return Machine::current().find(name);
}

void register_place_kind(const std::string& kind, std::unique_ptr<PlaceKind> handler) {
  if (handler_of(kind) != nullptr)
    throw Error::invalid("the kind of place '" + kind + "' is already registered");
  auto* entry = new Registration{kind, std::move(handler), registrations().load()};
  while (!registrations().compare_exchange_weak(entry->next, entry)) {
  }
}

Buffer::Buffer(std::string_view place, std::uint64_t size, BufferOptions options)
    : Buffer(find_place(place), size, options) {}

Buffer::Buffer(const Place& place, std::uint64_t size, BufferOptions options) {
  region_.place = &place;
  if (size == 0) return;
  const bool pmem_node = place.node && place.kind == "pmem";
  PlaceKind* handler = pmem_node ? nullptr : handler_of(place.kind);
  const std::uint64_t capacity = &place == &host_place() ? Machine::current().memory() : place.capacity;
  if (size > (handler != nullptr ? handler->largest_buffer(place) : capacity)) {
    throw Error(ErrorKind::out_of_memory, "cannot take " + format_size(size) + " of " + place.name +
                                              ", which holds " + format_size(capacity));
  }
  if (handler != nullptr) {
    *this = handler->allocate(place, size, options);
  } else {
    auto owner = std::make_shared<PooledPages>(place, footprint(size));
    if (options.prefault && !owner->block.faulted) prefault(*owner, place);
    owner->block.faulted |= options.prefault;
    data_ = owner->block.pages.data();
    whereabouts_ = &owner->whereabouts;
    region_ = {&place, data_, 0, size, true, std::move(owner)};
  }
  if (data_ != nullptr) AddressBook::shared().add(data_, region_, whereabouts_);
}

const Place& Buffer::place() const noexcept {
  return whereabouts_ != nullptr && region_.owner ? *whereabouts_->place : *region_.place;
}

std::optional<Region> Buffer::region_of(std::span<const std::byte> bytes) {
  return AddressBook::shared().find(bytes);
}

std::uint64_t Buffer::footprint(std::uint64_t size) noexcept {
  // Eight sizes to each doubling let buffers of nearly the same size reuse each other's pages.
  return round_up(size, std::clamp<std::uint64_t>(std::bit_floor(size) / 8, page_size(), kHugePage));
}

std::span<std::byte> Buffer::span() const {
  if (data_ == nullptr && size() != 0) {
    throw Error::invalid("the CPU cannot see memory at " + place().name + "; copy it to a host place first");
  }
  return {data_, size()};
}

}  // namespace memferry
