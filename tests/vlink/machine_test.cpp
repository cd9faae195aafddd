// The settings, and the time that memory and computing take.
#include <unistd.h>

#include <fstream>

#include "model_support.hpp"

extern "C" void __sanitizer_cov_trace_pc();

namespace {

vl::Config config_from(std::string_view text) {
  const std::string path = testing::TempDir() + "machine" + std::to_string(getpid()) + ".conf";
  const std::unique_ptr<const char, int (*)(const char*)> removal(path.c_str(), unlink);
  std::ofstream(path) << text;
  return vl::Config::read(path);
}

TEST(ModelConfig, IsTheThesissUntilAFileChangesIt) {
  const vl::Config config =
      config_from("\xEF\xBB\xBF# mine\r\n\r\n cores=4 \r\nl1.size = 0.5 MiB # large\r\nos.spin = 7");
  EXPECT_EQ(config.get("cores"), 4);
  EXPECT_EQ(config.get("l1.size"), 512 << 10);
  EXPECT_EQ(config.get("os.spin"), 7);
  EXPECT_EQ(config.get("llc.size"), 1 << 20);
  EXPECT_EQ(vl::Config().get("cores"), 16);
}

TEST(ModelConfig, WhatIsImpossibleIsRefusedByName) {
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"cores = 1", "line 1: cores cannot be 1; give 2 to 64"},
           {"\ncores = 65", "line 2: cores cannot be 65"},
           {"cores = -3", "cores cannot be \"-3\""},
           {"cores = 2.5", "cores cannot be \"2.5\""},
           {"cores =", "cores cannot be \"\""},
           {"cores 4", "name = value"},
           {"kores = 4", "no setting \"kores\""},
           {std::string("c\0o\0", 4), "UTF-8"},
           {"l1.size = 48 KiB", "l1.size"},
           {"llc.ways = 3", "llc.ways"},
           {"bus.width = 24", "bus.width"},
           {"os.slice = 1000\nrouter.latency = 500", "os.slice"},
           {"router.producer_entries = 0", "router.producer_entries"},
           {"l1.size = 1 KiB\nlibrary.ring_lines = 17", "library.ring_lines"}}) {
    const std::string& file = text;
    EXPECT_TRUE(fails_with(cause, [&] { vl::Model("virtual-link", config_from(file)); })) << text;
  }
  EXPECT_TRUE(fails_with("cannot open", [] { std::ignore = vl::Config::read("/no/such.conf"); }));
  EXPECT_TRUE(fails_with("cannot read", [] { std::ignore = vl::Config::read("/"); }));
  EXPECT_TRUE(fails_with("no queue \"ring\"", [] { vl::Model("ring"); }));
  EXPECT_TRUE(fails_with("no core 16", [] { vl::Model().spawn({.core = 16}, [] {}); }));
}

// The cache takes 2 cycles, a crossing 14, a look-up 12 and DRAM 7 + 120. A line is on the bus for one more.
TEST(ModelMemory, AnAccessTakesTheTimeOfItsPath) {
  vl::Model model("locked", few_cores(3));
  const std::vector<char> data(64);
  const auto read = [&] { vl::reads(data, 0); };
  EXPECT_EQ(cycles_of(model, 0, read), 2 + 14 + 12 + 127 + 15);
  EXPECT_EQ(cycles_of(model, 0, read), 1);
  EXPECT_EQ(cycles_of(model, 1, read), 2 + 14 + 12 + 14 + 2 + 15) << "from its owner";
  EXPECT_EQ(cycles_of(model, 2, read), 2 + 14 + 12 + 15) << "from the last level";
  EXPECT_EQ(cycles_of(model, 2, [&] { vl::writes(data, 0); }), 1) << "into the store buffer";
  cycles_of(model, 2, [] { vl::spend(100); });
  const vl::Stats stats = model.stats();
  EXPECT_EQ(std::tuple(stats.snoops, stats.invalidations, stats.upgrades, stats.memory_lines),
            std::tuple(3, 2, 1, 1));
  EXPECT_TRUE(fails_with("not within", [&] { vl::reads(data, 60, 5); }));
}

TEST(ModelMemory, AWrittenLineMigratesOnlyIfSetTo) {
  for (const unsigned migrates : {0, 1}) {
    vl::Model model("locked", few_cores(2).set("llc.migrates", migrates));
    const std::vector<char> data(64);
    cycles_of(model, 0, [&] { vl::writes(data, 0), vl::spend(500); });
    cycles_of(model, 1, [&] { vl::reads(data, 0); });
    EXPECT_EQ(cycles_of(model, 0, [&] { vl::reads(data, 0); }) > 1, migrates == 1);
  }
}

TEST(ModelMemory, AMissBringsTheNextLineOnlyIfSetTo) {
  for (const unsigned next_line : {0, 1}) {
    vl::Model model("locked", few_cores(2).set("l1.next_line", next_line));
    const std::vector<char> data(128);
    cycles_of(model, 0, [&] { vl::reads(data, 0), vl::spend(500); });
    EXPECT_EQ(cycles_of(model, 0, [&] { vl::reads(data, 64); }) == 1, next_line == 1);
  }
}

TEST(ModelMemory, OnlyWhatOutgrowsTheCachesGoesToDramAgain) {
  for (const std::size_t lines : {512, 4096}) {
    vl::Model model("locked", few_cores(2).set("dram.line", 50));
    const std::vector<char> data(lines * 64);
    const auto scan = [&] { vl::reads(data, 0, data.size()); };
    EXPECT_NEAR(cycles_of(model, 0, scan), lines * 50, 200) << "DRAM sets the pace";
    cycles_of(model, 0, scan);
    EXPECT_EQ(model.stats().memory_lines, lines == 512 ? lines : 2 * lines);
  }
}

TEST(ModelCompute, CountsBasicBlocksUnlessUnclocked) {
  vl::Model model("locked", few_cores(2).set("core.block", 5));
  __sanitizer_cov_trace_pc();
  EXPECT_EQ(cycles_of(model, 0,
                      [] {
                        for (int block = 0; block < 10; ++block) __sanitizer_cov_trace_pc();
                        vl::spend(7);
                        const vl::Unclocked check;
                        __sanitizer_cov_trace_pc();
                      }),
            57);
}

TEST(ModelCompute, ThreadsOfOneCoreShareItBySlices) {
  vl::Model model("locked", few_cores(2).set("os.slice", 1000).set("os.switch", 10));
  std::uint64_t short_one_ended = 0;
  model.spawn({.core = 0}, [] { vl::spend(5500); });
  model.spawn({.core = 0}, [&] { vl::spend(1500), short_one_ended = model.stats().cycles; });
  model.spawn({.core = 1}, [] { vl::spend(7000); });
  model.run();
  EXPECT_EQ(short_one_ended, 2000 + 1500 + 3 * 10);
  EXPECT_EQ(model.stats().cycles, 5500 + 1500 + 4 * 10);
}

}  // namespace
