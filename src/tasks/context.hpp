// Stacks and the switch between them: the one home of Boost.Context and of the sanitizers' hooks.
#pragma once

#include <cstddef>
#include <span>

namespace memferry::tasks {

/// Whether half of the stacks that the process may have are mapped.
[[nodiscard]] bool stacks_run_short() noexcept;

/// A stack, and where its code stands while another runs.
class Context {
 public:
  /// For a thread's own stack.
  Context() = default;

  /// Maps a stack with a guard below it. The first switch to it calls `entry`, which must not return.
  /// Throws std::bad_alloc.
  Context(std::size_t stack_size, void (*entry)());

  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  /// Nothing on the stack is unwound.
  ~Context();

  /// Returns when something switches back, perhaps in another thread. Requires: the caller runs on this.
  void switch_to(Context& next) noexcept;

  /// The bytes left below the caller's frame. Requires: the caller runs on this.
  [[nodiscard]] std::size_t room() const noexcept {
    const auto* frame = static_cast<const std::byte*>(__builtin_frame_address(0));
    return stack_.empty() ? 0 : static_cast<std::size_t>(frame - stack_.data());
  }

 private:
  void arrive(Context& from, void* from_resumes_at) noexcept;

  void* resumes_at_ = nullptr;
  Context* going_to_ = nullptr;
  std::span<std::byte> stack_;
  void (*entry_)() = nullptr;

  // For the sanitizers.
  const void* bottom_ = nullptr;
  std::size_t size_ = 0;
  void* fake_stack_ = nullptr;
  void* tsan_fiber_ = nullptr;
};

}  // namespace memferry::tasks
