#include "memferry/memory/arena.hpp"

#include <bit>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/memory/where.hpp"
#include "memory/heap.hpp"
#include "topology/text.hpp"

namespace memferry {
namespace {

// Containers expect std::bad_alloc, which has no message of its own.
class ArenaFull : public std::bad_alloc {
 public:
  explicit ArenaFull(const std::string& message) : cause_(ErrorKind::out_of_memory, message) {}
  [[nodiscard]] const char* what() const noexcept override { return cause_.what(); }

 private:
  Error cause_;
};

const Place& memory_node(const Place& place) {
  if (!place.node) {
    throw Error::invalid("an arena needs a memory node, such as dram:0 or fast, and " + place.name +
                         " is not one; take a Buffer there");
  }
  return place;
}

Places nodes_named(std::string_view names) {
  Places places;
  for (const std::string_view name : topology::split(names, ", ")) {
    places.push_back(&memory_node(find_place(name)));
  }
  if (places.empty()) places.push_back(&find_place(names));
  std::ranges::sort(places, {}, &Place::node);
  places.erase(std::unique(places.begin(), places.end()), places.end());
  return places;
}

std::string names_of(const Places& places) {
  std::string names;
  for (const Place* place : places) names += (names.empty() ? "" : ",") + place->name;
  return names;
}

detail::HeapNumber open_heap(std::string_view place, const ArenaOptions& options) {
  const Unplaced unplaced;
  const Places places = nodes_named(place);
  nodes_named(options.spill_to);  // A wrong name is an error even if nothing can spill.
  const bool spills = options.when_full == WhenFull::spill;
  Heap* overflow = nullptr;
  if (spills && options.capacity != ArenaOptions{}.capacity) {
    overflow = &Heap::numbered(Arena::at(options.spill_to, WhenFull::spill).heap());
  }
  return Heap::open(places, {options.capacity, spills, overflow}).number();
}

// A list that only grows needs no lock.
struct SharedArena {
  Places places;
  WhenFull when_full;
  Arena arena{names_of(places), {.when_full = when_full}};
  SharedArena* next = nullptr;
};

std::atomic<SharedArena*> shared_arenas{nullptr};

Arena& shared_arena(std::span<const Place* const> places, WhenFull when_full) {
  std::unique_ptr<SharedArena> fresh;
  for (SharedArena* first = shared_arenas.load();;) {
    for (SharedArena* one = first; one != nullptr; one = one->next) {
      if (one->when_full == when_full && std::ranges::equal(one->places, places)) return one->arena;
    }
    const Unplaced unplaced;
    if (!fresh) fresh.reset(new SharedArena{Places(places.begin(), places.end()), when_full});
    fresh->next = first;
    if (shared_arenas.compare_exchange_strong(first, fresh.get())) return fresh.release()->arena;
  }
}

}  // namespace

Arena::Arena(std::string_view place, const ArenaOptions& options) : heap_(open_heap(place, options)) {}

Arena::~Arena() { Heap::numbered(heap_).close(); }

Arena& Arena::at(const Place& place, WhenFull when_full) {
  const Place* const only = &memory_node(place);
  return shared_arena({&only, 1}, when_full);
}

Arena& Arena::at(std::string_view place, WhenFull when_full) {
  if (place.find(',') == place.npos) return at(find_place(place), when_full);
  const Unplaced unplaced;
  return shared_arena(nodes_named(place), when_full);
}

void* Arena::allocate_slowly(std::size_t size, std::size_t alignment) {
  Heap& heap = Heap::numbered(heap_);
  const bool valid = std::has_single_bit(alignment) && alignment <= detail::kLargestAlignment;
  if (void* block = valid ? heap.allocate({.size = size, .alignment = alignment, .sized = true}) : nullptr) {
    return block;
  }
  const Unplaced unplaced;
  if (!valid)
    throw Error::invalid("an alignment is a power of two up to 16 MiB, not " + std::to_string(alignment));
  const std::uint64_t used = heap.stats().used;
  const bool limited = heap.capacity() != ArenaOptions{}.capacity;
  throw ArenaFull("no room for " + format_size(size) + " in the arena at " + names_of(heap.places()) +
                  ", which holds " + format_size(used) +
                  (limited ? " of its capacity of " + format_size(heap.capacity()) : "") +
                  "; free some, or let it spill");
}

void* Arena::do_allocate(std::size_t size, std::size_t alignment) { return allocate(size, alignment); }

void Arena::do_deallocate(void* block, std::size_t size, std::size_t) { deallocate(block, size); }

std::vector<const Place*> Arena::places() const { return Heap::numbered(heap_).places(); }

ArenaStats Arena::stats() const { return Heap::numbered(heap_).stats(); }

std::vector<std::span<std::byte>> Arena::ranges() const {
  return Heap::numbered(heap_).pages().used_ranges();
}

void Arena::rebind(const Place& place) {
  for (const SharedArena* one = shared_arenas.load(); one != nullptr; one = one->next) {
    if (&one->arena == this) {
      throw Error::invalid("the arena at " + names_of(one->places) +
                           " is shared by the whole process and stays there; make an Arena of your own");
    }
  }
  Heap::numbered(heap_).rebind({&memory_node(place)});
}

void Arena::trim() noexcept { Heap::numbered(heap_).trim(); }

std::map<std::string, std::uint64_t> where(const Arena& arena) {
  std::map<std::string, std::uint64_t> total;
  for (const auto range : arena.ranges()) {
    for (const auto& [place, bytes] : where(range)) total[place] += bytes;
  }
  return total;
}

}  // namespace memferry
