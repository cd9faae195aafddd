#include "guest/guest.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry::testing {
namespace {

// Elsewhere the tests would fill real nodes and write to real devices.
class InTheGuest : public ::testing::Environment {
  void SetUp() override {
    std::string product;
    std::ifstream("/sys/class/dmi/id/product_name") >> product;
    ASSERT_EQ(product, "memferry-guest") << "run this program with scripts/guest.sh";
    std::vector<std::string> names;
    for (const Place& place : Machine::current().places()) names.push_back(place.name);
    ASSERT_EQ(names, (std::vector<std::string>{"dram:0", "dram:1", "hbm:2", "cxl:3"}));
  }
};

const auto* const kInTheGuest = ::testing::AddGlobalTestEnvironment(new InTheGuest);

TEST(Places, NamesFollowTheCallersCpu) {
  const auto meanings = [](unsigned cpu) {
    const OnCpu pinned(cpu);
    std::string names;
    for (const char* name : {"local", "fast", "big", "dram", "hbm", "cxl"})
      names += find_place(name).name + " ";
    return names;
  };
  EXPECT_EQ(meanings(0), "dram:0 hbm:2 dram:0 dram:0 hbm:2 cxl:3 ");
  EXPECT_EQ(meanings(1), "dram:1 dram:1 dram:1 dram:1 hbm:2 cxl:3 ");
}

}  // namespace
}  // namespace memferry::testing
