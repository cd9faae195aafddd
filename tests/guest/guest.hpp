// What the tests in the guest share. scripts/guest.sh describes the machine:
//
//     scripts/guest.sh build/release/tests/test_guest --gtest_filter='Places.*'
#pragma once

#include <numaif.h>
#include <sched.h>

#include <map>
#include <set>

#include "memferry/base/size.hpp"
#include "support/support.hpp"

namespace memferry::testing {

using Nodes = std::set<int>;
using BytesByPlace = std::map<std::string, std::uint64_t>;

/// The nodes of the pages that hold `size` bytes at `data`, from the kernel and not through the library.
/// A page that is absent gives a negative number.
inline Nodes nodes_of(const void* data, std::size_t size = 1) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  std::vector<void*> pages;
  for (auto at = round_down(start, page_size()); at < start + size; at += page_size()) {
    pages.push_back(reinterpret_cast<void*>(at));
  }
  std::vector<int> nodes(pages.size(), -1);
  EXPECT_EQ(move_pages(0, pages.size(), pages.data(), nullptr, nodes.data(), 0), 0);
  return {nodes.begin(), nodes.end()};
}

inline Nodes nodes_of(std::span<const std::byte> bytes) { return nodes_of(bytes.data(), bytes.size()); }

/// One of the kernel's counts since it booted, such as "oom_kill".
inline std::uint64_t kernel_count(std::string_view name) {
  std::ifstream counts("/proc/vmstat");
  std::uint64_t count = 0;
  for (std::string word; counts >> word >> count && word != name;) {
  }
  EXPECT_TRUE(counts) << name;
  return count;
}

/// Leaves about `room` bytes free at a node while it lives. Reserving huge pages is far quicker than filling
/// them.
class NearlyFull {
 public:
  NearlyFull(int node, std::uint64_t room)
      : reserved_("/sys/devices/system/node/node" + std::to_string(node) +
                  "/hugepages/hugepages-2048kB/nr_hugepages") {
    std::ofstream(reserved_) << 1000;
    std::uint64_t pages = 0;
    std::ifstream(reserved_) >> pages;
    std::ofstream(reserved_) << pages - std::min(pages, room / (2 * MiB));
  }
  NearlyFull(const NearlyFull&) = delete;
  ~NearlyFull() { std::ofstream(reserved_) << 0; }

 private:
  std::string reserved_;
};

/// Keeps the calling thread on one CPU while it lives. CPU 0 is on node 0, and CPU 1 on node 1.
class OnCpu {
 public:
  explicit OnCpu(unsigned cpu) {
    sched_getaffinity(0, sizeof before_, &before_);
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    EXPECT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
  }
  OnCpu(const OnCpu&) = delete;
  ~OnCpu() { sched_setaffinity(0, sizeof before_, &before_); }

 private:
  cpu_set_t before_{};
};

}  // namespace memferry::testing
