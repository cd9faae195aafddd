#include <deque>

#include "memferry/memory/place_guard.hpp"
#include "memferry/move/mover.hpp"
#include "tasks/tasks.hpp"

namespace memferry::testing {
namespace {

TEST(Waiting, FreesTheOnlyWorker) {
  Scheduler scheduler(with_workers(1));
  constexpr int kTasks = 100;
  Event all_here;
  int here = 0;
  std::vector<Future<void>> futures(kTasks);
  for (auto& future : futures) {
    future = scheduler.spawn([&] {
      if (++here == kTasks) all_here.set();
      all_here.wait();
    });
  }
  futures.clear();
  EXPECT_EQ(here, kTasks);
}

TEST(Waiting, ForATicketFreesTheWorker) {
  Scheduler scheduler(with_workers(1));
  const Bytes source = random_bytes(4 * MiB, 1);
  Bytes copied(source.size());
  const auto lets_another_run = [&] {
    bool ran = false;
    const auto other = spawn([&] { ran = true; });
    copy(std::span(copied), std::span(source)).wait();
    return ran;
  };
  // A copy may have ended before its wait.
  EXPECT_TRUE(block_until([&] { return scheduler.spawn(lets_another_run).get(); }));
  EXPECT_TRUE(same_bytes(copied, source));
}

TEST(Waiting, UnderAKeepThreadLetsNoOtherTaskIn) {
  Scheduler scheduler(with_workers(1));
  scheduler
      .spawn([] {
        const auto other = spawn([] {});
        {
          const KeepThread keep;
          this_task::sleep_for(1ms);
          this_task::yield();
          EXPECT_EQ(spawn([] { return 2; }).get(), 2);
          EXPECT_FALSE(other.done());
        }
        this_task::yield();
        EXPECT_TRUE(other.done());
      })
      .get();
}

TEST(Waiting, EachSleeperWakesAfterItsOwnDeadline) {
  Scheduler scheduler(with_workers(1));
  Event called_off;
  auto far_off = scheduler.spawn([&] { return called_off.wait(Clock::now() + 1h); });
  std::vector<Future<bool>> sleepers;
  for (const auto time : {6ms, 2ms, -1ms, 4ms, 0ms}) {
    sleepers.push_back(scheduler.spawn([end = Clock::now() + time] {
      this_task::sleep_until(end);
      return Clock::now() >= end;
    }));
  }
  for (auto& sleeper : sleepers) EXPECT_TRUE(sleeper.get());
  called_off.set();
  EXPECT_TRUE(far_off.get());
}

TEST(Waiting, YieldTakesTurns) {
  Scheduler scheduler(with_workers(1));
  std::string order;
  scheduler
      .spawn([&] {
        EXPECT_FALSE(this_task::others_wait());
        this_task::yield();
        const auto play = [&](char name) {
          for (int round = 0; round < 3; ++round, this_task::yield()) order += name;
        };
        const auto other = spawn([&] { play('b'); });
        EXPECT_TRUE(this_task::others_wait());
        play('a');
      })
      .get();
  EXPECT_EQ(order, "ababab");
}

TEST(Waiting, AWokenTaskRunsNext) {
  std::string order;
  Event go;
  {
    Scheduler scheduler(with_workers(1));
    scheduler.post([&] { go.wait(), order += "woken "; });
    scheduler.post([&] {
      go.set();
      scheduler.post([&] { order += "new"; });
    });
  }
  EXPECT_EQ(order, "woken new");
}

TEST(Waiting, ATaskThatAThreadWakesGoesBeforeNewOnes) {
  Scheduler scheduler(with_workers(1));
  Event go;
  std::atomic<bool> holding{false};
  int begun = 0;
  auto woken = scheduler.spawn([&] { return go.wait(), begun; });
  std::vector<Future<void>> others(20);
  const auto holder = scheduler.spawn([&] { holding = true, block_until([&] { return !holding; }); });
  block_until([&] { return holding.load(); });
  for (auto& other : others) other = scheduler.spawn([&] { ++begun; });
  go.set();
  holding = false;
  EXPECT_LE(woken.get(), 1);
}

// Two tasks that wake each other until told to stop.
struct Rally {
  void play(std::uint32_t side) {
    while (true) {
      for (std::uint32_t seen = turn; seen % 2 != side; seen = turn) park(turn, seen);
      const bool last = stop;
      ++turn;
      wake(turn);
      if (last) return;
    }
  }
  ParkWord turn{0};
  std::atomic<bool> stop{false};
};

TEST(Waiting, TasksThatWakeEachOtherStarveNobody) {
  Scheduler scheduler(with_workers(1));
  Rally rally;
  auto first = scheduler.spawn([&] {
    const auto buried = spawn([&] { EXPECT_FALSE(rally.stop); });
    const auto second = spawn([&] { rally.play(1); });
    rally.play(0);
  });
  block_until([&] { return rally.turn > 1000; });
  auto late = scheduler.spawn([] { this_task::yield(), this_task::sleep_for(1ms); });
  EXPECT_TRUE(late.wait(Clock::now() + 10s));
  rally.stop = true;
}

TEST(Waiting, AWokenTaskLeavesAWakerThatGoesOn) {
  Scheduler scheduler(with_workers(2));
  for (int round = 0; round < 30; ++round) {
    Rally rally;
    Event go;
    auto woken = scheduler.spawn([&] { go.wait(); });
    scheduler
        .spawn([&] {
          // In some rounds, the other worker has been watching handovers.
          const std::array players{spawn([&] { rally.play(0); }), spawn([&] { rally.play(1); })};
          this_task::sleep_for(round * 30us);
          rally.stop = true;
          for (const auto& player : players) player.wait();
          go.set();
          EXPECT_TRUE(block_until([&] { return woken.done(); }));
        })
        .get();
  }
}

// The compiler would keep the address of one thread's errno.
[[gnu::noinline]] int exchange_errno(int value) {
  asm volatile("" : : : "memory");
  return std::exchange(errno, value);
}

void expect_a_clean_thread() {
  EXPECT_EQ(std::current_exception(), nullptr);
  EXPECT_EQ(std::uncaught_exceptions(), 0);
  EXPECT_EQ(detail::exchange_guard(0), 0);
  exchange_errno(EPIPE);
}

// Lets a child run on this stack, and then tasks on both workers, and goes on in another thread.
void wait_in_every_way() {
  spawn(expect_a_clean_thread).get();
  Scheduler::current().for_each_worker([](unsigned) { expect_a_clean_thread(); });
  this_task::sleep_for(100us);
  change_worker();
}

TEST(Waiting, ATasksGuardAndErrnoFollowItAndReachNoOther) {
  Scheduler scheduler(with_workers(2));
  scheduler
      .spawn([] {
        // No malloc heeds it in this program.
        const detail::HeapNumber guard = 1;
        detail::exchange_guard(guard);
        exchange_errno(EDOM);
        wait_in_every_way();
        EXPECT_EQ(exchange_errno(0), EDOM);
        parallel_for(0, 100, [](std::size_t) { EXPECT_EQ(detail::exchange_guard(0), 0); });
        EXPECT_EQ(detail::exchange_guard(0), guard);
      })
      .get();
}

TEST(Waiting, WorksInACatchBlockAndDuringUnwinding) {
  struct WaitsWhenItGoes {
    ~WaitsWhenItGoes() {  // NOLINT(bugprone-exception-escape)
      wait_in_every_way();
      EXPECT_EQ(std::uncaught_exceptions(), 1);
    }
  };
  Scheduler scheduler(with_workers(2));
  auto future = scheduler.spawn([] {
    try {
      const WaitsWhenItGoes waits;
      throw Error(ErrorKind::io, "still mine");
    } catch (const Error&) {
      wait_in_every_way();
      throw;
    }
  });
  EXPECT_TRUE(fails(ErrorKind::io, "still mine", [&] { future.get(); }));
  scheduler.for_each_worker([](unsigned) { expect_a_clean_thread(); });
}

TEST(Mutex, ExcludesTasksAndThreadsEvenAcrossAWait) {
  Mutex mutex;
  int count = 0;
  const auto add = [&] {
    for (int round = 0; round < 1000; ++round) {
      const std::lock_guard lock(mutex);
      const int seen = count;
      if (round % 16 == 0) this_task::yield();
      count = seen + 1;
    }
  };
  {
    Scheduler scheduler(with_workers(3));
    for (int task = 0; task < 8; ++task) scheduler.post(add);
    const std::jthread one(add), other(add);
  }
  EXPECT_EQ(count, 10'000);
  EXPECT_TRUE(mutex.try_lock());
  EXPECT_FALSE(mutex.try_lock());
}

TEST(ConditionVariable, LosesNoItemOfABoundedQueue) {
  Mutex mutex;
  ConditionVariable has_room, has_items;
  std::deque<int> queue;
  long sum = 0;
  const auto produce = [&] {
    for (int item = 1; item <= 500; ++item) {
      std::unique_lock lock(mutex);
      has_room.wait(lock, [&] { return queue.size() < 2; });
      queue.push_back(item);
      has_items.notify_one();
    }
  };
  const auto consume = [&](std::chrono::microseconds patience) {
    for (int taken = 0; taken < 500;) {
      std::unique_lock lock(mutex);
      if (!has_items.wait(
              lock, [&] { return !queue.empty(); }, Clock::now() + patience))
        continue;
      sum += queue.front();
      queue.pop_front();
      ++taken;
      lock.unlock();
      has_room.notify_one();
    }
  };
  {
    Scheduler scheduler(with_workers(2));
    // Short timeouts race with the wakes.
    for (const auto patience : {20us, 100us, 3'600'000'000us}) {
      scheduler.post(produce);
      scheduler.post([&, patience] { consume(patience); });
    }
    const std::jthread producer(produce), consumer(consume, 1h);
  }
  EXPECT_EQ(sum, 4 * 500 * 501 / 2);
}

TEST(ConditionVariable, TimesOutAndMayGoOnceItHasNotified) {
  Scheduler scheduler(with_workers(1));
  Mutex mutex;
  auto changed = std::make_unique<ConditionVariable>();
  bool ready = false;
  auto waiter = scheduler.spawn([&, &condition = *changed] {
    std::unique_lock lock(mutex, std::defer_lock);
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "lock the Mutex", [&] { condition.wait(lock); }));
    lock.lock();
    EXPECT_FALSE(condition.wait(
        lock, [&] { return ready; }, Clock::now() + 1ms));
    scheduler.post([&] {
      const std::lock_guard held(mutex);
      ready = true;
      changed->notify_all();
      changed.reset();
    });
    return condition.wait(lock, [&] { return ready; });
  });
  EXPECT_TRUE(waiter.get());
}

}  // namespace
}  // namespace memferry::testing
