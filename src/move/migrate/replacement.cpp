#include "move/migrate/replacement.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "memory/pages.hpp"
#include "memory/relocation.hpp"
#include "topology/text.hpp"

namespace memferry::detail {
namespace {

struct AdvisedFlag {
  std::string_view flag;
  int advice;
};

// The flags that madvise sets.
constexpr std::array<AdvisedFlag, 7> kAdvised{{{"dc", MADV_DONTFORK},
                                               {"wf", MADV_WIPEONFORK},
                                               {"dd", MADV_DONTDUMP},
                                               {"mg", MADV_MERGEABLE},
                                               {"sr", MADV_SEQUENTIAL},
                                               {"rr", MADV_RANDOM},
                                               {"nh", MADV_NOHUGEPAGE}}};

// The others that a new mapping gets. Locked, executable, sealed and stack areas are among those left out.
constexpr std::array<std::string_view, 9> kPlainFlags{"rd", "wr", "mr", "mw", "me", "ac", "nr", "sd", "hg"};

int protection_of(const Area& area) { return PROT_READ | (area.writable ? PROT_WRITE : 0); }

bool make_like(std::span<std::byte> pages, const Area& area) {
  if (constexpr std::string_view kNamed = "[anon:"; area.path.starts_with(kNamed)) {
    const std::string name = area.path.substr(kNamed.size(), area.path.size() - kNamed.size() - 1);
    prctl(PR_SET_VMA, PR_SET_VMA_ANON_NAME, pages.data(), pages.size(), name.c_str());
  }
  madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
  return std::ranges::all_of(kAdvised, [&](const AdvisedFlag& one) {
    return !area.has_flag(one.flag) || madvise(pages.data(), pages.size(), one.advice) == 0;
  });
}

// Takes the pages of one huge page's addresses, and says whether they came from `node`.
bool take_at(std::span<std::byte> pages, int node) {
  if (populate_for_writing(pages.first(1)) != 0) return false;
  // If the first page brought the last, they are one. That saves asking about each.
  const bool huge = page_in_memory(&pages.back());
  if (!huge && populate_for_writing(pages) != 0) return false;
  const PageRun run{pages, huge ? kHugePage : page_size()};
  return nodes_of_pages(run, false) == std::vector(run.count(), node);
}

// mremap unmaps the old pages first, and can still fail after that for want of page tables.
void restore_if_unmapped(std::span<std::byte> old, const std::byte* copy, const Area& area) {
  if (mmap(old.data(), old.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE,
           -1, 0) == MAP_FAILED) {
    return;
  }
  make_like(old, area);
  std::memcpy(old.data(), copy, old.size());
  mprotect(old.data(), old.size(), protection_of(area));
}

}  // namespace

bool replaceable(const Area& area) {
  const auto can_be_given = [](std::string_view flag) {
    return std::ranges::count(kPlainFlags, flag) + std::ranges::count(kAdvised, flag, &AdvisedFlag::flag) !=
           0;
  };
  return area.anonymous() && area.readable && area.protection_key == 0 &&
         std::ranges::all_of(area.flags, can_be_given);
}

bool any_pages_registered() {
  return topology::number_after("VmPin:", topology::read_text("/proc/self/status")).value_or(0) != 0;
}

bool worth_replacing(std::span<std::byte> huge_pages, int node) {
  // The page of zeros is present but never mapped once. Where all are, a sample of their nodes will do.
  const bool own = all_pages(huge_pages, [](std::uint64_t state) {
    return (state & kPagePresent) != 0 && (state & kPageMappedOnce) != 0;
  });
  const auto elsewhere = [&](int other) { return other >= 0 && other != node; };
  if (own && std::ranges::all_of(nodes_of_pages({huge_pages, kHugePage}, false), elsewhere)) return true;
  return std::ranges::all_of(nodes_of_pages({huge_pages}, true), elsewhere);
}

Replacement::Replacement(const Area& like, const Place& place, std::size_t size)
    : pages_(map_aligned(size, PROT_NONE, like.has_flag("nr") ? MAP_NORESERVE : 0)), like_(&like) {
  // After mlockall(MCL_FUTURE), a mapping that could be written would take all its pages at once.
  const bool ready = !empty() && munlock(pages_.data(), size) == 0 && prefer_place(pages_, place) == 0 &&
                     make_like(pages_, like) && mprotect(pages_.data(), size, PROT_READ | PROT_WRITE) == 0;
  if (!ready) unmap_pages(std::exchange(pages_, {}));
}

Replacement::Replacement(Replacement&& other) noexcept
    : pages_(std::exchange(other.pages_, {})), like_(other.like_) {}

Replacement& Replacement::operator=(Replacement other) noexcept {
  std::swap(pages_, other.pages_);
  like_ = other.like_;
  return *this;
}

Replacement::~Replacement() { unmap_pages(pages_); }

Replacement Replacement::cut(std::size_t size) noexcept {
  Replacement part;
  if (empty()) return part;
  part.pages_ = std::exchange(pages_, pages_.subspan(size)).first(size);
  part.like_ = like_;
  return part;
}

bool Replacement::replace(std::span<std::byte> old, int node) && {
  // A huge page at a time, so that the copy finds in the CPU's cache what the kernel has just cleared.
  for (std::size_t at = 0; at < old.size(); at += kHugePage) {
    if (!take_at(pages_.subspan(at, kHugePage), node)) return false;
    std::memcpy(&pages_[at], &old[at], kHugePage);
  }
  if (!like_->writable && mprotect(pages_.data(), old.size(), PROT_READ) != 0) return false;
  if (mremap(pages_.data(), old.size(), old.size(), MREMAP_MAYMOVE | MREMAP_FIXED, old.data()) ==
      MAP_FAILED) {
    restore_if_unmapped(old, pages_.data(), *like_);
    return false;
  }
  // Another thread may have those addresses already.
  pages_ = {};
  return true;
}

}  // namespace memferry::detail
