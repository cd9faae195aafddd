#include "move/migrate/survey.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <sstream>

#include "memferry/base/error.hpp"
#include "memferry/memory/buffer.hpp"
#include "memory/pages.hpp"

namespace memferry::detail {
namespace {

Error refusal(const void* address, const std::string& why) {
  std::ostringstream text;
  text << "cannot migrate the bytes at " << address << ": " << why;
  return Error::invalid(text.str());
}

std::string lies_beside_the_nodes(const std::string& where) {
  return "they lie " + where + ", not in a node's memory; copy them instead";
}

void require_movable(const Stretch& stretch) {
  const Area& area = *stretch.area;
  if (area.anonymous()) return;
  // DAX has no page cache between the mapping and the medium.
  struct statx status {};
  const bool direct = area.path.starts_with('/') && statx(AT_FDCWD, area.path.c_str(), 0, 0, &status) == 0 &&
                      (status.stx_attributes & STATX_ATTR_DAX) != 0;
  if (direct || area.has_flag("sf"))
    throw refusal(stretch.bytes.data(), lies_beside_the_nodes("in persistent memory (" + area.path + ")"));
  if (area.has_flag("io") || area.has_flag("pf") || area.has_flag("mm") || area.inode == 0) {
    throw refusal(stretch.bytes.data(),
                  "they are a device's or the kernel's (" + area.path + "); copy them instead");
  }
}

}  // namespace

PageRun Stretch::pages() const {
  return {pages_around(bytes, area->page_size), area->page_size, area->readable};
}

std::vector<Range> merged_ranges(std::span<const Region> regions) {
  std::vector<Range> ranges;
  for (const Region& region : regions) {
    if (region.place == nullptr) throw Error::invalid("a region has no place");
    if (region.size == 0) continue;
    if (!region.place->addressable)
      throw Error::invalid("cannot migrate these bytes: " +
                           lies_beside_the_nodes("at " + region.place->name));
    const Range bytes(region.address(), region.size);
    if (region.size > UINTPTR_MAX - reinterpret_cast<std::uintptr_t>(bytes.data()))
      throw refusal(bytes.data(), "they reach past the last address; check the size");
    const Place& place = *Buffer::region_of(bytes).value_or(region).place;
    if (beside_the_nodes(place)) throw refusal(bytes.data(), lies_beside_the_nodes("at " + place.name));
    ranges.push_back(bytes);
  }
  std::ranges::sort(ranges, {}, &Range::data);
  std::vector<Range> merged;
  for (const Range range : ranges) {
    if (merged.empty() || range.data() > end_of(merged.back())) {
      merged.push_back(range);
    } else {
      merged.back() = {merged.back().data(), std::max(end_of(merged.back()), end_of(range))};
    }
  }
  return merged;
}

std::vector<Stretch> survey(std::span<const Range> ranges, Detail detail) {
  const auto areas = std::make_shared<const std::vector<Area>>(
      areas_of({ranges.front().data(), end_of(ranges.back())}, detail));
  std::vector<Stretch> stretches;
  auto area = areas->begin();
  for (Range rest : ranges) {
    while (!rest.empty()) {
      const auto start = reinterpret_cast<std::uintptr_t>(rest.data());
      while (area != areas->end() && area->end <= start) ++area;
      if (area == areas->end() || area->begin > start)
        throw refusal(rest.data(), "they are not mapped; check the range, and that it was not freed");
      if (detail == Detail::brief && !area->anonymous()) return survey(ranges, Detail::full);
      stretches.push_back({rest.first(std::min(rest.size(), area->end - start)), {areas, &*area}});
      require_movable(stretches.back());
      rest = rest.subspan(stretches.back().bytes.size());
    }
  }
  return stretches;
}

}  // namespace memferry::detail
