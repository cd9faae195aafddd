#include "memferry/base/size.hpp"
#include "memferry/topology/machine.hpp"
#include "support/support.hpp"

namespace memferry::testing {
namespace {

constexpr const char* kUnlimitedV1 = "9223372036854771712\n";

std::string gib(std::uint64_t count) { return std::to_string(count * GiB) + "\n"; }

// A machine of 16 CPUs and two nodes of 32 GiB, with 40 GiB free.
class Cgroup : public ::testing::Test {
 protected:
  Cgroup() {
    root_.write("proc/meminfo", "MemTotal: 67108864 kB\nMemFree: 1024 kB\nMemAvailable:   41943040 kB\n");
  }

  void join(const std::string& cgroups) { root_.write("proc/self/cgroup", cgroups); }

  void mount(const std::string& top, const std::string& point, const std::string& type_and_options) {
    mounts_ += "30 24 0:26 " + top + " /sys/fs/cgroup" + point + " rw shared:4 - " + type_and_options + "\n";
    root_.write("proc/self/mountinfo", mounts_);
  }

  void join_v2(const std::string& cgroup) {
    join("0::" + cgroup + "\n");
    mount("/", "", "cgroup2 cgroup2 rw");
  }

  void set(const std::string& file, const std::string& text) { root_.write("sys/fs/cgroup/" + file, text); }

  [[nodiscard]] Machine load() const {
    return Machine({.synthetic = "numa:2(memory=32GiB) pu:8", .root = root_.path()});
  }

 private:
  TempDir root_;
  std::string mounts_ = "24 1 8:1 / / rw - ext4 /dev/sda1 rw\n";
};

TEST_F(Cgroup, AbsentLeavesTheWholeMachine) {
  const Machine machine = load();
  EXPECT_EQ(machine.memory(), 64 * GiB);
  EXPECT_EQ(machine.available_memory(), 40 * GiB);
  EXPECT_EQ(machine.threads(), 16U);
}

TEST_F(Cgroup, V2TakesTheLeastOverAncestors) {
  join_v2("/jobs/a:b/step");
  set("jobs/memory.max", gib(8));
  set("jobs/a:b/memory.max", gib(12));
  set("jobs/a:b/step/memory.max", "max\n");
  set("jobs/cpu.max", "800000 100000\n");
  set("jobs/a:b/cpu.max", "250000 100000\n");
  set("jobs/a:b/step/cpu.max", "max 100000\n");
  set("jobs/other/memory.max", gib(1));
  const Machine machine = load();
  EXPECT_EQ(machine.memory(), 8 * GiB);
  EXPECT_EQ(machine.find("dram:1").capacity, 8 * GiB);
  EXPECT_EQ(machine.threads(), 3U);
}

TEST_F(Cgroup, V2CountsTheThrottleAsALimit) {
  join_v2("/");
  set("memory.max", gib(60));
  set("memory.high", gib(48));
  set("cpu.max", "1000 100000\n");
  const Machine machine = load();
  EXPECT_EQ(machine.memory(), 48 * GiB);
  EXPECT_EQ(machine.find("big").capacity, 32 * GiB);
  EXPECT_EQ(machine.available_memory(), 40 * GiB);
  EXPECT_EQ(machine.threads(), 1U);
}

TEST_F(Cgroup, AvailableMemoryFollowsUsageThatCannotBeReclaimed) {
  join_v2("/pod/app");
  set("pod/memory.max", gib(16));
  set("pod/app/memory.max", gib(10));
  set("pod/app/memory.current", gib(9));
  set("pod/app/memory.stat",
      "file " + gib(7) + "shmem " + gib(2) + "inactive_file " + gib(4) + "active_file " + gib(1));
  const Machine machine = load();
  EXPECT_EQ(machine.available_memory(), 6 * GiB);
  set("pod/memory.current", gib(15));  // A sibling fills the parent.
  EXPECT_EQ(machine.available_memory(), GiB);
  set("pod/memory.current", gib(17));
  EXPECT_EQ(machine.available_memory(), 0U);
}

TEST_F(Cgroup, V1FindsEachControllersHierarchy) {
  join("5:cpuset:/other\n4:cpu,cpuacct:/batch\n3:memory:/job/step\n");
  mount("/", "/cpuset", "cgroup cgroup rw,cpuset");
  mount("/", "/cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct");
  mount("/", "/memory", "cgroup cgroup rw,memory");
  set("cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  set("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  set("cpu,cpuacct/batch/cpu.cfs_quota_us", "200000\n");
  set("cpu,cpuacct/batch/cpu.cfs_period_us", "50000\n");
  set("memory/job/step/memory.limit_in_bytes", kUnlimitedV1);
  set("memory/job/memory.limit_in_bytes", gib(6));
  set("memory/job/memory.usage_in_bytes", gib(5));
  set("memory/job/memory.stat",
      "inactive_file 0\ntotal_inactive_file " + gib(2) + "total_active_file " + gib(1));
  const Machine machine = load();
  EXPECT_EQ(machine.memory(), 6 * GiB);
  EXPECT_EQ(machine.available_memory(), 4 * GiB);
  EXPECT_EQ(machine.threads(), 4U);
}

TEST_F(Cgroup, HybridReadsEachControllerWhereItLives) {
  join("3:memory:/job\n0::/job\n");
  mount("/", "/memory", "cgroup cgroup rw,memory");
  mount("/", "/unified", "cgroup2 cgroup2 rw");
  set("memory/job/memory.limit_in_bytes", gib(2));
  set("unified/job/cpu.max", "500000 100000\n");
  const Machine machine = load();
  EXPECT_EQ(machine.memory(), 2 * GiB);
  EXPECT_EQ(machine.threads(), 5U);
}

TEST_F(Cgroup, ContainerMountsOnlyItsOwnSubtree) {
  join("3:memory:/docker/my app/worker\n");
  mount("/docker/my\\040app", "/memory", "cgroup cgroup rw,memory");
  set("memory/memory.limit_in_bytes", gib(4));
  set("memory/worker/memory.limit_in_bytes", gib(3));
  EXPECT_EQ(load().memory(), 3 * GiB);
  set("memory/memory.stat", "hierarchical_memory_limit " + gib(2));
  EXPECT_EQ(load().memory(), 2 * GiB);
}

TEST_F(Cgroup, PathOutsideTheMountFallsBackOnItsTop) {
  mount("/", "", "cgroup2 cgroup2 rw");
  set("memory.max", gib(4));
  set("../job/memory.max", gib(1));
  for (const char* cgroups : {"0::/kubepods/pod1/app\n", "0::/../job\n"}) {
    join(cgroups);
    EXPECT_EQ(load().memory(), 4 * GiB) << cgroups;
  }
}

TEST_F(Cgroup, UnreadableValuesLimitNothing) {
  join_v2("/");
  set("memory.max", "lots\n");
  set("memory.high", "");
  set("cpu.max", "100000 0\n");
  const Machine machine = load();
  EXPECT_EQ(machine.memory(), 64 * GiB);
  EXPECT_EQ(machine.threads(), 16U);
}

}  // namespace
}  // namespace memferry::testing
