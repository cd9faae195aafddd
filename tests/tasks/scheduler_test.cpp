#include <sys/resource.h>

#include <climits>
#include <csignal>

#include "tasks/tasks.hpp"

namespace memferry::testing {
namespace {

long fib(int n) {
  if (n < 2) return n;
  Future<long> child = spawn([n] { return fib(n - 1); });
  const long own = fib(n - 2);
  return own + child.get();
}

long thread_count() { return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}); }

TEST(Future, CarriesAValueOrAnException) {
  Scheduler scheduler(with_workers(2));
  auto box = scheduler.spawn([box = std::make_unique<int>(7)]() mutable { return std::move(box); });
  EXPECT_EQ(*box.get(), 7);
  EXPECT_FALSE(box.valid());
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "has no task", [&] { box.get(); }));

  auto failing = scheduler.spawn([] { spawn([] { throw Error(ErrorKind::io, "deep down"); }).get(); });
  EXPECT_TRUE(failing.wait());
  EXPECT_TRUE(fails(ErrorKind::io, "deep down", [&] { failing.get(); }));
}

TEST(Future, HoldsCapturesOfAnySizeAndAlignment) {
  struct alignas(256) Aligned {
    int value = 3;
  };
  Scheduler scheduler(with_workers(1));
  std::array<int, 1000> large{};
  large.back() = 4;
  EXPECT_EQ(scheduler.spawn([large] { return large.back(); }).get(), 4);
  const auto address =
      scheduler.spawn([one = Aligned()] { return reinterpret_cast<std::uintptr_t>(&one); }).get();
  EXPECT_EQ(address % 256, 0);
}

TEST(Future, TimesOutAndThenWakesThreadsAndTasks) {
  Scheduler scheduler(with_workers(1));
  Event go;
  const auto capture = std::make_shared<int>();
  const auto slow = scheduler.spawn([&go, capture] { go.wait(); });
  EXPECT_FALSE(slow.wait(Clock::now() + 1ms));
  EXPECT_FALSE(scheduler.spawn([&] { return slow.wait(Clock::now() + 1ms); }).get());
  const auto sees_the_end = [&] { EXPECT_TRUE(slow.wait() && capture.use_count() == 1); };
  Scheduler another(with_workers(1));
  const auto task = scheduler.spawn(sees_the_end), foreign_task = another.spawn(sees_the_end);
  const std::jthread thread(sees_the_end);
  go.set();
}

TEST(Future, WaitsWhenItGoesUnlessDetached) {
  int ended = 0;
  Event go;
  {
    Scheduler scheduler(with_workers(1));
    const auto slow = [&] {
      this_task::sleep_for(2ms);
      ++ended;
      throw std::runtime_error("dropped");
    };
    {
      auto future = scheduler.spawn(slow);
      future = scheduler.spawn(slow);
    }
    EXPECT_EQ(ended, 2);
    scheduler.spawn([&, slow] { go.wait(), slow(); }).detach();
    go.set();
  }
  EXPECT_EQ(ended, 3);
}

TEST(Scheduler, RunsRecursiveTasksOnAnyCountOfWorkers) {
  for (const unsigned workers : {1, 2, 5}) {
    Scheduler scheduler(with_workers(workers));
    EXPECT_EQ(scheduler.spawn([] { return fib(20); }).get(), 6765);
    EXPECT_EQ(scheduler.spawn([] { return &Scheduler::current(); }).get(), &scheduler);
  }
  EXPECT_EQ(&Scheduler::current(), &Scheduler::shared());
  EXPECT_EQ(Scheduler::shared().active_workers(), Machine::current().threads());
}

TEST(Scheduler, EveryWorkerTakesPart) {
  Scheduler scheduler(with_workers(4));
  for (int round = 0; round < 20; ++round) {
    std::atomic<int> arrived{0};
    const auto meet = [&] {
      ++arrived;
      EXPECT_TRUE(block_until([&] { return arrived == 4; }));
    };
    scheduler
        .spawn([&] {
          const std::array others{spawn(meet), spawn(meet), spawn(meet)};
          meet();
        })
        .get();
    std::this_thread::sleep_for(round * 20us);
  }
}

