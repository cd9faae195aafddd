#include "memferry/flow/channel.hpp"

#include <sys/resource.h>

#include <deque>
#include <numeric>
#include <set>
#include <thread>

#include "memferry/tasks/scheduler.hpp"
#include "support/forbid.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace channel_test {

using namespace std::chrono_literals;
using enum ChannelKind;

Deadline soon() { return Clock::now() + 2ms; }

// A move-only message that counts its kind, and whose moves throw when told to.
struct Counted {
  static inline std::atomic<int> alive = 0;
  static inline bool moves_throw = false;

  Counted() : Counted(0) {}
  explicit Counted(int number) : value(std::make_unique<int>(number)) { ++alive; }
  // NOLINTNEXTLINE(performance-noexcept-move-constructor,bugprone-exception-escape)
  Counted(Counted&& other) {
    if (moves_throw) throw Error::invalid("no move");
    value = std::move(other.value);
    ++alive;
  }
  Counted& operator=(Counted&&) noexcept = default;
  ~Counted() { --alive; }

  std::unique_ptr<int> value;
};

using Shared = Channel<Counted, many_to_many>;

TEST(Channel, RefusesAnImpossibleSizeOrPlace) {
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "at least 1", [] { Channel<int>(0); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "at least 1", [] { Channel<int>(0, {.grow_to = 9}); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "grow to 7", [] { Channel<int>(8, {.grow_to = 7}); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "at most", [] { Channel<int>(SIZE_MAX); }));
  EXPECT_TRUE(fails(ErrorKind::unavailable, "hbm:99", [] { Channel<int>(8, {.place = "hbm:99"}); }));
}

TEST(Channel, BehavesAsADequeUnderRandomCalls) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const std::size_t capacity = 1 + random() % 40,
                      most = seed % 2 == 0 ? capacity : capacity + random() % 300;
    {
      Shared channel(capacity, {.grow_to = seed % 2 == 0 ? 0 : most});
      std::deque<int> model;
      int next = 0;
      const auto expect_front = [&](const Counted& message) {
        ASSERT_EQ(*message.value, model.front()) << "seed " << seed;
        model.pop_front();
      };
      for (unsigned step = 0; step < 1500; ++step) {
        const bool sends = random() % 10 < (step / 250 % 2 == 0 ? 7U : 3U), has_room = model.size() < most;
        const auto way = random() % 4;
        std::vector<Counted> batch(way == 0 ? random() % 20 : 0);
        if (sends && way == 0) {
          for (std::size_t at = 0; at < batch.size(); ++at) *batch[at].value = next + static_cast<int>(at);
          const std::size_t count = channel.try_push_batch(batch);
          ASSERT_EQ(count, std::min(batch.size(), most - model.size()));
          for (std::size_t at = 0; at < count; ++at) model.push_back(next++);
        } else if (sends && way == 1) {
          auto slot = channel.try_reserve();
          ASSERT_EQ(static_cast<bool>(slot), has_room);
          if (!slot || random() % 4 == 0) continue;
          model.push_back(*slot->value = next++);
          slot.commit();
        } else if (sends) {
          ASSERT_EQ(channel.try_push(Counted(next)), has_room);
          if (has_room) model.push_back(next++);
        } else if (way == 0) {
          const std::size_t count = channel.try_pop_batch(batch);
          ASSERT_EQ(count, std::min(batch.size(), model.size()));
          for (std::size_t at = 0; at < count; ++at) expect_front(batch[at]);
        } else if (way == 1) {
          auto front = channel.try_peek();
          ASSERT_EQ(static_cast<bool>(front), !model.empty());
          if (!front || random() % 4 == 0) continue;
          expect_front(*front);
          front.release();
        } else {
          const std::optional<Counted> message = channel.try_pop();
          ASSERT_EQ(message.has_value(), !model.empty());
          if (message) expect_front(*message);
        }
        ASSERT_EQ(channel.size(), model.size());
        ASSERT_EQ(Counted::alive, model.size() + batch.size());
      }
      std::ignore = channel.try_push(Counted(0));
    }
    ASSERT_EQ(Counted::alive, 0);
  }
}

