#include "cache/pacer.hpp"

#include <cmath>
#include <thread>

#include "cache/tiers.hpp"

namespace memferry::testing {
namespace {

using detail::Pacer;
using Threads = std::optional<unsigned>;

// A program on a clock of its own, which takes `cost(threads)` milliseconds a step, give or take a fifth.
struct Program {
  std::function<double(Threads)> cost;
  std::mt19937_64 random{1};
  Deadline now{};

  // Returns the mean cost of a step.
  double run(Pacer& pacer, int steps) {
    double total = 0;
    for (int step = 0; step < steps; ++step) {
      const double taken = cost(pacer.threads());
      total += taken;
      now += std::chrono::microseconds(
          std::lround(taken * std::uniform_real_distribution(800.0, 1200.0)(random)));
      pacer.observe(MiB, now);
    }
    return total / steps;
  }
};

TEST(Pacer, StandsBackWhereAPrefetchCompetesAndReturnsWhenItNoLongerDoes) {
  Pacer pacer({.prefetch = true}, {});
  // The DSA thesis's two results.
  Program program{[](Threads threads) { return threads ? 0.2 / 0.82 : 0.2; }};
  EXPECT_LT(program.run(pacer, 20'000), 0.2 / 0.99);
  EXPECT_NE(pacer.finding().find("reading in place"), std::string::npos);
  program.cost = [](Threads threads) { return threads ? 0.2 / 1.23 : 0.2; };
  program.run(pacer, 6'000);
  EXPECT_LT(program.run(pacer, 20'000), 0.2 / 1.21);
}

TEST(Pacer, FindsTheRatioOfCopyingToComputing) {
  for (const double copying : {0.1, 0.5, 3.0}) {
    const auto cost = [&](Threads threads) {
      return threads ? std::max(copying / *threads, 1.0 / std::max(1U, 12 - *threads)) : 4.0;
    };
    double least = 4;
    for (const unsigned threads : {1, 2, 3, 4, 6, 9}) least = std::min(least, cost(threads));
    Pacer pacer({.prefetch = true, .copy_threads = 4}, {.cores = 12});
    Program program{cost};
    program.run(pacer, 5'000);
    EXPECT_LT(program.run(pacer, 20'000), 1.1 * least) << copying;
  }
}

TEST(Pacer, NeverStandsBackFromACopyThatWasAskedFor) {
  Pacer pacer({.prefetch = true, .copy_threads = 1}, {.may_stand_back = false, .cores = 4});
  Program program{[](Threads threads) { return threads ? 1.0 : 0.1; }};
  EXPECT_DOUBLE_EQ(program.run(pacer, 5'000), 1.0);
}

TEST(Pacer, ReturnsToTheAdviceWhenPausesLetItCheckNothing) {
  for (const int steps : {0, 100, 5'000}) {
    Pacer pacer({.prefetch = true}, {.may_pause = true});
    Program program{[](Threads threads) { return threads ? 0.3 : 0.2; }};
    program.run(pacer, steps);
    program.cost = [](Threads) { return 500.0; };
    program.run(pacer, 10);
    EXPECT_TRUE(pacer.threads()) << steps;
  }
}

TEST(StandingBack, TakesRepeatsForOneNeedAndALaterAccessForReuse) {
  const Buffer source(Tiers::far(), 256 * MiB);
  Cache cache("tier:near", 512 * MiB);
  std::span<const std::byte> passed_over;
  for (std::uint64_t at = 0; passed_over.empty() && at < source.size(); at += 4 * KiB) {
    const auto block = source.span().subspan(at, 4 * KiB);
    const Deadline start = Clock::now();
    if (!cache.access(block).why_not_copied()) continue;
    passed_over = block;
    const bool copied = !cache.access(block.subspan(8, 8)).why_not_copied();
    EXPECT_TRUE(!copied || Clock::now() - start > std::chrono::milliseconds(100));
  }
  if (passed_over.empty()) GTEST_SKIP() << "no trial began";
  std::this_thread::sleep_for(std::chrono::milliseconds(110));
  EXPECT_FALSE(cache.access(passed_over).why_not_copied());
}

TEST(Scratchpad, BringsTilesToANamedPlaceAndWritesThemBack) {
  const Bytes bytes = random_bytes(3 * MiB, 1);
  const Buffer slow = buffer_of(Tiers::far(), bytes);
  for (const bool write_back : {false, true}) {
    Stream stream(
        slow.span(),
        {.tile = 200'000, .halo = 2, .write_back = write_back, .to = "tier:near", .copy_threads = 1});
    for (const auto& tile : stream) {
      EXPECT_EQ(Buffer::region_of(tile.interior()).value_or(slow.region()).place, &Tiers::near());
      ASSERT_TRUE(
          same_bytes(tile, std::span(bytes).subspan(tile.rows().start - tile.halo_before(), tile.size())));
      EXPECT_EQ(stream.compute_threads(), std::max(2U, Machine::current().threads()) - 1);
      if (write_back) std::fill_n(tile.writable().data(), tile.writable().size(), std::byte{7});
    }
    EXPECT_NE(stream.explain().find("copied to tier:near"), std::string::npos);
  }
  EXPECT_TRUE(same_bytes(slow.span(), Bytes(bytes.size(), std::byte{7})));
}

TEST(Scratchpad, GoesToFastMemoryOnlyFromSlower) {
  const std::string reads = "read." + find_place("local").name + ".";
  Mover mover({make_cpu_engine()}, {{{reads + find_place("fast").name + ".bandwidth", 50e9},
                                     {reads + "tier:far.bandwidth", 10e9},
                                     {reads + "tier:near.bandwidth", 49e9}}});
  for (const Place* place : {&Tiers::far(), &Tiers::near()}) {
    const Buffer source = buffer_of(*place, random_bytes(MiB, 1));
    Stream stream(source.span(), {.tile = 200'000, .to = "fast", .mover = &mover});
    for (const auto& tile : stream)
      ASSERT_TRUE(same_bytes(tile, source.span().subspan(tile.rows().start, tile.size())));
    EXPECT_EQ(stream.stats().bytes_copied, place == &Tiers::far() ? MiB : 0);
    EXPECT_NE(stream.explain().find("by the profile"), std::string::npos);
  }
}

}  // namespace
}  // namespace memferry::testing
