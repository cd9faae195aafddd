// Which thread has which core, and which has the host's. The *host* is the stack that runs the model.
#pragma once

#include <deque>
#include <exception>
#include <thread>

#include "thread.hpp"

namespace memferry::vlink::sim {

class Cores {
 public:
  explicit Cores(Chip& chip);

  /// The Thread lasts as long as the model.
  Thread& spawn(const ThreadOptions& options, std::function<void()> work);

  // For the host.

  /// Simulates while `word` holds `expected`. It may return early.
  void run_while(const ParkWord& word, std::uint32_t expected);

  /// Simulates until every thread has ended, and returns the first failure.
  std::exception_ptr run_all();

  /// Whether the caller's host thread is the one that last ran the model. Any may ask.
  [[nodiscard]] bool is_host_thread() const noexcept { return host_thread_ == std::this_thread::get_id(); }

  // For threads.

  /// Returns at the next turn of `self`, which is null for the host.
  void run_others(Thread* self);

  /// A context switch, which returns when the thread has its core again.
  void give_way(Thread& self);
  [[noreturn]] void retire(Thread& self);

  [[nodiscard]] bool host_is_due() const noexcept {
    return host_word_->load(std::memory_order_relaxed) != host_expected_;
  }
  [[nodiscard]] bool is_wanted(unsigned core) const noexcept { return !cores_[core].ready.empty(); }
  [[nodiscard]] Cycle left_of_slice(const Thread& self) const noexcept {
    const Cycle end = cores_[self.core].slice_end;
    return is_wanted(self.core) ? end - std::min(end, self.time) : kNoCycle;
  }
  [[nodiscard]] bool slice_is_over(const Thread& self) const noexcept { return left_of_slice(self) == 0; }
  [[nodiscard]] Cycle spin_time() const noexcept { return spin_time_; }

  [[nodiscard]] LoadStoreUnit& unit_of(unsigned core) noexcept { return units_[core]; }
  void publish_stores() noexcept;

  void line_changed(unsigned core, LineNumber line);
  void wake(const ParkWord& word, Cycle at);
  void unselect(const CacheLine& line) noexcept;

  // A deadlock is a long time in which all threads wait and nothing moves.
  void count_waiter(int change) noexcept;
  void note_progress() noexcept;
  void check_progress();

  /// Stops every thread at its next wait or call. The first failure is kept.
  void fail(std::exception_ptr failure) noexcept;
  void throw_if_stopping() const;

 private:
  struct Core {
    Thread* running = nullptr;
    std::deque<Thread*> ready;
    Cycle slice_end = 0;
  };

  void switch_stacks(Thread* from, Thread* to);
  void hand_over(Thread& from);
  void seat(Thread& thread, Cycle at);
  void report_deadlock();

  Chip& chip_;
  const Cycle spin_time_;
  std::vector<Core> cores_;
  std::deque<LoadStoreUnit> units_;
  std::deque<Thread> threads_;
  std::vector<Thread*> alive_, ended_;

  tasks::Context host_;
  std::atomic<std::thread::id> host_thread_;
  Thread::Exceptions host_exceptions_{};
  ParkWord is_busy_{0};  // Whether any thread is alive.
  const ParkWord* host_word_ = &is_busy_;
  std::uint32_t host_expected_ = 0;

  std::size_t waiters_ = 0;
  Cycle last_progress_ = 0;
  std::exception_ptr failure_;
  bool is_deadlocked_ = false;
};

}  // namespace memferry::vlink::sim