template <ChannelKind kKind>
void close_during_a_reservation() {
  Channel<Counted, kKind> channel(4);
  channel.push(Counted(1));
  auto slot = channel.reserve();
  channel.close();
  EXPECT_EQ(*channel.pop().value().value, 1);
  EXPECT_FALSE(channel.drained());
  *slot->value = 2;
  slot.commit();
  Counted refused(3);
  EXPECT_FALSE(channel.push(std::move(refused)));
  EXPECT_EQ(*refused.value, 3);  // NOLINT(bugprone-use-after-move)
  EXPECT_EQ(*channel.pop().value().value, 2);
  EXPECT_FALSE(channel.pop());
  EXPECT_TRUE(channel.drained());
}

TEST(Channel, DrainsAfterCloseAndLeavesARefusedMessageAlone) {
  close_during_a_reservation<one_to_one>();
  close_during_a_reservation<many_to_many>();
}

TEST(Channel, CloseFreesProducersThatWaitBehindAReservation) {
  Shared channel(4);
  const auto held = channel.reserve();
  const auto is_refused = [&] {
    const Deadline deadline = Clock::now() + 20s;
    EXPECT_TRUE(!channel.push(Counted(1), deadline) && Clock::now() < deadline);
  };
  const std::jthread one(is_refused), other(is_refused);
  std::this_thread::sleep_for(5ms);
  channel.close();
  const std::jthread late(is_refused);
}

struct SlowWaker : detail::ChannelPolicy {
  static inline std::atomic<bool> finished = false;
  static void light_fence() noexcept {
    std::this_thread::sleep_for(5ms);
    finished = true;
  }
};

TEST(Channel, MayBeDestroyedAsSoonAsItIsDrained) {
  SlowWaker::finished = false;
  auto channel = std::make_unique<Channel<int, one_to_one, SlowWaker>>(1);
  const std::jthread closer([raw = channel.get()] { raw->close(); });
  while (!channel->drained()) std::this_thread::yield();
  channel.reset();
  EXPECT_TRUE(SlowWaker::finished);
}

TEST(Channel, ABatchThatAThrowCutsShortIsCounted) {
  struct Fussy {
    explicit Fussy(int value) : number(value) {}
    Fussy(const Fussy&) = default;
    Fussy& operator=(const Fussy& other) {
      if (other.number == 3) throw Error::invalid("no move");
      number = other.number;
      return *this;
    }
    int number;
  };
  Channel<Fussy> channel(4);
  for (const int number : {1, 2, 3}) channel.push(Fussy(number));
  std::vector batch(4, Fussy(0));
  EXPECT_EQ(channel.pop_batch(batch), 2);
  EXPECT_THROW(channel.pop_batch(batch), Error);
  EXPECT_EQ(channel.pop().value().number, 3);
}

TEST(Channel, WorksWhereMembarrierIsForbidden) {
  // A new process, since this one may have registered.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto echo = [] {
    if (!forbid(SYS_membarrier) || detail::ChannelPolicy::has_heavy_fence()) return false;
    Channel<int> requests(1), replies(1);
    const std::jthread server([&] {
      while (const auto number = requests.pop()) replies.push(*number);
    });
    int right = 0;
    for (int number = 0; number < 300; ++number) {
      std::this_thread::sleep_for(number % 100 * 1us);
      requests.push(number);
      right += replies.pop() == number ? 1 : 0;
    }
    requests.close();
    return right == 300;
  };
  EXPECT_EXIT(_exit(echo() ? 0 : 1), ::testing::ExitedWithCode(0), "");
}

