#include <cmath>
#include <mutex>
#include <thread>

#include "base/condition.hpp"
#include "base/process.hpp"
#include "memferry/base/park.hpp"
#include "memferry/base/profile.hpp"
#include "memferry/base/size.hpp"
#include "memferry/base/trace.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace {

using namespace std::chrono_literals;

TEST(Size, ReadsBinaryAndDecimalUnits) {
  EXPECT_EQ(parse_size("4096"), 4096U);
  EXPECT_EQ(parse_size("256MiB"), 268435456U);
  EXPECT_EQ(parse_size(" 1.5 gib "), 1610612736U);
  EXPECT_EQ(parse_size("2GB"), 2000000000U);
  EXPECT_EQ(parse_size("64k"), 65536U);
  EXPECT_EQ(parse_size("1e3"), 1000U);
}

TEST(Size, RefusesWhatIsNoSize) {
  for (const char* text : {"", "MiB", "-1", "nan", "inf", "12 parsecs", "1,5GB", "9000000TiB", "1 kibb"}) {
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "is not a size", [&] { (void)parse_size(text); })) << text;
  }
}

TEST(Size, PrintsForPeople) {
  EXPECT_EQ(format_size(0), "0 B");
  EXPECT_EQ(format_size(1023), "1023 B");
  EXPECT_EQ(format_size(1536), "1.5 KiB");
  EXPECT_EQ(format_size(MiB - 1), "1 MiB");
  EXPECT_EQ(format_size(UINT64_MAX), "16 EiB");
}

TEST(Event, TimesOutThenWakesEveryWaiter) {
  Event event;
  EXPECT_FALSE(event.wait(Clock::now() + 2ms));
  int message = 0;
  std::vector<std::jthread> waiters(4);
  for (auto& waiter : waiters) {
    waiter = std::jthread([&] {
      EXPECT_TRUE(event.wait());
      EXPECT_EQ(message, 7);
    });
  }
  std::this_thread::sleep_for(5ms);
  message = 7;
  event.set();
}

TEST(Condition, LosesNoWakeUp) {
  std::mutex mutex;
  Condition changed;
  int turn = 0;
  const auto play = [&](int side) {
    for (int round = 0; round < 5000; ++round) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return turn % 2 == side; });
      ++turn;
      lock.unlock();
      changed.notify();
    }
  };
  std::thread other(play, 1);
  play(0);
  other.join();
  EXPECT_EQ(turn, 10000);
}

TEST(Parker, TakesOverItsThreadsWaits) {
  // Runs "another task", which sets the event, in place of sleeping.
  static struct : detail::Parker {
    Event event;
    int wakes = 0;
    void park(const ParkWord&, std::uint32_t, Deadline) override { event.set(); }
    void wake(const ParkWord&, int) noexcept override { ++wakes; }
  } parker;
  EXPECT_TRUE(holds_in_child([] {
    detail::set_thread_parker(&parker);
    return parker.event.wait() && parker.wakes == 1;
  }));
}

TEST(PerProcess, IsFreshInAForkedChild) {
  static PerProcess<int> number;
  number.get() = 5;
  EXPECT_TRUE(holds_in_child([] { return number.get() == 0; }));
  EXPECT_EQ(number.get(), 5);
}

TEST(Profile, SurvivesSaveAndLoad) {
  const TempDir dir;
  Profile{.values = {{"cpu.threads", 3}, {"broken", -1}}}.save(dir.path() / "new" / "profile.json");
  const Profile profile = Profile::load(dir.path() / "new" / "profile.json");
  EXPECT_EQ(profile.get("cpu.threads", 1), 3);
  EXPECT_EQ(profile.get("broken", 8), 8);
  EXPECT_EQ(profile.get("absent", 9), 9);
}

TEST(Profile, OpensVersionOne) {
  const TempDir dir;
  // Every later version must open these very bytes.
  const auto path = dir.write("p", R"({"values": {"copy.cpu.dram:0.dram:0.threads": 3.0}, "version": 1})");
  EXPECT_EQ(Profile::load(path).get("copy.cpu.dram:0.dram:0.threads", 1), 3);
}

TEST(Deadline, ComesFromAnyNumberOfSeconds) {
  const Deadline before = Clock::now();
  EXPECT_GE(deadline_after(1.5), before + 1500ms);
  EXPECT_LT(deadline_after(1.5), before + 1min);
  const Deadline past = deadline_after(-HUGE_VAL);
  EXPECT_TRUE(before <= past && past <= Clock::now());
  EXPECT_EQ(deadline_after(1e300), kNever);
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "number of seconds", [] { (void)deadline_after(NAN); }));
}

TEST(Profile, NamesWhatIsWrongWithAFile) {
  const TempDir dir;
  const auto load = [&](std::string_view text) {
    return [=, &dir] { (void)Profile::load(dir.write("p", text)); };
  };
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "damaged", load("{\"version\": 1, \"val")));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "later memferry", load("{\"version\": 2}")));
  EXPECT_TRUE(fails(ErrorKind::io, "No such file", [&] { (void)Profile::load(dir.path() / "none"); }));
}

TEST(Trace, PutsOverlappingSpansOnLanesOfTheirOwn) {
  const TempDir dir;
  const Deadline zero = Clock::now();
  trace::record("copy", "too early", zero, zero + 1ms);
  trace::start();
  trace::record("copy", "a \"quoted\" name", zero, zero + 2ms, 10);
  trace::record("copy", "beside", zero + 1ms, zero + 3ms);
  trace::record("copy", "after", zero + 2ms, zero + 3ms);
  trace::stop(dir.path() / "trace.json");
  const Bytes bytes = read_file(dir.path() / "trace.json");
  const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  EXPECT_EQ(text.find("too early"), std::string::npos);
  EXPECT_NE(text.find(R"("name":"a \"quoted\" name","ph":"X","pid":1,"tid":1,"ts":0.0)"), std::string::npos);
  EXPECT_NE(text.find(R"("name":"beside","ph":"X","pid":1,"tid":2,"ts":1000.0)"), std::string::npos);
  EXPECT_NE(text.find(R"("name":"after","ph":"X","pid":1,"tid":1,"ts":2000.0)"), std::string::npos);
}

}  // namespace
}  // namespace memferry::testing
