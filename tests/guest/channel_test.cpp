#include "memferry/flow/channel.hpp"
#include "guest/guest.hpp"
#include "memferry/flow/named_channel.hpp"

namespace memferry::testing {

TEST(Channels, ARingMovesToTheConsumersNode) {
  const OnCpu producer(0);
  Channel<std::uint64_t> channel(1024);
  for (std::uint64_t number = 0; number < 1100; ++number) {
    channel.push(number);
    const OnCpu consumer(1);
    if (number != 1099) channel.pop();
  }
  EXPECT_EQ(nodes_of(&*channel.peek()), Nodes{1});
}

TEST(Channels, ANamedRingLiesAtTheReceiver) {
  NamedReceiver receiver("near");
  NamedSender sender("near");
  {
    const OnCpu there(1);
    EXPECT_FALSE(receiver.peek(Clock::now()));
  }
  const OnCpu here(0);
  const std::vector<std::byte> bytes(100'000);
  sender.push(bytes);
  const std::span seen = receiver.peek().value().bytes;
  EXPECT_TRUE(std::ranges::equal(seen, bytes));
  EXPECT_EQ(nodes_of(seen), Nodes{1});
}

}  // namespace memferry::testing