TEST(Channel, TimedCallsGiveUpNoSoonerThanTheirDeadline) {
  Shared channel(1);
  const auto gives_up = [](auto call) {
    const Deadline deadline = soon();
    return !call(deadline) && Clock::now() >= deadline;
  };
  const auto pop = [&](Deadline deadline) { return channel.pop(deadline).has_value(); };
  const auto push = [&](Deadline deadline) { return channel.push(Counted(1), deadline); };
  EXPECT_TRUE(gives_up(pop));
  {
    const auto held = channel.reserve();
    std::jthread([&] { EXPECT_TRUE(gives_up(push) && !channel.try_push(Counted(1))); });
  }
  EXPECT_TRUE(push(soon()));
  EXPECT_TRUE(gives_up(push));
  const auto held = channel.peek();
  std::jthread([&] { EXPECT_TRUE(gives_up(pop) && !channel.try_pop()); });
}

TEST(Channel, AMoveThatThrowsLosesNothing) {
  Shared channel(4);
  channel.push(Counted(1));
  Counted::moves_throw = true;
  EXPECT_THROW(channel.push(Counted(2)), Error);
  EXPECT_THROW(channel.pop(), Error);
  Counted::moves_throw = false;
  channel.push(Counted(3));
  EXPECT_EQ(*channel.pop().value().value, 1);
  EXPECT_EQ(*channel.pop().value().value, 3);
  EXPECT_EQ(Counted::alive, 0);
}

TEST(Channel, GrowingMovesNoMessageAndKeepsAlignment) {
  struct alignas(256) Wide {
    int value;
  };
  Channel<Wide> channel(1, {.grow_to = 5000});
  std::vector<const Wide*> addresses;
  while (auto slot = channel.try_reserve()) {
    addresses.push_back(&*slot);
    slot.commit();
  }
  ASSERT_EQ(addresses.size(), 5000);
  for (const Wide* address : addresses) {
    auto front = channel.peek();
    ASSERT_EQ(&*front, address);
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(address) % 256, 0);
    front.release();
  }
}

const Place& place_of(const int& message) {
  return *Buffer::region_of(std::as_bytes(std::span(&message, 1))).value().place;
}

TEST(Channel, DoesNotGrowWhileTheConsumerKeepsUp) {
  Channel<int> channel(16, {.grow_to = 1 << 20});
  std::set<const int*> slots;
  for (int number = 0; number < 10'000; ++number) {
    channel.push(number);
    auto front = channel.peek();
    slots.insert(&*front);
    front.release();
  }
  EXPECT_LT(slots.size(), 200);
}

struct ConsumerElsewhere : detail::ChannelPolicy {
  static const Place& local_place() noexcept { return host_place(); }
};

TEST(Channel, MessagesFollowTheConsumerUnlessAPlaceIsNamed) {
  for (const ChannelOptions& options : {ChannelOptions{}, {.grow_to = 999}, {.place = "local"}}) {
    Channel<int, one_to_one, ConsumerElsewhere> channel(20, options);
    for (int number = 0; number < 500; ++number) {
      channel.push(number);
      if (number >= 10) {
        ASSERT_EQ(channel.pop(), number - 10);
      }
    }
    EXPECT_EQ(&place_of(*channel.peek()) == &host_place(), options.place.empty());
  }
}

