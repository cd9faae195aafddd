// The cost of a task, a loop, a yield, a lock and a signal, beside oneTBB, OpenMP and pthreads.
// Each runtime has as many threads as the process may run at once.
#include <condition_variable>
#include <mutex>

#include "harness.hpp"

#ifdef MEMFERRY_BENCH_TBB
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/mutex.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_group.h>
#endif
#ifdef MEMFERRY_BENCH_OPENMP
#include <omp.h>
#endif

namespace {

using Count = std::uint64_t;

unsigned threads() { return mf::Machine::current().threads(); }

// Each runtime says how to get inside it, to run two things at once, to run many, and to run a loop.
struct Ours {
  static constexpr const char* kName = "memferry";
  using Mutex = mf::Mutex;

  static void enter(const std::function<void()>& work) { mf::spawn(work).get(); }

  static void both(auto child, auto own) {
    auto future = mf::spawn(child);
    own();
    future.get();
  }

  static void many(Count count, const auto& child) {
    std::vector<mf::Future<void>> futures;
    futures.reserve(count);
    for (Count at = 0; at < count; ++at) futures.push_back(mf::spawn([=] { child(at); }));
    for (auto& future : futures) future.get();
  }

  static void loop(Count count, bool /*even*/, auto body) { mf::parallel_for(0, count, body); }
};

#ifdef MEMFERRY_BENCH_TBB
struct Tbb {
  static constexpr const char* kName = "oneTBB";
  using Mutex = tbb::mutex;

  static void enter(const std::function<void()>& work) { work(); }

  static void both(auto child, auto own) {
    tbb::task_group group;
    group.run(child);
    own();
    group.wait();
  }

  static void many(Count count, auto child) {
    tbb::task_group group;
    for (Count at = 0; at < count; ++at) group.run([=] { child(at); });
    group.wait();
  }

  static void loop(Count count, bool even, auto body) {
    const tbb::blocked_range<Count> all(0, count);
    const auto piece = [&](const tbb::blocked_range<Count>& range) { body(range.begin(), range.end()); };
    even ? tbb::parallel_for(all, piece, tbb::static_partitioner()) : tbb::parallel_for(all, piece);
  }
};
#endif

#ifdef MEMFERRY_BENCH_OPENMP
struct OpenMp {
  static constexpr const char* kName = "OpenMP";

  struct Mutex {
    Mutex() { omp_init_lock(&state); }
    ~Mutex() { omp_destroy_lock(&state); }
    void lock() { omp_set_lock(&state); }
    void unlock() { omp_unset_lock(&state); }
    omp_lock_t state{};
  };

  static void enter(const std::function<void()>& work) {
#pragma omp parallel
#pragma omp single
    work();
  }

  static void both(auto child, auto own) {
#pragma omp task
    child();
    own();
#pragma omp taskwait
  }

  static void many(Count count, auto child) {
    for (Count at = 0; at < count; ++at) {
#pragma omp task
      child(at);
    }
#pragma omp taskwait
  }

  static void loop(Count count, bool even, auto body) {
    const Count pieces = Count{threads()} * (even ? 1 : 64);
    omp_set_schedule(even ? omp_sched_static : omp_sched_dynamic, 1);
#pragma omp parallel for schedule(runtime)
    for (Count at = 0; at < pieces; ++at) body(count * at / pieces, count * (at + 1) / pieces);
  }
};
#endif

struct Threads {
  static constexpr const char* kName = "pthreads";
  using Mutex = std::mutex;

  static void enter(const std::function<void()>& work) { work(); }

  static void both(auto child, auto own) {
    const std::jthread thread(child);
    own();
  }

  static void many(Count count, auto child) {
    std::vector<std::jthread> all;
    for (Count at = 0; at < count; ++at) all.emplace_back(child, at);
  }

  static void loop(Count count, bool /*even*/, auto body) {
    const Count pieces = threads();
    std::vector<std::jthread> others;
    for (Count at = 1; at < pieces; ++at)
      others.emplace_back(body, count * at / pieces, count * (at + 1) / pieces);
    body(0, count / pieces);
  }
};

// Idle workers spin for a while, and would take CPUs from the next contender.
void wait_until_idle() {
  for (int tries = 0; tries < 200; ++tries) {
    const auto times = bench::timed([] { std::this_thread::sleep_for(std::chrono::milliseconds(5)); });
    if (times.process < times.wall / 20) return;
  }
}

class Race {
 public:
  explicit Race(const bench::Arguments& arguments)
      : only_(arguments.texts("only").empty() ? "" : arguments.text("only")),
        rounds_(arguments.number("rounds")),
        seconds_(static_cast<double>(arguments.number("microseconds")) / 1e6) {}

