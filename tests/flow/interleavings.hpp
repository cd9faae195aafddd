// Runs threads in every interleaving, on a machine whose stores wait in a buffer for each thread, as on x86.
// The threads are coroutines. Each run replays the choices of the run before and changes the last open one,
// and stops at a state that an earlier run has been through.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "memferry/flow/detail/channel_policy.hpp"

namespace memferry::testing {

class Explorer {
 public:
  struct Scene {
    std::vector<std::function<void()>> threads;
    /// All that threads keep from one between_calls() to the next, as numbers below 2^32 in words of 8 bytes.
    std::span<const std::byte> state;
    std::function<bool()> ended_well;
  };

  enum class HeavyFence { works, absent, does_nothing };

  static inline Explorer* current = nullptr;

  static constexpr int kUnlimited = -1;

  /// `preemptions` limits how often in a run a thread that could go on is set aside.
  Explorer(HeavyFence kind, int preemptions) : heavy(kind), most_preemptions_(preemptions) { current = this; }
  Explorer(const Explorer&) = delete;
  ~Explorer() { current = nullptr; }

  /// What went wrong in some interleaving, or nothing. `set_scene` is called before each run.
  std::string explore(const std::function<Scene()>& set_scene) {
    do {
      words_.clear();
      scene_ = set_scene();
      if (const char* failure = run()) return failure;
      while (!choices_.empty() && ++choices_.back().taken == choices_.back().count) choices_.pop_back();
    } while (!choices_.empty());
    return "";
  }

  [[nodiscard]] std::size_t states() const { return seen_.size(); }

  /// Says that the running thread has nothing on its stack but `progress`, so that more states are alike.
  void between_calls(std::uint64_t progress) { self_->history = mix(1, progress); }

  // The machine. A word's memory is 4 or 8 bytes.
  struct Word {
    void* memory;
    std::size_t size;

    [[nodiscard]] std::uint64_t get() const {
      std::uint64_t value = 0;
      std::memcpy(&value, memory, size);
      return value;
    }
    void set(std::uint64_t value) const { std::memcpy(memory, &value, size); }
  };

  void add(Word word) { words_.push_back(word); }
  void note_message(std::uint64_t number) { messages_ = mix(messages_, number); }

  std::uint64_t load(Word word) {
    if (self_ == nullptr) return word.get();
    schedule();
    let_others_flush(word);
    return load_own(word);
  }

  /// No other thread writes the word, so no interleaving changes what this reads.
  std::uint64_t load_own(Word word) {
    std::uint64_t value = word.get();
    if (self_ == nullptr) return value;
    for (const Store& store : self_->buffer) value = store.word.memory == word.memory ? store.value : value;
    return observe(value);
  }

  void store(Word word, std::uint64_t value) {
    if (self_ == nullptr) return word.set(value);
    self_->buffer.push_back({word, observe(value)});
  }

  /// Fences. The caller may then set the word in the same step.
  std::uint64_t begin_update(Word word) {
    if (self_ == nullptr) return word.get();
    schedule();
    flush(*self_, self_->buffer.size());
    let_others_flush(word);
    return observe(word.get());
  }

  void heavy_fence() {
    schedule();
    if (heavy != HeavyFence::works) return;
    for (Thread& thread : threads_) flush(thread, thread.buffer.size());
  }

  void park(Word word, std::uint32_t expected, Deadline deadline) {
    if (begin_update(word) != expected) return;
    self_->parked_on = word.memory;
    // One time-out for each thread keeps runs finite.
    self_->may_time_out = deadline != kNever && !self_->is_late;
    schedule();
    self_->is_late |= std::exchange(self_->parked_on, nullptr) != nullptr;
  }

  void wake_one(const void* memory) {
    schedule();
    if (Thread* thread = choose_thread([&](const Thread& one) { return one.parked_on == memory; })) {
      thread->parked_on = nullptr;
    }
  }

  [[nodiscard]] Deadline now() { return Deadline(std::chrono::hours(observe(self_->is_late ? 3 : 1))); }
  static constexpr Deadline kPassesInSleep{std::chrono::hours(2)};

  const HeavyFence heavy;

