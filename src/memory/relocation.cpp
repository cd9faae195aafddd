#include "memory/relocation.hpp"

#include <numaif.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "memferry/base/error.hpp"
#include "memferry/base/park.hpp"
#include "memory/pages.hpp"
#include "memory/pool.hpp"

namespace memferry {
namespace {

// The pauses between them add up to 30 ms, which outlasts a direct read or a write-back.
constexpr int kMoveAttempts = 6;

constexpr const char* kMovesForbidden =
    "move_pages is forbidden here; in a container, allow that system call";

// Whether each page is in memory, mapped or not.
std::vector<unsigned char> residence_of(const PageRun& run) {
  std::vector<unsigned char> states(run.bytes.size() / page_size());
  // It fails at a hole in the addresses, whatever lies around that.
  if (mincore(run.bytes.data(), run.bytes.size(), states.data()) != 0) {
    for (std::size_t i = 0; i < states.size(); ++i) states[i] = page_in_memory(&run.bytes[i * page_size()]);
  }
  const std::size_t step = run.stride / page_size();
  for (std::size_t i = 0; i < run.count(); ++i) states[i] = states[i * step] & 1;
  states.resize(run.count());
  return states;
}

// The node of each page, or -ENOENT, or -EFAULT for the page of zeros that stands in for one only read.
std::vector<int> statuses_of(const PageRun& run) {
  std::vector<void*> pages(run.count());
  for (std::size_t i = 0; i < pages.size(); ++i) pages[i] = run.page(i);
  std::vector<int> statuses(pages.size(), -ENOENT);
  if (move_pages(0, pages.size(), pages.data(), nullptr, statuses.data(), 0) >= 0) return statuses;
  if (only_node() == nullptr) throw Error(ErrorKind::unavailable, kMovesForbidden);
  std::ranges::transform(residence_of(run), statuses.begin(), [](bool resident) {
    return resident ? static_cast<int>(only_node()->node.value_or(0)) : -EFAULT;
  });
  return statuses;
}

}  // namespace

std::optional<std::string> why_no_page_moves() {
  if (only_node() != nullptr || move_pages(0, 0, nullptr, nullptr, nullptr, 0) == 0) return std::nullopt;
  return kMovesForbidden;
}

std::vector<int> nodes_of_pages(const PageRun& run, bool map_resident) {
  if (!map_resident) {
    std::vector<int> nodes = statuses_of(run);
    for (int& node : nodes) node = std::max(node, kAbsent);
    return nodes;
  }
  // This is much the faster question, and settles address space that is only reserved.
  const auto resident = residence_of(run);
  if (std::ranges::count(resident, 1) == 0) return std::vector(run.count(), kAbsent);
  std::vector<int> nodes = statuses_of(run);
  const auto unnamed = [&](std::size_t i) { return i < nodes.size() && resident[i] != 0 && nodes[i] < 0; };
  bool mapped_any = false;
  for (std::size_t first = 0, last = 0; first < nodes.size(); first = last + 1) {
    for (last = first; unnamed(last);) ++last;
    if (last != first)
      mapped_any |= populate_for_reading({run.page(first), (last - first) * run.stride}) == 0;
  }
  if (mapped_any) nodes = statuses_of(run);
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const bool withheld = unnamed(i) && (nodes[i] == -ENOENT || !run.readable);
    if (nodes[i] < 0) nodes[i] = withheld ? kWithheld : kAbsent;
  }
  return nodes;
}

void split_huge_pages_at_ends(const PageRun& run, const Place& place) {
  const auto split = [&](std::byte* end, std::byte* inside, std::byte* outside) {
    if (reinterpret_cast<std::uintptr_t>(end) % kHugePage == 0) return;
    const int node = nodes_of_pages({{inside, page_size()}}, true).front();
    if (node < 0 || static_cast<unsigned>(node) == place.node) return;
    // This advice splits a huge page that it covers in part. It is refused for a locked page.
    if (madvise(inside, page_size(), MADV_COLD) != 0) madvise(outside, page_size(), MADV_COLD);
  };
  if (run.stride != page_size()) return;
  std::byte *const begin = run.bytes.data(), *const end = begin + run.bytes.size();
  split(begin, begin, begin - page_size());
  split(end, end - page_size(), end);
}

std::vector<Fate> Relocation::move(const PageRun& run, std::vector<int> nodes) {
  std::vector<Fate> fates(nodes.size(), Fate::busy);
  for (int attempt = 0;; ++attempt) {
    // Only a second look settles a page: the kernel calls most of a huge page busy as it moves all of it.
    std::vector<std::size_t> wanted;
    bool unsettled = false;
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      Fate& fate = fates[i];
      if (fate == Fate::moved || fate == Fate::already_there) continue;
      if (nodes[i] == node_) {
        fate = attempt == 0 ? Fate::already_there : Fate::moved;
      } else if (nodes[i] == kAbsent) {
        fate = Fate::absent;
      } else if (nodes[i] == kWithheld) {
        // So it is for a moment while the kernel itself moves the page.
        fate = Fate::refused;
        unsettled |= attempt < 2;
      } else if (fate != Fate::shared) {
        fate = full_ ? Fate::no_room : Fate::busy;
        if (fate == Fate::busy) wanted.push_back(i);
      }
    }
    if ((wanted.empty() && !unsettled) || attempt == kMoveAttempts) return fates;
    if (attempt >= 2) park(ParkWord{0}, 0, Clock::now() + std::chrono::milliseconds(1 << (attempt - 1)));
    // A page that stays can end a call, so after the first it holds up no more than its own huge page.
    for (std::span rest = wanted; !rest.empty() && !full_;) {
      const auto huge_page_of = [&](std::size_t i) {
        return reinterpret_cast<std::uintptr_t>(run.page(i)) / kHugePage;
      };
      const auto next =
          attempt == 0 ? rest.end() : std::ranges::upper_bound(rest, huge_page_of(rest[0]), {}, huge_page_of);
      ask_kernel(run, {rest.begin(), next}, fates);
      rest = {next, rest.end()};
    }
    if (!unsettled && std::ranges::all_of(wanted, [&](std::size_t i) { return fates[i] == Fate::moved; }))
      return fates;
    nodes = nodes_of_pages(run, true);
  }
}

void Relocation::ask_kernel(const PageRun& run, std::span<const std::size_t> indexes,
                            std::vector<Fate>& fates) {
  std::vector<void*> pages(indexes.size());
  std::ranges::transform(indexes, pages.begin(), [&](std::size_t i) { return run.page(i); });
  const std::vector<int> targets(pages.size(), node_);
  std::vector<int> statuses(pages.size(), -EBUSY);
  const auto failure = [&] {
    return move_pages(0, pages.size(), pages.data(), targets.data(), statuses.data(), MPOL_MF_MOVE) < 0
               ? errno
               : 0;
  };
  // The kernel takes the new pages from that node alone, and gives up without the OOM killer.
  int code = failure();
  if (code == ENOMEM) {
    PagePool::shared().free_idle(place_);
    code = failure();
  }
  if (code == ENOMEM) {
    full_ = true;
  } else if (code != 0) {
    throw Error::system(code, "cannot move pages to " + place_.name + " (is it still in the cpuset?)");
  }
  for (std::size_t i = 0; i < indexes.size(); ++i) {
    if (statuses[i] == node_) fates[indexes[i]] = Fate::moved;
    if (statuses[i] == -EACCES) fates[indexes[i]] = Fate::shared;
  }
}

}  // namespace memferry
