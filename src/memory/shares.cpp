#include "memory/shares.hpp"

#include <pthread.h>

#include <new>

#include "memory/heap.hpp"

namespace memferry {
namespace {

using Shares = std::array<detail::Share, kProbeHeap + 1>;

// With no credit and no room for any, so the quick paths never write to it.
constinit Shares no_shares;

struct alignas(64) ThreadShares {
  Shares shares;
  ThreadShares* next = nullptr;
};

ThreadShares* all_thread_shares = nullptr;  // Under HeapLock.

// mimalloc takes back the thread's pages itself. A later allocation here starts afresh, and both run again.
void end_thread_shares(void* ended) {
  const HeapLock lock;
  auto* own = static_cast<ThreadShares*>(ended);
  detail::thread_shares = no_shares.data();
  for (detail::HeapNumber heap = 1; heap <= detail::kHeaps; ++heap) {
    if (const std::size_t credit = own->shares[heap].credit) Heap::numbered(heap).take_back(credit);
  }
  ThreadShares** link = &all_thread_shares;
  while (*link != own) link = &(*link)->next;
  *link = own->next;
  delete own;
}

// Made at load, right after mimalloc's, so no other key's destructor can allocate between the two.
const pthread_key_t kThreadEnd = [] {
  pthread_key_t key{};
  pthread_key_create(&key, end_thread_shares);
  return key;
}();

// Other libraries' fork handlers may allocate while the lock is held.
thread_local detail::HeapNumber guard_before_fork;

void lock_heaps_for_fork() {
  guard_before_fork = std::exchange(detail::thread_guard, detail::kUnplaced);
  HeapLock::mutex.lock();
}

void unlock_heaps_after_fork() {
  HeapLock::mutex.unlock();
  detail::thread_guard = guard_before_fork;
}

// The first to register locks last. The library's other handlers wait for threads that may be allocating.
[[gnu::constructor(101)]] void guard_heaps_across_fork() {
  pthread_atfork(lock_heaps_for_fork, unlock_heaps_after_fork, unlock_heaps_after_fork);
}

}  // namespace

__thread detail::Share* detail::thread_shares = no_shares.data();

detail::Share* own_share(detail::HeapNumber heap) noexcept {
  if (detail::thread_shares == no_shares.data()) {
    // A thread that is already in a slow path may hold the lock.
    if (detail::thread_guard == detail::kUnplaced) return nullptr;
    const HeapLock lock;
    auto* own = new (std::nothrow) ThreadShares{.next = all_thread_shares};
    if (own == nullptr) return nullptr;
    all_thread_shares = own;
    pthread_setspecific(kThreadEnd, own);
    detail::thread_shares = own->shares.data();
  }
  return &detail::thread_shares[heap];
}

std::uint64_t credit_on_loan(detail::HeapNumber heap, const HeapLock&) noexcept {
  std::uint64_t sum = 0;
  for (const ThreadShares* one = all_thread_shares; one != nullptr; one = one->next) {
    sum += one->shares[heap].credit.load(std::memory_order_acquire);
  }
  return sum;
}

void cancel_credit(detail::HeapNumber heap, const HeapLock&) noexcept {
  for (ThreadShares* one = all_thread_shares; one != nullptr; one = one->next) {
    one->shares[heap].credit = 0;
    one->shares[heap].most_credit = 0;
  }
}

}  // namespace memferry
