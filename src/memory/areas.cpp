#include "memory/areas.hpp"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <sstream>

#include "memferry/base/error.hpp"
#include "topology/text.hpp"

namespace memferry {
namespace {

// Takes in one of the lines that follow an area's own in /proc/self/smaps.
void note_detail(Area& area, const std::string& line) {
  const auto number = [&] { return std::strtoull(line.c_str() + line.find(':') + 1, nullptr, 10); };
  if (line.starts_with("KernelPageSize:")) area.page_size = number() * KiB;
  if (line.starts_with("Shared_Clean:") || line.starts_with("Shared_Dirty:"))
    area.shared_bytes += number() * KiB;
  if (line.starts_with("ProtectionKey:")) area.protection_key = number();
  if (line.starts_with("VmFlags:")) {
    std::istringstream words(line.substr(line.find(':') + 1));
    for (std::string flag; words >> flag;) area.flags.push_back(flag);
  }
}

}  // namespace

bool Area::has_flag(std::string_view flag) const { return std::ranges::find(flags, flag) != flags.end(); }

bool Area::anonymous() const {
  return inode == 0 && (path.empty() || path == "[heap]" || path == "[stack]" || path.starts_with("[anon:"));
}

std::optional<Area> parse_area(const std::string& line) {
  Area area;
  std::array<char, 5> flags{};
  int path_start = 0;
  if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %x:%x %" SCNu64 " %n", &area.begin,
                  &area.end, flags.data(), &area.offset, &area.major, &area.minor, &area.inode,
                  &path_start) != 7) {
    return std::nullopt;
  }
  area.readable = flags[0] == 'r';
  area.writable = flags[1] == 'w';
  area.shared = flags[3] == 's';
  area.path = line.substr(path_start);
  return area;
}

std::vector<Area> areas_of(std::span<const std::byte> bytes, Detail detail) {
  const std::string name = detail == Detail::full ? "/proc/self/smaps" : "/proc/self/maps";
  std::ifstream list(name);
  if (!list) throw Error::system(errno, "cannot read " + name);
  const auto first = reinterpret_cast<std::uintptr_t>(bytes.data());
  std::vector<Area> areas;
  bool wanted = false;
  for (std::string line; std::getline(list, line);) {
    // A detail's name begins with a capital, and an address never does.
    if (line[0] >= 'A' && line[0] <= 'Z') {
      if (wanted) note_detail(areas.back(), line);
    } else if (std::optional<Area> area = parse_area(line)) {
      if (area->begin >= first + bytes.size()) break;
      wanted = area->end > first;
      if (wanted) areas.push_back(std::move(*area));
    }
  }
  return areas;
}

std::size_t spare_areas() {
  const std::size_t limit =
      topology::to_number(topology::read_text("/proc/sys/vm/max_map_count")).value_or(65'530);
  const std::size_t taken = std::ranges::count(topology::read_text("/proc/self/maps"), '\n') + limit / 4;
  return limit - std::min(limit, taken);
}

}  // namespace memferry