 private:
  struct Store {
    Word word;
    std::uint64_t value;
  };
  struct Thread {
    ucontext_t context{};
    std::vector<Store> buffer;
    std::uint64_t history = 0;  // A hash of all that it has read and written, which stands for its stack.
    const void* parked_on = nullptr;
    bool may_time_out = false, is_late = false, done = false;
  };
  struct Choice {
    std::size_t taken, count;
  };

  static std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15 + 1;
    return (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
  }

  std::uint64_t observe(std::uint64_t value) {
    self_->history = mix(self_->history, value);
    return value;
  }

  const char* run() {
    static std::array<std::array<std::byte, 1 << 16>, 4> stacks;
    threads_.assign(scene_.threads.size(), {});
    for (std::size_t index = 0; index < threads_.size(); ++index) {
      ucontext_t& context = threads_[index].context;
      getcontext(&context);
      context.uc_stack = {.ss_sp = &stacks.at(index), .ss_size = sizeof stacks[0]};
      makecontext(&context, thread_main, 0);
    }
    depth_ = messages_ = 0;
    preemptions_left_ = most_preemptions_;
    been_here_ = false;
    schedule();
    if (been_here_) return nullptr;
    if (!std::ranges::all_of(threads_, &Thread::done)) return "a thread sleeps for ever";
    return scene_.ended_well() ? nullptr : "the outcome is wrong";
  }

  static void thread_main() {
    Explorer& explorer = *current;
    explorer.scene_.threads[explorer.self_ - explorer.threads_.data()]();
    explorer.between_calls(0);
    explorer.self_->done = true;
    explorer.schedule();
  }

  std::size_t choose(std::size_t count) {
    if (count == 1) return 0;
    if (depth_ == choices_.size()) choices_.push_back({0, count});
    return choices_[depth_++].taken;
  }

  template <class Fits>
  Thread* choose_thread(Fits fits) {
    const auto count = std::ranges::count_if(threads_, fits);
    if (count == 0) return nullptr;
    std::size_t skip = choose(count);
    return &*std::ranges::find_if(threads_,
                                  [&](const Thread& thread) { return fits(thread) && skip-- == 0; });
  }

  // Comes before each step that another thread could notice or change.
  void schedule() {
    Thread* const from = self_;
    if (from != nullptr) observe(0);
    been_here_ = depth_ == choices_.size() && !seen_.insert(hash_of_state()).second;
    const bool could_go_on = from != nullptr && !from->done && from->parked_on == nullptr;
    self_ = choose_thread([&](const Thread& thread) {
      if (been_here_ || (could_go_on && preemptions_left_ == 0 && &thread != from)) return false;
      return !thread.done && (thread.parked_on == nullptr || thread.may_time_out);
    });
    if (could_go_on && self_ != from && preemptions_left_ > 0) --preemptions_left_;
    if (self_ != from)
      swapcontext(from != nullptr ? &from->context : &main_, self_ != nullptr ? &self_->context : &main_);
  }

  static void flush(Thread& thread, std::size_t count) {
    for (const Store& store : std::span(thread.buffer).first(count)) store.word.set(store.value);
    thread.buffer.erase(thread.buffer.begin(), thread.buffer.begin() + static_cast<std::ptrdiff_t>(count));
  }

  // When a store leaves its buffer matters only to those who look at its word, so it is chosen then.
  void let_others_flush(Word word) {
    for (Thread& thread : threads_) {
      const auto is_to_word = [&](const Store& store) { return store.word.memory == word.memory; };
      if (&thread == self_) continue;
      for (std::size_t count = choose(std::ranges::count_if(thread.buffer, is_to_word) + 1); count != 0;
           --count) {
        flush(thread, std::ranges::find_if(thread.buffer, is_to_word) - thread.buffer.begin() + 1);
      }
    }
  }

