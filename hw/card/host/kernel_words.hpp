// The little of Linux that the driver uses outside linux.c, for compiling it into a process.
#pragma once

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "memferry/base/size.hpp"

using u8 = unsigned char;
using u32 = unsigned;
using s32 = int;
using u64 = unsigned long long;
using memferry::round_up;
using std::min;

struct mutex : std::mutex {};
inline void mutex_init(mutex* /*lock*/) {}
inline void mutex_lock(mutex* lock) { lock->lock(); }
inline void mutex_unlock(mutex* lock) { lock->unlock(); }

// NOLINTNEXTLINE(bugprone-macro-parentheses): a type takes none.
#define mfcard_new(type, count) static_cast<type*>(std::calloc(count, sizeof(type)))
inline void kvfree(void* memory) { std::free(memory); }

// These order memory by themselves, since ThreadSanitizer does not follow fences.
#define READ_ONCE(place) std::atomic_ref(place).load(std::memory_order_acquire)
#define WRITE_ONCE(place, value) std::atomic_ref(place).store(value, std::memory_order_release)
inline void dma_rmb() {}
inline void dma_wmb() {}
