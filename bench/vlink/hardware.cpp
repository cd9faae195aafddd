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

/// Two cores hand lines to and fro. They are far apart and in no order, so nothing prefetches them.
class Transfers {
 public:
  /// Both sides call it. Side 0 gets the median time to read back what it wrote, after side 1 has read it.
  /// Side 1 gets that of its own read.
  double time(int side, bool overlapped = false) {
    std::array<double, kRounds> times{};
    const auto chase = [&] {
      return seconds_for_each(kLines, [&, at = std::size_t{0}](std::size_t step) mutable {
        at = spots_[overlapped ? step * 37 % kLines : at].next;
      });
    };
    for (std::size_t round = 0; round < kRounds; ++round) {
      if (side == 0) {
        for (std::size_t at = 0; at < kLines; ++at) spots_[at].next = (at * 37 + 4 * round + 1) % kLines;
        turn_ = 1;
      }
      while (turn_ != side) relax();
      times[round] = chase();
      if (side == 1) turn_ = 0;
    }
    std::ranges::nth_element(times, times.begin() + kRounds / 2);
    return times[kRounds / 2];
  }

 private:
  static constexpr std::size_t kLines = 128, kRounds = 21;
  struct alignas(512) Spot {
    volatile std::size_t next;
  };
  std::vector<Spot> spots_{kLines};
  alignas(128) std::atomic<int> turn_{0};
};

void time_core(Sample& sample) {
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
  sample.cycle = seconds_for_each(20'000, add) / kAdditions;
  sample.pause = seconds_for_each(2000, [](auto) { relax(); });
  sample.atomic =
      seconds_for_each(10'000, [&](std::uint64_t at) { word.compare_exchange_strong(at, at + 1); });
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
Sample time_queue(Pattern pattern, std::uint64_t count) {
  constexpr int kMostTries = 5;
  constexpr std::uint64_t kWarmUp = kMeasuredCapacity;
  struct alignas(128) Apart : Queue {};
  const bool returns = pattern == Pattern::round_trip;
  // Reading back a message that was just written in parts would stall until all earlier stores had drained.
  std::array<Message, 64> messages{};
  for (std::size_t id = 0; id < messages.size(); ++id) messages[id].id = id;
  Sample sample{};
  for (int tries = 0; tries < kMostTries; ++tries) {
    const auto there = std::make_unique<Apart>(), back = std::make_unique<Apart>();
    Transfers transfers;
    double read_back = 0, transfer_after = 0;
    std::uint64_t wrong = 0;
    const auto produce = [&, &out = *there, &in = *back] {
      transfers.time(0, true);
      read_back = transfers.time(0);
      for (std::uint64_t id = 0; id < kWarmUp + count; ++id) {
        out.push(messages[id % messages.size()]);
        if (returns) in.pop();
      }
      transfers.time(0);
    };
    const auto consume = [&, &in = *there, &out = *back] {
      time_core(sample);
      sample.overlapped = transfers.time(1, true);
      sample.transfer = transfers.time(1);
      std::uint64_t strays = 0;
      const auto take = [&](std::uint64_t id) {
        const Message message = in.pop();
        // So that all of it is read.
        asm volatile("" : : "m"(message));
        strays += message.id != id % messages.size() ? 1 : 0;
        if (returns) out.push(message);
      };
      seconds_for_each(kWarmUp, take);
      sample.queue = seconds_for_each(count, take);
      transfer_after = transfers.time(1);
      wrong = strays;
    };
    on_two_cores([&](int side) { side == 0 ? produce() : consume(); });
    if (wrong != 0) throw memferry::Error::invalid("a queue on this machine gave wrong messages");
    sample.migrates = read_back > sample.transfer / 2;
    if (std::abs(transfer_after - sample.transfer) < sample.transfer / 4) break;
  }
  return sample;
}

}  // namespace

Sample measure(std::string_view queue, Pattern pattern, std::uint64_t count) {
  if (queue == "lock-free") return time_queue<LockFree>(pattern, count);
  return queue == "locked" ? time_queue<Locked>(pattern, count) : time_queue<OwnChannel>(pattern, count);
}

}  // namespace bench::vlink
