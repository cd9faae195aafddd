// park() and wake() for tasks: a table of waiting fibers by the address of their word, as the kernel has
// for threads, and one thread that ends the timed waits.
#include <array>
#include <condition_variable>
#include <mutex>
#include <set>

#include "base/process.hpp"
#include "tasks/crew.hpp"

namespace memferry::tasks {
namespace {

struct Waiter {
  const ParkWord* word;
  Fiber* fiber;
  Waiter* before = nullptr;
  Waiter* after = nullptr;
  bool listed = false;
};

class alignas(64) Bucket {
 public:
  /// Returns false if the word no longer holds `expected`.
  bool enter(Waiter& waiter, std::uint32_t expected) noexcept {
    const std::lock_guard lock(lock_);
    // Counted before the word is read, since wake() writes the word before it reads the count.
    ++count_;
    if (waiter.word->load() != expected) {
      --count_;
      return false;
    }
    waiters_.push_back(waiter);
    waiter.listed = true;
    return true;
  }

  /// Returns false if a wake came first.
  bool leave(Waiter& waiter) noexcept {
    const std::lock_guard lock(lock_);
    if (!waiter.listed) return false;
    erase(waiter);
    return true;
  }

  void wake(const ParkWord& word, int count) noexcept {
    if (count_.load(std::memory_order_relaxed) == 0) return;
    List<Task> woken;
    {
      const std::lock_guard lock(lock_);
      for (Waiter* next = waiters_.front(); next != nullptr && count > 0;) {
        Waiter& waiter = *std::exchange(next, next->after);
        if (waiter.word != &word) continue;
        erase(waiter);
        woken.push_back(*waiter.fiber);
        --count;
      }
    }
    while (Task* fiber = woken.front()) {
      woken.erase(*fiber);
      static_cast<Fiber*>(fiber)->resume();
    }
  }

 private:
  void erase(Waiter& waiter) noexcept {
    waiters_.erase(waiter);
    waiter.listed = false;
    count_.store(count_.load(std::memory_order_relaxed) - 1, std::memory_order_relaxed);
  }

  SpinLock lock_;  // Guards all, and the waiters' fields.
  std::atomic<std::uint32_t> count_{0};
  List<Waiter> waiters_;
};

class ParkingLot {
 public:
  // The timer starts now, since a wait in a destructor could not report a failure.
  ParkingLot() {
    start_thread("mf-timer", [this] { tick(); }).detach();
  }

  const std::uint32_t forks = detail::fork_count();

  Bucket& bucket_of(const ParkWord& word) noexcept { return buckets_[hash_address(&word, kBucketBits)]; }

  void park_until(Worker& worker, Waiter& waiter, std::uint32_t expected, Deadline deadline) {
    const Unguarded unguarded;
    std::unique_lock lock(mutex_);
    const Alarms::key_type key(deadline, &waiter);
    alarms_.insert(key);
    if (bucket_of(*waiter.word).enter(waiter, expected)) {
      const bool sooner = deadline < next_tick_;
      if (sooner) next_tick_ = deadline;
      lock.unlock();
      if (sooner) sooner_.notify_one();
      worker.suspend();
      lock.lock();
    }
    alarms_.erase(key);
  }

 private:
  static constexpr unsigned kBucketBits = 10;
  using Alarms = std::set<std::pair<Deadline, Waiter*>>;

  [[noreturn]] void tick() {
    for (std::unique_lock lock(mutex_);;) {
      const Deadline now = Clock::now();
      while (!alarms_.empty() && alarms_.begin()->first <= now) {
        Waiter& waiter = *alarms_.extract(alarms_.begin()).value().second;
        if (bucket_of(*waiter.word).leave(waiter)) waiter.fiber->resume();
      }
      // A tick whose alarm is gone stays set, so that waits which end early need not wake this thread.
      if (next_tick_ <= now) next_tick_ = alarms_.empty() ? kNever : alarms_.begin()->first;
      const Deadline until = next_tick_;
      until == kNever ? sooner_.wait(lock) : static_cast<void>(sooner_.wait_until(lock, until));
    }
  }

  std::array<Bucket, 1U << kBucketBits> buckets_;

  std::mutex mutex_;  // Guards the rest, and is taken before a bucket's lock.
  std::condition_variable sooner_;
  Alarms alarms_;  // A waiter takes the mutex before it goes, so these are alive.
  Deadline next_tick_ = kNever;
};

class TaskParker final : public detail::Parker {
 public:
  void park(const ParkWord& word, std::uint32_t expected, Deadline deadline) override {
    Worker* worker = this_worker();
    if (worker == nullptr) {
      // The child of a fork made under a KeepThread, which has put this Parker back.
      detail::set_thread_parker(nullptr);
      return;
    }
    ParkingLot& lot = *lot_;
    Waiter waiter{&word, &worker->running()};
    if (deadline != kNever) {
      if (Clock::now() < deadline) lot.park_until(*worker, waiter, expected, deadline);
    } else if (lot.bucket_of(word).enter(waiter, expected)) {
      worker->suspend();
    }
  }

  void wake(const ParkWord& word, int count) noexcept override {
    // A forked child has no lot of its own until it has a crew.
    if (ParkingLot& lot = *lot_; lot.forks == detail::fork_count()) lot.bucket_of(word).wake(word, count);
  }

  void open_lot() { lot_ = &lots_.get(); }

 private:
  PerProcess<ParkingLot> lots_;
  std::atomic<ParkingLot*> lot_{nullptr};
};

}  // namespace

detail::Parker& task_parker() {
  // Never destroyed, and not a guarded static, which a fork could leave locked.
  static TaskParker* parker = nullptr;
  if (parker == nullptr) parker = new TaskParker;
  parker->open_lot();
  return *parker;
}

}  // namespace memferry::tasks
