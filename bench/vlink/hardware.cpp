#include "vlink/hardware.hpp"

#include <sched.h>

#include <boost/lockfree/queue.hpp>
#include <thread>

#include "flow/workload.hpp"
#include "memferry/base/error.hpp"
#include "memferry/flow/channel.hpp"

namespace bench::vlink {
namespace {

using flow::Message;
using memferry::Clock;
using memferry::relax;

template <class Work>
double seconds_for_each(std::uint64_t count, Work work) {
  const auto start = Clock::now();
  for (std::uint64_t at = 0; at < count; ++at) work(at);
  return std::chrono::duration<double>(Clock::now() - start).count() / static_cast<double>(count);
}

/// Runs `work(0)` and `work(1)` together, on the first CPU that may be used and on the next.
void on_two_cores(const std::function<void(int)>& work) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < 2) {
    throw memferry::Error::invalid("checking the model needs two CPUs");
  }
  std::atomic<int> ready{0};
  std::array<std::jthread, 2> threads;
  for (int cpu = 0, side = 0; side < 2; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    threads[side] = std::jthread([&, cpu, side] {
      cpu_set_t one{};
      CPU_SET(cpu, &one);
      sched_setaffinity(0, sizeof one, &one);
      for (++ready; ready != 2;) relax();
      work(side);
    });
    ++side;
  }
}

// The lines are far apart and in no order, so nothing prefetches them.
double transfer_time() {
  constexpr std::size_t kLines = 128, kRounds = 41;
  struct alignas(512) Spot {
    volatile std::size_t next;
  };
  std::vector<Spot> spots(kLines);
  std::vector<double> times;
  alignas(128) std::atomic<std::size_t> turn{0};
  on_two_cores([&](int side) {
    for (std::size_t own = side; own < 2 * kRounds; own += 2, ++turn) {
      while (turn != own) relax();
      if (side == 0) {
        for (std::size_t at = 0; at < kLines; ++at) spots[at].next = (at * 37 + 2 * own + 1) % kLines;
      } else {
        times.push_back(
            seconds_for_each(kLines, [&, at = std::size_t{0}](auto) mutable { at = spots[at].next; }));
      }
    }
  });
  std::ranges::nth_element(times, times.begin() + kRounds / 2);
  return times[kRounds / 2];
}

struct LockFree {
  void push(const Message& message) {
    while (!queue.bounded_push(message)) relax();
  }
  Message pop() {
    Message message;
    while (!queue.pop(message)) relax();
    return message;
  }

  boost::lockfree::queue<Message> queue{kMeasuredCapacity};
};

/// The algorithm of hw/vlink/sim/locked.cpp.
class Locked {
 public:
  void push(const Message& message) {
    const std::size_t count = lock_unless(kMeasuredCapacity);
    slots_[(first_ + count) % kMeasuredCapacity] = message;
    unlock(count + 1);
  }
  Message pop() {
    const std::size_t count = lock_unless(0);
    const Message message = slots_[first_++ % kMeasuredCapacity];
    unlock(count - 1);
    return message;
  }

 private:
  // With one thread at each end, the count cannot return to `stuck` meanwhile.
  std::size_t lock_unless(std::size_t stuck) {
    while (count_.load(std::memory_order_relaxed) == stuck) relax();
    while (locked_.exchange(true, std::memory_order_acquire)) {
      while (locked_.load(std::memory_order_relaxed)) relax();
    }
    return count_.load(std::memory_order_relaxed);
  }
  void unlock(std::size_t count) {
    count_.store(count, std::memory_order_relaxed);
    locked_.store(false, std::memory_order_release);
  }

  alignas(128) std::atomic<bool> locked_{false};
  std::size_t first_ = 0;
  std::atomic<std::size_t> count_{0};
  alignas(128) std::array<Message, kMeasuredCapacity> slots_{};
};

struct OwnChannel {
  void push(const Message& message) { channel.push(message); }
  Message pop() { return *channel.pop(); }

  memferry::Channel<Message> channel{kMeasuredCapacity};
};

template <class Queue>
double time_queue(Pattern pattern, std::uint64_t count) {
  struct alignas(128) Apart : Queue {};
  const auto there = std::make_unique<Apart>(), back = std::make_unique<Apart>();
  const bool returns = pattern == Pattern::round_trip;
  double seconds = 0;
  std::uint64_t wrong = 0;
  on_two_cores([&](int side) {
    Queue &out = *there, &in = *back;
    if (side == 0) {
      seconds_for_each(count, [&](std::uint64_t id) {
        out.push({.id = id});
        if (returns) in.pop();
      });
      return;
    }
    std::uint64_t strays = 0;
    seconds = seconds_for_each(count, [&](std::uint64_t id) {
      const Message message = out.pop();
      // So that all of it is read.
      asm volatile("" : : "m"(message));
      strays += message.id != id ? 1 : 0;
      if (returns) in.push(message);
    });
    wrong = strays;
  });
  if (wrong != 0) throw memferry::Error::invalid("a queue on this machine gave wrong messages");
  return seconds;
}

}  // namespace

Latencies measure_latencies() {
  constexpr int kAdditions = 16;
  std::uint64_t sum = 0;
  const auto add = [&](std::uint64_t more) {
#pragma GCC unroll kAdditions
    for (int done = 0; done < kAdditions; ++done) {
      sum += more;
      asm volatile("" : "+r"(sum));
    }
  };
  std::atomic<std::uint64_t> word{0};
  return {
      .cycle = seconds_for_each(100'000, add) / kAdditions,
      .pause = seconds_for_each(10'000, [](auto) { relax(); }),
      .atomic = seconds_for_each(50'000, [&](std::uint64_t at) { word.compare_exchange_strong(at, at + 1); }),
      .transfer = transfer_time()};
}

double measure_queue(std::string_view queue, Pattern pattern, std::uint64_t count) {
  if (queue == "lock-free") return time_queue<LockFree>(pattern, count);
  return queue == "locked" ? time_queue<Locked>(pattern, count) : time_queue<OwnChannel>(pattern, count);
}

}  // namespace bench::vlink