TEST(Scheduler, HigherPriorityGoesFirst) {
  std::string order;
  {
    Scheduler scheduler(with_workers(1));
    scheduler.post([&] {
      for (int round = 0; round < 2; ++round) {
        scheduler.post([&] { order += 'l'; }, {.priority = Priority::low});
        scheduler.post([&] { order += 'h'; }, {.priority = Priority::high});
      }
      spawn([&] { order += 'n'; }).get();
    });
  }
  EXPECT_EQ(order, "hhnll");
}

TEST(Scheduler, AHintedTaskStartsOnItsWorkerUnlessThatIsBusy) {
  Scheduler scheduler(with_workers(3));
  for (const unsigned worker : {2, 0, 1}) {
    const auto honoured = [&] {
      return scheduler.spawn(own_worker, {.worker = worker}).get() == static_cast<int>(worker);
    };
    int in_a_row = 0;
    EXPECT_TRUE(block_until([&] { return (in_a_row = honoured() ? in_a_row + 1 : 0) == 10; }));
  }
  std::atomic<int> busy{-1};
  std::atomic<bool> ran{false};
  auto holder = scheduler.spawn([&] { return busy = own_worker(), block_until([&] { return ran.load(); }); });
  block_until([&] { return busy >= 0; });
  scheduler.spawn([&] { ran = true; }, {.worker = busy.load()}).get();
  EXPECT_TRUE(holder.get());
}

TEST(Scheduler, RunningTasksLeaveInactiveWorkersAndComeBack) {
  Scheduler scheduler(with_workers(3));
  std::atomic<bool> stop{false};
  std::array<std::atomic<int>, 3> seen_on{-1, -1, -1};
  std::vector<Future<void>> pollers;
  pollers.reserve(seen_on.size());
  for (auto& seen : seen_on) {
    pollers.push_back(scheduler.spawn([&] {
      for (; !stop; std::this_thread::sleep_for(20us)) {
        seen = own_worker();
        if (this_task::others_wait()) this_task::yield();
      }
    }));
  }
  const auto all_apart = [&] {
    return (1 << (seen_on[0] + 1) | 1 << (seen_on[1] + 1) | 1 << (seen_on[2] + 1)) == 0b1110;
  };
  EXPECT_TRUE(block_until(all_apart));
  scheduler.set_active_workers(1);
  EXPECT_TRUE(block_until([&] { return std::count(seen_on.begin(), seen_on.end(), 0) == 3; }));
  EXPECT_EQ(scheduler.spawn(own_worker, {.worker = 2}).get(), 0);
  std::atomic<int> visited{0};
  scheduler.for_each_worker([&](unsigned worker) { visited += own_worker() == static_cast<int>(worker); });
  EXPECT_EQ(visited, 3);
  scheduler.set_active_workers(3);
  EXPECT_TRUE(block_until(all_apart));
  stop = true;
}

TEST(Scheduler, RefusesBadInputAndDestroysTheWork) {
  constexpr auto kInvalid = ErrorKind::invalid_argument;
  EXPECT_TRUE(fails(kInvalid, "not 4294967295", [] { Scheduler({.workers = UINT_MAX}); }));
  EXPECT_TRUE(fails(kInvalid, "give 16 KiB to", [] { Scheduler({.stack_size = 0}); }));
  Scheduler scheduler(with_workers(2));
  const auto capture = std::make_shared<int>();
  const auto post = [&](const TaskOptions& options) {
    scheduler.post([capture] { ADD_FAILURE(); }, options);
  };
  EXPECT_TRUE(fails(ErrorKind::unavailable, "choose dram:0", [&] { post({.place = "hbm:9"}); }));
  EXPECT_TRUE(fails(kInvalid, "not both", [&] { post({.place = "local", .near = &capture}); }));
  EXPECT_TRUE(fails(kInvalid, "give 0 to 1", [&] { post({.worker = 2}); }));
  EXPECT_EQ(capture.use_count(), 1);
  EXPECT_TRUE(fails(kInvalid, "no worker 2", [&] { (void)scheduler.node_of(2); }));
  for (const unsigned count : {0, 3}) {
    EXPECT_TRUE(fails(kInvalid, "give 1 to 2", [&] { scheduler.set_active_workers(count); }));
  }
}

