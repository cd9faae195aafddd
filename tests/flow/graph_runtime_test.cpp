// How graphs use memory and cores, and the parts that decide it.
#include <deque>
#include <mutex>
#include <set>

#include "flow/graph_support.hpp"
#include "memferry/base/trace.hpp"

namespace memferry::testing {
namespace {

using namespace std::chrono_literals;

TEST(GraphRuntime, ALoneMessageIsNotHeldBack) {
  in_every_way([](const RunOptions& options) {
    Channel<int> answers(1);
    // It sends nothing more until the last message has come out, after a burst too.
    const auto source = [&](Out<int>& out) {
      for (int round = 0; round < 4; ++round) {
        for (int filler = 0; filler < round % 2 * 50; ++filler) out.push(-1);
        out.push(round);
        ASSERT_EQ(answers.pop(Clock::now() + 60s), round);
      }
    };
    Graph g;
    g += source >> pass_on() * 3 >> (pass_on() * 2).ordered() >> [&](int number) {
      if (number >= 0) answers.push(number);
    };
    g.run(options);
  });
}

// Returns the most messages that existed at once.
int most_alive(std::optional<int> capacity, int count, Clock::duration each, const RunOptions& options) {
  int most = 0;
  const Kernel slow([&](const Counted&) {
    most = std::max(most, Counted::alive.load());
    std::this_thread::sleep_for(each);
  });
  Graph g;
  g += count_to(count) >> [](int number) { return Counted(number); } >>
       (capacity ? slow.capacity(*capacity) : slow);
  g.run(options);
  return most;
}

// Beside those in the queue, each side has one message in hand.
TEST(GraphRuntime, AFastProducerStaysWithinTheCapacity) {
  in_every_way([](const RunOptions& options) { EXPECT_LE(most_alive(5, 100, 0ms, options), 5 + 2); });
}

TEST(GraphRuntime, FewMessagesWaitForASlowConsumerByDefault) {
  Scheduler scheduler({.workers = 1});
  TaskExecutor executor(scheduler);
  for (const Schedule* schedule : {&Schedule::polling(), &Schedule::mixed()}) {
    EXPECT_LE(most_alive(std::nullopt, 50, 1ms, {.executor = &executor, .schedule = schedule}), 4 + 2);
  }
}

struct Watched final : TaskExecutor {
  void park(const ParkWord& word, std::uint32_t expected) override {
    ++parked;
    TaskExecutor::park(word, expected);
    --parked;
    ++calls;
  }
  Deadline now() const noexcept override { return ++calls, Clock::now(); }
  std::atomic<int> parked{0};
  mutable std::atomic<int> calls{0};
};

TEST(GraphRuntime, AnIdleGraphDoesNothing) {
  Watched executor;
  Numbers seen;
  const auto source = [&](Out<int>& out) {
    out.push(0);
    // The supervisor, and the workers of two kernels.
    while (executor.parked < 3) this_task::sleep_for(1ms);
    const int before = executor.calls;
    this_task::sleep_for(50ms);
    EXPECT_EQ(executor.calls, before);
  };
  Graph g;
  g += source >> pass_on() >> collect_into(seen);
  g.run({.executor = &executor, .schedule = &Schedule::polling()});
  EXPECT_EQ(seen, numbers(1));
}

TEST(GraphRuntime, HintsAndSchedulesDecideWhatIsQueued) {
  const auto queued = [](const Schedule& schedule) {
    Numbers seen, counts;
    Graph g;
    g += count_to(100) >> group(pass_on() >> pass_on()) >> collect_into(seen) * 0;
    g.run({.schedule = &schedule});
    for (const EdgeStats& edge : g.stats()) {
      EXPECT_EQ(edge.messages, 100);
      counts.push_back(static_cast<int>(edge.queued));
    }
    return sorted(counts);
  };
  EXPECT_EQ(queued(Schedule::polling()), (Numbers{100, 100, 100}));
  EXPECT_EQ(queued(Schedule::one_shot()), (Numbers{0, 0, 0}));
  EXPECT_EQ(queued(Schedule::mixed()), (Numbers{0, 0, 100}));
}

TEST(GraphRuntime, TheDefaultUsesAnotherCoreOnlyWhereThatPays) {
  const auto follows = [](std::chrono::nanoseconds up, std::chrono::nanoseconds down, unsigned replicas,
                          bool idle) {
    return Schedule::adaptive().follows({up, down, 1, replicas, 8, idle});
  };
  EXPECT_TRUE(follows(10ns, 10ns, 1, true));
  EXPECT_TRUE(follows(10ns, 10ns, 4, true));
  EXPECT_TRUE(follows(10ns, 1ms, 1, true));
  EXPECT_TRUE(follows(1ms, 1us, 4, true));
  EXPECT_TRUE(follows(1ms, 1ms, 1, false));
  EXPECT_FALSE(follows(1us, 1us, 1, true));
  EXPECT_FALSE(follows(10ns, 1us, 4, false));
}

TEST(GraphRuntime, ReplicasRunSideBySide) {
  for (const Schedule* schedule : {&Schedule::adaptive(), &Schedule::one_shot()}) {
    ThreadExecutor executor;
    if (executor.cores() == 1) GTEST_SKIP() << "needs two cores";
    std::array<Event, 2> here;
    const auto meet = [&](int number) {
      here[number].set();
      EXPECT_TRUE(here[1 - number].wait(Clock::now() + 60s));
    };
    Graph g;
    g += count_to(2) >> meet * 2;
    g.run({.executor = &executor, .schedule = schedule});
  }
}

// Carries plain messages as bytes, as a hardware queue would.
struct ByteQueues final : Allocator {
  struct Queue final : Link {
    explicit Queue(const Request& request) : size(request.type.size), room(request.capacity * size) {}
    void push(void* message) override {
      const std::lock_guard lock(mutex);
      std::copy_n(static_cast<char*>(message), size, std::back_inserter(bytes));
      EXPECT_LE(bytes.size(), room);
    }
    bool try_pop(void* into) override {
      const std::lock_guard lock(mutex);
      if (bytes.empty()) return false;
      std::copy_n(bytes.begin(), size, static_cast<char*>(into));
      bytes.erase(bytes.begin(), bytes.begin() + static_cast<std::ptrdiff_t>(size));
      return true;
    }
    const std::size_t size, room;
    std::mutex mutex;
    std::deque<char> bytes;
  };
  std::unique_ptr<Link> make_link(const Request& request) const override {
    EXPECT_TRUE(request.type.plain);
    EXPECT_EQ(request.consumer_core, 0);
    ++made;
    return std::make_unique<Queue>(request);
  }
  mutable std::atomic<int> made{0};
};

struct AllOnCore final : Partitioner {
  explicit AllOnCore(unsigned number) : core(number) {}
  std::vector<Share> partition(const GraphShape& shape, unsigned /*cores*/) const override {
    std::vector<Share> shares;
    for (const auto& kernel : shape.kernels) shares.push_back({0, std::vector(kernel.replicas, core)});
    return shares;
  }
  unsigned core;
};

TEST(GraphRuntime, EachPartCanBeReplaced) {
  struct OwnQueues final : ThreadExecutor {
    const Allocator& allocator() const noexcept override { return queues; }
    ByteQueues queues;
  } executor;
  const AllOnCore first(0), absent(9999);
  Numbers seen;
  Graph g;
  g += count_to(100) >> pass_on().capacity(3) >> collect_into(seen);
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "partitioner", [&] { g.run({.partitioner = &absent}); }));
  g.run({.executor = &executor, .partitioner = &first});
  EXPECT_EQ(seen, numbers(100));
  EXPECT_EQ(executor.queues.made, 2);
}

