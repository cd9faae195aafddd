#include "memferry/flow/channel.hpp"

#include <deque>
#include <set>
#include <thread>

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

TEST(Channel, DrainsAfterCloseAndLeavesARefusedMessageAlone) {
  Shared channel(4);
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

struct ConsumerElsewhere : ChannelPolicy {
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

}  // namespace channel_test
}  // namespace memferry::testing