  /// `work(times)` does and checks `times` times `operations` operations. A turn reports the time of one.
  void add(const std::string& name, const std::string& who, Count operations,
           const std::function<void(Count)>& work) {
    if (!name.starts_with(only_)) return;
    Count times = 1;
    // Twice, since a hiccup would leave the turn too short.
    const auto too_short = [&] { return bench::timed([&] { work(times); }).wall < seconds_ / 2; };
    for (int long_enough = 0; long_enough < 2;) too_short() ? times *= 2 : ++long_enough;
    turns_[name].emplace_back([=] {
      wait_until_idle();
      work(times / 8 + 1);
      bench::print_times(name, who, bench::timed([&] { work(times); }), times * operations);
    });
    if (turns_[name].size() == 1) order_.push_back(name);
  }

  void run() {
    for (const std::string& name : order_) bench::take_turns(rounds_, turns_[name]);
  }

 private:
  std::string only_;  // How the names of the cases to run begin.
  Count rounds_;
  double seconds_;
  std::map<std::string, std::vector<std::function<void()>>> turns_;
  std::vector<std::string> order_;
};

void check(Count got, Count wanted) {
  bench::require(got == wanted, "a result is " + std::to_string(got) + ", not " + std::to_string(wanted));
}

template <class Runtime>
Count fib(Count n) {
  if (n < 2) return n;
  Count one = 0, other = 0;
  Runtime::both([&one, n] { one = fib<Runtime>(n - 1); }, [&] { other = fib<Runtime>(n - 2); });
  return one + other;
}

template <class Runtime>
void add_tasks(Race& race) {
  race.add("spawn and join, one at a time", Runtime::kName, 1, [](Count times) {
    Count ran = 0;
    Runtime::enter([&] {
      for (Count at = 0; at < times; ++at) Runtime::both([&ran] { ++ran; }, [] {});
    });
    check(ran, times);
  });
  static constexpr Count kMany = 256;
  race.add("spawn 256 and join them, for each", Runtime::kName, kMany, [](Count times) {
    struct alignas(64) Tally {
      Count ran = 0;
    };
    std::vector<Tally> tallies(kMany);
    Runtime::enter([&] {
      for (Count at = 0; at < times; ++at)
        Runtime::many(kMany, [&tallies](Count own) { ++tallies[own].ran; });
    });
    for (const Tally& tally : tallies) check(tally.ran, times);
  });
  race.add("one task, from outside the runtime", Runtime::kName, 1, [](Count times) {
    Count ran = 0;
    for (Count at = 0; at < times; ++at) {
      if constexpr (std::is_same_v<Runtime, Ours>) {
        mf::spawn([&ran] { ++ran; }).get();
      } else {
        Runtime::enter([&] { Runtime::both([&ran] { ++ran; }, [] {}); });
      }
    }
    check(ran, times);
  });
  if constexpr (!std::is_same_v<Runtime, Threads>) {
    constexpr Count kTasks = 121'392;
    race.add("fib(25) with no cut-off, for each task", Runtime::kName, kTasks, [](Count times) {
      for (Count at = 0; at < times; ++at) Runtime::enter([] { check(fib<Runtime>(25), 75'025); });
    });
  }
}

// One copy of each kernel serves all contenders.
[[gnu::noinline]] void count_up(std::uint32_t* items, Count from, Count to) {
  for (; from < to; ++from) ++items[from];
}

[[gnu::noinline]] void count_up_unevenly(std::uint32_t* items, Count from, Count to) {
  for (; from < to; ++from) {
    Count mixed = from;
    for (Count step = 0; step < from; ++step) mixed = mixed * mixed + step;
    bench::keep(mixed);
    ++items[from];
  }
}

template <class Runtime>
void add_loops(Race& race) {
  const auto add = [&](const char* name, Count size, bool even) {
    const auto items = std::make_shared<std::vector<std::uint32_t>>(size);
    race.add(name, Runtime::kName, 1, [=](Count times) {
      const std::uint32_t wanted = items->front() + times;
      const auto body = [data = items->data(), even](Count from, Count to) {
        (even ? count_up : count_up_unevenly)(data, from, to);
      };
      for (Count at = 0; at < times; ++at) Runtime::loop(size, even, body);
      check(std::ranges::count(*items, wanted), size);
    });
  };
  add("parallel for, 64 Ki additions", 64 << 10, true);
  add("parallel for, 1 Mi additions", 1 << 20, true);
  add("parallel for, 2000 items of rising cost", 2000, false);
}

template <class Runtime>
void add_locks(Race& race) {
  for (const Count lockers : {1, 4}) {
    const std::string name = lockers == 1 ? "lock and unlock, alone" : "lock and unlock, 4 at once";
    race.add(name, Runtime::kName, lockers, [=](Count times) {
      struct alignas(128) {
        typename Runtime::Mutex mutex;
        Count count = 0;
      } shared;
      Runtime::enter([&] {
        Runtime::many(lockers, [&shared, times](Count) {
          for (Count at = 0; at < times; ++at) {
            const std::lock_guard lock(shared.mutex);
            ++shared.count;
          }
        });
      });
      check(shared.count, times * lockers);
    });
  }
}

template <class Runtime>
void add_all(Race& race) {
  add_tasks<Runtime>(race);
  add_loops<Runtime>(race);
  add_locks<Runtime>(race);
}

using Pair = std::function<void(const std::function<void(Count)>&)>;

void on_one_cpu(const std::function<void(Count)>& side) {
  const mf::Place one_cpu{.name = "one CPU", .cpus = {mf::Machine::current().cpus().front()}};
  Threads::many(2, [&](Count own) {
    bench::run_near(one_cpu);
    side(own);
  });
}

void on_one_worker(const std::function<void(Count)>& side) {
  mf::Scheduler::shared().set_active_workers(1);
  Ours::enter([&] { Ours::many(2, side); });
  mf::Scheduler::shared().set_active_workers(threads());
}

// A task of oneTBB or OpenMP can neither yield nor wait for a condition, so threads are the only peer.
void add_yield(Race& race, const char* who, const Pair& pair) {
  race.add("yield, between two on one CPU", who, 2, [=](Count times) {
    std::atomic<Count> turn{0};
    pair([&](Count own) {
      for (Count at = own; at < 2 * times; at += 2) {
        while (turn.load(std::memory_order_acquire) != at) mf::this_task::yield();
        turn.store(at + 1, std::memory_order_release);
      }
    });
    check(turn, 2 * times);
  });
}

template <class Mutex, class Condition>
void add_signal(Race& race, const char* who, const Pair& pair) {
  race.add("signal a condition variable, in turns", who, 2, [=](Count times) {
    Mutex mutex;
    Condition changed;
    Count turn = 0;
    pair([&](Count own) {
      for (Count at = own; at < 2 * times; at += 2) {
        std::unique_lock lock(mutex);
        changed.wait(lock, [&] { return turn == at; });
        ++turn;
        lock.unlock();
        changed.notify_one();
      }
    });
    check(turn, 2 * times);
  });
}

}  // namespace

int main(int count, char** words) {
  return bench::run(count, words, [](const bench::Arguments& arguments) {
    Race race(arguments);
    add_all<Ours>(race);
#ifdef MEMFERRY_BENCH_TBB
    const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, threads());
    add_all<Tbb>(race);
#endif
#ifdef MEMFERRY_BENCH_OPENMP
    omp_set_num_threads(static_cast<int>(threads()));
    add_all<OpenMp>(race);
#endif
    add_all<Threads>(race);
    add_yield(race, "memferry", on_one_worker);
    add_yield(race, "pthreads", on_one_cpu);
    add_signal<mf::Mutex, mf::ConditionVariable>(
        race, "memferry", [](const auto& side) { Ours::enter([&] { Ours::many(2, side); }); });
    add_signal<std::mutex, std::condition_variable>(race, "pthreads",
                                                    [](const auto& side) { Threads::many(2, side); });
    add_signal<std::mutex, std::condition_variable>(race, "pthreads on one CPU", on_one_cpu);
    race.run();
  });
}
