#include "topology/limits.hpp"

#include <algorithm>
#include <optional>
#include <string>

#include "memferry/base/size.hpp"
#include "topology/text.hpp"

namespace memferry::topology {
namespace {

using std::filesystem::path;

struct Membership {
  bool v1;
  path cgroup;
};

struct Mount {
  path top;  // The cgroup that appears at `point`.
  path point;
};

bool lists(std::string_view list, std::string_view item) {
  return std::ranges::count(split(list, ","), item) > 0;
}

// Lines read "id:controllers:path", and v2's names no controller. On a hybrid system v2 has only the
// controllers that no v1 hierarchy took.
std::optional<Membership> find_membership(std::string_view cgroup_file, std::string_view controller) {
  std::optional<Membership> unified;
  for (std::string_view line : split(cgroup_file, "\n")) {
    line.remove_prefix(line.find(':') + 1);
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos) continue;
    if (lists(line.substr(0, colon), controller)) return Membership{true, line.substr(colon + 1)};
    if (colon == 0) unified = {false, line.substr(1)};
  }
  return unified;
}

// mountinfo writes a space or a backslash in octal, as \040 or \134.
path unescape(std::string_view field) {
  std::string text;
  for (std::size_t at = 0; at < field.size(); ++at) {
    if (field[at] == '\\' && at + 3 < field.size()) {
      text += static_cast<char>((field[at + 1] - '0') * 64 + (field[at + 2] - '0') * 8 + field[at + 3] - '0');
      at += 3;
    } else {
      text += field[at];
    }
  }
  return text;
}

// Lines read "id parent device top point options... - type source options".
std::vector<Mount> find_mounts(std::string_view mountinfo, bool v1, std::string_view controller) {
  std::vector<Mount> mounts;
  for (const std::string_view line : split(mountinfo, "\n")) {
    if (line.find(v1 ? " - cgroup " : " - cgroup2 ") == std::string_view::npos) continue;
    const auto fields = split(line, " ");
    if (fields.size() > 4 && (!v1 || lists(fields.back(), controller))) {
      mounts.push_back({unescape(fields[3]), unescape(fields[4])});
    }
  }
  return mounts;
}

// A container may be told its cgroup's path on the host while it has only that cgroup mounted.
// Then the path leads outside the mount or to missing folders, and the top alone sets the limits.
std::vector<path> folders_down_to(const path& cgroup, const Mount& mount, const path& root) {
  std::vector<path> folders{root / mount.point.relative_path()};
  for (const path& step : cgroup.lexically_relative(mount.top)) {
    if (step == "." || step == "..") break;
    folders.push_back(folders.back() / step);
  }
  return folders;
}

std::uint64_t read_limit(const path& file) { return to_number(read_text(file)).value_or(Limits::kUnlimited); }

std::uint64_t memory_limit(const path& folder, bool v1) {
  // Past memory.high the kernel throttles the process almost to a halt, so that is a limit too.
  if (!v1) return std::min(read_limit(folder / "memory.max"), read_limit(folder / "memory.high"));
  // This figure also covers the ancestors that a container cannot see.
  const auto inherited = number_after("hierarchical_memory_limit", read_text(folder / "memory.stat"));
  return std::min(read_limit(folder / "memory.limit_in_bytes"), inherited.value_or(Limits::kUnlimited));
}

// The file lists leave out tmpfs and locked pages, which "file" and "cache" would count.
std::uint64_t unreclaimable_usage(const path& folder, bool v1) {
  const std::string stat = read_text(folder / "memory.stat");
  const auto bytes = [&](std::string_view key) { return number_after(key, stat).value_or(0); };
  const std::uint64_t reclaimable =
      v1 ? bytes("total_active_file") + bytes("total_inactive_file")
         : bytes("active_file") + bytes("inactive_file") + bytes("slab_reclaimable");
  const std::uint64_t usage =
      to_number(read_text(folder / (v1 ? "memory.usage_in_bytes" : "memory.current"))).value_or(0);
  return usage - std::min(usage, reclaimable);
}

std::uint64_t cpu_quota(const path& folder, bool v1) {
  const std::string text =
      v1 ? read_text(folder / "cpu.cfs_quota_us") + " " + read_text(folder / "cpu.cfs_period_us")
         : read_text(folder / "cpu.max");
  const auto words = split(text, " ");
  if (words.size() != 2) return Limits::kUnlimited;
  const std::uint64_t quota = to_number(words[0]).value_or(0);
  const std::uint64_t period = to_number(words[1]).value_or(0);
  return quota == 0 || period == 0 ? Limits::kUnlimited : (quota - 1) / period + 1;
}

}  // namespace

Limits::Limits(const path& root) {
  if (root.empty()) return;
  meminfo_ = root / "proc/meminfo";
  memory_ = find_cgroups(root, "memory");
  cpu_ = find_cgroups(root, "cpu");
}

Limits::Cgroups Limits::find_cgroups(const path& root, std::string_view controller) {
  const auto membership = find_membership(read_text(root / "proc/self/cgroup"), controller);
  if (!membership) return {};
  Cgroups found{.v1 = membership->v1};
  // Of several mounts, the one that shows the most ancestors. A later one may cover an earlier one.
  for (const Mount& mount : find_mounts(read_text(root / "proc/self/mountinfo"), found.v1, controller)) {
    auto folders = folders_down_to(membership->cgroup, mount, root);
    std::erase_if(folders, [](const path& folder) {
      std::error_code counts_as_missing;
      return !std::filesystem::exists(folder, counts_as_missing);
    });
    if (folders.size() >= found.folders.size()) found.folders = std::move(folders);
  }
  return found;
}

std::uint64_t Limits::memory() const {
  std::uint64_t least = kUnlimited;
  for (const path& folder : memory_.folders) least = std::min(least, memory_limit(folder, memory_.v1));
  return least;
}

std::uint64_t Limits::available_memory() const {
  const auto kibibytes = number_after("MemAvailable:", read_text(meminfo_));
  std::uint64_t least = kibibytes ? *kibibytes * KiB : kUnlimited;
  for (const path& folder : memory_.folders) {
    const std::uint64_t limit = memory_limit(folder, memory_.v1);
    if (limit == kUnlimited) continue;
    least = std::min(least, limit - std::min(limit, unreclaimable_usage(folder, memory_.v1)));
  }
  return least;
}

std::uint64_t Limits::cpus() const {
  std::uint64_t least = kUnlimited;
  for (const path& folder : cpu_.folders) least = std::min(least, cpu_quota(folder, cpu_.v1));
  return least;
}

}  // namespace memferry::topology
