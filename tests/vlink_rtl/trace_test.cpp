// Table 4.1 of Qinzhe Wu's dissertation, on the RTL's own signals.
#include <gtest/gtest.h>

#include "routers.hpp"

namespace memferry::vlink {
namespace {

TEST(VlinkRtlTrace, ThePipelineFollowsTheThesisCycleForCycle) {
  constexpr std::uint16_t kOrange = 0, kBlue = 1, kGreen = 2;
  const Target blue_target{3, 7, 0x1000};
  Routers routers;
  for (const std::uint16_t link : {kOrange, kBlue, kGreen}) routers.send({Op::open, link});
  const Stages& stages = routers.stages();

  // Each packet arrives in the cycle before stage 1 takes it.
  routers.send({Op::fetch, kBlue, blue_target});
  EXPECT_EQ(routers.request_inputs().head, 1);

  routers.send({Op::fetch, kOrange, {4, 8, 0x2000}});  // Cycle 1.
  EXPECT_EQ(stages.read_link, kBlue);
  EXPECT_EQ(stages.read_row, Row{});
  EXPECT_FALSE(stages.decides);
  EXPECT_EQ(routers.request_inputs().head, 2);

  routers.send(push_of(kBlue, 1));  // Cycle 2: the blue request misses.
  EXPECT_EQ(stages.read_link, kOrange);
  EXPECT_EQ(stages.read_row, Row{});
  EXPECT_TRUE(stages.decides && !stages.hit);
  EXPECT_EQ(routers.request_inputs(), Ends{});
  EXPECT_EQ(routers.link_table(kBlue), Row{});

  // Cycle 3: stage 1 gets the head that stage 3 is writing, and the orange request misses. The table also
  // shows a producer tail of 1 here, but no line has been listed, and its cycle 5 finds none.
  routers.send(push_of(kGreen, 2));
  EXPECT_EQ(stages.read_link, kBlue);
  EXPECT_EQ(stages.read_row, (Row{.requests = {1, 1}}));
  EXPECT_TRUE(stages.decides && !stages.hit);
  EXPECT_EQ(routers.line_inputs().head, 2);
  EXPECT_EQ(routers.link_table(kBlue), (Row{.requests = {1, 1}}));
  EXPECT_EQ(routers.link_table(kOrange), Row{});

  routers.send(push_of(kBlue, 3));  // Cycle 4: the blue line hits.
  EXPECT_EQ(stages.read_link, kGreen);
  EXPECT_EQ(stages.read_row, Row{});
  EXPECT_TRUE(stages.decides && stages.hit);
  EXPECT_EQ(routers.line_inputs().head, 3);
  EXPECT_EQ(routers.link_table(kOrange), (Row{.requests = {2, 2}}));
  EXPECT_EQ(routers.link_table(kBlue), (Row{.requests = {1, 1}}));
  EXPECT_EQ(routers.line_outputs(), Ends{});

  routers.step();  // Cycle 5: stage 1 is told that the blue request is gone, and the green line misses.
  EXPECT_EQ(stages.read_link, kBlue);
  EXPECT_EQ(stages.read_row, Row{});
  EXPECT_TRUE(stages.decides && !stages.hit);
  EXPECT_EQ(routers.link_table(kBlue), Row{});
  EXPECT_EQ(routers.line_outputs(), (Ends{1, 1}));

  // The table ends there.
  EXPECT_EQ(routers.step().injection, std::nullopt);
  EXPECT_EQ(routers.step().injection, (Injection{kBlue, blue_target, false, numbered_line(1)}));
  EXPECT_EQ(routers.link_table(kGreen), (Row{.lines = {2, 2}}));
  EXPECT_EQ(routers.link_table(kBlue), (Row{.lines = {3, 3}}));
}

}  // namespace
}  // namespace memferry::vlink
