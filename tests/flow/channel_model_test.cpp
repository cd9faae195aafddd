// The real code of Channel in every interleaving or, for the longer scripts, in every one with a few
// preemptions. Sanitizers cannot follow the coroutines, and would see only one thread.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

#include <gtest/gtest.h>

#include "flow/interleavings.hpp"
#include "memferry/flow/channel.hpp"

namespace memferry::testing {
namespace channel_model_test {

using enum ChannelKind;
using enum Explorer::HeavyFence;

// One fills a cache line, so that a few messages go round a ring.
struct Message {
  std::uint64_t number;
  std::array<std::uint64_t, 7> filler;
};

struct Script {
  /// A letter for each call of each thread: s pushes, b pushes a batch, r pops, t pops with a deadline, c
  /// closes, and d pops until the channel is drained.
  std::vector<std::string> threads;
  std::size_t capacity = 1, grow_to = 0;
};

// Every accepted message must be received once and in its sender's order, or, if nobody drains, remain.
template <ChannelKind kKind>
struct World {
  explicit World(const Script& script)
      : channel(script.capacity, {script.grow_to, "local"}), grows(script.grow_to != 0) {}

  bool receive(std::size_t thread, Deadline deadline) {
    const std::optional<Message> message = channel.pop(deadline);
    if (!message) return false;
    const std::uint64_t bit = std::uint64_t{1} << message->number;
    const std::uint64_t later_of_sender = (std::uint64_t{0xff} << message->number / 8 * 8) & ~(bit - 1);
    wrong |= (received & bit) != 0 || (got[thread] & later_of_sender) != 0;
    received |= bit;
    got[thread] |= bit;
    return true;
  }

  void play(std::size_t thread, const std::string& calls) {
    for (std::size_t at = 0; at < calls.size();) {
      // The links between chunks are state that lies elsewhere.
      if (!grows) Explorer::current->between_calls(at + 1);
      const std::uint64_t number = thread * 8 + at;
      const char call = calls[at];
      if (call == 's' && channel.push({number})) accepted |= std::uint64_t{1} << number;
      if (call == 'b') accepted |= channel.push_batch(std::array{Message{number}}) << number;
      if (call == 'c') channel.close();
      if (call == 'r' && !receive(thread, kNever)) wrong |= !channel.closed();
      if (call == 't') receive(thread, Explorer::kPassesInSleep);
      if (call == 'd' && receive(thread, kNever)) continue;
      drained |= call == 'd';
      ++at;
    }
  }

  [[nodiscard]] bool ended_well() const {
    return !wrong && (received & ~accepted) == 0 && (!drained || received == accepted);
  }

  Channel<Message, kKind, Explored> channel;
  std::uint64_t accepted = 0, received = 0;
  std::array<std::uint64_t, 4> got{};
  bool wrong = false, drained = false, grows;
};

template <ChannelKind kKind>
std::string explore(const Script& script, int preemptions = Explorer::kUnlimited,
                    Explorer::HeavyFence heavy = works) {
  Explorer explorer(heavy, preemptions);
  // Zeroed, so that padding makes no difference between states.
  alignas(World<kKind>) static std::array<std::byte, sizeof(World<kKind>)> memory;
  std::unique_ptr<World<kKind>, decltype(&std::destroy_at<World<kKind>>)> world(nullptr, std::destroy_at);
  std::string failure = explorer.explore([&] {
    world.reset();
    memory.fill({});
    world.reset(new (&memory) World<kKind>(script));
    Explorer::Scene scene{{}, memory, [&] { return world->ended_well(); }};
    for (std::size_t thread = 0; thread < script.threads.size(); ++thread) {
      scene.threads.emplace_back([&, thread] { world->play(thread, script.threads[thread]); });
    }
    return scene;
  });
  world.reset();
  EXPECT_TRUE(!failure.empty() || explorer.states() > 100);
  return failure;
}

TEST(ChannelModel, FindsAMissingFence) {
  EXPECT_EQ(explore<one_to_one>({{"s", "r"}}, Explorer::kUnlimited, does_nothing),
            "a thread sleeps for ever");
}

TEST(ChannelModel, FindsTwoProducersWhereOneIsAllowed) {
  EXPECT_NE(explore<one_to_one>({{"s", "s", "rr"}, 2}), "");
}

TEST(ChannelModel, NeitherSideOfAFullOrEmptyRingSleepsForEver) {
  for (const auto heavy : {works, absent}) {
    EXPECT_EQ(explore<one_to_one>({{"ss", "rr"}}, Explorer::kUnlimited, heavy), "");
    EXPECT_EQ(explore<one_to_one>({{"sssssc", "d"}, 2}, 2, heavy), "");
  }
}

TEST(ChannelModel, WakersStopFencingOnlyWhenNobodyCountsOnIt) {
  EXPECT_EQ(explore<one_to_one>({{"ssss", "rrrr"}, 4}), "");
}

TEST(ChannelModel, GrowingKeepsTheOrder) {
  EXPECT_EQ(explore<one_to_one>({{"sssssss", "rrrrrrr"}, 1, 8}, 1), "");
}

TEST(ChannelModel, ClosingFreesWhoeverWaits) {
  EXPECT_EQ(explore<one_to_one>({{"ss", "c"}}), "");
  EXPECT_EQ(explore<one_to_one>({{"sc", "d"}}), "");
}

TEST(ChannelModel, EveryConsumerThatHasAMessageWakes) {
  EXPECT_EQ(explore<one_to_many>({{"ss", "r", "r"}, 2}, 2), "");
}

TEST(ChannelModel, AConsumerThatTimesOutSwallowsNoWakeUp) {
  EXPECT_EQ(explore<one_to_many>({{"c", "t", "r"}}, 2), "");
}

TEST(ChannelModel, EveryProducerThatHasRoomWakes) {
  EXPECT_EQ(explore<many_to_one>({{"s", "s", "rr"}}, 2), "");
}

TEST(ChannelModel, APushThatRacesWithCloseIsRefusedOrDelivered) {
  EXPECT_EQ(explore<many_to_one>({{"s", "c", "d"}}, 3), "");
  for (const auto heavy : {works, absent}) {
    EXPECT_EQ(explore<one_to_one>({{"s", "c", "d"}}, 2, heavy), "");
    EXPECT_EQ(explore<one_to_one>({{"b", "c", "d"}}, 2, heavy), "");
  }
  EXPECT_NE(explore<one_to_one>({{"s", "cd"}}, 2, does_nothing), "");
}

}  // namespace channel_model_test
}  // namespace memferry::testing

#endif
