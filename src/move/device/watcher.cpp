#include "move/device/watcher.hpp"

#include <deque>
#include <map>
#include <mutex>

#include "base/condition.hpp"
#include "move/device/driver.hpp"

namespace memferry::device {
namespace {

// A small copy over PCIe takes less than this, and sleeping in the driver about as long.
constexpr auto kPollTime = std::chrono::microseconds(20);

bool reached_soon(Marker& marker) {
  const Deadline until = Clock::now() + kPollTime;
  while (!marker.reached()) {
    if (Clock::now() >= until) return false;
    for (int pauses = 0; pauses < 16; ++pauses) relax();
  }
  return true;
}

class Watcher {
 public:
  struct Watch {
    std::unique_ptr<Marker> marker;
    Done done;

    void finish() {
      const Result result = marker ? marker->wait() : std::nullopt;
      marker.reset();
      std::exchange(done, nullptr)(result);
    }
  };

  void add(QueueKey key, Watch watch) {
    std::unique_lock lock(mutex_);
    if (const auto known = queues_.find(key); known != queues_.end()) {
      return known->second.push_back(std::move(watch));
    }
    if (idle_threads_ <= unclaimed_.size() && !add_thread()) {
      lock.unlock();
      return watch.finish();
    }
    queues_[key].push_back(std::move(watch));
    unclaimed_.push_back(key);
    lock.unlock();
    arrived_.notify(1);
  }

 private:
  // Requires mutex_.
  bool add_thread() {
    try {
      start_thread("memferry device", [this] { serve(); }).detach();
    } catch (const Error&) {
      return false;
    }
    ++idle_threads_;
    return true;
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      arrived_.wait(lock, [&] { return !unclaimed_.empty(); });
      --idle_threads_;
      const auto queue = queues_.find(unclaimed_.front());
      unclaimed_.pop_front();
      while (!queue->second.empty()) {
        Watch oldest = std::move(queue->second.front());
        queue->second.pop_front();
        lock.unlock();
        if (oldest.marker) reached_soon(*oldest.marker);
        oldest.finish();
        lock.lock();
      }
      queues_.erase(queue);
      ++idle_threads_;
    }
  }

  std::mutex mutex_;  // Guards the rest.
  Condition arrived_;
  std::map<QueueKey, std::deque<Watch>> queues_;
  std::deque<QueueKey> unclaimed_;
  std::size_t idle_threads_ = 0;
};

PerProcess<Watcher> watcher;

template <class Action>
Result error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error::system(ENOMEM, "cannot queue work on a device");
  }
  return std::nullopt;
}

}  // namespace

void watch(QueueKey queue, std::unique_ptr<Marker> marker, Done done) noexcept {
  watcher.get().add(queue, {std::move(marker), std::move(done)});
}

void run_on(Queue& queue, const std::function<void()>& enqueue, Done done, bool eager) noexcept {
  const Busy busy;
  Result refusal = error_of(enqueue);
  std::unique_ptr<Marker> marker;
  if (const Result unmarked = error_of([&] { marker = queue.mark(); })) {
    queue.drain();
    if (!refusal) refusal = unmarked;
  }
  Done report = [busy, refusal, done = std::move(done)](const Result& result) {
    done(refusal ? refusal : result);
  };
  if (eager && marker && reached_soon(*marker)) {
    return Watcher::Watch{std::move(marker), std::move(report)}.finish();
  }
  watch({&queue, nullptr}, std::move(marker), std::move(report));
}

void Queue::then(Done done) noexcept {
  run_on(
      *this, [] {}, std::move(done));
}

}  // namespace memferry::device
