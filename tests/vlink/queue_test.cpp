#include <cstring>
#include <map>
#include <random>

#include "model_support.hpp"

namespace {

class EachQueue : public testing::TestWithParam<std::string_view> {};

INSTANTIATE_TEST_SUITE_P(Model, EachQueue, testing::ValuesIn(vl::Model::queue_kinds()), [](const auto& kind) {
  std::string name(kind.param);
  std::ranges::replace(name, '-', '_');
  return name;
});

std::vector<std::byte> message_of(unsigned producer, unsigned number, std::size_t bytes) {
  std::vector<std::byte> message(bytes, static_cast<std::byte>(producer * 37 + number * 11));
  message[0] = static_cast<std::byte>(producer);
  message[1] = static_cast<std::byte>(number);
  if (bytes > 2) message.back() = static_cast<std::byte>(~number);
  return message;
}

// Every consumer but the first leaves at some point.
vl::Stats disturbed_run(std::string_view kind, unsigned seed) {
  constexpr unsigned kEach = 24;
  std::mt19937 random(seed);
  const auto pick = [&](std::initializer_list<unsigned> values) {
    return values.begin()[random() % values.size()];
  };
  const unsigned cores = pick({2, 3, 8});
  vl::Config config = few_cores(cores);
  config.set("noise.seed", seed)
      .set("noise.preempt", pick({0, 20, 100}))
      .set("noise.evict", pick({0, 20, 100}));
  config.set("l1.size", "1KiB").set("os.switch", pick({1, 60})).set("os.spin", 50).set("os.slice", 2000);
  config.set("router.producer_entries", pick({1, 4, 64})).set("router.consumer_entries", pick({1, 4, 64}));
  config.set("router.speculation_entries", pick({1, 64, 64})).set("router.latency", pick({0, 14, 40}));
  config.set("library.ring_lines", pick({1, 3})).set("library.fetch_ahead", pick({0, 1}));
  config.set("llc.migrates", pick({0, 1})).set("core.stores", pick({1, 16})).set("core.misses", pick({1, 8}));
  config.set("l1.next_line", seed % 2);
  vl::Model model(kind, config);
  const vl::QueueOptions options{.producers = pick({1, 1, 3}),
                                 .consumers = pick({1, 1, 4}),
                                 .capacity = pick({1, 2, 64}),
                                 .grows = pick({0, 1}) == 1,
                                 .backlog = pick({0, 5})};
  const std::size_t bytes = pick({2, 8, 48, 62, 63, 200, 600});
  vl::Queue queue(model, bytes, options);

  unsigned threads = 0;
  const auto spawn = [&](const std::function<void()>& work) {
    model.spawn({.core = pick({0, 1, threads}) % cores, .process = ++threads}, work);
  };
  for (unsigned producer = 0; producer < options.producers; ++producer) {
    spawn([&, producer] {
      for (unsigned number = 0; number < kEach; ++number) {
        queue.push(message_of(producer, number, bytes));
        vl::spend(pick({0, 0, 0, 300}));
      }
      queue.close();
    });
  }
  std::map<std::pair<unsigned, unsigned>, unsigned> seen;
  for (unsigned consumer = 0; consumer < options.consumers; ++consumer) {
    spawn([&, leaves_after = consumer == 0 ? UINT32_MAX : pick({1, 2, 7})] {
      std::vector<std::byte> message(bytes);
      std::map<unsigned, unsigned> least;
      for (unsigned count = 1; queue.pop(message); ++count) {
        const auto producer = static_cast<unsigned>(message[0]), number = static_cast<unsigned>(message[1]);
        EXPECT_TRUE(message == message_of(producer, number, bytes));
        EXPECT_GE(number, std::exchange(least[producer], number + 1));
        ++seen[{producer, number}];
        vl::spend(pick({0, 0, 0, 300}));
        if (count == leaves_after) queue.leave();
      }
    });
  }
  model.run();
  EXPECT_EQ(seen.size(), kEach * options.producers);
  EXPECT_EQ(model.stats().messages, seen.size());
  return model.stats();
}

TEST_P(EachQueue, LosesDoublesAndReordersNothingWhenDisturbed) {
  const char* asked = std::getenv("DISTURBED_RUNS");
  for (int seed = 1; seed <= (asked != nullptr ? std::atoi(asked) : 20) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    EXPECT_NO_THROW(disturbed_run(GetParam(), seed));
  }
}

TEST_P(EachQueue, GivesTheSameFiguresEachTime) {
  const vl::Stats first = disturbed_run(GetParam(), 99);
  const std::vector<char> moves_the_heap(1234);
  EXPECT_TRUE(disturbed_run(GetParam(), 99) == first);
}

TEST_P(EachQueue, ADeadlockSaysWhoWaitsForWhom) {
  vl::Model model(GetParam(), few_cores(2)
                                  .set("router.producer_entries", 2)
                                  .set("router.max_delay", 100)
                                  .set("os.switch", 10)
                                  .set("os.spin", 0));
  vl::Channel<int> left(model, {.name = "left", .capacity = 2}), right(model, {.name = "right"});
  const auto held = std::make_shared<int>();
  model.spawn({.name = "Ann", .core = 0}, [&, held] {
    right.open(vl::Access::push);
    for (int count = 0; count < (GetParam() == "ideal" ? 0 : 100); ++count) left.push(count);
    left.pop();
  });
  model.spawn({.name = "Bob", .core = 1}, [&, held] {
    if (GetParam() == "ideal")
      left.open(vl::Access::push);
    else
      left.open(vl::Access::fetch);
    right.pop();
  });
  const std::string ann = GetParam() == "ideal" ? "a message on" : "room in";
  EXPECT_TRUE(fails_with("\"Ann\" waits for " + ann +
                             " \"left\" from \"Bob\"; \"Bob\" waits for a message on \"right\" from \"Ann\"",
                         [&] { model.run(); }));
  EXPECT_EQ(held.use_count(), 1);
}

TEST_P(EachQueue, ASlowProducerIsNoDeadlock) {
  vl::Model model(GetParam(), few_cores(2));
  vl::Channel<int> numbers(model);
  model.spawn({.core = 0}, [&] { vl::spend(400'000), numbers.push(7); });
  EXPECT_NEAR(cycles_of(model, 1, [&] { EXPECT_EQ(numbers.pop(), 7); }), 400'500, 500);
}

TEST_P(EachQueue, ASecondConsumerIsRefusedWhileTheFirstLives) {
  vl::Model model(GetParam(), few_cores(2));
  vl::Channel<int> numbers(model);
  for (const unsigned core : {0, 1}) model.spawn({.core = core}, [&] { numbers.pop(); });
  EXPECT_TRUE(fails_with("has its 1 consumers", [&] { model.run(); }));
}

TEST(ModelQueue, ALongCopyIsNoDeadlock) {
  vl::Model model("lock-free", few_cores(2).set("router.max_delay", 100));
  std::vector<std::byte> sent(512 << 10, std::byte{7}), received(sent.size());
  vl::Queue queue(model, sent.size(), {.capacity = 1});
  model.spawn({.core = 0}, [&] { queue.push(sent), queue.push(sent), queue.push(sent); });
  cycles_of(model, 1, [&] { queue.pop(received), queue.pop(received), queue.pop(received); });
  EXPECT_EQ(received, sent);
}

TEST(ModelQueue, ADeadlockNamesTheConsumerThatEndedWithMessages) {
  vl::Model model("spamer-zero-delay", few_cores(3));
  vl::Channel<int> numbers(model, {.consumers = 2});
  model.spawn({.core = 0}, [&] {
    for (int number = 0; number < 40; ++number) numbers.push(number);
    numbers.close();
  });
  model.spawn({.name = "hasty", .core = 1}, [&] { numbers.pop(), vl::spend(5000); });
  model.spawn({.core = 2}, [&] {
    while (numbers.pop()) {
    }
  });
  EXPECT_TRUE(fails_with("\"hasty\", which has ended", [&] { model.run(); }));
}

TEST(ModelQueue, AFailureStopsTheOthersAndTheModelGoesOn) {
  vl::Model model("virtual-link", few_cores(2));
  vl::Channel<int> numbers(model);
  model.spawn({.core = 0}, [&] { numbers.pop(), ADD_FAILURE(); });
  model.spawn({.core = 1}, [] { vl::spend(500), throw std::range_error("mine"); });
  EXPECT_THROW(model.run(), std::range_error);
  cycles_of(model, 1, [&] {
    numbers.push(3);
    EXPECT_EQ(numbers.pop(), 3);
  });
}

TEST(ModelQueue, MisuseIsRefused) {
  vl::Model model("locked", few_cores(2)), other("locked", few_cores(2));
  EXPECT_TRUE(fails_with("message size", [&] { vl::Queue(model, 0); }));
  EXPECT_TRUE(fails_with("consumers of \"q\"", [&] { vl::Queue(model, 1, {.name = "q", .consumers = 0}); }));
  EXPECT_TRUE(fails_with("dram.size", [&] { vl::Queue(model, 1 << 30); }));
  vl::Queue queue(model, 4, {.producers = 2});
  const std::array<std::byte, 5> bytes{};
  const auto push = [&] { queue.push(std::span(bytes).first(4)); };
  EXPECT_TRUE(fails_with("only a thread", push));
  EXPECT_TRUE(fails_with("another model", [&] { cycles_of(other, 0, push); }));
  EXPECT_TRUE(fails_with("4 bytes, not 5", [&] { cycles_of(model, 0, [&] { queue.push(bytes); }); }));
  EXPECT_TRUE(fails_with("has closed", [&] { cycles_of(model, 0, [&] { queue.close(), push(); }); }));
  cycles_of(model, 0, push);
  EXPECT_TRUE(fails_with("has its 2 producers", [&] { cycles_of(model, 0, push); }));
}

std::uint64_t round_trip(std::string_view kind, const vl::Config& config) {
  constexpr int kRounds = 50;
  vl::Model model(kind, config);
  vl::Channel<int> there(model), back(model);
  model.spawn({.core = 1}, [&] {
    while (const std::optional<int> ball = there.pop()) back.push(*ball);
  });
  return cycles_of(model, 0,
                   [&] {
                     for (int round = 0; round < kRounds; ++round) there.push(round), back.pop();
                     there.close();
                   }) /
         kRounds;
}

TEST(ModelQueue, EachKindPaysForTheLatenciesOnItsOwnPath) {
  const vl::Config usual = few_cores(2), far_router = few_cores(2).set("router.latency", 114),
                   far_cores = few_cores(2).set("bus.latency", 114);
  // Each way is a push to the device and an injection from it.
  EXPECT_NEAR(round_trip("spamer-zero-delay", far_router) - round_trip("spamer-zero-delay", usual), 400, 30);
  EXPECT_NEAR(round_trip("virtual-link", far_cores), round_trip("virtual-link", usual), 30) << "cold misses";
  EXPECT_EQ(round_trip("ideal", far_router), round_trip("ideal", usual));
  for (const char* kind : {"lock-free", "locked", "channel"}) {
    EXPECT_EQ(round_trip(kind, far_router), round_trip(kind, usual));
    EXPECT_GT(round_trip(kind, far_cores), round_trip(kind, usual) + 1000);
  }
}

}  // namespace
