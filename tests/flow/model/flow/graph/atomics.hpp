// Takes the place of src/flow/graph/atomics.hpp, so that the Explorer orders all that workers share.
#pragma once

#include <cxxabi.h>

#include <mutex>

#include "flow/interleavings.hpp"
#include "memferry/flow/executor.hpp"

namespace memferry::testing {

/// A step of the protocol that a test leaves out, to see that the checker notices.
enum class Fault { none, no_fence, no_wake, weak_store };
inline Fault fault = Fault::none;

/// The Explorer has left a run in the middle, and what remains of it is being destroyed.
inline bool is_abandoned = false;

inline bool has_paused = false;
inline std::pair<const void*, std::uint64_t> last_look;  // A word and its value.

/// The Explorer's threads share one real thread, and may switch while they handle an exception.
class OwnExceptions {
 public:
  OwnExceptions() noexcept : saved_(std::exchange(current(), {})) {}
  OwnExceptions(const OwnExceptions&) = delete;
  ~OwnExceptions() { current() = saved_; }

 private:
  // As the Itanium ABI has it.
  struct Globals {
    void* caught;
    unsigned uncaught;
  };
  static Globals& current() noexcept { return *reinterpret_cast<Globals*>(abi::__cxa_get_globals()); }

  Globals saved_;
};

}  // namespace memferry::testing

namespace memferry::flow {

/// States are merged by what each thread has read. So a pointer reads as its number, and the one enum, which
/// says who holds a replica, also as the count of its changes: that stands for all that its holders left.
template <class T>
class Atomic {
  using Explorer = testing::Explorer;

 public:
  Atomic(T value) : bits_(bits_of(value)) { Explorer::current->add(word()); }
  Atomic(const Atomic&) = delete;

  T load(std::memory_order /*order*/ = std::memory_order_seq_cst) const {
    // A look that polls again is taken to see nothing new. Seeing news then is as seeing it at the first.
    if (!std::exchange(testing::has_paused, false) || testing::last_look.first != this) {
      const testing::OwnExceptions own;
      testing::last_look = {this, Explorer::current->load(word())};
    }
    return value_of(testing::last_look.second);
  }
  void store(T value, std::memory_order order = std::memory_order_seq_cst) {
    if (order == std::memory_order_seq_cst && testing::fault != testing::Fault::weak_store) {
      exchange(value);
    } else {
      Explorer::current->store(
          word(), bits_after(std::is_enum_v<T> ? Explorer::current->load_own(word()) : 0, value));
    }
  }
  T exchange(T value) {
    return update([&](T) { return value; });
  }
  T fetch_add(T more) {
    return update([&](T old) { return old + more; });
  }
  T fetch_sub(T less) { return fetch_add(-less); }
  bool compare_exchange_strong(T& expected, T value, std::memory_order /*order*/ = {}) {
    const T wanted = expected;
    return (expected = update([&](T old) { return old == wanted ? value : old; })) == wanted;
  }
  bool compare_exchange_weak(T& expected, T value) { return compare_exchange_strong(expected, value); }

  [[nodiscard]] Explorer::Word word() const { return {&bits_, sizeof bits_}; }

 private:
  std::uint64_t bits_of(T value) {
    if constexpr (std::is_pointer_v<T>) {
      return pointers_.emplace_back(value), pointers_.size() - 1;
    } else {
      return static_cast<std::uint64_t>(value);
    }
  }
  std::uint64_t bits_after(std::uint64_t before, T value) {
    return bits_of(value) + (std::is_enum_v<T> ? (before / kOneChange + 1) * kOneChange : 0);
  }
  [[nodiscard]] T value_of(std::uint64_t bits) const {
    if constexpr (std::is_pointer_v<T>) {
      return pointers_[bits];
    } else {
      return static_cast<T>(std::is_enum_v<T> ? bits % kOneChange : bits);
    }
  }

  template <class Change>
  T update(Change change) {
    const testing::OwnExceptions own;
    testing::has_paused = false;
    const std::uint64_t before = Explorer::current->begin_update(word());
    const T old = value_of(before);
    bits_ = bits_after(before, change(old));
    return old;
  }

  static constexpr std::uint64_t kOneChange = 256;

  std::vector<std::conditional_t<std::is_pointer_v<T>, T, char>> pointers_;
  mutable std::uint64_t bits_;
};

using Word = Atomic<std::uint32_t>;

inline void sleep_while(const Word& word, std::uint32_t expected) {
  const testing::OwnExceptions own;
  testing::Explorer::current->park(word.word(), expected, kNever);
}
inline void wake_sleeper(const Word& word) {
  const testing::OwnExceptions own;
  if (!testing::is_abandoned) testing::Explorer::current->wake_one(word.word().memory);
}

class Mutex {
 public:
  void lock() {
    while (held_.exchange(1) != 0 && !testing::is_abandoned) sleep_while(held_, 1);
  }
  void unlock() {
    held_.exchange(0);
    wake_sleeper(held_);
  }

 private:
  Word held_{0};
};

inline void fence() noexcept {
  static std::uint64_t unused = 0;
  const testing::OwnExceptions own;
  if (testing::fault != testing::Fault::no_fence)
    testing::Explorer::current->begin_update({&unused, sizeof unused});
}
inline void fence_after_exchange() noexcept {}

inline void park_on(Executor& /*executor*/, const Word& word, std::uint32_t expected) {
  sleep_while(word, expected);
}
inline void wake_on(Executor& /*executor*/, const Word& word) noexcept {
  if (testing::fault != testing::Fault::no_wake) wake_sleeper(word);
}

}  // namespace memferry::flow
