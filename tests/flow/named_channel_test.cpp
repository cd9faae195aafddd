#include "memferry/flow/named_channel.hpp"

#include <sys/mman.h>

#include <csignal>
#include <thread>

#include "flow/channel/meeting.hpp"
#include "flow/channel/segment.hpp"
#include "memferry/tasks/scheduler.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace named_channel_test {

using namespace std::chrono_literals;

std::string fresh_name() {
  static int count = 0;
  return "test-" + std::to_string(getpid()) + "-" + std::to_string(++count);
}

const NamedChannelOptions kOnePage{.capacity = 1};
constexpr Deadline kNow{};

template <class Action>
::testing::AssertionResult fails_as_io(std::string_view words, Action action) {
  return fails(ErrorKind::io, words, action);
}

template <class Action>
void run_in_child_and_kill(Action action) {
  const pid_t child = fork();
  if (child == 0) {
    [[maybe_unused]] const auto end = action();
    raise(SIGKILL);
  }
  int status = 0;
  waitpid(child, &status, 0);
  ASSERT_EQ(status, SIGKILL);
}

TEST(NamedChannel, RefusesBadNamesSizesAndSecondEnds) {
  const std::string name = fresh_name();
  for (const std::string& bad : {std::string(), std::string(65, 'x'), std::string("a\0b", 3)}) {
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "1 to 64 bytes", [&] { NamedReceiver{bad}; }));
  }
  for (const std::uint64_t capacity : {0 * GiB, GiB + 1}) {
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "capacity", [&] { NamedSender(name, {capacity}); }));
  }
  NamedSender sender(name);
  const NamedReceiver receiver(name);
  EXPECT_TRUE(fails_as_io("has a sender", [&] { NamedSender{name}; }));
  EXPECT_TRUE(fails_as_io("has a receiver", [&] { NamedReceiver{name}; }));
  sender.close();
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "closed", [&] { sender.push(Bytes(1)); }));
}

TEST(NamedChannel, CarriesEverySizeInOrderFromAnotherProcess) {
  const auto message = [](std::size_t seed) {
    const std::size_t page = page_size(), random = std::minstd_rand(seed)();
    return random_bytes(seed < 24 ? page - 16 + seed : random % (seed % 16 == 0 ? 9 * page : 99), seed);
  };
  const auto label = [](std::size_t seed) { return std::string(seed % 5 == 4 ? seed * 7 : 0, 'l'); };
  const std::string name = fresh_name();
  const pid_t child = fork();
  if (child == 0) {
    NamedSender sender(name, kOnePage);
    for (std::size_t seed = 0; seed < 1000; ++seed) sender.push({message(seed), label(seed)});
    _exit(sender.close() ? 0 : 1);
  }
  NamedReceiver receiver(name);
  for (std::size_t seed = 0; seed < 1000; ++seed) {
    ASSERT_EQ(receiver.peek().value().label, label(seed));
    ASSERT_TRUE(same_bytes(receiver.pop().value(), message(seed))) << seed;
  }
  EXPECT_FALSE(receiver.pop());
  EXPECT_TRUE(receiver.drained());
  waitpid(child, nullptr, 0);
}

TEST(NamedChannel, AMessageThatTimedOutIsDroppedOrResumed) {
  const std::string name = fresh_name();
  const Bytes large = random_bytes(5 * page_size(), 1), small = random_bytes(10, 2);
  NamedSender sender(name, kOnePage);
  EXPECT_FALSE(sender.push(small, Clock::now() + 1ms));
  EXPECT_FALSE(sender.close(kNow));
  NamedReceiver receiver(name);
  EXPECT_FALSE(sender.push(large, Clock::now() + 1ms));
  EXPECT_FALSE(receiver.pop(kNow) || receiver.drained());
  sender.push(small);
  EXPECT_EQ(receiver.pop(), small);
  for (bool sent = sender.push(large, kNow); !sent; sent = sender.resume({large}, kNow)) {
    ASSERT_FALSE(receiver.pop(kNow));
  }
  EXPECT_EQ(receiver.pop(), large);
}

TEST(NamedChannel, TasksThatWaitFreeTheOnlyWorker) {
  Scheduler scheduler({.workers = 1});
  const std::string name = fresh_name();
  const Bytes large = random_bytes(3 * page_size(), 1);
  auto got = scheduler.spawn([&] { return NamedReceiver(name).pop(); });
  auto sent = scheduler.spawn([&] { return NamedSender(name, kOnePage).push(large); });
  EXPECT_EQ(got.get(), large);
  EXPECT_TRUE(sent.get());
}

TEST(NamedChannel, ASenderThatDiesIsAnErrorAfterItsMessages) {
  const std::string name = fresh_name();
  NamedReceiver receiver(name);
  run_in_child_and_kill([&] {
    NamedSender sender(name, kOnePage);
    sender.push(Bytes(3));
    sender.push(Bytes(MiB), kNow);
    return sender;
  });
  EXPECT_EQ(receiver.pop(), Bytes(3));
  EXPECT_TRUE(fails_as_io("without closing", [&] { receiver.pop(); }));
}

