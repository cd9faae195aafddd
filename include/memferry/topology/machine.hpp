/// What this machine has, and how much of it this process may use.
///
/// A node is one of the kernel's NUMA nodes. Each node that has memory and lies in the process's cpuset
/// is a Place, of kind dram, hbm, cxl or pmem. docs/places.md says how kinds are judged.
///
///     const Place& fast = Machine::current().find("fast");
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "memferry/topology/place.hpp"

namespace memferry {

/// Where a Machine gets its facts. With neither `synthetic` nor `xml`, the hardware is this machine's.
struct MachineDescription {
  /// An hwloc synthetic description, such as "pack:2 [numa(memory=64GiB)] core:8 pu:2".
  std::string synthetic;

  /// The text that `lstopo --of xml` prints. It can also hold labels, bandwidths, distances and a cpuset.
  std::string xml;

  /// The folder that holds proc/ and sys/, for cgroups, free memory and each node's own CPUs.
  /// If it is empty, none of those is read and no cgroup limit applies.
  std::filesystem::path root;

  /// Kinds that override the judged ones, written as in $MEMFERRY_NODE_KINDS: "2=hbm,3=cxl".
  std::string node_kinds;
};

/// A snapshot: only available_memory() follows later changes. Any thread may call any member.
class Machine {
 public:
  /// This machine, with $MEMFERRY_NODE_KINDS applied. The first call loads it, in a few milliseconds,
  /// and throws if that setting is wrong. It is never destroyed, and a forked child keeps the same
  /// one, so a Place has the same address on both sides of a fork.
  [[nodiscard]] static const Machine& current();

  /// A machine to ask questions of. Its places are not for allocating at.
  /// Throws if the description is malformed or leaves no memory or no CPU to use.
  explicit Machine(const MachineDescription& description);

  /// Not copyable, because places are compared by address.
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine();

  /// At least one place, in the order of node numbers. They live as long as the Machine.
  [[nodiscard]] std::span<const Place> places() const noexcept;

  /// The place that `name` means to a thread on `cpu`:
  ///
  ///     "hbm:2"  that place
  ///     "hbm"    the nearest place of that kind
  ///     "local"  the CPU's own node or, if that is no place, the nearest DRAM
  ///     "fast"   the highest bandwidth from that CPU
  ///     "big"    the largest node; of several within a tenth of the largest, the nearest
  ///
  /// The last three exist on every machine. Any other name throws ErrorKind::unavailable.
  /// `cpu` defaults to the one that runs the caller; one that the machine lacks counts as cpus().front().
  /// A call that succeeds takes no lock and allocates nothing.
  [[nodiscard]] const Place& find(std::string_view name, std::optional<unsigned> cpu = std::nullopt) const;

  /// Firmware's relative distance, on the scale where a node is 10 from itself.
  /// Nothing if firmware does not say, or if either place is not a node.
  [[nodiscard]] std::optional<std::uint64_t> distance(const Place& from, const Place& to) const;

  /// The CPUs in the cpuset that some thread of this process has in its affinity mask, ascending.
  [[nodiscard]] std::span<const unsigned> cpus() const noexcept;

  /// How many threads can run at once: the count of cpus(), or the CPU quota rounded up if that is less.
  /// At least 1.
  [[nodiscard]] unsigned threads() const noexcept;

  /// The bytes of all places together, or the cgroup limit if that is less.
  [[nodiscard]] std::uint64_t memory() const noexcept;

  /// The bytes that could be taken now without swapping or passing a cgroup limit; at most memory().
  /// Page cache counts as free. Each call reads several files, so keep it out of inner loops.
  [[nodiscard]] std::uint64_t available_memory() const;

  /// The bytes of the last-level cache that serves cpus().front(), or 16 MiB if the system does not say.
  [[nodiscard]] std::uint64_t cache_size() const noexcept;

 private:
  struct State;
  std::unique_ptr<const State> state_;
};

}  // namespace memferry
