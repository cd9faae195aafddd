// When a hop is compressed. The link and the codec are stand-ins that move only a stand-in clock.
#include "move/packed/contest.hpp"

#include "support/support.hpp"

namespace memferry::testing {
namespace {

using packed::Contest;

class Hop : public ::testing::Test {
 protected:
  struct Tally {
    double compressed_share, seconds;
  };

  Tally send(std::uint64_t total, std::uint64_t each = GiB) {
    const Deadline began = now_;
    std::uint64_t compressed = 0;
    for (std::uint64_t sent = 0; sent < total;) {
      const Contest::Turn turn = contest.begin(each - sent % each, ready);
      const double speed = turn.compressed ? std::min(codec, link / ratio) : link;
      const double seconds = static_cast<double>(turn.bytes) / speed;
      now_ += std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
      const bool in_vain = turn.compressed && ratio > 0.9;
      in_vain ? contest.forfeit(turn, "noise") : contest.finish(turn);
      compressed += turn.compressed ? turn.bytes : 0;
      sent += turn.bytes;
    }
    return {static_cast<double>(compressed) / static_cast<double>(total),
            std::chrono::duration<double>(now_ - began).count()};
  }

  [[nodiscard]] bool says(std::string_view words) const {
    return contest.why().find(words) != std::string::npos;
  }

  double link = 1e9, codec = 4e9, ratio = 1.0 / 3;
  bool ready = true;
  const packed::ContestRules rules{.now = [this] { return now_; }};
  Contest contest{rules, 8e9};

 private:
  Deadline now_;
};

TEST_F(Hop, IsCompressedOnceThatIsSeenToWinOnASlowLink) {
  EXPECT_EQ(send(256 * MiB, 256 * MiB).compressed_share, 0);
  EXPECT_TRUE(says("not been tried")) << contest.why();
  (void)send(2 * GiB);
  EXPECT_TRUE(contest.compresses());
  EXPECT_TRUE(says("3.0 GB/s compressed and 1.0 GB/s plain")) << contest.why();
  EXPECT_LT(send(200 * GiB).seconds, 1.05 * 200 * GiB / 3e9);
}

TEST_F(Hop, LearnsFromCopiesSmallerThanASample) {
  (void)send(2 * GiB, 2 * MiB);
  EXPECT_TRUE(contest.compresses());
}

TEST_F(Hop, LosesLittleToTrialsOfASlowerCodec) {
  codec = 0.2e9;
  (void)send(2 * GiB);
  const Tally later = send(200 * GiB);
  EXPECT_GT(later.compressed_share, 0);
  EXPECT_LT(later.seconds, 1.05 * 200 * GiB / link);
  EXPECT_FALSE(contest.compresses());
}

TEST_F(Hop, StaysPlainInADraw) {
  codec = 1.05e9;
  (void)send(20 * GiB);
  EXPECT_FALSE(contest.compresses());
}

TEST_F(Hop, IsNeverTriedCompressedOnALinkFasterThanTheCores) {
  link = 25e9;
  EXPECT_EQ(send(500 * GiB).compressed_share, 0);
  EXPECT_TRUE(says("25.0 GB/s is too near")) << contest.why();
  EXPECT_EQ(contest.begin(100 * GiB, true).bytes, 100 * GiB);
}

TEST_F(Hop, StopsOnNoiseAndComesBackAfterIt) {
  (void)send(2 * GiB);
  ratio = 1;
  (void)send(GiB);
  EXPECT_FALSE(contest.compresses());
  EXPECT_TRUE(says("noise")) << contest.why();
  EXPECT_LT(send(100 * GiB).compressed_share, 0.05);
  ratio = 0.5;
  (void)send(4 * GiB);
  EXPECT_TRUE(contest.compresses());
  EXPECT_FALSE(says("noise"));
}

TEST_F(Hop, StopsWhenTheCodecSlowsOrTheLinkRecovers) {
  (void)send(2 * GiB);
  codec = 0.5e9;
  (void)send(4 * GiB);
  EXPECT_FALSE(contest.compresses());
  codec = 4e9;
  (void)send(4 * GiB);
  EXPECT_TRUE(contest.compresses());
  link = 6e9;
  (void)send(8 * GiB);
  EXPECT_FALSE(contest.compresses());
}

TEST_F(Hop, StaysPlainUntilTheKernelIsBuilt) {
  ready = false;
  EXPECT_EQ(send(4 * GiB).compressed_share, 0);
  ready = true;
  EXPECT_TRUE(contest.begin(GiB, ready).compressed);
}

}  // namespace
}  // namespace memferry::testing