TEST(NamedChannel, APeerThatGoesBeforeItsFirstCallIsAnError) {
  const std::string name = fresh_name(), other = fresh_name();
  NamedSender sender(name);
  run_in_child_and_kill([&] { return NamedReceiver(name); });
  EXPECT_TRUE(fails_as_io("has gone", [&] { sender.push(Bytes(1)); }));

  std::optional<NamedSender> early(other);
  NamedReceiver receiver(other);
  early.reset();
  EXPECT_TRUE(fails_as_io("without closing", [&] { receiver.pop(); }));
}

TEST(NamedChannel, AReceiverThatGoesFreesAFullSenderThoughAForkedChildLives) {
  const std::string name = fresh_name();
  std::optional<NamedReceiver> receiver(name);
  NamedSender sender(name, kOnePage);
  EXPECT_TRUE(holds_in_child([&] {
    const bool refused = fails(ErrorKind::invalid_argument, "fork", [&] { receiver->pop(); });
    receiver.reset();
    return refused;
  }));
  const pid_t child = fork();
  if (child == 0) pause();
  const std::jthread leaves([&] { receiver.reset(); });
  EXPECT_TRUE(fails_as_io("has gone", [&] { sender.push(Bytes(MiB)); }));
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

TEST(NamedChannel, ClosingReportsMessagesThatNobodyWillRead) {
  const std::string name = fresh_name();
  std::optional<NamedReceiver> receiver(name);
  NamedSender sender(name);
  sender.push(Bytes(1));
  receiver.reset();
  EXPECT_TRUE(fails_as_io("has gone", [&] { sender.close(); }));
}

TEST(NamedChannel, ASecondSenderWaitsForTheNextReceiver) {
  const std::string name = fresh_name();
  std::optional<NamedReceiver> receiver(name);
  NamedSender(name).close();
  NamedSender second(name);
  EXPECT_FALSE(second.push(Bytes(1), kNow));
  EXPECT_FALSE(receiver->pop());
  EXPECT_FALSE(second.push(Bytes(1), kNow));
  receiver.emplace(name);
  second.push(Bytes(2));
  EXPECT_EQ(receiver->pop(), Bytes(2));
}

TEST(NamedChannel, AnotherUserGetsInOnlyIfNamed) {
  if (geteuid() != 0 || !holds_in_child([] { return setuid(1234) == 0; })) GTEST_SKIP() << "needs root";
  const std::string name = fresh_name();
  const auto other_user_sends = [&] {
    return holds_in_child([&] {
      if (setuid(1234) != 0) return false;
      NamedSender sender(name, {.peer_user = 0});
      return sender.push(Bytes(1), kNow) && sender.close(kNow);
    });
  };
  NamedReceiver own(name);
  EXPECT_FALSE(other_user_sends());
  NamedReceiver open(name, {.peer_user = 1234});
  EXPECT_TRUE(other_user_sends());
  EXPECT_EQ(open.pop(), Bytes(1));
  EXPECT_FALSE(own.pop(kNow));

  // This one found the address as root, and connects as another user.
  EXPECT_TRUE(holds_in_child([] {
    const std::string secret = fresh_name();
    NamedSender sender(secret);
    NamedReceiver receiver(secret);
    return seteuid(1234) == 0 && sender.push(Bytes(1), kNow) && !receiver.pop(kNow);
  }));
}

TEST(NamedChannel, MemoryThatCouldShrinkIsRefused) {
  const std::string name = fresh_name();
  NamedReceiver receiver(name);
  named::Meeting sender(name, named::Role::sender, {});
  const named::Descriptor memory([] { return memfd_create("unsealed", 0); });
  ASSERT_EQ(ftruncate(memory.number(), 2 * page_size()), 0);
  sender.give(memory, kNow);
  EXPECT_TRUE(fails_as_io("corrupt", [&] { receiver.pop(); }));
}

TEST(NamedChannel, DamageGivesAnErrorOrBytesFromWithinTheRing) {
  int errors = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    const std::string name = fresh_name();
    NamedReceiver receiver(name);
    NamedSender sender(name, kOnePage);
    sender.push(Bytes());
    auto* ring = const_cast<std::byte*>(receiver.peek().value().bytes.data()) - sizeof(named::Record);
    receiver.release();
    for (int count = 0; count < 4; ++count) sender.push({Bytes(5), "abc"});
    std::minstd_rand random(seed + 1);
    std::byte* header = ring - page_size();
    const std::array targets{header, header + detail::kApart, header + 2 * detail::kApart, ring + 8,
                             ring + 24};
    targets.at(seed % targets.size())[random() % 8] ^= std::byte(1 + random() % 255);
    try {
      sender.close();
      while (const auto message = receiver.peek(kNow)) {
        ASSERT_GE(message->label.data(), reinterpret_cast<const char*>(ring));
        ASSERT_LE(message->label.size() + message->bytes.size(), page_size());
        receiver.release();
      }
    } catch (const Error& error) {
      ASSERT_EQ(error.system_code(), EBADMSG) << error.what();
      ++errors;
    }
  }
  EXPECT_GT(errors, 250);
}

}  // namespace named_channel_test
}  // namespace memferry::testing
