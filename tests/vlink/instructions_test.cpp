#include "model_support.hpp"

namespace {

using vl::Access, vl::Sharing, vl::Status;

Status push_byte(vl::Endpoint endpoint, int value) {
  vl::CacheLine line;
  line.write(std::array{static_cast<std::byte>(value)});
  vl_select(line);
  return vl_push(endpoint);
}

/// -1 if the line is empty.
int take_byte(vl::CacheLine& line) {
  std::array<std::byte, vl::kPayloadBytes> bytes{};
  return line.read(bytes) == 0 ? -1 : static_cast<int>(bytes[0]);
}

int fetch_byte(vl::Endpoint endpoint, vl::CacheLine& line) {
  int value = -1;
  vl::wait_until("a line", [&] {
    if ((value = take_byte(line)) >= 0) return true;
    if (!vl_select(line) && line.is_empty()) vl_fetch(endpoint);
    return false;
  });
  return value;
}

TEST(Instructions, ALineOf62BytesCrossesProcessesWithoutASnoop) {
  vl::Model model("virtual-link", few_cores(2));
  std::array<std::byte, 63> sent{}, got{};
  for (std::size_t at = 0; at < 62; ++at) sent[at] = static_cast<std::byte>(at + 1);
  model.spawn({.core = 0, .process = 1}, [&] {
    const vl::Endpoint out = vl_open("jobs", Access::push, Sharing::any_process);
    vl::CacheLine line;
    EXPECT_TRUE(fails_with("1 to 62 bytes", [&] { line.write(sent); }));
    line.write(std::span(sent).first(62));
    EXPECT_EQ(vl_push(out), Status::not_selected);
    vl_select(line);
    EXPECT_EQ(vl_push(out), Status::done);
    EXPECT_TRUE(line.is_empty());
    EXPECT_EQ(vl_push(out), Status::not_selected);
    vl_close(out);
  });
  model.spawn({.core = 1, .process = 2}, [&] {
    vl::spend(1000);
    vl::CacheLine line;
    vl_select(line);
    EXPECT_EQ(vl_fetch(vl_open("jobs", Access::fetch)), Status::done);
    vl::wait_until("the job", [&] { return line.read(got) == 62; });
    EXPECT_FALSE(vl_select(line)) << "one fetch brings one line";
  });
  model.run();
  EXPECT_EQ(got, sent);
  EXPECT_EQ(model.stats().snoops, 0);
}

TEST(Instructions, AQueueThatTheProcessHasNotOpenedFaults) {
  vl::Model model("virtual-link", few_cores(2));
  vl::Endpoint out{}, in{};
  cycles_of(model, 0, [&] { out = vl_open("own", Access::push), in = vl_open("own", Access::fetch); });
  model.spawn({.process = 7}, [&] {
    EXPECT_TRUE(fails_with("process 7 has opened no queue to push to", [&] { push_byte(out, 1); }));
    EXPECT_TRUE(fails_with("no queue to fetch from", [&] { vl_fetch(in); }));
    EXPECT_TRUE(fails_with("no queue", [&] { vl_close(in); }));
    EXPECT_TRUE(fails_with("process 0's own", [] { std::ignore = vl_open("own", Access::fetch); }));
    EXPECT_TRUE(fails_with("process 0's own", [] { vl::vl_unlink("own"); }));
  });
  model.run();
  cycles_of(model, 0, [&] {
    for (const vl::Endpoint wrong : {in, vl::Endpoint{}, vl::Endpoint{1 << 20}}) {
      EXPECT_TRUE(fails_with("no queue to push to", [&] { push_byte(wrong, 2); }));
    }
    push_byte(out, 3);
    vl_close(out);
    EXPECT_TRUE(fails_with("no queue to push to", [&] { push_byte(out, 4); }));
    vl::CacheLine line;
    EXPECT_EQ(fetch_byte(in, line), 3);
  });
  EXPECT_TRUE(fails_with("only a thread", [&] { vl_push(out); }));
}

TEST(Instructions, AContextSwitchOrAnEvictionLeavesTheDataInTheDevice) {
  for (const bool evicts : {false, true}) {
    vl::Model model("virtual-link", few_cores(2).set("os.slice", 100'000));
    const std::vector<char> large(64 << 10);
    model.spawn({}, [&] {
      const vl::Endpoint out = vl_open("q", Access::push), in = vl_open("q", Access::fetch);
      vl::CacheLine line;
      vl_select(line);
      vl_fetch(in);
      EXPECT_TRUE(vl_select(line));
      if (evicts) {
        vl::reads(large, 0, large.size());
      } else {
        model.spawn({}, [] {});
        vl::spend(100'000);
        EXPECT_EQ(vl_fetch(in), Status::not_selected);
      }
      push_byte(out, 5), push_byte(out, 6);
      vl::spend(500);
      EXPECT_EQ(take_byte(line), -1);
      EXPECT_EQ(fetch_byte(in, line), 5);
      EXPECT_EQ(fetch_byte(in, line), 6);
    });
    model.run();
    EXPECT_EQ(model.stats().rejections, 1);
  }
}

TEST(Instructions, ARegisteredRingFillsInTurnAndNeverOverwrites) {
  vl::Model model("spamer-zero-delay", few_cores(2));
  cycles_of(model, 0, [&] {
    const vl::Endpoint out = vl_open("q", Access::push), in = vl_open("q", Access::fetch);
    std::array<vl::CacheLine, 3> ring;
    vl_select(ring[1]);
    ASSERT_EQ(spamer_register(in, ring), Status::done);
    for (int value = 0; value < 7; ++value) push_byte(out, value);
    for (int value = 0; value < 7; ++value) {
      vl::spend(500);
      EXPECT_EQ(take_byte(ring[(value + 1) % 3]), value);
    }
  });
  const vl::Stats stats = model.stats();
  EXPECT_GT(stats.failed_speculations, 0);
  EXPECT_EQ(stats.speculations - stats.failed_speculations, 7);
}

TEST(Instructions, AFullDeviceRefusesAndAnUnlinkedQueueFreesItsRoom) {
  vl::Model model("virtual-link", few_cores(2).set("router.links", 1));
  cycles_of(model, 0, [] {
    for (const char* name : {"first", "second"}) {
      const vl::Endpoint out = vl_open(name, Access::push);
      int pushed = 0;
      while (push_byte(out, 1) == Status::done) ++pushed;
      EXPECT_EQ(pushed, 33);
      EXPECT_TRUE(fails_with("raise router.links", [] { std::ignore = vl_open("other", Access::push); }));
      vl::vl_unlink(name);
      vl_close(out);
    }
  });
}

}  // namespace