TEST(Scheduler, StartsNoThreadUntilItIsUsed) {
  const long before = thread_count();
  Scheduler scheduler(with_workers(3));
  scheduler.set_active_workers(2);
  EXPECT_GE(Scheduler::shared().workers(), 1);
  EXPECT_LE(thread_count(), before);
  scheduler.spawn([] {}).get();
  EXPECT_GE(thread_count(), 4);
}

TEST(Scheduler, SleepsWhileItsTasksWait) {
  Scheduler scheduler(with_workers(3));
  Event go;
  const auto untimed = scheduler.spawn([&] { go.wait(); });
  const auto timed = scheduler.spawn([&] { go.wait(Clock::now() + 1h); });
  scheduler.spawn([] { fib(12); }).get();
  const auto is_still = [] {
    rusage before{}, after{};
    getrusage(RUSAGE_SELF, &before);
    const std::clock_t start = std::clock();
    std::this_thread::sleep_for(30ms);
    getrusage(RUSAGE_SELF, &after);
    return after.ru_nvcsw - before.ru_nvcsw <= 2 && std::clock() - start < CLOCKS_PER_SEC / 1000;
  };
  EXPECT_TRUE(block_until(is_still));
  go.set();
}

TEST(Scheduler, AForkedChildStartsAfresh) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "ThreadSanitizer cannot start threads in the child of a process that had some";
#endif
  Scheduler scheduler(with_workers(2));
  Event go;
  auto left_behind = scheduler.spawn([&] { go.wait(); });
  auto ended = scheduler.spawn([] { return 5; });
  ended.wait();
  const auto works = [&] {
    const bool refused = fails(ErrorKind::cancelled, "parent process", [&] { left_behind.wait(); });
    left_behind = {};
    go.set();
    return refused && ended.get() == 5 && !this_task::worker() &&
           scheduler.spawn([] { return this_task::sleep_for(1ms), fib(10); }).get() == 55;
  };
  // The sanitizers' own locks are not safe from a fork while other threads allocate.
  std::this_thread::sleep_for(20ms);
  EXPECT_TRUE(holds_in_child(works));
  EXPECT_TRUE(
      scheduler.spawn([&] { return std::this_thread::sleep_for(20ms), holds_in_child(works); }).get());
  go.set();
}

