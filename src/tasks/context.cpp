#include "tasks/context.hpp"

#include <sys/mman.h>

#include <boost/context/detail/fcontext.hpp>
#include <fstream>
#include <new>

#include "base/spin.hpp"
#include "memferry/base/size.hpp"
#include "memory/pages.hpp"

// Weak, so that they also serve a sanitized program that links an ordinary build of this library.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, std::size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom, std::size_t* size);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* begin, std::size_t size);
[[gnu::weak]] void __lsan_register_root_region(const void* begin, std::size_t size);
[[gnu::weak]] void __lsan_unregister_root_region(const void* begin, std::size_t size);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
}

namespace memferry::tasks {
namespace {

namespace fcontext = boost::context::detail;

// Wide, so that a large frame does not step over it. It takes only addresses.
constexpr std::size_t kStackGuard = 256 * KiB;

std::atomic<std::size_t> stacks_mapped{0}, stacks_allowed{0};

// A stack is two mappings. A quarter of the process's are left, or malloc would fail before we did.
std::size_t most_stacks() {
  if (stacks_allowed == 0) {
    std::size_t mappings = 65530;
    std::ifstream("/proc/sys/vm/max_map_count") >> mappings;
    stacks_allowed = mappings * 3 / 8;
  }
  return stacks_allowed;
}

std::span<std::byte> map_stack(std::size_t size) {
  if (stacks_mapped >= most_stacks()) throw std::bad_alloc();
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  void* mapped = mmap(nullptr, kStackGuard + size, PROT_NONE, kFlags, -1, 0);
  if (mapped != MAP_FAILED) {
    const std::span stack(static_cast<std::byte*>(mapped) + kStackGuard, size);
    if (mprotect(stack.data(), size, PROT_READ | PROT_WRITE) == 0) {
      if (size >= kHugePage) madvise(stack.data(), size, MADV_NOHUGEPAGE);
      ++stacks_mapped;
      return stack;
    }
    munmap(mapped, kStackGuard + size);
  }
  throw std::bad_alloc();
}

}  // namespace

bool stacks_run_short() noexcept { return stacks_mapped > stacks_allowed / 2; }

Context::Context(std::size_t stack_size, void (*entry)())
    : stack_(map_stack(round_up(stack_size, page_size()))),
      entry_(entry),
      bottom_(stack_.data()),
      size_(stack_.size()) {
  // Stacks that all began on a page boundary would compete for a few sets of the cache.
  const std::size_t used = size_ - 64 * hash_address(bottom_, 5);
  resumes_at_ = fcontext::make_fcontext(stack_.data() + used, used, [](fcontext::transfer_t transfer) {
    auto& from = *static_cast<Context*>(transfer.data);
    Context& self = *from.going_to_;
    self.arrive(from, transfer.fctx);
    self.entry_();
  });
  if (__lsan_register_root_region != nullptr) __lsan_register_root_region(bottom_, size_);
  if (__tsan_create_fiber != nullptr) tsan_fiber_ = __tsan_create_fiber(0);
}

Context::~Context() {
  if (stack_.empty()) return;
  if (__tsan_destroy_fiber != nullptr) __tsan_destroy_fiber(tsan_fiber_);
  if (__lsan_unregister_root_region != nullptr) __lsan_unregister_root_region(bottom_, size_);
  if (__asan_unpoison_memory_region != nullptr) __asan_unpoison_memory_region(bottom_, size_);
  munmap(stack_.data() - kStackGuard, kStackGuard + stack_.size());
  --stacks_mapped;
}

void Context::switch_to(Context& next) noexcept {
  going_to_ = &next;
  void* const target = next.resumes_at_;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
  }
  if (__tsan_switch_to_fiber != nullptr) {
    tsan_fiber_ = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(next.tsan_fiber_, 0);
  }
  const fcontext::transfer_t transfer = fcontext::jump_fcontext(target, this);
  arrive(*static_cast<Context*>(transfer.data), transfer.fctx);
}

void Context::arrive(Context& from, void* from_resumes_at) noexcept {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(fake_stack_, &from.bottom_, &from.size_);
  }
  from.resumes_at_ = from_resumes_at;
}

}  // namespace memferry::tasks
