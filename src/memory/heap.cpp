#include "memory/heap.hpp"

#include <mimalloc.h>
#include <pthread.h>

#include <cerrno>
#include <cstring>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "memferry/topology/machine.hpp"
#include "memory/mimalloc_calls.hpp"
#include "memory/shares.hpp"

namespace memferry {
namespace {

using detail::BlockRequest;
using detail::HeapNumber;

// mimalloc gives each larger block a segment, and gives that to the system when it is freed.
constexpr std::size_t kLargestPooledBlock = 16 * MiB;

constexpr std::uint64_t kMostSpare = 256 * MiB;

// How long mimalloc keeps smaller free pages.
constexpr std::chrono::milliseconds kPagesLinger{25};

std::array<Heap*, detail::kHeaps + 1> numbered_heaps{};  // Written under HeapLock, before a number is known.

void raise_to(std::atomic<std::uint64_t>& most, std::uint64_t value) noexcept {
  std::uint64_t seen = most.load(std::memory_order_relaxed);
  while (seen < value && !most.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

// Fresh pages need no writing, and stay untaken until they are used.
void zero_fresh_block(std::span<std::byte> block) noexcept {
  const auto dropped = drop_pages_within(block);
  std::fill(block.begin(), block.begin() + (dropped.data() - block.data()), std::byte{});
  std::fill(dropped.data() + dropped.size(), block.data() + block.size(), std::byte{});
}

}  // namespace

Heap::Heap(HeapNumber number) : number_(number) {
  spares_.reserve(kMostSpare / kLargestPooledBlock + 1);
  const auto range = pages_.range();
  if (!mi_manage_os_memory_ex(range.data(), range.size(), /*is_committed=*/false, /*is_large=*/false,
                              /*is_zero=*/true, /*numa_node=*/-1, /*exclusive=*/true, &allocator_arena_)) {
    throw Error(ErrorKind::out_of_memory, "mimalloc has no room for another arena; destroy one or share it");
  }
  const auto first = reinterpret_cast<std::uintptr_t>(range.data()) >> detail::kHeapGranuleBits;
  for (std::size_t i = 0; i < range.size() >> detail::kHeapGranuleBits; ++i) {
    detail::heap_by_granule.at(first + i).store(number, std::memory_order_relaxed);
  }
}

Heap& Heap::numbered(HeapNumber number) noexcept { return *numbered_heaps[number]; }

Heap& Heap::claim() {
  const HeapLock lock;
  HeapNumber number = 1;
  for (; number <= detail::kHeaps && numbered_heaps[number] != nullptr; ++number) {
    if (!numbered(number).open_ && numbered(number).used(lock) == 0) break;
  }
  if (number > detail::kHeaps) {
    throw Error(ErrorKind::out_of_memory,
                "a process has at most 64 arenas, counting destroyed ones with live blocks; share one");
  }
  if (numbered_heaps[number] == nullptr) numbered_heaps[number] = new Heap(number);
  cancel_credit(number, lock);
  Heap& heap = numbered(number);
  heap.drawn_ = heap.peak_ = heap.spilled_ = heap.refused_ = heap.recent_peak_ = 0;
  heap.open_ = true;
  return heap;
}

Heap& Heap::open(const Places& places, Terms terms) {
  const std::uint64_t threads = Machine::current().threads();
  Heap& heap = claim();
  try {
    const Places before = heap.places();
    heap.rebind(places);
    // Threads may still hold free pages from its last use.
    if (!before.empty() && before != places) heap.pages_.gather(places);
  } catch (...) {
    heap.close();
    throw;
  }
  const HeapLock lock;
  heap.terms_ = terms;
  heap.most_credit_ = std::min<std::uint64_t>(4 * MiB, terms.capacity / 8 / threads);
  heap.loan_ = std::min<std::size_t>(256 * KiB, heap.most_credit_ / 2);
  heap.most_spare_ = std::min({kMostSpare, terms.capacity / 4, places.front()->capacity / 8});
  return heap;
}

void Heap::close() noexcept {
  {
    const HeapLock lock;
    most_spare_ = 0;
  }
  trim();
  const HeapLock lock;
  open_ = false;
}

detail::Share* Heap::share_with_pages() noexcept {
  detail::Share* share = own_share(number_);
  if (share == nullptr) return nullptr;
  if (share->pages == nullptr) share->pages = allocator_call<mi_heap_new_in_arena>(allocator_arena_);
  return share->pages != nullptr ? share : nullptr;
}

void* Heap::allocate(BlockRequest request) noexcept {
  request.size = std::max(request.size, detail::kPlainAlignment);
  void* block = nullptr;
  Refusal refusal = Refusal::memory;
  if (detail::Share* share = share_with_pages()) {
    refusal = try_allocate(*share, request, block);
    if (refusal == Refusal::memory) {
      trim();
      refusal = try_allocate(*share, request, block);
    }
  }
  if (refusal == Refusal::none) return block;
  block = refusal == Refusal::capacity && terms_.overflow != nullptr ? terms_.overflow->allocate(request)
                                                                     : nullptr;
  (block != nullptr ? spilled_ : refused_)
      .fetch_add(block != nullptr ? request.size : 1, std::memory_order_relaxed);
  if (block == nullptr) errno = ENOMEM;
  return block;
}

Heap::Refusal Heap::try_allocate(detail::Share& share, BlockRequest request, void*& block) noexcept {
  if (request.size > terms_.capacity) return Refusal::capacity;
  const bool own_segment = request.size > kLargestPooledBlock;
  block = own_segment ? take_spare(request) : nullptr;
  const bool spare = block != nullptr;
  if (!spare) {
    block = request.alignment <= detail::kPlainAlignment ? allocate_from(share.pages, request.size)
                                                         : allocate_aligned(share.pages, request);
    if (block == nullptr) return Refusal::memory;
  }
  const std::size_t cost = request.sized ? request.size : mi_usable_size(block);
  const auto drawn = pay(share, cost);
  if (!drawn) {
    allocator_call<mi_free>(block);
    return Refusal::capacity;
  }
  const std::span bytes(static_cast<std::byte*>(block), request.size);
  // A small block may have been freed the quick way, which does not look.
  reclaim(bytes);
  const bool fresh = own_segment && !spare;
  if (request.zeroed && fresh) zero_fresh_block(bytes);
  if (!terms_.spills && (fresh || (!spare && *drawn != 0 && passes_recent_peak(*drawn))) && !secure(bytes)) {
    drop_pages_within(bytes);
    allocator_call<mi_free>(block);
    take_back(cost);
    recent_peak_.store(0, std::memory_order_relaxed);
    // With no credit left, this thread's next block is checked too.
    take_back(share.credit.exchange(0));
    return Refusal::memory;
  }
  raise_to(peak_, *drawn);
  if (request.zeroed && !fresh) std::memset(block, 0, request.size);
  return Refusal::none;
}

bool Heap::may_keep(const void* block) const noexcept {
  const HeapNumber home = detail::heap_of(block);
  return home == number_ || (terms_.overflow != nullptr && home == terms_.overflow->number_);
}

bool Heap::can_spare(std::size_t needed, std::size_t wanted) const noexcept {
  const std::uint64_t room = terms_.capacity - drawn_.load(std::memory_order_relaxed);
  // mimalloc rounds a large size up by less than a quarter.
  return wanted + wanted / 4 <= room || (terms_.overflow != nullptr && needed > room);
}

void Heap::free(void* block, std::size_t size) noexcept {
  if (const std::span bytes(static_cast<std::byte*>(block), size); pages_.migrated.overlap(bytes)) {
    drop_pages_within(bytes);
    reclaim(bytes);
    recent_peak_.store(0, std::memory_order_relaxed);
    allocator_call<mi_free>(block);
  } else if (size > kLargestPooledBlock) {
    keep_spare(block);
  } else {
    allocator_call<mi_free>(block);
  }
  // Last, because the heap may get a new arena once this is done.
  refund(size);
}

std::optional<std::uint64_t> Heap::pay(detail::Share& share, std::size_t size) noexcept {
  share.most_credit.store(most_credit_, std::memory_order_relaxed);
  const std::size_t credit = share.credit.load(std::memory_order_relaxed);
  if (size <= credit) {
    share.credit.store(credit - size, std::memory_order_relaxed);
    return 0;
  }
  const std::size_t lacking = size - credit;
  std::uint64_t drawn = drawn_.load(std::memory_order_relaxed), loan = 0;
  do {
    if (lacking > terms_.capacity - drawn) return std::nullopt;
    loan = std::min<std::uint64_t>(loan_, terms_.capacity - drawn - lacking);
  } while (!drawn_.compare_exchange_weak(drawn, drawn + lacking + loan, std::memory_order_relaxed));
  share.credit.store(loan, std::memory_order_relaxed);
  return drawn + lacking + loan;
}

void Heap::refund(std::size_t size) noexcept {
  // Credit lets the quick path allocate, which needs the thread's pages.
  detail::Share* share = share_with_pages();
  if (share == nullptr) return take_back(size);
  share->most_credit.store(most_credit_, std::memory_order_relaxed);
  const std::size_t had = share->credit.load(std::memory_order_relaxed);
  const std::size_t kept = std::min(had, most_credit_ / 2);
  if (had + size < most_credit_) return share->credit.store(had + size, std::memory_order_release);
  // In this order the heap never seems emptier than it is.
  share->credit.store(kept, std::memory_order_relaxed);
  take_back(had - kept + size);
}

// Below a recent peak, a block lies on pages that the heap still has.
bool Heap::passes_recent_peak(std::uint64_t drawn) noexcept {
  const Deadline now = Clock::now();
  const bool recent = now < recent_until_.load(std::memory_order_relaxed);
  if (recent && drawn <= recent_peak_.load(std::memory_order_relaxed)) return false;
  recent_peak_.store(drawn, std::memory_order_relaxed);
  recent_until_.store(now + kPagesLinger, std::memory_order_relaxed);
  return true;
}

bool Heap::secure(std::span<std::byte> block) noexcept {
  const Unplaced unplaced;
  // It reads files, and malloc must neither be a point of cancellation nor leave their errors behind.
  const int outer_errno = errno;
  int cancellable = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellable);
  bool secured = false;
  try {
    secured = pages_.secure(block, loan_, places());
  } catch (const std::exception&) {
    // Asking takes a little memory itself.
  }
  pthread_setcancelstate(cancellable, nullptr);
  errno = outer_errno;
  return secured;
}

void Heap::note_migration(std::span<const std::byte> bytes, const Place& place) {
  const Unplaced unplaced;
  if (places() != Places{&place}) pages_.migrated.add(bytes);
}

void Heap::reclaim(std::span<std::byte> bytes) noexcept {
  while (const auto migrated = pages_.migrated.take(bytes)) {
    const Unplaced unplaced;
    const int outer_errno = errno;
    try {
      pages_.bring_home(*migrated, places());
    } catch (const std::bad_alloc&) {
      // The pages stay where they are.
    }
    errno = outer_errno;
  }
}

void* Heap::take_spare(BlockRequest request) noexcept {
  const HeapLock lock;
  // The newest is the likeliest to be in the CPU's cache.
  const auto found = std::find_if(spares_.rbegin(), spares_.rend(), [&](std::span<std::byte> spare) {
    return spare.size() >= request.size && spare.size() - request.size <= request.size / 4 &&
           reinterpret_cast<std::uintptr_t>(spare.data()) % request.alignment == 0;
  });
  if (found == spares_.rend()) return nullptr;
  void* block = found->data();
  spares_.erase(std::next(found).base());
  return block;
}

void Heap::keep_spare(void* block) noexcept {
  const HeapLock lock;
  const std::span spare(static_cast<std::byte*>(block), mi_usable_size(block));
  if (spare.size() > most_spare_) return allocator_call<mi_free>(block);
  drop_spares(most_spare_ - spare.size(), lock);
  spares_.push_back(spare);
}

void Heap::drop_spares(std::uint64_t keep, const HeapLock&) noexcept {
  std::uint64_t kept = 0;
  for (const auto spare : spares_) kept += spare.size();
  for (; kept > keep; spares_.erase(spares_.begin())) {
    kept -= spares_.front().size();
    allocator_call<mi_free>(static_cast<void*>(spares_.front().data()));
  }
}

void Heap::trim() noexcept {
  drop_spares(0, HeapLock());
  if (void* pages = detail::thread_shares[number_].pages) {
    allocator_call<mi_heap_collect>(static_cast<mi_heap_t*>(pages), true);
  }
  recent_peak_.store(0, std::memory_order_relaxed);
}

void Heap::rebind(const Places& places) {
  while (pages_.migrated.take(pages_.range())) {
  }
  const HeapLock lock;
  pages_.bind(places);
  places_ = places;
}

Places Heap::places() const {
  const HeapLock lock;
  return places_;
}

std::uint64_t Heap::used(const HeapLock& lock) const noexcept {
  const std::uint64_t drawn = drawn_.load(std::memory_order_acquire);
  return drawn - std::min(drawn, credit_on_loan(number_, lock));
}

ArenaStats Heap::stats() const { return {used(HeapLock()), peak_, spilled_, refused_}; }

}  // namespace memferry
