#include "move/planner.hpp"

#include "memferry/memory/file.hpp"
#include "memferry/memory/where.hpp"
#include "memferry/move/mover.hpp"
#include "memferry/topology/machine.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace {

// Copies on the cpu engine, and notes what it was given.
class Offload final : public Engine {
 public:
  [[nodiscard]] std::string_view name() const noexcept override { return "offload"; }
  [[nodiscard]] std::string description() const override { return "a stand-in for a copy device"; }
  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return GiB; }
  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    return inner_->serves(operation, dst, src);
  }
  void submit(Batch batch, Completion done) override {
    batches.push_back(batch);
    inner_->submit(std::move(batch), std::move(done));
  }

  std::vector<Batch> batches;

 private:
  std::shared_ptr<Engine> inner_ = make_cpu_engine();
};

class Planning : public ::testing::Test {
 protected:
  Profile profile(double bandwidth, double latency) const {
    const std::string pair = "." + here.name + "." + here.name;
    return {{{"copy.offload" + pair + ".bandwidth", bandwidth},
             {"copy.offload" + pair + ".latency", latency},
             {"copy.offload" + pair + ".split", static_cast<int>(Split::all)},
             {"copy.cpu" + pair + ".bandwidth", 10e9},
             {"copy.cpu" + pair + ".latency", 1e-5},
             {"copy.cpu" + pair + ".threads", 1}}};
  }

  const Place& here = find_place("local");
  std::shared_ptr<Offload> offload = std::make_shared<Offload>();
  std::vector<std::shared_ptr<Engine>> engines{offload, make_cpu_engine()};
};

TEST_F(Planning, PicksTheEngineBySizeSpeedAndCores) {
  const auto pick = [&](Profile known, std::uint64_t bytes) {
    return Mover(engines, std::move(known)).plan(here, here, bytes).engines.at(0);
  };
  EXPECT_EQ(pick({}, GiB), "offload");
  EXPECT_EQ(pick(profile(6e9, 1e-5), GiB), "offload");
  EXPECT_EQ(pick(profile(4e9, 1e-5), GiB), "cpu");
  EXPECT_EQ(pick(profile(30e9, 1e-3), GiB), "offload");
  EXPECT_EQ(pick(profile(30e9, 1e-3), 2 * MiB), "cpu");
  const Plan plan = Mover(engines, profile(4e9, 1e-5)).plan(here, here, GiB);
  EXPECT_EQ(plan.hints.threads, 1U);
  EXPECT_NE(plan.why.find("offload: 4.0 GB/s as measured; cpu: 10.0 GB/s as measured"), std::string::npos);
}

TEST_F(Planning, CopiesFollowThePlanWithNeighboursJoined) {
  const Bytes bytes = random_bytes(4 * MiB, 1);
  const Buffer dst(here, bytes.size()), src(here, bytes.size());
  std::ranges::copy(bytes, src.data());
  std::vector<Transfer> pages;
  for (std::uint64_t at = 0; at < bytes.size(); at += 4 * KiB) {
    pages.push_back({dst.region().slice(at, 4 * KiB), src.region().slice(at, 4 * KiB)});
  }
  std::swap(pages[0].src, pages[1].src);
  Mover(engines, profile(1e9, 1e-5)).copy(pages).wait();
  EXPECT_TRUE(offload->batches.empty());
  set_all(dst.span(), std::byte{});
  Mover(engines, profile(30e9, 1e-5)).copy(pages).wait();
  ASSERT_EQ(offload->batches.size(), 1U);
  EXPECT_EQ(offload->batches[0].transfers.size(), 3U);
  EXPECT_EQ(offload->batches[0].hints.split, Split::all);
  EXPECT_TRUE(same_bytes(dst.span().first(4 * KiB), std::span(bytes).subspan(4 * KiB, 4 * KiB)));
  EXPECT_TRUE(same_bytes(dst.span().subspan(8 * KiB), std::span(bytes).subspan(8 * KiB)));
}

