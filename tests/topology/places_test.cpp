#include "memferry/base/size.hpp"
#include "support/support.hpp"
#include "topology/topologies.hpp"

namespace memferry::testing {
namespace {

using Cpus = std::vector<unsigned>;

std::string names(const Machine& machine) {
  std::string text;
  for (const Place& place : machine.places()) text += (text.empty() ? "" : " ") + place.name;
  return text;
}

std::string local_fast_big(const Machine& machine, unsigned cpu) {
  return machine.find("local", cpu).name + " " + machine.find("fast", cpu).name + " " +
         machine.find("big", cpu).name;
}

Topology one_socket_two_nodes() {
  return Topology("pack:1 [numa(memory=64GiB)] [numa(memory=32GiB)] core:2 pu:1");
}

std::string second_kind(const Topology& topology) { return topology.machine().places()[1].kind; }

TEST(Machines, XeonMax) {
  const Machine machine = xeon_max().machine();
  EXPECT_EQ(names(machine), "dram:0 dram:1 hbm:2 hbm:3");
  EXPECT_EQ(local_fast_big(machine, 1), "dram:0 hbm:2 dram:0");
  EXPECT_EQ(local_fast_big(machine, 2), "dram:1 hbm:3 dram:1");
  EXPECT_EQ(machine.memory(), 640 * GiB);
  EXPECT_EQ(machine.cache_size(), 112 * MiB);
  EXPECT_EQ(machine.threads(), 4U);
}

TEST(Machines, KnightsLanding) {
  const Machine machine = knights_landing().machine();
  EXPECT_EQ(names(machine), "dram:0 dram:1 hbm:2 hbm:3");
  EXPECT_EQ(local_fast_big(machine, 0), "dram:0 hbm:2 dram:0");
  EXPECT_EQ(local_fast_big(machine, 3), "dram:1 hbm:3 dram:1");
  EXPECT_EQ(machine.find("hbm", 3).name, "hbm:3");  // Though the other cluster's DDR is nearer.
  EXPECT_EQ(machine.cache_size(), MiB);
}

TEST(Machines, CxlExpander) {
  const Machine machine = cxl_expander().machine();
  EXPECT_EQ(names(machine), "dram:0 dram:1 cxl:2");
  EXPECT_EQ(local_fast_big(machine, 0), "dram:0 dram:0 cxl:2");
  EXPECT_EQ(local_fast_big(machine, 2), "dram:1 dram:1 cxl:2");
  EXPECT_EQ(machine.find("cxl", 0).cpus, (Cpus{2, 3}));
}

TEST(Machines, GraceHopper) {
  const Machine machine = grace_hopper().machine();
  EXPECT_EQ(names(machine), "dram:0 hbm:1");
  EXPECT_EQ(local_fast_big(machine, 0), "dram:0 dram:0 dram:0");
  EXPECT_EQ(local_fast_big(grace_hopper().machine("1=hbm"), 0), "dram:0 hbm:1 dram:0");
}

TEST(Machines, Laptop) {
  const Machine machine = laptop().machine();
  EXPECT_EQ(names(machine), "dram:0");
  EXPECT_EQ(local_fast_big(machine, 3), "dram:0 dram:0 dram:0");
  EXPECT_EQ(machine.cache_size(), 12 * MiB);
}

TEST(Place, CarriesWhatFirmwareSays) {
  const Machine machine = xeon_max().machine();
  const Place& place = machine.find("hbm:3");
  EXPECT_EQ(&place, &machine.places()[3]);
  EXPECT_EQ(place.kind, "hbm");
  EXPECT_TRUE(place.addressable);
  EXPECT_EQ(place.node, 3U);
  EXPECT_EQ(place.capacity, 64 * GiB);
  EXPECT_EQ(place.cpus, (Cpus{2, 3}));
  EXPECT_EQ(place.bandwidth, 700 * GiB);
  EXPECT_EQ(place.latency_ns, 150U);
  EXPECT_EQ(machine.distance(machine.find("dram:0"), place), 23U);
  EXPECT_EQ(machine.distance(machine.find("dram:1"), place), 13U);
  EXPECT_EQ(machine.distance(place, Place{.name = "file:/scratch"}), std::nullopt);
}

TEST(Place, InventsNoFigures) {
  const Machine machine({.synthetic = "numa:2(indexes=8,0) core:2 pu:1"});
  EXPECT_EQ(names(machine), "dram:0 dram:8");
  const Place& place = machine.find("local", 0);
  EXPECT_EQ(place.node, 8U);
  EXPECT_EQ(place.bandwidth, std::nullopt);
  EXPECT_EQ(place.latency_ns, std::nullopt);
  EXPECT_EQ(machine.distance(place, machine.find("dram:0")), std::nullopt);
  EXPECT_EQ(machine.distance(place, place), 10U);
  EXPECT_EQ(machine.cache_size(), 16 * MiB);
}

TEST(Kind, FollowsALabelBeforeFigures) {
  const auto like_dram = [] { return one_socket_two_nodes().speed(0, 100, 100).speed(1, 100, 100); };
  EXPECT_EQ(second_kind(like_dram()), "dram");
  for (const auto& [label, kind] :
       {std::pair{"HBM", "hbm"}, {"NVM", "pmem"}, {"CXL-DRAM", "cxl"}, {"CXL-NVM", "pmem"}}) {
    EXPECT_EQ(second_kind(like_dram().label(1, label)), kind) << label;
  }
  EXPECT_EQ(second_kind(like_dram().info(1, "DAXType", "NVM")), "pmem");
  EXPECT_EQ(second_kind(like_dram().info(1, "CXLDevice", "0000:0d:00.0")), "cxl");
  EXPECT_EQ(second_kind(like_dram().info(1, "DAXParent", "ACPI0017:00/root0/decoder0.0/region0")), "cxl");
}

TEST(Kind, IsJudgedBySpeedWithoutATellingLabel) {
  const auto judged = [](std::uint64_t bandwidth, std::uint64_t latency) {
    return second_kind(
        one_socket_two_nodes().label(1, "SPM").speed(0, 120, 100).speed(1, bandwidth, latency));
  };
  EXPECT_EQ(judged(180, 200), "hbm");
  EXPECT_EQ(judged(179, 100), "dram");
  EXPECT_EQ(judged(81, 149), "dram");
  EXPECT_EQ(judged(80, 100), "cxl");
  EXPECT_EQ(judged(120, 150), "cxl");
}

TEST(Kind, OfASocketWithFewerChannelsIsStillDram) {
  EXPECT_EQ(second_kind(Topology("numa:2 core:2 pu:1").speed(0, 200, 90).speed(1, 50, 90)), "dram");
}

TEST(Kind, WithoutCpusOrFiguresIsCxlExceptOnXeonMax) {
  EXPECT_EQ(names(bare_xeon_max().machine()), "dram:0 dram:1 cxl:2 cxl:3");
  EXPECT_EQ(names(Machine({.synthetic = "[numa(memory=1GiB)] pack:2 [numa(memory=1GiB)] pu:2"})),
            "dram:0 dram:1 cxl:2");
  const Machine machine = bare_xeon_max().cpu_model("Intel(R) Xeon(R) CPU Max 9480").machine();
  EXPECT_EQ(local_fast_big(machine, 2), "dram:1 hbm:3 dram:1");
}

TEST(Kind, TakesTheKernelsWordOnWhichNodeHasTheCpus) {
  const TempDir root;
  root.write("sys/devices/system/node/node0/cpulist", "\n");
  root.write("sys/devices/system/node/node1/cpulist", "0-1\n");
  const Machine machine({.xml = one_socket_two_nodes().xml(), .root = root.path()});
  EXPECT_EQ(local_fast_big(machine, 0), "dram:1 dram:1 cxl:0");
}

TEST(Override, SetsKindsAndOutranksFigures) {
  const Machine machine = xeon_max().machine("2=cxl, 3=pmem,");
  EXPECT_EQ(names(machine), "dram:0 dram:1 cxl:2 pmem:3");
  EXPECT_EQ(machine.find("fast", 0).name, "dram:0");
  EXPECT_EQ(local_fast_big(bare_xeon_max().machine("2=hbm"), 0), "dram:0 hbm:2 dram:0");
  EXPECT_EQ(local_fast_big(laptop().machine("0=hbm"), 0), "hbm:0 hbm:0 hbm:0");
}

TEST(Override, SaysWhatIsWrongWithIt) {
  const Topology topology = xeon_max();
  const auto refused = [&](const char* setting, const char* words) {
    return fails(ErrorKind::invalid_argument, words, [&] { (void)topology.machine(setting); });
  };
  for (const char* setting : {"hbm", "2", "2=", "=hbm", "2=fast", "-2=hbm", "2=hbm=cxl", "2=hbm;3=hbm"}) {
    EXPECT_TRUE(refused(setting, "is not NODE=KIND")) << setting;
  }
  EXPECT_TRUE(refused("7=hbm", "'7=hbm' names node 7, which this machine lacks; its nodes are 0, 1, 2, 3"));
  EXPECT_TRUE(refused("4294967298=hbm", "lacks"));
  EXPECT_TRUE(refused("2=hbm,2=cxl", "node 2 twice"));
}

TEST(Fast, CrossesASocketOnlyOnFirmwaresFigures) {
  const auto hbm_on_one_socket = [] { return xeon_max().without_memory(3); };
  EXPECT_EQ(hbm_on_one_socket().machine().find("fast", 2).name, "dram:1");
  EXPECT_EQ(hbm_on_one_socket().machine().find("hbm", 2).name, "hbm:2");
  EXPECT_EQ(hbm_on_one_socket().speed(2, 60, 250, "2-3").machine().find("fast", 2).name, "dram:1");
  EXPECT_EQ(hbm_on_one_socket().speed(2, 300, 250, "2-3").machine().find("fast", 2).name, "hbm:2");
}

TEST(Big, StaysNearUnlessAnotherNodeIsClearlyLarger) {
  const auto big = [](const char* synthetic) {
    return Machine({.synthetic = synthetic}).find("big", 0).name;
  };
  EXPECT_EQ(big("[numa(memory=100GiB)] [numa(memory=105GiB)] pu:2"), "dram:0");
  EXPECT_EQ(big("[numa(memory=100GiB)] [numa(memory=120GiB)] pu:2"), "cxl:1");
}

TEST(Local, OfACpuWithoutMemoryIsTheNearestDram) {
  const Machine machine =
      Topology("numa:3 pu:2").without_memory(0).distances({10, 32, 12, 32, 10, 32, 12, 32, 10}).machine();
  EXPECT_EQ(names(machine), "dram:1 dram:2");
  EXPECT_EQ(local_fast_big(machine, 0), "dram:2 dram:2 dram:2");
}

TEST(Cpuset, HidesNodesAndCpus) {
  const Machine machine = xeon_max().cpuset("1,3", "1,3").machine();
  EXPECT_EQ(names(machine), "dram:1 hbm:3");
  EXPECT_EQ(machine.find("dram").cpus, Cpus{3});
  EXPECT_EQ(Cpus(machine.cpus().begin(), machine.cpus().end()), (Cpus{1, 3}));
  EXPECT_EQ(machine.threads(), 2U);
  EXPECT_EQ(machine.memory(), 320 * GiB);
  EXPECT_EQ(local_fast_big(machine, 1), "dram:1 hbm:3 dram:1");
}

TEST(Cpuset, ChangesNoKind) {
  const Machine machine = xeon_max().cpuset("0-1", "2").machine();
  EXPECT_EQ(local_fast_big(machine, 0), "hbm:2 hbm:2 hbm:2");
}

TEST(Find, TakesAnUnknownCpuAsTheFirstUsable) {
  EXPECT_EQ(xeon_max().cpuset("2-3", "0-3").machine().find("local", 9999).name, "dram:1");
}

TEST(Find, NamesWhatIsMissingAndWhatIsThere) {
  const Machine machine = cxl_expander().machine();
  for (const std::string name : {"hbm", "dram:2", "cxl:3", "dram:", "dram:0x", "DRAM", "fast:0", ""}) {
    const auto find = [&] { (void)machine.find(name); };
    EXPECT_TRUE(fails(ErrorKind::unavailable, "no place '" + name + "'", find));
    EXPECT_TRUE(fails(ErrorKind::unavailable, "dram:0, dram:1, cxl:2, local, fast or big", find));
  }
  EXPECT_TRUE(fails(ErrorKind::unavailable, "MEMFERRY_NODE_KINDS", [&] { (void)machine.find("hbm"); }));
}

TEST(Description, IsRefusedIfUnusable) {
  const auto refused = [](ErrorKind kind, const char* words, const MachineDescription& description) {
    return fails(kind, words, [&] { const Machine machine(description); });
  };
  EXPECT_TRUE(refused(ErrorKind::invalid_argument, "'two sockets' is not", {.synthetic = "two sockets"}));
  EXPECT_TRUE(refused(ErrorKind::invalid_argument, "cannot read this XML", {.xml = "<topology"}));
  EXPECT_TRUE(refused(ErrorKind::invalid_argument, "only one", {.synthetic = "pu:1", .xml = laptop().xml()}));
  EXPECT_TRUE(refused(ErrorKind::unavailable, "no memory", {.xml = laptop().without_memory(0).xml()}));
}

}  // namespace
}  // namespace memferry::testing
