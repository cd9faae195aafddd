#include <gtest/gtest.h>

#include <algorithm>
#include <memferry/base/error.hpp>
#include <string>
#include <vector>

#include "routers.hpp"

namespace memferry::vlink {
namespace {

constexpr Target kFirst{1, 10, 0x4000};
constexpr Target kSecond{2, 20, 0x8000};

/// Sends the packet until it is refused, and says how often it was accepted.
unsigned fill(Routers& routers, const Packet& packet) {
  unsigned count = 0;
  while (count < 100 && routers.send(packet) == Answer::accepted) ++count;
  return count;
}

TEST(VlinkRtl, AnInjectionLeavesFiveCyclesAfterWhatAllowsIt) {
  Routers routers;
  const auto expect_after_five = [&](const RouterInputs& inputs, const Injection& expected) {
    routers.skip_idle(10);
    routers.step(inputs);
    EXPECT_EQ(routers.await_injection(4), std::nullopt);
    EXPECT_EQ(routers.step().injection, expected);
  };
  routers.send({Op::open, 5});
  routers.send({Op::fetch, 5, kFirst});
  expect_after_five({push_of(5, 1)}, {5, kFirst, false, numbered_line(1)});
  routers.reply(5, false);
  expect_after_five({Packet{Op::fetch, 5, kSecond}}, {5, kSecond, false, numbered_line(1)});
  routers.send({Op::enrol, 5, kFirst, 1});
  routers.send(push_of(5, 2));
  expect_after_five({.outcome = Outcome{5, true}}, {5, kFirst, true, numbered_line(2)});
}

TEST(VlinkRtl, ARejectedLineGoesAgainBeforeLaterOnes) {
  Routers routers;
  routers.send({Op::open, 0});
  for (const unsigned number : {1, 2, 3}) routers.send(push_of(0, number));
  for (const unsigned number : {1, 1, 2}) {
    routers.send({Op::fetch, 0, kFirst});
    routers.send({Op::fetch, 0, kSecond});
    const bool first_time = routers.twin().counters().fetches == 2;
    EXPECT_EQ(routers.await_injection(), (Injection{0, kFirst, false, numbered_line(number)}));
    routers.reply(0, false);
    EXPECT_EQ(routers.await_injection(), (Injection{0, kSecond, false, numbered_line(number)}));
    routers.reply(0, !first_time);
  }
  EXPECT_EQ(routers.await_injection(), std::nullopt);
  EXPECT_EQ(routers.twin().status(0).lines, 1);
}

TEST(VlinkRtl, RequestsGoBeforeRegistrationsWhichTakeTurns) {
  Routers routers;
  routers.send({Op::open, 0});
  routers.send({Op::enrol, 0, kFirst, 2, 1});
  routers.send({Op::enrol, 0, kSecond, 1});
  routers.send({Op::fetch, 0, {3, 30, 0xc000}});
  for (const std::uint64_t address : {0xc000, 0x8000, 0x4040, 0x8000, 0x4000, 0x8000, 0x4040}) {
    routers.send(push_of(0, address));
    EXPECT_EQ(routers.await_injection().value().target.address, address);
    routers.reply(0, true);
  }
}

TEST(VlinkRtl, AWithdrawalIsAcceptedOnlyOnceNothingCanArrive) {
  Routers routers;
  routers.send({Op::open, 0});
  for (const Target& target : {kFirst, kFirst, kSecond}) routers.send({Op::fetch, 0, target});
  routers.send({Op::enrol, 0, kFirst, 4});
  routers.send(push_of(0, 1));
  EXPECT_EQ(routers.await_injection().value().target, kFirst);
  EXPECT_EQ(routers.send({Op::withdraw, 0, kFirst}), Answer::busy);
  routers.reply(0, false);
  EXPECT_EQ(routers.await_injection(), (Injection{0, kSecond, false, numbered_line(1)}));
  EXPECT_EQ(routers.send({Op::withdraw, 0, kFirst}), Answer::accepted);
  routers.reply(0, false);
  EXPECT_EQ(routers.await_injection(), std::nullopt);
  const LinkStatus status = routers.twin().status(0);
  EXPECT_EQ((std::vector{status.lines, status.requests, status.registrations}), (std::vector{1U, 0U, 0U}));
}

TEST(VlinkRtl, WhatALinkCannotTakeIsAnsweredAndChangesNothing) {
  Routers routers({.producer_entries = 2, .speculation_entries = 1});
  for (const Op op : {Op::push, Op::fetch, Op::enrol, Op::withdraw, Op::close}) {
    EXPECT_EQ(routers.send({op, 0, kFirst, 1}), Answer::fault);
  }
  EXPECT_EQ(routers.send({Op::open, 0}), Answer::accepted);
  EXPECT_EQ(routers.send({Op::open, 0}), Answer::fault);
  EXPECT_EQ(routers.send({static_cast<Op>(7), 0}), Answer::fault);
  EXPECT_EQ(routers.send({Op::open, 1}), Answer::accepted);
  EXPECT_EQ(routers.send({Op::open, 2}), Answer::full);
  EXPECT_EQ(routers.send({Op::enrol, 0, kFirst, 3, 3}), Answer::fault);
  EXPECT_EQ(fill(routers, {Op::enrol, 0, kFirst, 3}), 1);
  EXPECT_EQ(routers.await_injection(), std::nullopt);
}

TEST(VlinkRtl, AReopenedLinkStartsEmpty) {
  Routers routers;
  routers.send({Op::open, 0});
  const unsigned lines = fill(routers, push_of(0, 1));
  EXPECT_EQ(routers.send({Op::close, 0}), Answer::accepted);
  EXPECT_EQ(routers.send({Op::open, 0}), Answer::busy);
  EXPECT_EQ(routers.await_injection(), std::nullopt);
  EXPECT_EQ(routers.twin().counters().discarded, lines);
  EXPECT_EQ(routers.send({Op::open, 0}), Answer::accepted);
  routers.send({Op::fetch, 0, kFirst});
  EXPECT_EQ(routers.await_injection(), std::nullopt);
}

TEST(VlinkRtlStarvation, StalledLinksLeaveAnEntryForEveryOther) {
  constexpr std::uint16_t kStalled = 8, kLive = 2 * kStalled;
  if (std::min({kRtlSizes.lines, kRtlSizes.requests, 2 * kRtlSizes.links}) < 64)
    GTEST_SKIP() << "its counts are for 64 entries and 17 links";
  Routers routers;
  for (std::uint16_t link = 0; link <= kLive; ++link) routers.send({Op::open, link});
  std::vector<unsigned> lines, requests;
  for (std::uint16_t link = 0; link < kStalled; ++link) {
    lines.push_back(fill(routers, push_of(link, link)));
    requests.push_back(fill(routers, {Op::fetch, static_cast<std::uint16_t>(kStalled + link), kFirst}));
  }
  // Each takes its own entry and half of the 47 that are left.
  EXPECT_EQ(lines, (std::vector<unsigned>{25, 13, 7, 4, 2, 2, 1, 1}));
  EXPECT_EQ(requests, lines);
  for (unsigned number = 0; number < 200; ++number) {
    ASSERT_EQ(routers.send(push_of(kLive, number)), Answer::accepted);
    ASSERT_EQ(routers.send({Op::fetch, kLive, kSecond}), Answer::accepted);
    ASSERT_EQ(routers.await_injection(5), (Injection{kLive, kSecond, false, numbered_line(number)}));
    routers.reply(kLive, true);
    routers.await_injection(3);
  }
}

TEST(VlinkRtlStarvation, FailingSpeculationOnAllOtherLinksLeavesOneMoving) {
  constexpr unsigned kCycles = 3000;
  const auto live = static_cast<std::uint16_t>(
      std::min({64U, kRtlSizes.links, kRtlSizes.lines, kRtlSizes.requests, kRtlSizes.registrations}) - 1);
  Routers routers;
  std::vector<Packet> script;
  for (std::uint16_t link = 0; link < live; ++link) {
    script.insert(script.end(), {{Op::open, link}, {Op::enrol, link, kFirst, 1}, push_of(link, link)});
  }
  script.push_back({Op::open, live});
  RouterInputs inputs;
  for (unsigned i = 0; i < kCycles; ++i) {
    inputs.packet = i < script.size() ? script[i] : i % 2 == 0 ? push_of(live, i) : Packet{Op::fetch, live};
    const auto injection = routers.step(inputs).injection;
    inputs = {};
    if (injection) inputs.outcome = Outcome{injection->link, injection->link == live};
  }
  // The pipeline is saturated, and the live link gets about the turns of any other.
  const RouterCounters& counters = routers.twin().counters();
  EXPECT_GT(counters.speculation_rejected, kCycles * 8 / 10);
  EXPECT_GT(counters.demand_accepted, counters.speculation_rejected / live * 8 / 10);
}

TEST(VlinkRtlStarvation, AConsumerThatMustWaitHoldsUpNoOther) {
  Routers routers({.predictor = Predictor::tuned, .delta = 1000});
  routers.send({Op::open, 0});
  routers.send({Op::enrol, 0, kSecond, 1});
  routers.send({Op::enrol, 0, kFirst, 1});
  for (const unsigned number : {1, 2}) routers.send(push_of(0, number));
  EXPECT_EQ(routers.await_injection().value().target, kFirst);
  routers.reply(0, false);
  for (const unsigned number : {1, 2}) {
    EXPECT_EQ(routers.await_injection(10), (Injection{0, kSecond, true, numbered_line(number)}));
    routers.reply(0, true);
  }
}

std::string error_of(void (*action)()) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(VlinkTwin, MisuseIsRefusedByName) {
  EXPECT_EQ(error_of([] { const Router router({.alpha = 16}); }), "the router's alpha is 16; give 0 to 15");
  EXPECT_EQ(error_of([] { const Router router({.links = 0}); }), "the router's links is 0; give 1 to 65536");
  EXPECT_EQ(error_of([] { Router().step({.outcome = Outcome{3}}); }),
            "link 3 got an outcome but awaits none");
  EXPECT_EQ(error_of([] {
              Router router;
              for (const Op op : {Op::open, Op::push}) router.step({Packet{op}});
              router.skip(1);
            }),
            "cannot skip cycles in which the router has work");
  EXPECT_EQ(Router({.links = 4}).step({Packet{Op::open, 4}}).answer, Answer::fault);
}

}  // namespace
}  // namespace memferry::vlink