TEST_F(Planning, WhatItSeesOverrulesTheProfileForAWhile) {
  using namespace std::chrono_literals;
  for (const auto ago : {1s, 60s}) {
    detail::Planner planner(engines, profile(30e9, 1e-5));
    const detail::EngineLink link{0, &here, &here};
    // Two batches side by side, which together move 1 GB a second.
    const Deadline start = Clock::now() - ago;
    planner.began(link, start);
    planner.began(link, start);
    planner.ended(link, 20'000'000, start + 30ms);
    planner.ended(link, 20'000'000, start + 40ms);
    EXPECT_DOUBLE_EQ(planner.speed(link).value_or(Speed{}).bandwidth, ago == 1s ? 1e9 : 30e9);
    EXPECT_EQ(planner.pick(0b11, here, here, GiB), ago == 1s ? 1U : 0U);
  }
}

TEST_F(Planning, ItSeesTheCopiesThatItRoutes) {
  Mover mover({make_cpu_engine()});
  const Buffer dst(here, 16 * MiB), src(here, 16 * MiB);
  EXPECT_NE(mover.plan(here, here, GiB).why.find("at a guess"), std::string::npos);
  for (int i = 0; i < 2; ++i) mover.copy(dst.region(), src.region()).wait();
  EXPECT_NE(mover.plan(here, here, GiB).why.find("as seen"), std::string::npos);
}

TEST_F(Planning, AdvisesAPrefetchOnlyToBetterMemory) {
  const Place far{.name = "cxl:9", .kind = "cxl", .addressable = true};
  const auto advice = [&](double bandwidth, double latency) {
    const std::string reads = "read." + here.name + ".";
    return Mover({make_cpu_engine()}, {{{reads + here.name + ".bandwidth", 100e9},
                                        {reads + here.name + ".latency", 100e-9},
                                        {reads + "cxl:9.bandwidth", bandwidth},
                                        {reads + "cxl:9.latency", latency}}})
        .advise(here, far);
  };
  EXPECT_TRUE(advice(30e9, 100e-9).prefetch);
  EXPECT_TRUE(advice(100e9, 250e-9).prefetch);
  EXPECT_FALSE(advice(95e9, 110e-9).prefetch);
  EXPECT_FALSE(advice(400e9, 130e-9).prefetch);
  EXPECT_EQ(advice(30e9, 100e-9).copy_threads, std::max(1U, Machine::current().threads() / 3));
  EXPECT_FALSE(Mover::shared().advise(here, here).prefetch);
  EXPECT_TRUE(Mover::shared().advise(here, file_place()).prefetch);
}

TEST_F(Planning, HintsChangeNoByte) {
  const Bytes bytes = random_bytes(9 * MiB + 3, 1);
  const unsigned node = here.node.value_or(0);
  std::vector<Bytes> copies(5, Bytes(bytes.size()));
  const std::vector<Hints> wishes{{.threads = 1},
                                  {.threads = 1000},
                                  {.nodes = {node, 999}},
                                  {.into_cpu_cache = false},
                                  {.background = true}};
  std::vector<Ticket> tickets;
  for (std::size_t i = 0; i < wishes.size(); ++i)
    tickets.push_back(copy(copies[i], bytes, {.hints = wishes[i]}));
  for (std::size_t i = 0; i < wishes.size(); ++i) {
    tickets[i].wait();
    EXPECT_TRUE(same_bytes(copies[i], bytes));
  }
}

TEST_F(Planning, PrefaultTakesPagesAndKeepsTheirBytes) {
  const Buffer buffer(here, 70 * MiB);
  buffer.data()[5] = std::byte{9};
  Mover::shared().prefault(buffer.region()).wait();
  EXPECT_EQ(where(buffer.span()).begin()->second, 70 * MiB);
  EXPECT_EQ(buffer.data()[5], std::byte{9});
}

}  // namespace
}  // namespace memferry::testing