TEST(Scheduler, AForkedChildEndsWithItsTaskEvenOnAParentsStack) {
  Scheduler scheduler(with_workers(1));
  const pid_t child = scheduler
                          .spawn([] {
                            const pid_t forked = spawn(fork).get();
                            if (forked == 0) _exit(1);
                            return forked;
                          })
                          .get();
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

// A program that a task starts inherits this mask.
TEST(Scheduler, TasksBlockTheSignalsThatTheirStarterDid) {
  std::thread([] {
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    pthread_sigmask(SIG_SETMASK, &blocked, nullptr);
    Scheduler(with_workers(2)).for_each_worker([](unsigned) {
      sigset_t own;
      pthread_sigmask(SIG_SETMASK, nullptr, &own);
      EXPECT_EQ(sigismember(&own, SIGUSR1), 1);
      EXPECT_EQ(sigismember(&own, SIGTERM), 0);
    });
  }).join();
}

class SchedulerDeathTest : public ::testing::Test {
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(SchedulerDeathTest, TheProcessMayExitWhileTasksRun) {
  const auto leave = [] {
    for (int task = 0; task < 4; ++task) {
      Scheduler::shared().post(
          [held = std::make_unique<int>()] { this_task::sleep_for(Clock::duration::max()); });
      Scheduler::shared().post([] {
        while (true) this_task::yield();
      });
    }
    static Scheduler own(with_workers(1));
    own.spawn([] { std::exit(3); }).get();
  };
  EXPECT_EXIT(leave(), ::testing::ExitedWithCode(3), "^$");
}

TEST_F(SchedulerDeathTest, APostedTaskThatThrowsEndsTheProcess) {
  EXPECT_DEATH(Scheduler(with_workers(1)).post([] { throw std::runtime_error("nobody hears"); }),
               "nobody hears");
}

// Returns a value that needs every frame. ASan would move the frames to the heap.
__attribute__((no_sanitize("address"))) int fill_stack(std::size_t bytes) {
  std::array<volatile char, 1024> frame;
  frame.front() = 1;
  return (bytes <= frame.size() ? 0 : fill_stack(bytes - frame.size())) + frame.front();
}

TEST_F(SchedulerDeathTest, AStackOverflowHitsTheGuard) {
  const auto overflow = [] {
    Scheduler scheduler({.workers = 1, .stack_size = 64 * KiB, .machine = &one_node()});
    // With a neighbour below, an overflow past no guard would go unnoticed.
    scheduler
        .spawn([] {
          const auto neighbour = spawn([] {});
          this_task::yield();
          fill_stack(400 * KiB);
          _exit(0);
        })
        .get();
  };
  EXPECT_DEATH(overflow(), "");
}

int nest(int depth) {
  std::array<volatile char, 4096> frame;
  frame.front() = 1;
  fill_stack(32 * KiB);
  return (depth == 0 ? 0 : spawn([depth] { return nest(depth - 1); }).get()) + frame.front();
}

TEST(Scheduler, EveryTaskOfADeepChainHasItsStack) {
  Scheduler scheduler({.workers = 1, .stack_size = 64 * KiB, .machine = &one_node()});
  EXPECT_EQ(scheduler.spawn([] { return nest(500); }).get(), 501);
}

TEST(Scheduler, MoreParentsThanStacksMayWaitForChildrenOfLowPriority) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer takes too much memory for each stack";
#endif
  Scheduler scheduler({.workers = 1, .stack_size = 16 * KiB, .machine = &one_node()});
  const auto parent = [] { return spawn([] { return 1; }, {.priority = Priority::low}).get(); };
  const auto count_children = [&] {
    std::vector<Future<int>> parents(30'000);
    for (auto& one : parents) one = spawn(parent);
    int children = 0;
    for (auto& one : parents) children += one.get();
    return children;
  };
  EXPECT_EQ(scheduler.spawn(count_children).get(), 30'000);
}

TEST(Scheduler, TasksWaitForAStackAndFailIfNoneComes) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer cannot live with a limit on addresses";
#endif
  EXPECT_TRUE(holds_in_child([] {
    Scheduler scheduler({.workers = 1, .stack_size = 1 * GiB, .machine = &one_node()});
    std::uint64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit limit{pages * page_size() + 2500 * MiB, RLIM_INFINITY};
    setrlimit(RLIMIT_AS, &limit);
    std::vector<Future<void>> sleepers(20);
    for (auto& sleeper : sleepers) sleeper = scheduler.spawn([] { this_task::sleep_for(1ms); });
    for (auto& sleeper : sleepers) sleeper.get();
    Event go;
    const auto wait = [&] { return go.wait(); };
    std::array futures{scheduler.spawn(wait), scheduler.spawn(wait), scheduler.spawn(wait)};
    const bool refused = fails(ErrorKind::out_of_memory, "vm.max_map_count", [&] { futures[2].get(); });
    go.set();
    return refused && futures[0].get() && futures[1].get() && scheduler.spawn(wait).get();
  }));
}

}  // namespace
}  // namespace memferry::testing
