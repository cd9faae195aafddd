// The real code of a graph's run, built on the Explorer's atomics, in every interleaving of its workers and
// its supervisor that has up to a few preemptions.
#include <gtest/gtest.h>

#include <deque>

#include "flow/graph/run.hpp"
#include "memferry/flow/graph.hpp"

namespace memferry::testing {
namespace {

using flow::Word;

// A link promises no more than a release and an acquire.
struct ModelLinks final : Allocator {
  struct Queue final : Link {
    void push(void* message) override {
      messages.push_back(*static_cast<int*>(message));
      count.store(messages.size(), std::memory_order_release);
    }
    bool try_pop(void* into) override {
      if (count.load(std::memory_order_acquire) == taken) return false;
      *static_cast<int*>(into) = messages[taken++];
      return true;
    }
    std::vector<int> messages;
    Word count{0};
    std::size_t taken = 0;
  };
  [[nodiscard]] std::unique_ptr<Link> make_link(const Request& /*request*/) const override {
    // The Explorer knows a word by its address, so none may be freed during a run.
    struct Handle final : Link {
      explicit Handle(Link& to) : queue(to) {}
      void push(void* message) override { queue.push(message); }
      bool try_pop(void* into) override { return queue.try_pop(into); }
      Link& queue;
    };
    return std::make_unique<Handle>(queues.emplace_back());
  }
  mutable std::deque<Queue> queues;
};

// Each core is one of the Explorer's threads, which waits for the one worker that starts there. Time stands.
struct ModelCores final : Executor, Partitioner {
  enum : std::uint32_t { kWaiting, kGiven, kDismissed };
  struct Core {
    Word state{kWaiting};
    std::function<void()> work;
  };

  [[nodiscard]] std::vector<Share> partition(const GraphShape& shape, unsigned /*cores*/) const override {
    std::vector<Share> shares;
    for (unsigned next = 0; const GraphShape::Node& kernel : shape.kernels) {
      Share& share = shares.emplace_back(Share{next});
      while (share.cores.size() < kernel.replicas) share.cores.push_back(next++);
    }
    return shares;
  }

  std::unique_ptr<Worker> start(std::function<void()> work, unsigned core) override {
    all.at(core).work = std::move(work);
    tell(all[core], kGiven);
    return std::make_unique<Worker>();
  }
  static void tell(Core& core, std::uint32_t news) {
    std::uint32_t waiting = kWaiting;
    if (core.state.compare_exchange_strong(waiting, news)) flow::wake_sleeper(core.state);
  }
  static void serve(Core& core) {
    flow::sleep_while(core.state, kWaiting);
    if (core.work) core.work();
  }

  [[nodiscard]] unsigned cores() const noexcept override { return all.size(); }
  [[nodiscard]] bool has_idle_core() const noexcept override { return true; }
  void yield() override { has_paused = true; }
  void pause(std::chrono::nanoseconds /*time*/) noexcept override { has_paused = true; }
  [[nodiscard]] Deadline now() const noexcept override { return Deadline(std::chrono::hours(1)); }

  std::array<Core, 3> all;
};

enum Way { polling, helping, following };

struct Fixed final : Schedule {
  explicit Fixed(Way kept) : way(kept) {}
  [[nodiscard]] bool follows(const Edge& /*edge*/) const noexcept override { return way == following; }
  [[nodiscard]] bool helps() const noexcept override { return way != Way::polling; }
  Way way;
};

struct World {
  /// A sink whose messages are the outcome.
  auto sink() {
    return Kernel([this](int number) { note(number); });
  }
  void note(int number) {
    seen.push_back(number);
    Explorer::current->note_message(number);
  }
  void give_signal() {
    signal.exchange(1);
    flow::wake_sleeper(signal);
  }
  void operator+=(const auto& chain) { blueprint.add(chain.wiring); }

  [[nodiscard]] std::size_t workers() const {
    std::size_t count = 0;
    for (const auto& kernel : blueprint.kernels) count += kernel->replicas;
    return count;
  }