  // Addresses differ from run to run, so they are left out, and a word goes by its number.
  [[nodiscard]] std::uint64_t hash_of_state() const {
    const auto number_of = [this](const void* memory) {
      return memory == nullptr ? 0 : words_.end() - std::ranges::find(words_, memory, &Word::memory);
    };
    std::uint64_t hash = mix(messages_, preemptions_left_);
    if (most_preemptions_ != kUnlimited && self_ != nullptr) hash = mix(hash, self_ - threads_.data());
    for (std::size_t at = 0; at < scene_.state.size(); at += 8) {
      std::uint64_t value = 0;
      std::memcpy(&value, &scene_.state[at], 8);
      if (value != 0 && value <= UINT32_MAX) hash = mix(hash, value << 32 | at);
    }
    for (const Word& word : words_) hash = mix(hash, word.get());
    for (const Thread& thread : threads_) {
      hash = mix(mix(mix(hash, thread.history), number_of(thread.parked_on)), thread.is_late ? 1 : 0);
      for (const Store& store : thread.buffer)
        hash = mix(mix(hash, number_of(store.word.memory)), store.value);
    }
    return hash;
  }

  int most_preemptions_, preemptions_left_ = 0;
  Scene scene_;
  std::vector<Word> words_;
  std::vector<Thread> threads_;
  Thread* self_ = nullptr;
  ucontext_t main_{};
  std::vector<Choice> choices_;
  std::size_t depth_ = 0;
  std::unordered_set<std::uint64_t> seen_;
  std::uint64_t messages_ = 0;  // A hash of what was sent, in order.
  bool been_here_ = false;
};

/// Runs a Channel on the current Explorer.
struct Explored : detail::ChannelPolicy {
  template <class T>
  class Atomic {
   public:
    Atomic(T value) : value_(value) { Explorer::current->add(word()); }

    T load(std::memory_order /*order*/ = std::memory_order_seq_cst) const {
      return from(Explorer::current->load(word()));
    }
    void store(T value, std::memory_order order = std::memory_order_seq_cst) {
      if (order == std::memory_order_seq_cst) return static_cast<void>(exchange(value));
      std::uint64_t bits = 0;
      std::memcpy(&bits, &value, sizeof(T));  // NOLINT(bugprone-sizeof-expression)
      Explorer::current->store(word(), bits);
    }
    T exchange(T value) {
      return update([&](T) { return value; });
    }
    T fetch_add(T more) {
      return update([&](T old) { return old + more; });
    }
    T fetch_or(T bits) {
      return update([&](T old) { return old | bits; });
    }
    bool compare_exchange_strong(T& expected, T value) {
      const T wanted = expected;
      return (expected = update([&](T old) { return old == wanted ? value : old; })) == wanted;
    }

    [[nodiscard]] Explorer::Word word() const { return {&value_, sizeof(*this)}; }

   private:
    static T from(std::uint64_t bits) { return std::bit_cast<std::array<T, 8 / sizeof(Atomic)>>(bits)[0]; }

    template <class Change>
    T update(Change change) {
      const T old = from(Explorer::current->begin_update(word()));
      value_ = change(old);
      return old;
    }

    mutable T value_;
  };

  struct Spinner {
    explicit Spinner(std::uint64_t /*streak*/) {}
    static bool pause(Deadline /*deadline*/) { return false; }
  };

  static constexpr std::uint32_t kFencesAfterSleep = 2;

  static std::uint64_t load_own(const Atomic<std::uint64_t>& word) {
    return Explorer::current->load_own(word.word());
  }

  // A run may be abandoned in the middle of a call.
  static void outlast(const std::atomic<std::uint32_t>& /*calls*/) {}
  static void stand_back(std::uint64_t /*messages*/) {}
  static void heavy_fence() { Explorer::current->heavy_fence(); }
  static bool has_heavy_fence() { return Explorer::current->heavy != Explorer::HeavyFence::absent; }
  static void park(const Atomic<std::uint32_t>& word, std::uint32_t expected, Deadline deadline) {
    Explorer::current->park(word.word(), expected, deadline);
  }
  static void wake(const Atomic<std::uint32_t>& word, int /*one*/) {
    Explorer::current->wake_one(word.word().memory);
  }
  static void wrote(const void* message, std::size_t /*bytes*/) {
    Explorer::current->note_message(*static_cast<const std::uint8_t*>(message));
  }
  static Deadline now() { return Explorer::current->now(); }
};

}  // namespace memferry::testing
