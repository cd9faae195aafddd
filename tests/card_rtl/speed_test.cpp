// Cycle counts do not depend on the machine, so the card's targets are tests.
#include <gtest/gtest.h>

#include "experiments.hpp"

namespace memferry::card_sim {
namespace {

TEST(CardRtlSpeed, CopiesKeepTheBusBusy) {
  for (const unsigned op : {MFC_OP_TO_CARD, MFC_OP_FROM_CARD}) {
    EXPECT_GE(bytes_per_second({}, {op, 512 << 10, 1, 1, 1234, 77}), 0.95 * kBusBytesPerSecond) << op;
    EXPECT_GE(bytes_per_second({}, {op, 4096, 32}), 0.85 * kBusBytesPerSecond) << op;
  }
}

TEST(CardRtlSpeed, BusyFunctionsShareEquallyWhateverTheirSizes) {
  for (const double share : shares({}, {512, 1000, 2048, 4096, 4097, 10'000, 65'536, 1 << 20}, 384 << 10)) {
    EXPECT_NEAR(share, 1, 0.05);
  }
}

TEST(CardRtlSpeed, TheMemoryModelKeepsToItsFigures) {
  const Options optane{.memory = kOptane};
  const auto share_of = [&](unsigned op, double rate) {
    return bytes_per_second(optane, {op, 128 << 10}) / rate;
  };
  EXPECT_NEAR(share_of(MFC_OP_TO_CARD, kOptane.write_bytes_per_second), 0.975, 0.025);
  EXPECT_NEAR(share_of(MFC_OP_FROM_CARD, kOptane.read_bytes_per_second), 0.975, 0.025);
}

}  // namespace
}  // namespace memferry::card_sim