  ModelCores cores;
  ModelLinks links;
  flow::Blueprint blueprint;
  std::optional<flow::Run> run;
  Word signal{0};
  std::vector<int> seen;
  std::exception_ptr failure;
};

struct Script {
  void (*build)(World& world);
  std::vector<std::vector<int>> outcomes;  // Any one will do. With none, the run must fail.
};

auto source(std::vector<int> messages) {
  return Kernel([messages = std::move(messages)](Out<int>& out) {
    for (const int message : messages) out.push(message);
  });
}

std::string explore(const Script& script, Way way, int preemptions, Fault with = Fault::none) {
  fault = with;
  const Fixed schedule(way);
  Explorer explorer(Explorer::HeavyFence::absent, preemptions);
  std::optional<World> world;
  const auto abandon = [&] {
    is_abandoned = true;
    // Work that is dropped reports to its run.
    for (auto& core : world->cores.all) core.work = {};
    world.reset();
    is_abandoned = has_paused = false;
  };
  const std::string failure = explorer.explore([&] {
    if (world) abandon();
    World& it = world.emplace();
    script.build(it);
    it.run.emplace(it.blueprint,
                   RunOptions{.schedule = &schedule, .allocator = &it.links, .partitioner = &it.cores},
                   it.cores);
    Explorer::Scene scene{.ended_well = [&] {
      return it.failure ? script.outcomes.empty() : std::ranges::count(script.outcomes, it.seen) != 0;
    }};
    const std::span cores(it.cores.all.data(), it.workers());
    scene.threads.emplace_back([&it, cores] {
      it.failure = it.run->supervise();
      for (auto& core : cores) ModelCores::tell(core, ModelCores::kDismissed);
    });
    for (auto& core : cores) scene.threads.emplace_back([&core] { ModelCores::serve(core); });
    return scene;
  });
  abandon();
  EXPECT_TRUE(!failure.empty() || explorer.states() > 100);
  return failure;
}

void check(const Script& script) {
  EXPECT_EQ(explore(script, helping, 1), "");
  EXPECT_EQ(explore(script, following, 1), "");
}

const Script kFullLane{[](World& g) { g += source({1, 2}) >> g.sink().capacity(1); }, {{1, 2}}};

// The source stays until the sink has its message, so no closing lane or rest can make up for a lost wake.
void lone_messages(World& g) {
  const auto send = [&g](Out<int>& out) {
    for (int number = 1; number <= 3; ++number) out.push(number);
    while (g.signal.load() == 0) flow::sleep_while(g.signal, 0);
  };
  g += send >> [&g](int number) {
    g.note(number);
    if (number == 3) g.give_signal();
  };
}
const Script kLoneMessage{lone_messages, {{1, 2, 3}}};

// Likewise, the sink stays until the source has gone on.
void room_for_one(World& g) {
  const auto send = [&g](Out<int>& out) {
    out.push(1);
    out.push(2);
    g.give_signal();
  };
  g += send >> Kernel([&g](int number) {
                 g.note(number);
                 while (g.signal.load() == 0) flow::sleep_while(g.signal, 0);
               }).capacity(1);
}
const Script kRoomForOne{room_for_one, {{1, 2}}};

TEST(GraphModel, FindsAMissingFence) {
  EXPECT_EQ(explore(kLoneMessage, helping, 2, Fault::no_fence), "a thread sleeps for ever");
}

TEST(GraphModel, FindsAStoreThatDoesNotFence) {
  EXPECT_EQ(explore(kRoomForOne, polling, 2, Fault::weak_store), "a thread sleeps for ever");
}

TEST(GraphModel, FindsAMissingWake) {
  EXPECT_EQ(explore(kFullLane, helping, 0, Fault::no_wake), "a thread sleeps for ever");
}

TEST(GraphModel, AConsumerWakesForEachMessage) { EXPECT_EQ(explore(kLoneMessage, helping, 2), ""); }
TEST(GraphModel, AProducerWakesForRoom) { EXPECT_EQ(explore(kRoomForOne, polling, 2), ""); }
TEST(GraphModel, AProducerHelpsAndCloses) { check(kFullLane); }

TEST(GraphModel, TwoProducersNeverHoldOneConsumer) {
  const auto build = [](World& g) {
    g += merge(source({1, 2}), source({3})) >> [&g](int number) {
      g.note(g.signal.exchange(1) == 0 ? number : -1);
      g.signal.exchange(0);
    };
  };
  check({build, {{1, 2, 3}, {1, 3, 2}, {3, 1, 2}}});
}

TEST(GraphModel, AZipThatEndsFreesItsProducers) {
  const auto build = [](World& g) {
    const auto zip = Kernel([&g](int one, int other) { g.note(one + other); }).capacity(1);
    g += source({1, 2, 3}) >> zip.input<0>();
    g += source({10}) >> zip.input<1>();
  };
  EXPECT_EQ(explore({build, {{11}}}, following, 1), "");
}

TEST(GraphModel, ACycleEndsOnceItIsEmptyAndBeforeThoseAfterIt) {
  const auto build = [](World& g) {
    const auto step = [](int& laps, int left, Out<int>& again, Out<int>& /*total*/) {
      if (++laps, left != 0) again.push(left - 1);
    };
    const auto loop =
        stateful(0, step, [](int& laps, Out<int>& /*again*/, Out<int>& total) { total.push(laps); });
    g += source({1, 0}) >> loop.output<0>() >> loop.output<1>() >> g.sink();
  };
  check({build, {{3}}});
}

TEST(GraphModel, AFailureWakesEveryone) {
  check({[](World& g) { g += source({1, 2, 3}) >> Kernel([](int) { throw 1; }).capacity(1); }, {}});
}

}  // namespace
}  // namespace memferry::testing