// Each producer sends numbers of its own, and each side changes its kind of call at random.
template <ChannelKind kKind>
void stress(unsigned producers, unsigned consumers, std::size_t capacity, std::size_t grow_to) {
  constexpr std::uint32_t kEach = 3000;
  Channel<std::uint32_t, kKind> channel(capacity, {.grow_to = grow_to});
  const auto produce = [&](std::uint32_t first) {
    std::minstd_rand random(first + 1);
    for (std::uint32_t next = first; next != first + kEach;) {
      const auto way = random() % 4;
      if (way == 0) {
        std::vector<std::uint32_t> batch(std::min<std::uint32_t>(random() % 40, first + kEach - next));
        std::iota(batch.begin(), batch.end(), next);
        next += channel.push_batch(batch);
      } else if (way == 1) {
        auto slot = channel.reserve();
        *slot = next++;
        slot.commit();
      } else {
        next += channel.push(next, way == 2 ? kNever : Clock::now() + 5us) ? 1 : 0;
      }
      if (random() % 128 == 0) std::this_thread::sleep_for(200us);
    }
  };
  const auto consume = [&](std::vector<std::uint32_t>& got, unsigned seed) {
    for (std::minstd_rand random(seed); !channel.drained();) {
      const auto way = random() % 4;
      if (way == 0) {
        std::vector<std::uint32_t> batch(1 + random() % 40);
        batch.resize(channel.pop_batch(batch));
        got.insert(got.end(), batch.begin(), batch.end());
      } else if (way == 1) {
        auto front = channel.peek();
        if (front) got.push_back(*front);
        front.release();
      } else if (const auto number = channel.pop(way == 2 ? kNever : Clock::now() + 5us)) {
        got.push_back(*number);
      }
      if (random() % 128 == 0) std::this_thread::sleep_for(200us);
    }
  };
  std::vector<std::vector<std::uint32_t>> got(consumers);
  std::vector<std::jthread> receivers, senders;
  for (unsigned index = 0; index < consumers; ++index)
    receivers.emplace_back(consume, std::ref(got[index]), index + 7);
  for (unsigned index = 0; index < producers; ++index) senders.emplace_back(produce, index * kEach);
  senders.clear();
  channel.close();
  receivers.clear();

  std::vector<int> times(producers * kEach);
  for (const auto& numbers : got) {
    std::vector<std::uint32_t> least(producers);
    for (const std::uint32_t number : numbers) {
      ++times.at(number);
      ASSERT_GE(number, std::exchange(least[number / kEach], number + 1));
    }
  }
  EXPECT_EQ(std::ranges::count(times, 1), std::ssize(times));
}

TEST(Channel, ThreadsLoseDoubleAndReorderNothing) {
  for (const auto& [capacity, grow_to] : {std::pair{2, 0}, {100, 0}, {1, 5000}}) {
    stress<one_to_one>(1, 1, capacity, grow_to);
    stress<many_to_one>(3, 1, capacity, grow_to);
    stress<one_to_many>(1, 3, capacity, grow_to);
    stress<many_to_many>(3, 3, capacity, grow_to);
  }
}

TEST(Channel, ALoneMessageIsAnsweredAndCloseWakesEveryone) {
  Shared requests(1000), replies(1000);
  std::vector<std::jthread> workers(4);
  for (std::jthread& worker : workers) {
    worker = std::jthread([&] {
      while (auto request = requests.pop()) replies.push(std::move(*request));
    });
  }
  for (int number = 0; number < 200; ++number) {
    if (number % 10 == 0) std::this_thread::sleep_for(300us);
    requests.push(Counted(number));
    EXPECT_EQ(*replies.pop().value().value, number);
  }
  requests.close();
}

TEST(Channel, TasksThatWaitFreeTheOnlyWorker) {
  Scheduler scheduler({.workers = 1});
  Channel<int> numbers(2);
  auto sum = scheduler.spawn([&] {
    int total = 0;
    while (const auto number = numbers.pop()) total += *number;
    return total;
  });
  auto producer = scheduler.spawn([&] {
    for (int number = 1; number <= 100; ++number) numbers.push(number);
    numbers.close();
  });
  EXPECT_EQ(sum.get(), 5050);
  producer.get();
}

TEST(Channel, AThreadThatWaitsSleeps) {
  Channel<int> channel(1);
  EXPECT_FALSE(channel.pop(Clock::now() + 5ms));  // Page faults on cold code would count as sleeps.
  rusage before{}, after{};
  getrusage(RUSAGE_THREAD, &before);
  EXPECT_FALSE(channel.pop(Clock::now() + 200ms));
  getrusage(RUSAGE_THREAD, &after);
  EXPECT_GE(after.ru_nvcsw - before.ru_nvcsw, 1);
  EXPECT_LE(after.ru_nvcsw - before.ru_nvcsw, 10);
}

}  // namespace channel_test
}  // namespace memferry::testing