TEST(GraphRuntime, ThePartitionerSpreadsReplicasAndKeepsAGroupTogether) {
  const GraphShape shape{.kernels = {{"a", 1, 7}, {"b", 3}, {"c", 1, 7}, {"d", 1}}};
  const auto shares = Partitioner::standard().partition(shape, 4);
  EXPECT_EQ(shares[0].cores, shares[2].cores);
  EXPECT_EQ(shares[0].group, shares[2].group);
  EXPECT_NE(shares[0].group, shares[3].group);
  EXPECT_NE(shares[0].cores, shares[3].cores);
  EXPECT_EQ(std::set(shares[1].cores.begin(), shares[1].cores.end()).size(), 3);
}

TEST(GraphRuntime, DrawsItselfWithTrafficAndNamesEscaped) {
  Numbers seen;
  Graph g;
  g += count_to(7, "a\"]; x -> y [\\N&lt;\n\xff") >> group(pass_on() * 2 >> collect_into(seen));
  EXPECT_EQ(g.dot().find("messages"), std::string::npos);
  g.run();
  for (const char* part :
       {R"(k0 [label="a\"]; x -> y [\\N&amp;lt;\n)", "\\n\uFFFD\"];", "k1 [label=\"kernel 2 * 2\"]",
        "cluster_0 { k1; k2; }", "k1 -> k2 [label=\"7 messages\\n", "\\nblocked 0."}) {
    EXPECT_NE(g.dot().find(part), std::string::npos) << part << " is not in " << g.dot();
  }
}

TEST(GraphRuntime, TracesWorkAndBlockedTime) {
  const TempDir folder;
  Watched executor;
  // It holds its first message until the supervisor and the source are both asleep.
  const auto slow = [&](int number) {
    do this_task::sleep_for(1ms);
    while (number == 0 && executor.parked < 2);
  };
  Graph g;
  g += count_to(5, "fast") >> Kernel(slow, "slow").capacity(1);
  trace::start();
  g.run({.executor = &executor, .schedule = &Schedule::polling()});
  trace::stop(folder.path() / "trace.json");
  const Bytes bytes = read_file(folder.path() / "trace.json");
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  EXPECT_NE(text.find("\"cat\":\"slow\""), text.npos);
  EXPECT_NE(text.find("\"name\":\"fast on slow\""), text.npos);
  EXPECT_GT(g.stats()[0].blocked, 0ns);
}

}  // namespace
}  // namespace memferry::testing
