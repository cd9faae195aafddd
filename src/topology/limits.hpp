// What cgroups (v1, v2 or both at once) and other programs leave to this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace memferry::topology {

/// Each member reads its files afresh and gives the least value over the process's cgroup and its
/// ancestors, or kUnlimited.
class Limits {
 public:
  static constexpr std::uint64_t kUnlimited = UINT64_MAX;

  /// Finds the process's cgroups through `root`/proc. An empty `root` limits nothing.
  explicit Limits(const std::filesystem::path& root);

  [[nodiscard]] std::uint64_t memory() const;

  /// The room under each memory limit once the kernel has dropped its caches; at most MemAvailable.
  [[nodiscard]] std::uint64_t available_memory() const;

  /// The CPU quota, in CPUs, rounded up.
  [[nodiscard]] std::uint64_t cpus() const;

 private:
  /// The folders of one controller, from the top of its mount down to the process's own.
  struct Cgroups {
    bool v1 = false;
    std::vector<std::filesystem::path> folders;
  };

  [[nodiscard]] static Cgroups find_cgroups(const std::filesystem::path& root, std::string_view controller);

  std::filesystem::path meminfo_;
  Cgroups memory_, cpu_;
};

}  // namespace memferry::topology
