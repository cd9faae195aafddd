#include "memory/pool.hpp"

#include <algorithm>

#include "base/process.hpp"
#include "memory/pages.hpp"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace memferry {
namespace {

// Bounds the search in take().
constexpr std::size_t kMaxIdleBlocks = 1024;

// Lets AddressSanitizer see a use of pooled memory.
void set_idle([[maybe_unused]] std::span<std::byte> pages, [[maybe_unused]] bool idle) noexcept {
#ifdef __SANITIZE_ADDRESS__
  (idle ? __asan_poison_memory_region : __asan_unpoison_memory_region)(pages.data(), pages.size());
#endif
}

}  // namespace

PagePool& PagePool::shared() {
  static PerProcess<PagePool> pool;
  return pool.get();
}

PagePool::Block PagePool::take(const Place& place, std::size_t size) {
  const std::lock_guard lock(mutex_);
  // The newest block is the likeliest to be in the CPU's cache.
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Block& block) {
    return block.place == &place && block.pages.size() == size;
  });
  Block block{&place};
  if (found == idle_.rend()) {
    shrink_to(idle_bytes_ - std::min<std::uint64_t>(idle_bytes_, size));
    block.pages = size < kHugePage ? cutter_.cut(place, size) : map_pages(place, size);
  } else {
    block = *found;
    idle_.erase(std::next(found).base());
    idle_bytes_ -= size;
    set_idle(block.pages, false);
  }
  used_bytes_ += size;
  return block;
}

void PagePool::give_back(const Block& block, bool reusable) noexcept {
  const std::span pages = block.pages;
  const std::lock_guard lock(mutex_);
  // A forked child gives back what its parent's pool handed out.
  used_bytes_ -= std::min<std::uint64_t>(used_bytes_, pages.size());
  const std::uint64_t limit = std::max(kIdleFloor, used_bytes_);
  if (!reusable || pages.size() > limit) {
    cutter_.free(pages);
  } else {
    set_idle(pages, true);
    idle_.push_back(block);
    idle_bytes_ += pages.size();
  }
  shrink_to(limit);
}

void PagePool::free_idle(const Place& place) noexcept {
  const std::lock_guard lock(mutex_);
  std::erase_if(idle_, [&](const Block& block) {
    if (block.place == &place) free(block);
    return block.place == &place;
  });
}

void PagePool::shrink_to(std::uint64_t idle_bytes) noexcept {
  for (; idle_bytes_ > idle_bytes || idle_.size() > kMaxIdleBlocks; idle_.pop_front()) free(idle_.front());
}

void PagePool::free(const Block& idle) noexcept {
  set_idle(idle.pages, false);
  cutter_.free(idle.pages);
  idle_bytes_ -= idle.pages.size();
}

}  // namespace memferry
