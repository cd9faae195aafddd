// Tests of the card use it only from children, so that this process has no session and the driver can go.
#pragma once

#include <fcntl.h>
#include <grp.h>
#include <sys/klog.h>

#include "guest/guest.hpp"
#include "support/cards.hpp"

namespace memferry::testing {

class GuestCard : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists("/mfcard.ko")) GTEST_SKIP() << "GUEST_CARD was not set for guest.sh";
    (void)kernel_warnings();
  }

  void TearDown() override {
    EXPECT_EQ(kernel_warnings(), "");
    EXPECT_EQ(pinned_pages(), pinned_before_);
  }

  static const Place& card() { return find_place("card:0"); }

  static void become(uid_t user, gid_t group) {
    ASSERT_TRUE(setgroups(0, nullptr) == 0 && setgid(group) == 0 && setuid(user) == 0);
  }

  static std::uint64_t pinned_pages() {
    std::ofstream("/proc/sys/vm/stat_refresh") << 1;
    return kernel_count("nr_foll_pin_acquired") - kernel_count("nr_foll_pin_released");
  }

 private:
  // Those since the last call.
  static std::string kernel_warnings() {
    constexpr int kReadAndClear = 4;
    std::string log(256 * KiB, '\0'), warnings;
    log.resize(klogctl(kReadAndClear, log.data(), static_cast<int>(log.size())));
    std::istringstream lines(log);
    for (std::string line; std::getline(lines, line);) {
      // An emulated CPU that loses its turn sees its timer come late.
      if (line[1] <= '4' && line.find("hrtimer: interrupt took") == line.npos) warnings += line + "\n";
    }
    return warnings;
  }

  const std::uint64_t pinned_before_ = pinned_pages();
};

}  // namespace memferry::testing
